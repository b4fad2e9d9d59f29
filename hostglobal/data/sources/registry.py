"""The formats that `hg.sources` offers. A YAML file has each as a `kind`, with the same keys."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from hostglobal.data.dataset import Dataset
from hostglobal.data.sources.source import Source

Arguments = ParamSpec("Arguments")

FORMATS: dict[str, Callable[..., Any]] = {}


def register(
    opener: Callable[Arguments, Dataset], face: type[Source] = Source
) -> Callable[Arguments, Source]:
    """The public function for a format. Its signature and docstring also make its YAML."""

    @functools.wraps(opener)
    def public(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Source:
        return face(opener(*args, **kwargs))

    public.__module__ = "hostglobal.sources"  # where pickle looks for it
    FORMATS[opener.__name__] = public
    return public
