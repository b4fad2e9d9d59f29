"""Refuses a `Rolling` that packs the same documents as another part of its mix.

Whole parts are compared by a digest (mix_checks.py). But two waves may have other files even if
their parts list the same ones. So the parts that share some files are compared on one of them: each
`Rolling` among them makes a source of that file alone.
"""

import collections
from collections.abc import Iterator, Sequence

from hostglobal.data.dataset import Dataset
from hostglobal.data.text.packed import PackedDataset
from hostglobal.data.view import View
from hostglobal.io.cache.keys import text_of
from hostglobal.io.storage.files import File
from hostglobal.loader.mix_checks import repeated_documents
from hostglobal.loader.parts import Part
from hostglobal.loader.rolling.waves import Waves

_SPLIT = 'texts.split({"short": 0.9, "long": 0.1}, by="id")'


def check_documents_differ(parts: Sequence[Part]) -> None:
    """Each of `parts` is read by some stage. It builds nothing unless some list the same file."""
    for file, sharing in _shared_files(parts):
        first_with_mark: dict[str, Part] = {}
        for part in sharing:
            dataset = part.dataset
            if isinstance(dataset, Waves):
                dataset = dataset.source_of_one(file)
            for mark in _marks_of_documents(dataset):
                first = first_with_mark.setdefault(mark, part)
                is_rolling = isinstance(first.dataset, Waves) or isinstance(part.dataset, Waves)
                if first is not part and is_rolling:
                    raise repeated_documents(first, part, _SPLIT)


def _shared_files(parts: Sequence[Part]) -> Iterator[tuple[File, list[Part]]]:
    """Yields each set of parts that list some of the same files, after one of those files."""
    numbers_by_name = collections.defaultdict(list)
    for number, part in enumerate(parts):
        for name in {file.name for file in part.dataset.storage.files}:
            numbers_by_name[name].append(number)

    files_by_numbers: dict[tuple[int, ...], dict[str, File]] = collections.defaultdict(dict)
    for part in parts:
        if isinstance(part.dataset, Waves):
            for file in part.dataset.listing.files:
                files_by_numbers[tuple(numbers_by_name[file.name])][file.name] = file

    for numbers, files in sorted(files_by_numbers.items()):
        if len(numbers) > 1:
            # The smallest would be the quickest, but may well have no document.
            by_size = sorted(files.values(), key=lambda file: (file.size, file.name))
            yield by_size[len(by_size) // 2], [parts[number] for number in numbers]


def _marks_of_documents(dataset: Dataset) -> Iterator[str]:
    """Yields texts that two datasets share only if they pack some of the same documents."""
    if isinstance(dataset, PackedDataset):
        yield from map(text_of, dataset.keys_of_documents())
        yield from filter(None, [dataset.identity.documents_digest])
    elif isinstance(dataset, View):
        for source in dataset.sources:
            yield from _marks_of_documents(source)
