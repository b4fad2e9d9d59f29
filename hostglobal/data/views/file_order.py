"""Finds files whose order as text is not that of their numbers, as with `part-10` and `part-2`.

A folder or a glob is listed as text, and saved states rely on that. It does no harm until windows
join the end of one file to the start of the next.
"""

import itertools
import re

from hostglobal.base.errors import ConfigError, printable
from hostglobal.data.dataset import Dataset
from hostglobal.data.views import lineage

_NUMBER_OR_CHARACTER = re.compile(r"[0-9]+|.", re.DOTALL)


def misordered_files(dataset: Dataset) -> dict[str, tuple[str, str]]:
    """For each `common_stem` after which numbers are sorted as text, two files that show it."""
    misordered = {}
    for root in lineage.roots_of(dataset):
        files = [shard.file for shard in root.shards if shard.file is not None]
        for earlier, later in itertools.pairwise(files):
            # A list that descends as text too, such as part-2 and part-1, was written so by choice.
            if earlier >= later:
                continue
            stem = common_stem(earlier, later)
            numbers = [re.match(r"[0-9]+", name[len(stem) :]) for name in (earlier, later)]
            if numbers[0] and numbers[1] and int(numbers[0][0]) > int(numbers[1][0]):
                misordered[stem] = (earlier, later)
    return misordered


def common_stem(one: str, other: str) -> str:
    """The start that two names share. It never ends within a number."""
    pairs = zip(_NUMBER_OR_CHARACTER.findall(one), _NUMBER_OR_CHARACTER.findall(other))
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)
    return "".join(piece for piece, _ in shared)


def misordered_error(earlier: str, later: str) -> ConfigError:
    return ConfigError(
        f"across_files=True would join files in their order as text, in which {printable(earlier)} "
        f"comes before {printable(later)}. Open them in the order of their numbers, by a range "
        "such as part-{0..11}.parquet, or by a list. If this order is right, open each file alone "
        "and join them with hg.sources.concat."
    )
