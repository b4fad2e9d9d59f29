"""An `Input` for AXLearn's trainer and evaluators, from a hostglobal YAML file.

AXLearn calls `Input.dataset` for an iterator, which it saves and restores with the model, and then
`Input.batches` to read it. Our iterator, `InputIterator`, only carries the state to and from
checkpoints: the batches come from the input's loader.

In a checkpoint, the input's state is one replicated array: see state_arrays.py. AXLearn would
save any other kind of iterator once for each host, and so could restore it on no more hosts than
that.
"""

import functools
import importlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from hostglobal.arrays.lift import host_to_global_array
from hostglobal.arrays.lower import global_to_host_array
from hostglobal.arrays.mesh import stated_mesh
from hostglobal.base import arguments
from hostglobal.base.errors import ConfigError
from hostglobal.config.config import Config as DataConfig
from hostglobal.config.config import load_config, section_of
from hostglobal.integrations import axlearn_labels, state_arrays, trainers
from hostglobal.loader.loader import Loader, steps_left

if TYPE_CHECKING:
    configs: Any
    input_base: Any
    input_dispatch: Any
else:
    configs = importlib.import_module("axlearn.common.config")
    input_base = importlib.import_module("axlearn.common.input_base")
    input_dispatch = importlib.import_module("axlearn.common.input_dispatch")

__all__ = ["Input"]


def to_axlearn(example: Any) -> Any:
    """Gives a row of tokens the keys of AXLearn's language models. Other examples pass as is."""
    if not trainers.has_token_row(example):
        return example
    row = trainers.token_row(example)
    return {
        "input_ids": row["inputs"],
        "input_segment_ids": row["segment_ids"],
        "input_positions": row["positions"],
        "target_labels": np.where(row["loss_mask"], row["targets"], np.int32(-1)),
    }


class Input(input_base.Input):  # type: ignore[misc]
    """Gives AXLearn the batches of one loader, and puts its state into the trainer's checkpoints.

    Example:
      cfg.input = Input.default_config().set(path="data.yaml", loader="train")
    """

    @configs.config_class
    class Config(input_base.Input.Config):  # type: ignore[misc]
        """Attributes:
        path: The YAML file.
        loader: The name of one of its `loaders`; by default `train`, or for an evaler `eval`.
        overrides: As for `hg.load_config`.
        start_step: The step of the data to start at, unless a checkpoint says where it was.
        before_step: A function `(loader, step)` that every host calls before each step, with the
          number of steps so far. It may call the loader's `set_weights`, `skip` and `exclude`.
        state_bytes: The room for the loader's state in a checkpoint. A run cannot change it.
        is_training: The trainer and the evalers set it.
        """

        path: str = configs.REQUIRED
        loader: str | None = None
        overrides: Sequence[str] = ()
        start_step: int | None = None
        before_step: trainers.BeforeStep | None = None
        state_bytes: int = state_arrays.DEFAULT_BYTES
        is_training: bool = False

    def __init__(self, cfg: Any, *, parent: Any) -> None:
        super().__init__(cfg, parent=parent)
        self._mesh = stated_mesh(None)
        data = load_config(cfg.path, overrides=cfg.overrides)
        default_name = "train" if cfg.is_training else "eval"
        name = cfg.loader or default_name
        self._loader = self._open_loader(data, name)
        self._stream = trainers.InStep(self._loader, cfg.before_step)
        self._state_bytes = arguments.whole_number("state_bytes", cfg.state_bytes, least=1)

        # The parent is a trainer or an evaler. Only a trainer's input is saved and restored.
        self._trainer = parent if hasattr(parent, "restore_checkpoint") else None
        self._in_file = trainers.loader_config(data, name)
        self._pad_token = None
        if self._trainer is not None:
            parent._config.save_input_iterator = True  # or each resumed run would start over
            # Only a wave shows a `Rolling`'s tokenizer, and a restore may never need the first.
            if not trainers.has_waves(self._loader):
                self._pad_token = self._pad_token_of(parent, self._in_file)
        elif not cfg.is_training and steps_left(self._loader) is None:
            raise ConfigError(f"{cfg.path} never ends, so an evaluation would not. Set epochs: 1.")

    def _open_loader(self, data: DataConfig, name: str) -> Loader:
        """Opens the loader, which pads only if its rows of padding can be marked for AXLearn."""
        in_file = trainers.loader_config(data, name)
        is_training = self.config.is_training
        batch_size = self._dispatched_batch_size()
        if is_training and batch_size is not None:
            trainers.check_same_batch_size(in_file.batch_size, batch_size, "input_dispatcher")
        open_loader = functools.partial(
            trainers.open_loader,
            data,
            name,
            sharding=NamedSharding(self._mesh, self.partition_spec),
            batch_size=batch_size,
            convert=to_axlearn,
            is_training=is_training,
        )

        loader = open_loader()
        settings = section_of(in_file).settings
        asks_for_padding = settings.remainder == "pad" or settings.skip_bad
        may_pad = asks_for_padding or not is_training
        if not may_pad or axlearn_labels.has_labels(loader.element_spec[0]):
            return loader

        # Unmarked padding would count as data. An evaluation pads only by our own choice, so it
        # can do as the file says instead.
        loader.close()
        if asks_for_padding:
            raise ConfigError(
                f"{name} may have rows of padding, and has none of {axlearn_labels.LABELS} in "
                "which to mark them. Name the labels so, or use remainder: drop and no skip_bad."
            )
        return open_loader(remainder=settings.remainder)

    def _dispatched_batch_size(self) -> int | None:
        """The global batch size of AXLearn's dispatcher, if the input has one."""
        dispatcher = self.config.input_dispatcher
        if dispatcher is None:
            return None
        if not isinstance(self.input_dispatcher, input_dispatch.SpmdInputDispatcher):
            raise ConfigError(
                f"input_dispatcher is a {type(self.input_dispatcher).__name__}, which would "
                "move rows between hosts. Use SpmdInputDispatcher, or none."
            )
        return int(dispatcher.global_logical_batch_size)

    def _pad_token_of(self, trainer: Any, in_file: DataConfig) -> axlearn_labels.PadToken | None:
        """The check for the pad token of the trainer's model, if it is a model that has one."""
        decoder = getattr(trainer.config.model, "decoder", None)
        token = getattr(decoder, "pad_token_id", None)
        if token is None or token < 0:
            return None
        # A transform may renumber the tokens, and then the tokenizer says nothing about them.
        has_transform = section_of(in_file).settings.transform is not None
        tokenizers = [] if has_transform else trainers.tokenizers_of(self._loader)
        return axlearn_labels.PadToken(token, tokenizers)

    @property
    def partition_spec(self) -> PartitionSpec:
        spec: PartitionSpec = self._partition_spec
        return spec

    def dataset(self) -> "InputIterator":
        return InputIterator(self)

    def batches(self, it: "InputIterator") -> Iterator[Any]:
        """Yields this host's rows of each batch, since AXLearn lifts them itself."""
        if self._trainer is None:  # each evaluation starts over
            self._loader.reset()
        else:
            saved_state = None
            if it.saved is not None:
                saved_state = state_arrays.state_in(it.saved.addressable_data(0))
            step = self._trainer.step or 0  # None until the trainer has begun
            self._stream.start(step, saved_state, self.config.start_step, option="start_step")
            it.saved = None  # from here on, a checkpoint gets the present state
            if self._pad_token is None:
                self._pad_token = self._pad_token_of(self._trainer, self._in_file)

        excluded_count = 0
        while True:
            element = next(self._stream, None)
            if element is None:
                return
            # So a batch goes to the devices, back to the host, and to the devices again.
            batch, valid = global_to_host_array(element)
            if trainers.excluded_count(self._loader) != excluded_count:
                excluded_count = trainers.excluded_count(self._loader)
                self._check_exclusions(batch)
            batch = axlearn_labels.with_padding_marked(batch, valid)
            if self._pad_token is not None:
                self._pad_token.check(element, batch)
            yield batch

    def _check_exclusions(self, batch: Any) -> None:
        """Refuses exclusions that AXLearn would not heed, or could not save."""
        if not axlearn_labels.has_labels(batch):
            raise ConfigError(
                "an excluded record becomes a row of padding, and the examples have none of "
                f"{axlearn_labels.LABELS} in which to mark it. Name the labels so."
            )
        # The next checkpoint would raise too, but only after the steps up to it had been spent.
        state_arrays.as_array(self._stream.state(), self._state_bytes)

    def element_spec(self) -> Any:
        """The shapes and dtypes of what `batches` yields.

        If AXLearn asks for them before a restore, a `Rolling` builds its first wave to tell, even
        though the run goes on in a later one.
        """
        batch_spec, _ = self._loader.element_spec
        return jax.tree.map(_host_spec, batch_spec)

    def _state_array(self) -> Any:
        """The present state, as a replicated array."""
        state_bytes = state_arrays.as_array(self._stream.state(), self._state_bytes)
        return host_to_global_array(state_bytes, partition="replicated", mesh=self._mesh)


def _host_spec(spec: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """The shape and dtype of this host's part of a global array."""
    shard_shape = spec.sharding.shard_shape(spec.shape)
    device_indices = spec.sharding.addressable_devices_indices_map(spec.shape).values()
    host_shape = []
    for dimension, shard_size in enumerate(shard_shape):
        # Devices that are replicas have the same shard, which counts once.
        shard_starts = {index[dimension].start for index in device_indices}
        host_shape.append(shard_size * len(shard_starts))
    return jax.ShapeDtypeStruct(tuple(host_shape), spec.dtype)


@jax.tree_util.register_pytree_with_keys_class
class InputIterator:
    """What AXLearn takes for an iterator. To its checkpointers, it is a tree with one array.

    A save flattens it, which takes the input's present state. A restore unflattens a new one around
    the array from the checkpoint, which is kept in `saved` until `Input.batches` starts from it.
    """

    def __init__(self, owner: Input, saved: Any = None) -> None:
        self._owner = owner
        self.saved = saved

    def __iter__(self) -> "InputIterator":
        return self

    def __next__(self) -> Any:
        raise ConfigError("read this input by its batches method, or by iterating over the input.")

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Input]:
        leaf = self.saved
        if leaf is None:
            leaf = self._owner._state_array()
        return [(jax.tree_util.DictKey("hostglobal"), leaf)], self._owner

    @classmethod
    def tree_unflatten(cls, owner: Input, leaves: Sequence[Any]) -> "InputIterator":
        return cls(owner, *leaves)
