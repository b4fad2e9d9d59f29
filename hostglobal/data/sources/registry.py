"""The formats that `hg.sources` offers, for the code that serves them all alike.

A format's module states all that there is to know of it, in one or two functions:

- Its *opener*, such as `tars`, gives a `Dataset`. Its name is the format's `kind` in YAML, its
  arguments are that kind's keys, and its docstring describes them.
- `files_of(paths)`, if the module has it, lists the files without reading them. It promises that
  the opener takes any of those `File`s as its `paths`, so `prepare` can share them among processes.

hostglobal/sources.py passes each opener to `register`. Importing that module fills the tables here.
"""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec

from hostglobal.base.collector import collecting_seldom
from hostglobal.data.dataset import Dataset
from hostglobal.data.sources.source import Source
from hostglobal.data.within_waves import or_nothing
from hostglobal.io.storage.files import File, Paths

Arguments = ParamSpec("Arguments")

# By kind: the public function of each format, and the `files_of` of each that has one.
FORMATS: dict[str, Callable[..., Source]] = {}
LISTERS: dict[str, Callable[[Paths], list[File]]] = {}


def register(
    opener: Callable[Arguments, Dataset], source_type: type[Source] = Source
) -> Callable[Arguments, Source]:
    """Enters a format in the tables, and gives its public function, which returns a source."""

    @functools.wraps(opener)
    def public_function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Source:
        with collecting_seldom():
            return source_type(or_nothing(lambda: opener(*args, **kwargs)))

    public_function.__module__ = "hostglobal.sources"  # where pickle looks for it

    kind = opener.__name__
    FORMATS[kind] = public_function
    files_of = getattr(inspect.getmodule(opener), "files_of", None)
    if files_of is not None:
        LISTERS[kind] = files_of
    return public_function
