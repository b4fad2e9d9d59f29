"""The part of a configuration's work that can be done on some of its files, without the others.

Each entry in the cache is about one file, and its key has all else that it depends on. So opening
a few files, and applying the steps to them, builds entries that the whole source will find.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hostglobal.config.objects import Config, opener_of, setting
from hostglobal.config.opening import LISTERS, Step, steps_of
from hostglobal.io.cache.replacements import restamp
from hostglobal.io.storage.files import File

if TYPE_CHECKING:
    from hostglobal.config.document import Keys


class Chain(NamedTuple):
    """A source of files, and those of its first steps that treat each file alone."""

    node: Any
    keys: "Keys"
    steps: list[Step]


def chains_of(config: Config) -> list[Chain]:
    source = setting(config, "source")
    found = _chains(source, ("source",), None) if source else ()
    return [x._replace(steps=_by_file(x)) for x in found if x.node.kind in LISTERS]


def files_of(config: Config, chain: Chain) -> list[File]:
    files = LISTERS[chain.node.kind](opener_of(config).paths(chain.node, chain.keys))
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
        if name == "split":
            return settings.by is not None
        if name == "windows":
            return not settings.across_files
        return name != "select"

    if chain.node.kind == "csv":  # whether a column is numbers or text depends on all the files
        return []
    return list(itertools.takewhile(treats_files_alone, chain.steps))
