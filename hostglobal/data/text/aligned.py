"""The columns that `align` names, which have a value for each token.

Every document's values must be checked before a run, so that pass also copies them to the cache.
A row then reads just its own range of them, and can be shuffled whatever their files' format is.
Tokens that are not stored anywhere yet, as those of a `zip` are not, are copied with them.

There is an entry for each shard. Its sidecars are `.data`, which has each document's arrays in
turn; `.places`, which has two int64s for each document and column; and `.crc`, with the range
checksums of those. The two are where that array starts, and the number of its *form*: its dtype
and its shape after the first dimension. The summary lists each column's forms, since JSON may have
integers in one document and floats in the next.
"""

import array
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.base.dtypes import convert, dtype_named
from hostglobal.base.errors import SourceError, array_type, suggest
from hostglobal.base.grouping import pieces
from hostglobal.data.dataset import Dataset, Shard
from hostglobal.data.examples.columns import no_column, paths_in, value_in
from hostglobal.data.stored_tokens import TokenBuffer
from hostglobal.data.text.documents import Documents, Segments, as_mapping
from hostglobal.io.cache import checksums
from hostglobal.io.cache.builder import build
from hostglobal.io.cache.entries import Contents, Entries, Job, Kind, Recipe

_KIND = Kind("aligned", 1, "copying aligned columns")
_PLACE_BYTES = 16
_NO_FORM = -1  # of an array with no values


class Form(NamedTuple):
    """What an array has for each token."""

    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


class AlignedColumns:
    """The copies of some documents' aligned columns.

    Attributes:
      has_tokens: Whether the tokens and their mask are copied too, as two more columns.
      forms: That of each aligned column in a row, by its name.
    """

    def __init__(self, documents: Documents, has_mask: bool) -> None:
        self._documents = documents
        self._has_mask = has_mask
        self.has_tokens = documents.stored is None

        step = ["align", documents.aligned, documents.column, documents.mask, self.has_tokens]
        keys = [shard.derived_key(step) for shard in documents.dataset.shards]
        self._entries = build(Recipe(_KIND, keys, functools.partial(_copy, documents), _verify))
        self.forms = {
            name: self._settled_form(column, name) for column, name in enumerate(documents.aligned)
        }

    @property
    def is_remote(self) -> bool:
        return self._entries.is_remote

    @property
    def checks(self) -> list[int]:
        """A checksum of each shard's values."""
        return [summary["checks"][0] for summary in self._entries.summaries]

    def _settled_form(self, column: int, name: str) -> Form:
        """The one form that holds all of a column's values. It raises if there is none."""
        first_with: dict[Form, str] = {}  # the first record that has each
        for shard, summary in zip(self._documents.dataset.shards, self._entries.summaries):
            for dtype, shape, number in summary["forms"][column]:
                form = Form(dtype_named(dtype), tuple(shape))
                if form not in first_with:
                    first_with[form] = shard.record_name(number)

        first, *others = first_with
        dtype = first.dtype
        for form in others:
            # numpy cannot widen bfloat16 and its kin to just any other type.
            can_widen = form.dtype.kind in "biuf" and dtype.kind in "biuf"
            if form.shape != first.shape or not can_widen:
                raise SourceError(
                    f"align names {name!r}, which has {array_type(*first)} for each token in "
                    f"{first_with[first]}, but {array_type(*form)} in {first_with[form]}. Make "
                    "them alike."
                )
            dtype = np.result_type(dtype, form.dtype)
        return Form(dtype, first.shape)

    def read(self, segments: Segments) -> list[list[np.ndarray]]:
        """For each column that is copied, the values of each segment's tokens."""
        summaries = self._entries.summaries
        sizes_of = functools.partial(_sidecar_sizes, self._entries)
        read = functools.partial(checksums.read_sidecars, self._entries, sizes_of)
        column_count = len(self.forms) + self.has_tokens * (1 + self._has_mask)

        # From here on, arrays have an item for each column of each segment.
        row_bytes = _PLACE_BYTES * column_count
        row_sizes = np.full_like(segments.documents, row_bytes)
        table, offsets = read(".places", segments.shards, row_bytes * segments.documents, row_sizes)
        rows = b"".join(table[offset : offset + row_bytes] for offset in offsets.tolist())
        array_starts, form_numbers = np.frombuffer(rows, "<i8").reshape(-1, 2).T

        shards = np.repeat(segments.shards, column_count)
        forms = []
        for item, (shard, number) in enumerate(zip(shards.tolist(), form_numbers.tolist())):
            dtype, shape, _ = summaries[shard]["forms"][item % column_count][number]
            forms.append(Form(dtype_named(dtype), tuple(shape)))
        widths = np.array([form.nbytes for form in forms])
        counts = np.repeat(segments.token_counts, column_count)
        starts = array_starts + widths * np.repeat(segments.starts, column_count)
        data, offsets = read(".data", shards, starts, widths * counts)

        arrays = []
        for (dtype, shape), count, offset in zip(forms, counts.tolist(), offsets.tolist()):
            values = np.frombuffer(data, dtype, count * math.prod(shape), offset)
            arrays.append(values.reshape(count, *shape))
        return [arrays[column::column_count] for column in range(column_count)]

    def tokens_in(
        self, columns: Sequence[list[np.ndarray]], segments: Segments
    ) -> tuple[TokenBuffer, TokenBuffer | None]:
        """The tokens and the mask among what `read` gave."""
        starts = np.cumsum(segments.token_counts) - segments.token_counts
        tokens, *mask = [
            TokenBuffer(np.concatenate(arrays), starts) for arrays in columns[len(self.forms) :]
        ]
        return tokens, mask[0] if mask else None

    def laid_out(
        self, columns: Sequence[list[np.ndarray]], segment_counts: np.ndarray, seq_len: int
    ) -> dict[str, np.ndarray]:
        """The aligned columns of some rows, from what `read` gave for their segments."""
        row_of_segment, _ = pieces(segment_counts)
        laid_out = {}
        for (name, form), arrays in zip(self.forms.items(), columns):
            rows = np.zeros((len(segment_counts), seq_len, *form.shape), form.dtype)
            filled = [0] * len(rows)
            for row, values in zip(row_of_segment.tolist(), arrays):
                of_targets = values[1:]  # a segment's first token is no target
                rows[row, filled[row] : filled[row] + len(of_targets)] = of_targets
                filled[row] += len(of_targets)
            laid_out[name] = rows
        return laid_out


def _copy(documents: Documents, shard_number: int, job: Job) -> Contents:
    """Makes one shard's entry."""
    shard = documents.dataset.shard(shard_number)
    data_file = job.sidecar(".data")
    places = array.array("q")
    size = 0

    # For each column, the first document that has each form. A form's number is its place here.
    forms: list[dict[Form, int]] = [{} for _ in range(len(documents.aligned) + 2)]
    for number, arrays in enumerate(_arrays_of_documents(documents, shard)):
        for first_with, values in zip(forms, arrays):
            form_number = _NO_FORM
            if len(values):
                form = Form(values.dtype, values.shape[1:])
                first_with.setdefault(form, number)
                form_number = list(first_with).index(form)
            places.extend([size, form_number])
            size += data_file.write(values.tobytes())

    job.sidecar(".places").write(np.asarray(places, "<i8").data)
    return {
        "forms": [
            [[form.dtype.name, form.shape, number] for form, number in first_with.items()]
            for first_with in forms
        ],
        "sizes": [[".data", size], [".places", places.itemsize * len(places)]],
        "checks": checksums.write_sidecar_tables(job, [".data", ".places"]),
    }, b""


def _arrays_of_documents(documents: Documents, shard: Shard[Dataset]) -> Iterator[list[np.ndarray]]:
    """Yields each document's checked columns; and then, unless they are stored, tokens and mask."""
    names = documents.aligned
    if not shard.examples:
        return

    # Stored tokens have no other columns, but their shards can read those of their text.
    if documents.stored is not None:
        _, lengths = documents.stored.documents(shard.number)
        columns = [_values_of_column(shard, name) for name in names]
        for number, (length, *values) in enumerate(zip(lengths.tolist(), *columns, strict=True)):
            yield [_checked(*pair, length, shard, number) for pair in zip(names, values)]
        return

    for number, example in enumerate(shard.stream()):
        tokens, mask = documents.tokens_and_mask(example, shard.start + number)
        document = as_mapping(example, documents.column)
        arrays = []
        for name in names:
            try:
                value = value_in(document, name)
            except KeyError:
                raise SourceError(
                    f"align names {name!r}, but {shard.record_name(number)} has no such column. "
                    + suggest(name, paths_in(document))
                ) from None
            arrays.append(_checked(name, value, len(tokens), shard, number))
        arrays.append(tokens.astype(np.int32))
        yield arrays if mask is None else [*arrays, mask]


def _values_of_column(shard: Shard[Dataset], name: str) -> Iterator[Any]:
    """Yields each example's value, as it is stored."""
    for piece in shard.stream_column(name):
        if piece.alternatives is not None:
            raise no_column(name, piece.alternatives)
        for row, value in enumerate(piece.values):
            if piece.is_null[row]:
                yield None
            elif piece.dimensions is not None and piece.dimensions[row]:
                yield np.array(value, ndmin=piece.dimensions[row])
            else:
                yield value


def _checked(
    name: str, value: Any, token_count: int, shard: Shard[Dataset], number: int
) -> np.ndarray:
    """One document's value as an array of numbers, which has a row for each token."""
    values = _numbers_in(value)
    if values is None:
        raise SourceError(
            f"align names {name!r}, but {shard.record_name(number)} has {value!r:.60} there. It "
            "needs a number for each token, or an array of one shape for each. To pass on a value "
            "of the whole document, use keep."
        )
    if len(values) != token_count:
        raise SourceError(
            f"align names {name!r}, but {shard.record_name(number)} has {len(values):,} values "
            f"there for its {token_count:,} tokens. Value i belongs to token i, so give one for "
            "every token: the first, any eos, and the prompt's too. Zeros will do for those that "
            "are no targets."
        )
    return values


def _numbers_in(value: Any) -> np.ndarray | None:
    """A value as an array of numbers in this machine's byte order, or None if it is not one."""
    # Tables give a list of lists as an array of arrays.
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = list(value)
    if np.ma.is_masked(value):
        return None
    try:
        # Nothing predicts the first token, so servers give a null for it. Its value is never used.
        if isinstance(value, list) and value and value[0] is None:
            later = convert(value[1:])
            value = np.concatenate([np.zeros((1, *later.shape[1:]), later.dtype), later])
        values = convert(value)
    except (ValueError, TypeError):
        return None

    is_number = values.dtype.kind in "biuf" or "float" in values.dtype.name  # as bfloat16 is
    has_empty_rows = len(values.shape) > 1 and len(values) and not values.size
    if not is_number or not values.ndim or has_empty_rows:
        return None
    return values.astype(dtype_named(values.dtype.name), copy=False)


def _sidecar_sizes(entries: Entries, shard_number: int) -> dict[str, int]:
    return dict(entries.summaries[shard_number]["sizes"])


def _verify(entries: Entries, shard_number: int) -> None:
    checksums.verify_sidecars(entries, shard_number, _sidecar_sizes(entries, shard_number))
