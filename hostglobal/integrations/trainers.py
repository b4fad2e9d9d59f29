"""What the adapters of all trainers share: rows of tokens, and a loader in step with a trainer.

An adapter calls `open_loader`, with a function that turns our examples into its trainer's. It reads
that loader through `InStep`, whose state goes into the trainer's checkpoints:

    {"version": 1, "step": the trainer's step, "loader": the loader's state}

A trainer that can save only arrays gets that state from `as_array`, in state_arrays.py.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from jax.sharding import NamedSharding

from hostglobal.base.errors import ConfigError, StateError
from hostglobal.config.config import Config, section_of, variant
from hostglobal.integrations.state_arrays import as_array as as_array
from hostglobal.integrations.state_arrays import state_in as state_in
from hostglobal.loader.loader import Loader
from hostglobal.loader.rolling_spec import RollingSpec
from hostglobal.stream.state_checks import check_state

_VERSION = 1

METADATA_KEY = "hostglobal"  # of the state, where that is in an Orbax checkpoint's custom metadata

BeforeStep = Callable[[Loader, int], object]  # takes the loader, and the trainer's steps so far


def has_token_row(example: Any) -> bool:
    return isinstance(example, Mapping) and "inputs" in example and "targets" in example


def token_row(example: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """An example with all the keys of a packed row. One with no segments is a single document."""
    inputs = np.asarray(example["inputs"])
    if inputs.ndim != 1 or inputs.dtype.kind not in "iu":
        raise ConfigError(f"inputs must be a row of tokens, but is {inputs.dtype}{inputs.shape}.")

    segment_ids = np.asarray(example.get("segment_ids", np.ones_like(inputs)), np.int32)
    positions = np.asarray(example.get("positions", np.arange(len(inputs))), np.int32)
    # Segment 0 is padding, which never counts in the loss.
    loss_mask = np.logical_and(example.get("loss_mask", True), segment_ids)
    return {
        "inputs": inputs.astype(np.int32),
        "targets": np.asarray(example["targets"], np.int32),
        "segment_ids": segment_ids,
        "positions": positions,
        "loss_mask": loss_mask,
    }


@dataclasses.dataclass(frozen=True)
class _Converted:
    """The file's own transform, and then the trainer's conversion. Workers get it by pickle."""

    transform: Callable[[Any, np.random.Generator], Any] | None
    convert: Callable[[Any], Any]

    def __call__(self, example: Any, rng: np.random.Generator) -> Any:
        if self.transform is not None:
            example = self.transform(example, rng)
        if example is None:
            return None
        return self.convert(example)


def loader_config(data: Config, name: str) -> Config:
    """The file as it is for the loader of that name. One with no `loaders` is all for `train`."""
    if name == "train" and not section_of(data).settings.loaders:
        return data
    return variant(data, name)


def check_same_batch_size(in_file: Any, of_trainer: int, its_setting: str) -> None:
    """Raises if the file and the trainer each give a size for training batches, and they differ."""
    if isinstance(in_file, int) and in_file != of_trainer:
        raise ConfigError(
            f"the data's file has batch_size: {in_file}, but {its_setting} makes a global batch of "
            f"{of_trainer} rows. Make them equal, or leave batch_size out of the file."
        )


def open_loader(
    data: Config,
    name: str,
    *,
    sharding: NamedSharding,
    batch_size: int | None,
    convert: Callable[[Any], Any],
    is_training: bool,
    remainder: str | None = None,
    microbatches: int | None = None,
) -> Loader:
    """Opens one of a file's loaders for a trainer. It yields `(batch, valid)`.

    Args:
      data: The file.
      name: The loader's name in it.
      sharding: The trainer's, for its batches.
      batch_size: The trainer's, if it has one. A schedule or a `Budget` in the file wins over it.
      convert: Turns an example into what the trainer takes.
      is_training: Whether the trainer learns from it, or only evaluates on it.
      remainder: By default, the file's for training, and `"pad"` for an evaluation.
      microbatches: Into how many to cut each batch, for a trainer that takes them one by one.
    """
    config = loader_config(data, name)
    # Trainers shuffle by default and a file does not, so saying nothing could mean either.
    if is_training and "shuffle" not in section_of(config).settings.model_fields_set:
        raise ConfigError(
            f"the data's file does not say whether to shuffle {name}. Write shuffle: true in that "
            "loader, or shuffle: false to read the data in its order."
        )

    if section_of(config).settings.microbatches is not None:
        raise ConfigError(
            f"the data's file gives {name} microbatches, but a trainer takes whole batches. Leave "
            "that out, and use the trainer's own setting for gradient accumulation."
        )

    overrides: dict[str, Any] = {"mesh": sharding.mesh, "partition": sharding, "with_valid": True}
    if batch_size is not None and isinstance(config.batch_size, int | None):
        overrides["batch_size"] = batch_size
    if microbatches is not None:
        overrides["microbatches"] = microbatches
    if remainder is not None:
        overrides["remainder"] = remainder
    elif not is_training:
        overrides["remainder"] = "pad"  # so that a metric counts every row
    transform = _Converted(section_of(config).open_transform(), convert)
    return config.loader(transform=transform, **overrides)


def has_waves(loader: Loader) -> bool:
    """Whether a loader has a `Rolling`, and so builds a wave to say what its rows are like."""
    return isinstance(loader._spec, RollingSpec)


def tokenizers_of(loader: Loader) -> list[Any]:
    """The tokenizer of each of a loader's parts, where that is known."""
    spec = loader._spec
    tokenizers = map(spec.tokenizer_of, range(len(spec.parts)))
    return [tokenizer for tokenizer in tokenizers if tokenizer is not None]


def excluded_count(loader: Loader) -> int:
    """How many records a loader's run has excluded."""
    return len(loader._spec.steering.exclusions)


def loader_state_in(saved: Any) -> Any:
    """The loader's own state, within what `InStep.state` gave."""
    check_state(saved, ("step", "loader"), _VERSION, "trainer's input")
    return saved["loader"]


class InStep:
    """A loader that counts the trainer's steps, and so can tell if a checkpoint is not its own.

    Users reach the loader through `before_step`. It runs after any restore, which would undo an
    earlier change. It also runs after the last step's checkpoint has taken its state, so a run that
    resumes from there makes this step's changes once, as the unbroken run did.
    """

    def __init__(self, loader: Loader, before_step: BeforeStep | None = None) -> None:
        self.loader = loader
        self.step = 0
        self._before_step = before_step

    def state(self) -> dict[str, Any]:
        """What goes into the trainer's checkpoint."""
        return {"version": _VERSION, "step": self.step, "loader": self.loader.get_state()}

    def start(self, step: int, saved: Any, start_step: int | None, option: str) -> None:
        """Moves the loader to where the trainer starts.

        Args:
          step: How many steps the trainer has taken.
          saved: The `state` in its checkpoint, or None.
          start_step: The step of the data at which the user asks to start, or None.
          option: How users give a `start_step`, for messages.
        """
        # A job that restarts has the same arguments as before, so a saved state wins over
        # `start_step`. Only a trainer that has not trained yet goes by what the user asks.
        asks_for_new_start = step == 0 and start_step is not None
        if saved is not None and not asks_for_new_start:
            loader_state = loader_state_in(saved)
            if saved["step"] != step:
                raise StateError(
                    f"the checkpoint has the model after {step} steps, but the data after "
                    f"{saved['step']}, so rows would be skipped or repeated. Restore another."
                )
            self.loader.set_state(loader_state)
        elif start_step is not None:
            self.loader.seek(start_step)
        elif step > 0:
            raise StateError(
                f"the trainer goes on after {step} steps, but its checkpoint does not say where "
                f"this data was. Set {option} to 0 to read it from its start, or to {step} to skip "
                "as many batches as were trained on."
            )
        self.step = step

    def __next__(self) -> Any:
        if self._before_step is not None:
            self._before_step(self.loader, self.step)
        element = next(self.loader)
        self.step += 1
        return element
