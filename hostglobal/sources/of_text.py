"""The public face of tokenizing and packing."""

from collections.abc import Sequence
from typing import Any

from hostglobal import arguments
from hostglobal.errors import ConfigError, suggest
from hostglobal.sources.adapters import as_finite_reader
from hostglobal.sources.source import Source
from hostglobal.text.documents import Documents
from hostglobal.text.encoding import TextEncoder
from hostglobal.text.packed import PackedReader
from hostglobal.text.planner import check_packing
from hostglobal.text.tokenized import TokenizedReader
from hostglobal.text.tokenizer import load_tokenizer


def tokenized(
    source: Any,
    *,
    tokenizer: Any,
    eos: str | int | None,
    bos: str | int | None = None,
    column: str | Sequence[str] = "text",
    train_on: str | Sequence[str] | None = None,
    keep: Sequence[str] = (),
) -> Source:
    """A source of `{"tokens": int32[n]}`, one for each example of `source`.

    Args:
      tokenizer: A name on the hub, the path of a `tokenizer.json`, or a `tokenizers.Tokenizer`.
      eos: The text or id of a token to end each document with, or None. Nothing else is added.
      bos: The same, to start each with.
      column: The key of the text. Of several, each is tokenized alone, and they are joined.
      train_on: The columns whose tokens, with the closing `eos`, are targets. It adds
        `"loss_mask"`, with a flag for each token.
      keep: Columns of `source` to pass on, such as an id. No token and no state depends on them.
    """
    kept = _kept(keep, ("tokens", "loss_mask"))
    columns = [column] if isinstance(column, str) else column
    if not isinstance(columns, Sequence) or not columns or {*map(type, columns)} != {str}:
        raise ConfigError(f"column must be a name or a list of names, but is {column!r}.")
    targets = arguments.names("train_on", train_on)
    for name in targets or ():
        if name not in columns:
            raise ConfigError(
                f"train_on names {name!r}, but column does not. {suggest(name, columns)}"
            )
    texts, loaded = as_finite_reader(source, "the source of text"), load_tokenizer(tokenizer)
    ends = loaded.id_of("bos", bos), loaded.id_of("eos", eos)
    return Source(TokenizedReader(TextEncoder(texts, loaded, list(columns), targets, *ends), kept))


class Pack(Source):
    """A source of rows, with `inputs`, `targets`, `segment_ids`, `positions` and `loss_mask`.

    What is packed is pairs of an input and its next token, so no target crosses a document, and
    none is lost where one is split. Rows never cross files.

    Args:
      documents: Any source whose `column` is a list of integers.
      method: `"concat"` fills rows in order and splits documents; `"fit"` keeps them whole.
      too_long: For `"fit"`: `"error"`, `"split"`, `"truncate"` or `"drop"`.
      max_segments: For `"fit"`: the most documents in a row.
      mask: The column with a 1 for each token that is a target, and a 0 for the others;
        `"loss_mask"` if there is one. In a column named `"labels"`, all but -100 are targets.
      keep: Columns of the documents to pass on. In a row, each is a list with one value for each
        segment. No state depends on them.

    Attributes:
      summary: The counts of `documents` and `rows`, the share of places that are filled (`fill`),
        and how many documents were `split`, `truncated`, `dropped` or `empty`.
    """

    def __init__(
        self,
        documents: Any,
        *,
        seq_len: int,
        method: str = "concat",
        too_long: str = "error",
        max_segments: int | None = None,
        pad_id: int = 0,
        column: str = "tokens",
        mask: str | None = None,
        keep: Sequence[str] = (),
    ) -> None:
        packing = check_packing(seq_len, method, too_long, max_segments, pad_id)
        if not isinstance(column, str) or not isinstance(mask, str | None):
            raise ConfigError(f"column and mask are names of columns, not {column!r} and {mask!r}.")
        kept = _kept(keep, ("inputs", "targets", "segment_ids", "positions", "loss_mask"))
        reader = as_finite_reader(documents, "the source of documents")
        super().__init__(rows := PackedReader(Documents(reader, column, mask), packing, kept))
        self.summary = rows.summary


def _kept(keep: Any, taken: Sequence[str]) -> list[str]:
    names = (arguments.names("keep", keep) or []) if keep is not None and len(keep) else []
    for name in set(names) & set(taken):
        raise ConfigError(f"keep names {name!r}, which the result has already. Leave it out.")
    return names
