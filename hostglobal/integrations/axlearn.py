"""An `Input` for AXLearn's trainer and evaluators, from a hostglobal YAML file.

In a checkpoint, the input's state is one replicated array: the text of a checkpoint file, padded
with spaces. AXLearn would save any other kind of iterator once for each host, and so could restore
it on no more hosts than that.
"""

import importlib
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from hostglobal.arrays.lift import host_to_global_array
from hostglobal.arrays.lower import global_to_host_array
from hostglobal.config.objects import load_config
from hostglobal.errors import ConfigError
from hostglobal.integrations import trainers
from hostglobal.loading.loader import steps_left
from hostglobal.mesh import resolve_mesh

if TYPE_CHECKING:
    configs: Any
    input_base: Any
    input_dispatch: Any
else:
    configs, input_base, input_dispatch = (
        importlib.import_module(f"axlearn.common.{name}")
        for name in ("config", "input_base", "input_dispatch")
    )

__all__ = ["Input"]

logger = logging.getLogger("hostglobal")

_LABELS = ("target_labels", "label")  # AXLearn's losses leave out those that are negative


def to_axlearn(example: Any) -> Any:
    """A row of tokens gets the keys of AXLearn's language models. Any other example is as it is."""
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
        is_training: The trainer and the evalers set it.
        """

        path: str = configs.REQUIRED
        loader: str | None = None
        overrides: Sequence[str] = ()
        start_step: int | None = None
        is_training: bool = False

    def __init__(self, cfg: Any, *, parent: Any) -> None:
        super().__init__(cfg, parent=parent)
        self._mesh, batch_size = resolve_mesh(None, "full"), None
        if cfg.input_dispatcher is not None:
            if not isinstance(self.input_dispatcher, input_dispatch.SpmdInputDispatcher):
                raise ConfigError(
                    f"input_dispatcher is a {type(self.input_dispatcher).__name__}, which would "
                    "move rows between hosts. Use SpmdInputDispatcher, or none."
                )
            batch_size = cfg.input_dispatcher.global_logical_batch_size
        self._loader = trainers.open_loader(
            load_config(cfg.path, overrides=cfg.overrides),
            cfg.loader or ("train" if cfg.is_training else "eval"),
            sharding=NamedSharding(self._mesh, self.partition_spec),
            batch_size=batch_size,
            convert=to_axlearn,
            is_training=cfg.is_training,
        )
        self._stream = trainers.InStep(self._loader)
        self._trainer = parent if hasattr(parent, "restore_checkpoint") else None
        self._pad_id = None
        if self._trainer is not None:
            parent._config.save_input_iterator = True  # or each resumed run would start over
            decoder = getattr(parent.config.model, "decoder", None)
            self._pad_id = getattr(decoder, "pad_token_id", None)
        elif not cfg.is_training and steps_left(self._loader) is None:
            raise ConfigError(f"{cfg.path} never ends, so an evaluation would not. Set epochs: 1.")

    @property
    def partition_spec(self) -> PartitionSpec:
        spec: PartitionSpec = self._partition_spec
        return spec

    def dataset(self) -> "Place":
        return Place(self)

    def batches(self, it: "Place") -> Iterator[Any]:
        """This host's rows of each batch, since AXLearn lifts them itself."""
        if self._trainer is None:
            self._loader.reset()
        else:
            saved = None if it.saved is None else trainers.state_in(it.saved.addressable_data(0))
            self._stream.start(self._trainer.step or 0, saved, self.config.start_step, "start_step")
            it.saved = None  # from here on, a checkpoint gets the present state
        while (element := next(self._stream, None)) is not None:
            yield self._labelled(*global_to_host_array(element))

    def _labelled(self, batch: Any, valid: np.ndarray) -> Any:
        if self._pad_id is not None and np.any(batch.get("target_labels") == self._pad_id):
            logger.warning(
                "The token %d is a target in the data, but AXLearn's model takes it for padding, "
                "and will never learn it. Set model.decoder.pad_token_id to an unused token.",
                self._pad_id,
            )
            self._pad_id = None
        if valid.all():
            return batch
        if not (keys := [key for key in _LABELS if key in batch]):
            raise ConfigError(
                f"a batch has rows of padding, and none of {_LABELS} in which to mark them. Name "
                "the labels so, or set remainder: drop."
            )
        return batch | {key: np.where(valid, batch[key].T.astype(np.int32), -1).T for key in keys}

    def element_spec(self) -> Any:
        def local(spec: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            held = spec.sharding.addressable_devices_indices_map(spec.shape).values()
            blocks = [len({x.start for x in each}) for each in zip(*held)]
            shape = np.multiply(spec.sharding.shard_shape(spec.shape), blocks)
            return jax.ShapeDtypeStruct(tuple(shape.tolist()), spec.dtype)

        return jax.tree.map(local, self._loader.element_spec[0])


@jax.tree_util.register_pytree_with_keys_class
class Place:
    """What AXLearn takes for an iterator. To its checkpointers, it is a tree with one array."""

    def __init__(self, owner: Input, saved: Any = None) -> None:
        self._owner, self.saved = owner, saved

    def __iter__(self) -> "Place":
        return self

    def __next__(self) -> Any:
        raise ConfigError("read this input by its batches method, or by iterating over the input.")

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Input]:
        saved, owner = self.saved, self._owner
        if saved is None:
            text = trainers.as_array(owner._stream.state())
            saved = host_to_global_array(text, partition="replicated", mesh=owner._mesh)
        return [(jax.tree_util.DictKey("hostglobal"), saved)], owner

    @classmethod
    def tree_unflatten(cls, owner: Input, leaves: Sequence[Any]) -> "Place":
        return cls(owner, *leaves)
