"""The part of a configuration's work that can be done on some of its files, without the others.

Each entry in the cache is about one file, and its key has all else that it depends on. So opening
a few files, and applying the steps to them, builds entries that the whole source will find.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hostglobal.cache.replacements import restamp
from hostglobal.config.objects import Config, opener_of, setting
from hostglobal.config.opening import Step, steps_of
from hostglobal.formats import arrow_files, csv, jsonl, parquet, records, tars, text
from hostglobal.storage.files import File

if TYPE_CHECKING:
    from hostglobal.config.document import Keys

# The kinds of source whose files take long to go through.
_LISTERS: dict[str, Callable[[Any], list[File]]] = {
    "arrow": arrow_files.files_of,
    "csv": csv.files_of,
    "jsonl": jsonl.files_of,
    "parquet": parquet.files_of,
    "records": records.files_of,
    "tars": tars.files_of,
    "text": text.files_of,
}


class Chain(NamedTuple):
    """A source of files, and those of its first steps that treat each file alone."""

    node: Any
    keys: "Keys"
    steps: list[Step]


def chains_of(config: Config) -> list[Chain]:
    source = setting(config, "source")
    found = _chains(source, ("source",), None) if source else ()
    return [x._replace(steps=_by_file(x)) for x in found if x.node.kind in _LISTERS]


def files_of(config: Config, chain: Chain) -> list[File]:
    files = _LISTERS[chain.node.kind](opener_of(config).paths(chain.node, chain.keys))
    restamp(files)  # all together, since how much of each is read depends on their total size
    return files


def apply(config: Config, chain: Chain, files: Sequence[File]) -> None:
    opener = opener_of(config)
    source = opener.files(chain.node, chain.keys, files)
    for step in chain.steps:
        source = opener.step(source, *step)


def _chains(node: Any, keys: "Keys", mix: Any) -> Iterator[Chain]:
    if node.kind == "mix":
        for name, part in node.sources.items():
            yield from _chains(part, (*keys, "sources", name), node)
    elif node.kind in ("concat", "zip"):
        for number, part in enumerate(node.sources):
            yield from _chains(part, (*keys, "sources", number), None)
    else:
        yield Chain(node, keys, list(steps_of(node, keys, mix)))


def _by_file(chain: Chain) -> list[Step]:
    def treats_files_alone(step: Step) -> bool:
        name, settings, _ = step
        return name != "select" and not (name == "split" and settings.by is None)

    if chain.node.kind == "csv":  # whether a column is numbers or text depends on all the files
        return []
    return list(itertools.takewhile(treats_files_alone, chain.steps))
