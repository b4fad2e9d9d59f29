"""Which of a folder's files are its data, and whether that data is whole.

A user who names a folder has not looked at each file in it. So what is plainly no data is passed
over, and what would repeat or lose rows is refused. A glob or a list of files gets none of this.
"""

import collections
import posixpath
import re
from collections.abc import Iterable, Sequence

from hostglobal.base.errors import SourceError, ranges

_HIDDEN = re.compile(r"(^|/)[._]")  # writers' own files are too, such as `_SUCCESS`
_UNREAD_COMPRESSION = re.compile(r"\.(bz2|xz|lz4|br)$")
_COMPRESSION = re.compile(r"\.(gz|zstd?)$", re.IGNORECASE)
_ABOUT_THE_DATA = re.compile(
    r"""(^|/)(
        (readme|licen[cs]e|copying|notice|changelog|citation)([-_.][^/]*)?\.(md|txt|text)
        | ([^/]*[-_.])?(metadata|meta|manifest|stats|statistics|schema|config|croissant)\.json
        | (index|info|dataset_infos?|tokenizer|special_tokens_map)\.json
    )$""",
    re.IGNORECASE | re.VERBOSE,
)
# What `datasets` leaves of an interrupted map is named `cache-...`, and is no part of the data.
_NUMBERED = re.compile(r"(?!cache-)(?P<series>.*?)(?<!\d)(?P<number>\d+)[-_]of[-_](?P<total>\d+)")


def data_files(folder: object, listed: Iterable[str], pattern: str) -> list[str]:
    """The names, sorted, of a folder's files of one format.

    Args:
      folder: As errors may show it.
      listed: The names of all its files, from the folder on.
      pattern: A regular expression that is found in the paths of that format's files.
    """

    def is_of_format(name: str) -> bool:
        return re.search(pattern, f"/{name}", re.IGNORECASE) is not None

    listed = list(listed)
    if "parquet" in pattern and any(re.search("(^|/)_delta_log/", name) for name in listed):
        raise SourceError(
            f"{folder} has a Delta table, whose folder also keeps rows that were replaced or "
            "deleted. Export it as plain Parquet, or list its present files."
        )

    visible = [name for name in listed if not _HIDDEN.search(name)]
    for name in visible:
        decompressed = _UNREAD_COMPRESSION.sub("", name)
        if pattern and decompressed != name and is_of_format(decompressed):
            raise SourceError(
                f"{folder} has {name}, but only gzip and zstd can be read. Decompress it, or name "
                "the other files with a glob."
            )

    of_format = sorted(filter(is_of_format, visible))
    if not of_format:
        others = f", but only others, such as {visible[0]}" if visible else ""
        raise SourceError(f"{folder} has no files of this format{others}. Name them with a glob.")

    # A README describes the files beside it. Where there are none, it must be the data itself.
    names = [name for name in of_format if not _ABOUT_THE_DATA.search(name)] or of_format
    _refuse_compressed_copies(folder, names)
    _refuse_broken_series(folder, names)
    return names


def _refuse_compressed_copies(folder: object, names: Sequence[str]) -> None:
    first_by_plain_name: dict[str, str] = {}
    for name in names:
        plain_name = _COMPRESSION.sub("", re.sub(r"\.tgz$", ".tar", name))
        first = first_by_plain_name.setdefault(plain_name, name)
        if first != name:
            raise SourceError(
                f"{folder} has both {first} and {name}, so their rows would come twice. Delete "
                "one, or name the files that you mean with a glob."
            )


def _refuse_broken_series(folder: object, names: Sequence[str]) -> None:
    """Checks names such as `part-00002-of-00004`, which say how many files there should be."""
    numbers_by_series = collections.defaultdict[tuple[str, int], set[int]](set)
    numbers_by_total = collections.defaultdict[int, list[int]](list)
    first_of_series: dict[str, tuple[str, int]] = {}
    for name in names:
        parent, base = posixpath.split(name)
        numbered = _NUMBERED.match(base)
        if numbered is None:
            continue
        series = posixpath.join(parent, numbered["series"])
        total = int(numbered["total"])
        numbers_by_series[series, total].add(int(numbered["number"]))
        numbers_by_total[total].append(int(numbered["number"]))

        first, first_total = first_of_series.setdefault(series, (name, total))
        if first_total != total:
            raise SourceError(
                f"{folder} has both {first} and {name}, so some files seem to be left from an "
                "earlier writing. Delete those, or name the files that you mean with a glob."
            )

    for (series, total), numbers in numbers_by_series.items():
        # One series may also be spread over folders, or have another prefix for each file.
        everywhere = numbers_by_total[total]
        is_whole_together = len(everywhere) == total and len(set(everywhere)) == total
        if len(numbers) >= total or is_whole_together:
            continue
        # Some writers count from 1. A name may state any total, so only a few gaps are sought.
        start = 1 if total in numbers and 0 not in numbers else 0
        expected = range(start, start + min(total, len(numbers) + 1000))
        raise SourceError(
            f"{folder} has only {len(numbers):,} of the {total:,} files that go with "
            f"{first_of_series[series][0]}, and none numbered {ranges(set(expected) - numbers)}. "
            "Copy the rest, or name the files that you mean with a glob."
        )
