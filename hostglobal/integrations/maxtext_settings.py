"""MaxText's settings that bear on its input: those that we set, and those that we refuse.

The data's file decides what is read and how. A setting of MaxText's that says otherwise would be
ignored in silence, so it is refused, with the value that would do. `completed` sees the arguments
before MaxText starts; the checks see the `config` that MaxText has made of them.
"""

from collections.abc import Sequence
from typing import Any

from hostglobal.base.errors import ConfigError
from hostglobal.config.config import Config
from hostglobal.integrations import maxtext_pipelines, trainers
from hostglobal.loader.loader import Loader, steps_left
from hostglobal.loader.order.budget import Budget

# MaxText saves an input's state only if it is Grain's, and then wants files to be named.
_POSE_AS_GRAIN = [
    "dataset_type=grain",
    "grain_train_files=hostglobal",
    "grain_eval_files=hostglobal",
]

_ONE_PROCESS = "hostglobal needs a Python process on each host"
_NO_STATE = "those checkpoints leave out the data's state"
_ONLY_TEXT = "we give it only rows of tokens, for the loss on the next token"

# For each setting, the values that we can honour, and why no other. Errors advise the first.
_REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "num_epoch": ((1,), "write epochs in the data's file"),
    "data_shuffle_seed": ((0,), "write seed in the data's file"),
    "enable_data_shuffling": ((True,), "write shuffle in the data's file"),
    "generate_padding_batch_train": ((False,), "write remainder: pad in the data's file"),
    "eod_mask_loss": ((False,), "give the rows a loss_mask, in a transform"),
    "reset_attention_mask": ((True,), "the rows' segment_ids decide that"),
    "reuse_example_batch": ((0,), "the data would fall behind the trainer's steps"),
    "expansion_factor_real_data": ((-1, 1), "every host reads its own rows"),
    "num_data_replicas_per_process": ((1,), "every host reads its own rows"),
    "enable_single_controller": ((False,), _ONE_PROCESS),
    "colocated_python_data_input": ((False,), _ONE_PROCESS),
    "elastic_enabled": ((False,), _ONE_PROCESS),
    "enable_emergency_checkpoint": ((False,), _NO_STATE),
    "enable_multi_tier_checkpointing": ((False,), _NO_STATE),
    "enable_diloco": ((False,), "its batches have a further dimension"),
    "use_multimodal": ((False,), _ONLY_TEXT),
    "use_audio": ((False,), _ONLY_TEXT),
    "use_dpo": ((False,), _ONLY_TEXT),
    "training_objective": (("causal_lm",), _ONLY_TEXT),
}


def completed(arguments: Sequence[str]) -> list[str]:
    """Checks the user's arguments for MaxText, and returns them with ours added."""
    maxtext_pipelines.check_unused(arguments)
    return [*arguments, *_POSE_AS_GRAIN]


def check(config: Any, rampup_class: Any) -> None:
    """Raises if MaxText has a setting that we cannot honour."""
    for name, (allowed, reason) in _REFUSED.items():
        advised = allowed[0]
        value = getattr(config, name, advised)  # not every version has every setting
        if value not in allowed:
            raise ConfigError(
                f"MaxText's {name}={value} cannot be honoured: {reason}. Set {name}={advised}."
            )
    if config.enable_rampup_batch_size:
        raise ConfigError(
            "MaxText's enable_rampup_batch_size cannot be honoured, since it skips rows when a run "
            "resumes. Set it to false, and write the same ramp in the data's train loader: "
            f"batch_size: {_schedule_of(rampup_class(config, -1))}"
        )


def _schedule_of(rampup: Any) -> dict[int, int]:
    """Plays MaxText's ramp through, to give each batch size by the position where it starts."""
    schedule = {0: rampup.global_batch_size_current}
    position = 0
    is_rising = True
    while is_rising:
        size = rampup.global_batch_size_current
        position += size
        is_rising = rampup.update()
        next_size = rampup.global_batch_size_current
        if next_size != size:
            schedule[position] = next_size
    return schedule


def check_batch_sizes(data: Config, name: str, rows: int, config: Any) -> None:
    """Raises unless the file's batch size fits the `rows` that MaxText takes from that loader."""
    in_file = trainers.loader_config(data, name).batch_size
    if isinstance(in_file, Budget):
        raise ConfigError("MaxText's rows all have one length, so it takes no budget. Pack them.")

    # One size, or none. An evaluation gives the same result at any size, and so takes MaxText's.
    if not isinstance(in_file, dict):
        if name == "train":
            trainers.check_same_batch_size(in_file, rows, "MaxText's per_device_batch_size")
        return

    # A schedule of sizes.
    sizes = list(in_file.values())
    if max(sizes) > rows:
        raise ConfigError(
            f"the batch_size of {name} reaches {max(sizes)}, but MaxText would use only "
            f"{rows} of those rows. Raise its per_device_batch_size."
        )
    parts = config.gradient_accumulation_steps if name == "train" else 1
    uneven = [size for size in sizes if size % parts]
    if uneven:
        raise ConfigError(
            f"the batch_size of {name} has {uneven[0]}, which MaxText's "
            f"gradient_accumulation_steps={parts} does not divide. Change one of them."
        )


def check_enough_data(config: Any, loader: Loader, step: int) -> None:
    """Raises if a loader that starts at `step` is known to end before MaxText does."""
    remaining = steps_left(loader)
    if remaining is not None and step + remaining < config.steps:
        raise too_little_data(config, step + remaining)


def too_little_data(config: Any, steps: int) -> ConfigError:
    return ConfigError(
        f"the training data ends after {steps} steps, but MaxText has steps={config.steps}. Lower "
        "that, or write epochs: null in the data's file."
    )


def check_evaluation_ends(config: Any, loader: Loader) -> None:
    if config.eval_steps <= 0 and steps_left(loader) is None:
        raise ConfigError(
            "the loader eval never ends, so an evaluation would not. Give it epochs: 1, or set "
            "MaxText's eval_steps."
        )
