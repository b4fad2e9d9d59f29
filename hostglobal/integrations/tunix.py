"""Runs Tunix's `PeftTrainer` or `DPOTrainer` on the data that a hostglobal YAML file describes.

`train` changes three things in the trainer, and then calls its own loop:

    its data hooks     become a `_Feed`. With hooks, Tunix does not read up to a restored step
    its loss           becomes one of tunix_losses.py, and so does its layout of a batch
    its saves          each get our state, in the checkpoint's custom metadata

One batch of ours is one update of the model. Tunix gets it as so many micro-batches as it
accumulates, so a saved state is never within an accumulation.
"""

import collections
import contextlib
import functools
import operator
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from hostglobal.arrays.mesh import stated_mesh
from hostglobal.base.errors import ConfigError, PartitionError, StateError
from hostglobal.config.config import Config, load_config, section_of
from hostglobal.integrations import trainers
from hostglobal.integrations.tunix_losses import DPO_MODULE, Pairs, Rows, vocabulary_size
from hostglobal.loader.loader import Loader, steps_left
from hostglobal.loader.order.budget import Budget

__all__ = ["train"]

_TESTED = "google-tunix 0.1.8"
_PEFT_MODULE = "tunix.sft.peft_trainer"

# What we use of a trainer, and that not every version has.
_MEMBERS = ("_restored_custom_metadata", "_prepare_inputs", "grad_accumulator", "data_hooks")

# The trainer's functions that we replace or rely on, so that they must be Tunix's own.
_FUNCTIONS = ("loss_fn", "eval_loss_fn", "gen_model_input_fn", "_prepare_inputs")

# Settings of Tunix's own input, and what the file says in their place.
_PACK = "pack the rows in the data's file"
_FILTER = "filter the pairs by length in the data's file, and pad them"
_SETTINGS_OF_ITS_INPUT = {
    "max_seq_tokens_per_device": _PACK,
    "max_segments_per_packed_row": _PACK,
    "max_prompt_length": _FILTER,
    "max_response_length": _FILTER,
}


def train(
    trainer: Any,
    data: str | os.PathLike[str] | Config,
    *,
    start_step: int | None = None,
    before_step: trainers.BeforeStep | None = None,
) -> None:
    """Trains on a file's `train` loader, and evaluates on its `eval` loader if it has one.

    Call it on every host, under the trainer's mesh, in place of `trainer.train`.

    Args:
      trainer: Tunix's `PeftTrainer` for packed rows, or its `DPOTrainer` for preference pairs.
      data: The YAML file, or what `hg.load_config` made of it.
      start_step: The step of the data to start at, unless a checkpoint says where it was.
      before_step: A function `(loader, step)` that every host calls before each step, with the
        number of steps so far. It may call the loader's `set_weights`, `skip` and `exclude`.

    Raises:
      ConfigError: The trainer and the file do not go together.
      StateError: The trainer's checkpoint is of other data, or does not say where the data was.
    """
    _check_trainer(trainer)
    if not isinstance(data, Config):
        data = load_config(data)
    is_dpo = trainer.loss_fn.__module__ == DPO_MODULE
    vocabulary = vocabulary_size(trainer.model)
    kind = Pairs(vocabulary) if is_dpo else Rows(vocabulary)
    sharding = _sharding_for(trainer.config, kind)
    accumulation = trainer.config.gradient_accumulation_steps or 1

    with contextlib.ExitStack() as stack:
        # After an error, Tunix does not wait for a checkpoint that is being written. Python's exit
        # would stop Orbax's threads, and lose it.
        stack.callback(trainer.checkpoint_manager.wait)

        def open_batches(name: str, parts: int) -> _MicroBatches:
            loader = stack.enter_context(_open_loader(data, name, kind, sharding, parts))
            return _MicroBatches(loader, parts, sharding)

        training = open_batches("train", accumulation)
        stream = trainers.InStep(training.loader, before_step)
        _start(stream, trainer, start_step)

        evaluation = None
        if "eval" in section_of(data).loaders:
            # Batches of the size of a whole update may not fit, if Tunix has to accumulate those.
            sizes = [trainers.loader_config(data, name).batch_size for name in ("train", "eval")]
            evaluation = open_batches("eval", accumulation if sizes[0] == sizes[1] else 1)
            if steps_left(evaluation.loader) is None:
                raise ConfigError(
                    "the loader eval never ends, so an evaluation would not. Give it epochs: 1."
                )

        # The trainer is changed only now, so that a call that was refused can be made again.
        feed = _Feed(stream, training, evaluation)
        trainer.with_data_hooks(feed)
        trainer.with_loss_fn(kind.loss)
        its_inputs = trainer.gen_model_input_fn
        trainer.with_gen_model_input_fn(lambda batch: {"batch": its_inputs(batch)})
        trainer._prepare_inputs = functools.partial(kind.prepare, trainer)
        manager = trainer.checkpoint_manager
        manager.save = functools.partial(feed.save, manager.save)

        # With hooks, Tunix reads neither dataset. It only evaluates if the second is not empty.
        trainer.train([], None if evaluation is None else ["eval"])


def _check_trainer(trainer: Any) -> None:
    """Refuses a trainer that has anything of its own for which our data would not be right."""
    for member in _MEMBERS:
        if not hasattr(trainer, member):
            raise ConfigError(
                f"the trainer, a {type(trainer).__name__}, has no {member}. Pass a PeftTrainer or "
                f"a DPOTrainer. hostglobal has been run with those of {_TESTED}."
            )
    if isinstance(trainer.data_hooks, _Feed):
        raise ConfigError(
            "this trainer has been run already. Make a new one, which goes on from its checkpoint."
        )
    if trainer.data_hooks is not None:
        raise ConfigError("the trainer has data_hooks, but the file gives its data. Remove them.")
    if trainer.is_managed_externally:
        raise ConfigError("the trainer has is_managed_externally, as in RL. Set that to False.")

    for name in _FUNCTIONS:
        module = getattr(getattr(trainer, name), "__module__", None)
        if module not in (_PEFT_MODULE, DPO_MODULE):
            raise ConfigError(
                f"the trainer has its own {name}, but hostglobal lays out the batches and weighs "
                "the loss. Leave that as a PeftTrainer or a DPOTrainer has it. To change the "
                "examples, give the data's file a transform."
            )

    for name, advice in _SETTINGS_OF_ITS_INPUT.items():
        value = getattr(trainer.config, name, None)
        if value:
            raise ConfigError(
                f"Tunix has {name}={value}, which is for its own input. Leave it out, and {advice}."
            )


def _open_loader(
    data: Config, name: str, kind: Rows | Pairs, sharding: NamedSharding, parts: int
) -> Loader:
    """Opens one of the file's loaders, whose batches are stacks of so many micro-batches."""
    _check_loader(trainers.loader_config(data, name), name, kind, parts)
    try:
        return trainers.open_loader(
            data,
            name,
            sharding=sharding,
            batch_size=None,
            convert=kind.convert,
            is_training=name == "train",
            microbatches=parts if parts > 1 else None,
        )
    except PartitionError as error:
        if parts > 1:
            error.add_note(
                f"The file's batch_size is that of a whole update, and is cut into Tunix's "
                f"gradient_accumulation_steps={parts}."
            )
        raise


def _check_loader(in_file: Config, name: str, kind: Rows | Pairs, parts: int) -> None:
    """Refuses settings of a loader that do not go with the trainer."""
    written = section_of(in_file).settings.pad or []
    pads = written if isinstance(written, list) else [written]
    if any(pad.side == "left" for pad in pads):
        raise ConfigError(f"{name} has a pad with side: left. For Tunix, write side: right.")
    if isinstance(kind, Pairs) and not pads:
        raise ConfigError(
            f"Tunix's DPOTrainer needs padded pairs, but {name} has no pad. Write pad: {{values: "
            "{chosen: {tokens: 0, loss_mask: false}, rejected: {tokens: 0, loss_mask: false}}, "
            "lengths: [1024]}, with the lengths that you want."
        )
    if isinstance(in_file.batch_size, Budget) and parts > 1:
        raise ConfigError(
            f"{name} has a budget, whose batches cannot be cut into Tunix's "
            f"gradient_accumulation_steps={parts}. Give batch_size a number, or do not accumulate."
        )


def _sharding_for(config: Any, kind: Rows | Pairs) -> NamedSharding:
    """How Tunix wants a micro-batch split among the devices."""
    axes = config.data_sharding_axis
    mesh = stated_mesh(None)
    for axis in jax.tree.leaves(tuple(axes)):
        if axis not in mesh.axis_names:
            raise ConfigError(
                f"Tunix has data_sharding_axis={axes}, but the mesh has the axes "
                f"{mesh.axis_names}. Name the axes over which the rows are split."
            )
    if isinstance(kind, Pairs):
        axes = axes[:1]  # a side's length has only the dimension of the rows
    return NamedSharding(mesh, PartitionSpec(*axes))


def _start(stream: trainers.InStep, trainer: Any, start_step: int | None) -> None:
    """Moves the data to the step that the trainer restored when it was made."""
    step = trainer.train_steps
    metadata = trainer._restored_custom_metadata or {}
    saved = metadata.get(trainers.METADATA_KEY)
    stream.start(step, saved, start_step, option="start_step")

    # A restored run may have had other batch sizes, and then its steps cannot be counted ahead.
    max_steps = trainer.config.max_steps
    if saved is None and max_steps is not None:
        remaining = steps_left(stream.loader)
        if remaining is not None and step + remaining < max_steps:
            raise _too_little_data(step + remaining, max_steps)


def _too_little_data(steps: int, max_steps: int) -> ConfigError:
    return ConfigError(
        f"the training data ends after {steps} steps, but Tunix has max_steps={max_steps}. Lower "
        "that, set it to None to train until the data ends, or write epochs: null in the file."
    )


class _MicroBatches:
    """Hands out a loader's batches, each in so many `parts`."""

    def __init__(self, loader: Loader, parts: int, sharding: NamedSharding) -> None:
        self.loader = loader
        self.waiting = collections.deque[Any]()  # what is left of the latest batch
        self._parts = parts
        self._unstack = jax.jit(_unstack, static_argnums=1, out_shardings=sharding)

    def add(self, element: Any) -> None:
        # The losses need no mask of the valid rows, since rows of padding have no targets.
        batch, _ = element
        self.waiting.extend([batch] if self._parts == 1 else self._unstack(batch, self._parts))


def _unstack(batch: Any, parts: int) -> list[Any]:
    return [jax.tree.map(operator.itemgetter(part), batch) for part in range(parts)]


class _Feed:
    """Tunix's `DataHooks`. It also knows where the data was after the steps that were trained."""

    def __init__(
        self, stream: trainers.InStep, training: _MicroBatches, evaluation: _MicroBatches | None
    ) -> None:
        self._stream = stream
        self._training = training
        self._evaluation = evaluation

        # The states after the last two batches. While Tunix is at work on the later one, its model
        # is still that of the earlier one, and a hook or a handler of signals may save it.
        self._states = collections.deque([stream.state()], maxlen=2)

    def load_next_train_batch(self, trainer: Any) -> Any:
        if not self._training.waiting:
            # Tunix asks for one more batch before it sees that it has finished.
            max_steps = trainer.config.max_steps
            if max_steps is not None and trainer.train_steps >= max_steps:
                return None

            element = next(self._stream, None)
            if element is None and max_steps is not None:
                raise _too_little_data(trainer.train_steps, max_steps)
            if element is None:
                return None
            self._states.append(self._stream.state())
            self._training.add(element)
        return self._training.waiting.popleft()

    def load_next_eval_batch(self, trainer: Any) -> Any:
        evaluation = self._evaluation
        assert evaluation is not None  # or Tunix was not told to evaluate
        if not evaluation.waiting:
            element = next(evaluation.loader, None)
            if element is None:
                evaluation.loader.reset()  # for the next evaluation
                return None
            evaluation.add(element)
        return evaluation.waiting.popleft()

    def save(
        self,
        save: Callable[..., bool],
        step: int,
        *args: Any,
        custom_metadata: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> bool:
        """Calls the checkpoint manager's `save`, with our state among the metadata.

        Tunix's hook for metadata would not do, since it is not asked for a run's last checkpoint.
        """
        states = {state["step"]: state for state in self._states}
        if step not in states:
            raise StateError(
                f"a checkpoint is to be saved as step {step}, but the data is at step "
                f"{self._stream.step}. Save it as trainer.train_steps."
            )
        metadata = {**(custom_metadata or {}), trainers.METADATA_KEY: states[step]}
        return save(step, *args, custom_metadata=metadata, **options)
