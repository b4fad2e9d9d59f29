"""Which of a folder's files are its data, and whether that data is whole.

A user who names a folder has not looked at each file in it. So what is plainly no data is passed
over, and what would repeat or lose rows is refused. A glob or a list of files gets none of this.
"""

import collections
import re
from collections.abc import Collection, Sequence

from hostglobal.base.errors import SourceError, ranges
from hostglobal.io.storage.split_names import refuse_several_splits

_UNREAD_COMPRESSIONS = (".bz2", ".xz", ".lz4", ".br")
_COMPRESSION = re.compile(r"\.(gz|zstd?)$", re.IGNORECASE)
# These two are matched against a file's own name, without its folders.
_ABOUT_THE_DATA = re.compile(
    r"""(readme|licen[cs]e|copying|notice|changelog|citation)([-_.][^/]*)?\.(md|txt|text)
    | ([^/]*[-_.])?(metadata|meta|manifest|stats|statistics|schema|config|croissant)\.json
    | (index|info|dataset_infos?|tokenizer|special_tokens_map)\.json
    """,
    re.IGNORECASE | re.VERBOSE,
)
# What `datasets` leaves of an interrupted map is named `cache-...`, and is no part of the data.
_NUMBERED = re.compile(r"(?!cache-)(?P<series>.*?)(?<!\d)(?P<number>\d+)[-_]of[-_](?P<total>\d+)")
_MOST_GAPS_SOUGHT = 1000  # a name may state any total, and counting up to it could take for ever


def data_files(folder: str, names: Collection[str], format_pattern: str) -> list[str]:
    """The names, sorted, of a folder's files of one format. They must be one whole split.

    Args:
      folder: As errors may show it.
      names: Those of all its files, from the folder on.
      format_pattern: A regular expression that is found in the paths of that format's files.
    """
    if not format_pattern or "parquet" in format_pattern:
        _refuse_delta_table(folder, names)

    format_regex = re.compile(format_pattern, re.IGNORECASE)
    visible = [name for name in names if not _is_hidden(name)]
    if format_pattern:
        _refuse_unread_compression(folder, visible, format_regex)

    of_format = sorted(name for name in visible if format_regex.search(f"/{name}"))
    if not of_format:
        others = f", but only others, such as {visible[0]}" if visible else ""
        raise SourceError(f"{folder} has no files of this format{others}. Name them with a glob.")

    # A README describes the files beside it. Where there are none, it must be the data itself.
    data = [name for name in of_format if not _is_about_the_data(name)]
    if not data:
        data = of_format

    _refuse_compressed_copies(folder, data)
    _refuse_broken_series(folder, data)
    root = folder.rstrip("/")
    refuse_several_splits(folder, [f"{root}/{name}" for name in data])
    return data


def _is_hidden(name: str) -> bool:
    """Whether a part of it starts with a dot, or as writers' own files do, such as `_SUCCESS`."""
    return name.startswith((".", "_")) or "/." in name or "/_" in name


def _is_about_the_data(name: str) -> bool:
    return _ABOUT_THE_DATA.fullmatch(name.rpartition("/")[2]) is not None


def _refuse_delta_table(folder: str, names: Collection[str]) -> None:
    if any("/_delta_log/" in f"/{name}" for name in names):
        raise SourceError(
            f"{folder} has a Delta table, whose folder also keeps rows that were replaced or "
            "deleted. Export it as plain Parquet, or list its present files."
        )


def _refuse_unread_compression(
    folder: str, names: Sequence[str], format_regex: re.Pattern[str]
) -> None:
    """Raises for a file such as `a.jsonl.xz`, whose rows would be left out without a word."""
    for name in names:
        if not name.endswith(_UNREAD_COMPRESSIONS):
            continue
        plain_name = name.rpartition(".")[0]
        if format_regex.search(f"/{plain_name}"):
            raise SourceError(
                f"{folder} has {name}, but only gzip and zstd can be read. Decompress it, or name "
                "the other files with a glob."
            )


def _refuse_compressed_copies(folder: str, names: Sequence[str]) -> None:
    """Raises if a file lies beside its compressed self, as unpacking it often leaves it."""
    first_by_plain_name: dict[str, str] = {}
    for name in names:
        if name.endswith(".tgz"):
            plain_name = name.removesuffix(".tgz") + ".tar"
        else:
            plain_name = _COMPRESSION.sub("", name)

        first = first_by_plain_name.setdefault(plain_name, name)
        if first != name:
            raise SourceError(
                f"{folder} has both {first} and {name}, so their rows would come twice. Delete "
                "one, or name the files that you mean with a glob."
            )


class _Series:
    """The files of one folder whose names start alike, and state how many they should be."""

    def __init__(self, first_name: str, total: int) -> None:
        self.first_name = first_name
        self.total = total
        self.numbers: set[int] = set()

    def gaps(self) -> set[int]:
        """The lowest of the numbers that no file has."""
        counts_from_one = self.total in self.numbers and 0 not in self.numbers
        start = 1 if counts_from_one else 0
        count = min(self.total, len(self.numbers) + _MOST_GAPS_SOUGHT)
        return set(range(start, start + count)) - self.numbers


def _refuse_broken_series(folder: str, names: Sequence[str]) -> None:
    """Checks names such as `part-00002-of-00004`, which say how many files there should be."""
    series_by_start: dict[tuple[str, str], _Series] = {}
    numbers_by_total = collections.defaultdict[int, list[int]](list)
    for name in names:
        parent, _, own_name = name.rpartition("/")
        numbered = _NUMBERED.match(own_name)
        if numbered is None:
            continue
        number = int(numbered["number"])
        total = int(numbered["total"])

        start = (parent, numbered["series"])
        if start not in series_by_start:
            series_by_start[start] = _Series(name, total)
        series = series_by_start[start]
        if series.total != total:
            raise SourceError(
                f"{folder} has both {series.first_name} and {name}, so some files seem to be left "
                "from an earlier writing. Delete those, or name the files that you mean with a "
                "glob."
            )
        series.numbers.add(number)
        numbers_by_total[total].append(number)

    # One series may also be spread over folders, or have another prefix for each file.
    totals_whole_together = {
        total
        for total, numbers in numbers_by_total.items()
        if len(numbers) == total and len(set(numbers)) == total
    }
    for series in series_by_start.values():
        if len(series.numbers) < series.total and series.total not in totals_whole_together:
            raise SourceError(
                f"{folder} has only {len(series.numbers):,} of the {series.total:,} files that go "
                f"with {series.first_name}, and none numbered {ranges(series.gaps())}. "
                "Copy the rest, or name the files that you mean with a glob."
            )
