"""What AXLearn's losses make of labels: they leave out a negative one, and the model's pad token.

The first is how rows of padding are kept out of a loss: `with_padding_marked`. The second is a trap
for data that uses that token, which `PadToken` looks for. Nothing here imports AXLearn, so this can
be tested without it.
"""

import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hostglobal.base.errors import ConfigError

logger = logging.getLogger("hostglobal")

LABELS = ("target_labels", "label")

_OPENING_STEPS = 16
_MARKER = re.compile(r"<.+>|\[.+\]")  # such as <unk>, which not every tokenizer lists as special
_FIX = "Set model.decoder.pad_token_id to a token that the data does not use, or to -1."


def has_labels(batch: Any) -> bool:
    """Whether a batch has a leaf in which rows of padding can be marked."""
    return isinstance(batch, Mapping) and any(key in batch for key in LABELS)


def with_padding_marked(batch: Any, valid: np.ndarray) -> Any:
    """This host's batch, with -1 for every label in a row of padding."""
    if valid.all():
        return batch
    marked = dict(batch)
    for key in LABELS:
        if key in batch:
            # Transposed, the rows are the last dimension, which is the one that `valid` meets.
            marked[key] = np.where(valid, batch[key].T.astype(np.int32), -1).T
    return marked


class PadToken:
    """Refuses data in which the model's pad token is a target, since it would never be learned.

    A tokenizer shows at once whether the token is ordinary text. A special token, such as the end
    of a document, and tokens with no known tokenizer, are looked for in the opening steps.
    """

    def __init__(self, token: int, tokenizers: Iterable[Any]) -> None:
        self._token = token
        self._steps = 0
        self._has_warned = False
        for tokenizer in tokenizers:
            text = tokenizer.vocabulary.get(token)
            if text is None:
                continue
            is_special = text in tokenizer.added or _MARKER.fullmatch(text) is not None
            if not is_special:
                raise ConfigError(
                    f"the token {token} is the ordinary text {text!r} to the data's tokenizer, but "
                    f"AXLearn's model takes it for padding, and would never learn it. {_FIX}"
                )

    def check(self, step: tuple[Any, Any], host_batch: Any) -> None:
        """Looks at one step's targets. Call it on every host.

        Args:
          step: The global batch, and which of its rows are valid.
          host_batch: This host's part of it, with its padding marked.
        """
        if not isinstance(host_batch, Mapping) or "target_labels" not in host_batch:
            return
        self._steps += 1

        # The global array gives every host the same answer, so that all raise together.
        if self._steps <= _OPENING_STEPS:
            batch, valid = step
            is_pad_token = batch["target_labels"] == self._token
            if (is_pad_token.T & valid).any():
                raise ConfigError(
                    f"the token {self._token} is a target in the data, but AXLearn's model takes "
                    f"it for padding, and would never learn it. {_FIX}"
                )
            return

        # A token that is too rare for those steps is not worth ending a run that is under way.
        if not self._has_warned and (host_batch["target_labels"] == self._token).any():
            self._has_warned = True
            logger.warning(
                "The token %d is a rare target in the data. AXLearn's model takes it for padding, "
                "and leaves it out of the loss. %s",
                self._token,
                _FIX,
            )
