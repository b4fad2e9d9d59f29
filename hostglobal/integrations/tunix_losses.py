"""Our rows and pairs as Tunix's models take them, and the losses of those.

Tunix's own inputs cannot say what ours do. Its fine-tuning loss shifts a row as one document, and
gives the model no segments. Its DPO trainer has one mask for both attention and the loss, and
counts a row of padding as a pair. So `Rows` and `Pairs` each have three parts to take their place:

    convert    checks one example, in the loader
    prepare    lays out one batch, on the devices
    loss       gives Tunix a sum and a count, by which it weighs micro-batches exactly

Tunix is imported only when one of those needs it.
"""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hostglobal.base.errors import ConfigError
from hostglobal.integrations.trainers import has_token_row, token_row

DPO_MODULE = "tunix.sft.dpo.dpo_trainer"

_SIDES = ("chosen", "rejected")


def vocabulary_size(model: Any) -> int | None:
    """How many tokens a model has, if its config says so by either of Tunix's names."""
    config = getattr(model, "config", None)
    size: int | None = getattr(config, "vocab_size", None) or getattr(config, "num_embed", None)
    return size


def _check_tokens(tokens: np.ndarray, vocabulary: int | None) -> None:
    largest = tokens.max(initial=0)
    if vocabulary is not None and largest >= vocabulary:
        raise ConfigError(
            f"the data has the token {largest}, but the model has only {vocabulary} tokens. Use "
            "the model's tokenizer."
        )


def _check_has_no_images(example: Any) -> None:
    if isinstance(example, Mapping) and "images" in example:
        raise ConfigError(
            "the examples have images, which hostglobal cannot give to Tunix. Use text alone."
        )


def _attention_mask(segment_ids: jax.Array) -> jax.Array:
    """For each row, whether token i may see token j: one of its own segment that is not later."""
    same_segment = segment_ids[:, :, None] == segment_ids[:, None, :]
    return jnp.tril(same_segment)


def _columns(tokens: jax.Array) -> jax.Array:
    """Each token's place in its row."""
    return jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)


@dataclasses.dataclass(frozen=True)
class Rows:
    """Packed rows, for `PeftTrainer`. Workers get `convert` by pickle."""

    vocabulary: int | None

    def convert(self, example: Any) -> dict[str, np.ndarray]:
        _check_has_no_images(example)
        if not has_token_row(example):
            raise ConfigError(
                "Tunix's PeftTrainer needs rows with inputs and targets. Add a pack step, or for "
                "preference pairs use its DPOTrainer."
            )

        # Padding may be any number, and an embedding that does not exist would be NaN.
        row = token_row(example)
        for key in ("inputs", "targets"):
            row[key] = np.where(row["segment_ids"] > 0, row[key], np.int32(0))
            _check_tokens(row[key], self.vocabulary)
        return row

    def prepare(self, trainer: Any, batch: Any) -> Any:
        return batch

    def loss(self, model: Any, batch: Mapping[str, jax.Array]) -> Any:
        """The cross-entropy of the targets."""
        # A wrapper, such as LoRA's, is a subclass of the model that hides its signature.
        classes = type(model).__mro__
        calls = [vars(cls)["__call__"] for cls in classes if "__call__" in vars(cls)]

        # Flash attention and recurrent layers do not keep segments apart by the mask.
        segments = {}
        if any("segment_ids" in inspect.signature(call).parameters for call in calls):
            segments["segment_ids"] = batch["segment_ids"]

        # Gemma 2's sliding window takes positions for columns, so a late document would lose sight
        # of itself. Its rotary embedding sees only distances, which are the same between columns.
        positions = batch["positions"]
        if any(cls.__module__ == "tunix.models.gemma.model" for cls in classes):
            positions = _columns(positions)

        attention_mask = _attention_mask(batch["segment_ids"])
        logits, _ = model(batch["inputs"], positions, None, attention_mask, **segments)
        logits = logits.astype(jnp.float32)
        of_targets = jnp.take_along_axis(logits, batch["targets"][..., None], axis=-1)[..., 0]
        losses = jax.nn.logsumexp(logits, axis=-1) - of_targets

        utils = importlib.import_module("tunix.sft.utils")
        total = jnp.sum(losses, where=batch["loss_mask"])
        count = jnp.sum(batch["loss_mask"], dtype=jnp.float32)
        return utils.LossOutput(primary_loss=utils.WeightedMetric(total, count), aux_metrics={})


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Preference pairs, for `DPOTrainer`. Workers get `convert` by pickle."""

    vocabulary: int | None

    def convert(self, example: Any) -> dict[str, Any]:
        _check_has_no_images(example)
        pair = {}
        for name in _SIDES:
            side = example.get(name) if isinstance(example, Mapping) else None
            _check_has_no_images(side)
            if not isinstance(side, Mapping) or not {"tokens", "loss_mask"} <= side.keys():
                raise ConfigError(
                    f"Tunix's DPOTrainer needs pairs, but an example has no {name} with tokens and "
                    "a loss_mask. Add a preferences step."
                )
            tokens = np.asarray(side["tokens"], np.int32)
            loss_mask = np.asarray(side["loss_mask"], bool)
            _check_tokens(tokens, self.vocabulary)

            # Padding is told by this length, and never by its value. Nothing after the last target
            # bears on the loss.
            length = np.int32(len(np.trim_zeros(loss_mask, "b")))
            pair[name] = {"tokens": tokens, "loss_mask": loss_mask, "length": length}
        return pair

    def prepare(self, trainer: Any, batch: Any) -> Any:
        """What Tunix's loss takes, with the log-probabilities of the reference model."""
        example = _example_of_pairs(batch)
        if trainer.ref_model is None:
            return example
        chosen, rejected, _ = importlib.import_module(DPO_MODULE).compute_logps(
            trainer.ref_model,
            example.input_ids,
            example.positions,
            example.attention_mask,
            example.logits_to_keep,
            example.completion_mask,
        )
        return example.replace(ref_chosen_logps=chosen, ref_rejected_logps=rejected)

    def loss(self, model: Any, batch: Mapping[str, Any]) -> Any:
        """Tunix's own loss and metrics, less what the rows of padding add to them."""
        settings = dict(batch)  # the trainer has put its own, such as beta, beside the example
        train_example = settings.pop("train_example")
        dpo_loss = functools.partial(importlib.import_module(DPO_MODULE).dpo_loss_fn, **settings)
        output = dpo_loss(model, train_example)

        # A row of padding has no targets, so it adds the same to each sum, whatever the model.
        empty_side = {
            "tokens": np.zeros((1, 2), np.int32),
            "loss_mask": np.zeros((1, 2), bool),
            "length": np.zeros(1, np.int32),
        }
        empty_pair = _example_of_pairs(dict.fromkeys(_SIDES, empty_side))
        of_one_empty_pair = dpo_loss(jax.tree_util.Partial(_model_of_one_token), empty_pair)

        has_tokens = train_example.full_mask[:, 0].reshape(len(_SIDES), -1)
        empty_pairs = jnp.sum(~has_tokens.any(axis=0))
        return jax.tree.map(lambda x, each: x - empty_pairs * each, output, of_one_empty_pair)


def _model_of_one_token(tokens: jax.Array, **_: Any) -> tuple[jax.Array, None]:
    return jnp.zeros((*tokens.shape, 1)), None


@jax.jit
def _example_of_pairs(batch: Any) -> Any:
    """Tunix's `TrainExample`: the chosen sides, and below them the rejected ones.

    A row is the prompt and the answer, with padding only after them. To Tunix, all of it but the
    first token is the completion, whose mask picks out the targets.
    """
    sides = [batch[name] for name in _SIDES]
    width = max(side["tokens"].shape[1] for side in sides)

    def of_both_sides(key: str) -> jax.Array:
        widened = [jnp.pad(side[key], ((0, 0), (0, width - side[key].shape[1]))) for side in sides]
        return jnp.concatenate(widened)

    tokens = of_both_sides("tokens")
    lengths = jnp.concatenate([side["length"] for side in sides])
    is_real = _columns(tokens) < lengths[:, None]
    is_target = of_both_sides("loss_mask") & is_real
    return importlib.import_module(DPO_MODULE).TrainExample(
        input_ids=jnp.where(is_real, tokens, 0),
        positions=_columns(tokens),
        attention_mask=_attention_mask(is_real),
        ref_chosen_logps=None,
        ref_rejected_logps=None,
        completion_mask=is_target[:, 1:],
        logits_to_keep=width - 1,
        full_mask=is_real,
    )
