"""`of`, `concat` and `zip`: the functions of `hg.sources` that make a source of other sources.

Each turns what it is given into datasets, by adapters.py. The views themselves are in views/.
"""

from collections.abc import Sequence
from typing import Any

from hostglobal.base.errors import ConfigError
from hostglobal.data.dataset import Dataset
from hostglobal.data.sources.adapters import as_finite_dataset
from hostglobal.data.sources.source import Source
from hostglobal.data.views.concat import Concatenated
from hostglobal.data.views.zip import Zipped
from hostglobal.data.within_waves import Nothing


def of(source: Any) -> Source:
    """Wraps any source, to give it `filter`, `split`, `map` and the other views.

    Args:
      source: Whatever `hg.Loader` takes, but a `Mix`. A Grain dataset gives its first epoch in
        every epoch, since a view must know which example is at an index.

    Raises:
      SourceError: It is no source, or never ends.

    Example:
      >>> even = hg.sources.of({"x": np.arange(10)}).filter(lambda example: example["x"] % 2 == 0)
    """
    if isinstance(source, Source):
        return source
    return Source(as_finite_dataset(source, "the source"))


def concat(sources: Sequence[Any], *, allow: str | Sequence[str] | None = None) -> Source:
    """A view of several sources, one after another.

    Args:
      sources: A list of sources, which may be of different formats.
      allow: `"mixed-tokenizers"` accepts sources in which one id stands for different text.

    Raises:
      ConfigError: The list is empty, or two sources have different tokenizers.
      SourceError: Something in it is no source, or never ends.

    Example:
      >>> both = hg.sources.concat([texts[:100], hg.sources.jsonl("data/code")])
    """
    datasets = _datasets("concat", sources)
    filled = [dataset for dataset in datasets if not isinstance(dataset, Nothing)]
    return Source(Concatenated(filled, allow) if filled else datasets[0])


def zip(sources: Sequence[Any], *, allow: str | Sequence[str] | None = None) -> Source:
    """A view whose example i has the keys of example i of each source.

    Args:
      sources: A list of equally long sources of dicts. A key that several have must have the same
        value in each, so a shared id checks that their rows line up. `results` need none
        beside the source that they were computed from, by one unshuffled pass.
      allow: `"unchecked-rows"` accepts files that share no such key, and trusts their order.

    Raises:
      ConfigError: Nothing shows that the rows of some files line up.
      SourceError: Their lengths differ, or the values of a shared key.

    Example:
      >>> ranked = hg.sources.zip([texts, {"rank": np.arange(len(texts))}])
    """
    datasets = _datasets("zip", sources)
    if all(isinstance(dataset, Nothing) for dataset in datasets):
        return Source(datasets[0])
    return Source(Zipped(datasets, allow))


def _datasets(name: str, sources: Any) -> list[Dataset]:
    """The dataset of each source in a list, for the function of that `name`."""
    if not isinstance(sources, list | tuple) or not sources:
        raise ConfigError(f"{name} takes a list of sources, but was given {sources!r:.80}.")
    return [
        as_finite_dataset(source, f"source {number} of the {name}")
        for number, source in enumerate(sources)
    ]
