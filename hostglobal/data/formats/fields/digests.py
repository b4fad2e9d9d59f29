"""The digests by which a resumed run knows that its fields are the ones that it had.

Any value costs a whole chunk, so each variable is sampled in about one. All the rest is free, since
opening has found it: the coordinates, the attributes that decode values, and the sizes of chunks.

A copy with other chunks or another codec is the same data. So a digest that depends on those is a
row digest with them in its name, and is compared only where they are the same.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from hostglobal.base.digest import digest_of, digest_of_arrays
from hostglobal.data.examples.digests import RowDigests, digest_of_examples, sampled_indices
from hostglobal.data.formats.fields.field import Field
from hostglobal.data.formats.fields.outlines import Outline
from hostglobal.data.lazy.array import sample_of

_LEAST_SAMPLES = 3  # over all variables
_MOST_SAMPLES = 512
_MOST_SAMPLED_BYTES = 1 << 30  # of decoded chunks
_UNCHUNKED_VALUES = 4096


class Sample(NamedTuple):
    """One example of one variable."""

    field: Field
    example: int


class Sampled(NamedTuple):
    """Digests of a sample: of a few values in its middle, and of all that their chunk has of it."""

    middle: str
    in_chunk: str


# Reads samples side by side.
ReadAll = Callable[[Callable[[Sample], Sampled], Sequence[Sample]], list[Sampled]]


def digest_of_outlines(outlines: Sequence[Outline]) -> str:
    """Of the files' other coordinates and of how their variables are decoded, each kind once."""
    digests = []
    for outline in outlines:
        coordinates = outline.grid | outline.further
        by_name = {str(name): digest_of_values(values) for name, values in coordinates.items()}
        decodings = {name: [form.units, form.decoding] for name, form in outline.forms.items()}
        digests.append(digest_of([by_name, decodings]))
    return digest_of(list(dict.fromkeys(digests)))


def digest_of_values(values: np.ndarray) -> str:
    if values.dtype.hasobject:
        return digest_of(list(map(str, values.flat)))
    return digest_of_arrays([values])


def digests_of_file_sizes(outlines: Iterable[Outline]) -> RowDigests:
    """The row digest of Zarr stores' sizes. It is unknown if one cannot be listed."""
    by_file = [outline.stored.file_sizes() for outline in outlines]
    by_store = [store for store in by_file if store is not None]
    if not by_store:
        return {}
    layout = digest_of([store.layout for store in by_store])
    sizes = [store.sizes for store in by_store]
    return {f"chunk sizes {layout}": None if None in sizes else digest_of(sizes)}


def digests_of_samples(fields: Sequence[Field], read_all: ReadAll) -> tuple[str, RowDigests]:
    """The content digest, and the row digest of the rest of the chunks that it has read."""
    samples = _affordable(_samples_of(fields))
    sampled = read_all(_read, samples)
    layout = digest_of([sample.field.chunks for sample in samples])
    of_chunks = digest_of([digests.in_chunk for digests in sampled])
    return digest_of([digests.middle for digests in sampled]), {f"chunks {layout}": of_chunks}


def _samples_of(fields: Sequence[Field]) -> list[Sample]:
    """Gives each variable a turn, at examples from the first to the last."""
    if not fields:
        return []
    count = max(len(fields), _LEAST_SAMPLES)
    indices = sampled_indices(fields[0].shape[0], count).tolist()
    return [
        Sample(fields[turn % len(fields)], indices[turn % len(indices)]) for turn in range(count)
    ]


def _affordable(samples: Sequence[Sample]) -> list[Sample]:
    """Leaves out those with the largest chunks, if all would take too long. One always stays."""
    costs = np.array([sample.field.chunk_bytes for sample in samples], np.int64)
    cheapest_first = np.argsort(costs, kind="stable")[:_MOST_SAMPLES]
    count = np.count_nonzero(np.cumsum(costs[cheapest_first]) <= _MOST_SAMPLED_BYTES)
    return [samples[number] for number in sorted(cheapest_first[: max(1, count)])]


def _read(sample: Sample) -> Sampled:
    example = sample.field.example(sample.example)
    middle = sample_of(example)

    # The middle may be blank, as rain mostly is, so the values around it count too.
    if sample.field.chunks is not None:
        sides = sample.field.chunks[1:]
    else:
        sides = (*[1] * example.ndim, _UNCHUNKED_VALUES)[1:]
    starts = [size // 2 // side * side for size, side in zip(example.shape, sides)]
    region = tuple(slice(start, start + side) for start, side in zip(starts, sides))
    return Sampled(digest_of_examples([middle]), digest_of_values(np.asarray(example[region])))
