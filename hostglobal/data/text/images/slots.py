"""`ImageSlots`: what a model's processor puts into a conversation for each image.

The class holds and checks what the user said. `Expander` applies that for one tokenizer, and gives
the key under which the results are cached.
"""

import dataclasses
import itertools
import logging
import numbers
import re
from collections.abc import Callable
from typing import Any

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import ConfigError, printable, suggest, summarise
from hostglobal.data.text.findings import UnusableRecordError
from hostglobal.data.text.tokenizer import Tokenizer
from hostglobal.data.views import function_keys

logger = logging.getLogger("hostglobal")

IMAGES = "images"  # the key that an example gains

_VERSION = 2  # of the rules that give an image's tokens, and of the table in stored.py
_MOST_COPIES = 1 << 20
_SAMPLED_SIDES = (1, 17, 64, 224, 333, 512, 768, 1080, 1920, 4032)

_LIKE_A_TOKEN = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")
# The processor of Idefics3 and SmolVLM writes these whether or not a model has tokens for them.
_MAY_BE_TEXT = re.compile(r"<row_\d+_col_\d+>|<global-img>")
_MOST_REMEMBERED = 256  # texts that have been checked


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageSlots:
    """How the images in a conversation become tokens, for `hg.sources.chats` and `preferences`.

    The chat template writes `token` for each image. That is then replaced, as the model's own
    processor replaces it.

    Args:
      token: What the template writes for an image, such as `"<image>"`.
      expand: What replaces it: a number of copies of `token`, a text, or a function from an image's
        height and width to either. If the function raises `ValueError`, the record is bad.
      column: The key of a record's images, in the order of their parts. A part may instead have
        its own image.
      version: With a function, tokens are cached only if there is one. Change it to count the
        images again, after you replace or add image files.
      marker: Text that stands for an image within a message, such as LLaMA-Factory's `"<image>"`.
        Each becomes an image part.

    Raises:
      ConfigError: An argument is invalid.

    Example:
      >>> slots = hg.ImageSlots(token="<image>", expand=576)
    """

    token: str
    expand: int | str | Callable[[int, int], int | str]
    column: str = IMAGES
    version: str | int | None = None
    marker: str | None = None

    def __post_init__(self) -> None:
        texts = {"token": self.token, "column": self.column}
        if self.marker is not None:
            texts["marker"] = self.marker
        for name, text in texts.items():
            if not isinstance(text, str) or not text.strip():
                raise ConfigError(f"{name} must be text that is not blank, but is {text!r:.80}.")

        if not callable(self.expand) and not _is_an_expansion(self.expand):
            raise ConfigError(
                f"expand must be a number of copies from 1 to {_MOST_COPIES:,}, a text, or a "
                f"function of an image's height and width, but is {self.expand!r:.80}."
            )
        if not isinstance(self.version, str | int | float | None):
            raise ConfigError(f"version must be a number or text, but is {self.version!r:.80}.")


class Expander:
    """Gives the text that stands for an image of any size.

    Attributes:
      key: JSON of all that the images' tokens depend on beside the records, or None if they cannot
        be cached.
    """

    def __init__(self, slots: ImageSlots, tokenizer: Tokenizer) -> None:
        self.slots = slots
        self._tokenizer = tokenizer
        self._checked_texts: set[str] = set()

        expand = slots.expand
        how = self._key_of_function(expand) if callable(expand) else self.text_for(1, 1)
        version = None if slots.version is None else str(slots.version)
        self.key: list[Any] | None = None
        if how is not None:
            self.key = [_VERSION, slots.token, how, slots.column, slots.marker, version]

    def text_for(self, height: int, width: int) -> str:
        """What replaces the template's token, for an upright image of that size."""
        expand = self.slots.expand
        expansion = self._call(expand, height, width) if callable(expand) else expand
        if isinstance(expansion, str):
            if expansion not in self._checked_texts:
                self._check_tokens(expansion)
            return expansion
        # Copies of any other text could merge, and would not be so many tokens.
        self._tokenizer.id_of("the token of ImageSlots", self.slots.token)
        return self.slots.token * int(expansion)

    def _check_tokens(self, text: str) -> None:
        """Raises if the tokenizer would make ordinary text of what is meant as an image's token."""
        added = self._tokenizer.added
        for name in dict.fromkeys(_LIKE_A_TOKEN.findall(text)):
            if not _MAY_BE_TEXT.fullmatch(name) and not any(name in token for token in added):
                raise ConfigError(
                    f"expand has {name!r:.60}, but the tokenizer has no such token, and would cut "
                    f"it into ordinary text. {suggest(name, added)} Give expand what this model's "
                    "own processor writes for an image."
                )
        if not any(token in text for token in added if token.strip()):
            raise ConfigError(
                f"expand gives {text!r:.60}, which has none of the tokenizer's added tokens, so an "
                "image would have no place. Give it what this model's own processor writes."
            )
        if len(self._checked_texts) < _MOST_REMEMBERED:
            self._checked_texts.add(text)

    def _call(self, function: Callable[[int, int], Any], height: int, width: int) -> Any:
        try:
            expansion = function(height, width)
        except ValueError as error:
            raise UnusableRecordError.of_record(
                f"has an image of {height:,} × {width:,} pixels, which expand refuses "
                f"({summarise(error, most=200)})"
            ) from None
        if not _is_an_expansion(expansion):
            raise ConfigError(
                f"expand gave {expansion!r:.60} for an image of {height:,} × {width:,} pixels. It "
                f"must give a text, or a whole number of copies from 1 to {_MOST_COPIES:,}."
            )
        return expansion

    def _key_of_function(self, function: Callable[[int, int], Any]) -> list[Any] | None:
        """As for a map: its code and the values that it names, and its results for a sample.

        The sample shows a change that reading code cannot, as in a file or a library.
        """
        name = printable(function_keys.name_of(function))
        sample = _sample_of(function)
        if _sample_of(function) != sample:
            raise ConfigError(
                f"{name} gives two results for one size of image. It must keep no state, and draw "
                "no random numbers."
            )
        if self.slots.version is None:
            return None

        code_key, undigested = function_keys.key_of(function, self.slots.version)
        if undigested:
            logger.warning(
                "%s uses %s, which cannot be digested, so the tokens are not cached. To cache "
                "them, make that value in a function under @functools.cache, and call that.",
                name,
                printable(", ".join(undigested[:8])),
            )
            return None
        return [code_key, digest_of(sample)]


def _is_an_expansion(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_whole and 1 <= value <= _MOST_COPIES


def _sample_of(function: Callable[[int, int], Any]) -> list[str | None]:
    """Its result for each of some sizes. A failure proves nothing, as no image may be that size."""
    results: list[str | None] = []
    for height, width in itertools.product(_SAMPLED_SIDES, repeat=2):
        try:
            results.append(str(function(height, width)))
        except Exception:
            results.append(None)
    return results
