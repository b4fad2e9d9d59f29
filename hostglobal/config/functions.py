"""Imports a function that a file names, from Python's path or else from beside the file.

A process has one module of each name, but two files may each lie beside a `transforms.py`. So a
module whose name an earlier file's folder has taken is imported into a private package of its own
folder, and the `import` statements of that folder's modules are sent there too. The first folder
needs none of this.
"""

import builtins
import functools
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from hostglobal.base.digest import digest_of
from hostglobal.base.errors import summarise

if TYPE_CHECKING:
    from hostglobal.config.document import Document, Keys

_PRIVATE = "_beside_"
_folders: list[str] = []  # the real paths of those that have supplied a module, oldest first


def import_function(name: str, document: "Document", keys: "Keys") -> Any:
    """The object called `package.module:function`, which the file has at `keys`."""
    module = name.partition(":")[0]
    top = module.partition(".")[0]
    folder = os.path.realpath(document.folder)
    beside = PathFinder.find_spec(top, [folder])
    if beside is not None:
        is_missing = top not in sys.modules and importlib.util.find_spec(top) is None
        if is_missing:
            sys.path.append(str(document.folder))
        found = _spec_of(top)
        if is_missing or not _roots(found).isdisjoint([folder, *_folders]):
            _add_folder(folder)
        elif _differs_from_imported(module, folder, _roots(found)):
            raise document.error(
                keys,
                f"{module} is both beside this file, in {folder}, and on Python's path, in "
                f"{min(_roots(found), default='Python itself')}, and the two differ. Rename the "
                "one beside this file, and name the one that you mean; or if the other is an "
                "installed copy of it, install it again.",
            )
        if folder in _folders[1:]:
            name = _private_prefix(top, folder) + name
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise document.error(
            keys,
            f"{_plain(name)} cannot be imported ({summarise(error)}). Check the name, and put its "
            "module beside this file or on PYTHONPATH.",
        ) from error
    return _Portable(name) if _folders[1:] and callable(function) else function


def _differs_from_imported(module: str, folder: str, imported_from: set[str]) -> bool:
    """Whether `folder` has the source of a module, of which Python's path has no exact copy."""
    stem = module.replace(".", os.sep)
    for name in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
        beside = Path(folder, name)
        if beside.is_file():
            others = [Path(root, name) for root in imported_from]
            return not any(x.is_file() and x.read_bytes() == beside.read_bytes() for x in others)
    return False


class _Portable:
    """A function whose copy in another process imports from the same folders as it does here."""

    def __init__(self, name: str, folders: Sequence[str] = ()) -> None:
        for folder in folders:
            _add_folder(folder)
        self._name = name

    @functools.cached_property
    def __wrapped__(self) -> Any:
        return pkgutil.resolve_name(self._name)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.__wrapped__(*args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        function, arguments = self.__wrapped__, (self._name, tuple(_folders))
        if getattr(function, "__builtins__", vars(builtins)) is not vars(builtins):
            return _Portable, arguments  # imported anew: a copy of a closure loses `_import_in`
        return _Portable, arguments, {"__wrapped__": function}

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _add_folder(folder: str) -> None:
    if folder in _folders:
        return
    if _folders:
        package = ModuleType(_package_of(folder))
        package.__path__ = [folder]
        sys.modules[package.__name__] = package
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)
    _folders.append(folder)


def _package_of(folder: str) -> str:
    return _PRIVATE + digest_of(folder)


def _plain(name: str) -> str:
    return name.partition(".")[2] if name.startswith(_PRIVATE) else name


def _spec_of(top: str) -> ModuleSpec | None:
    """What a plain `import` gives."""
    if top in sys.modules:
        return getattr(sys.modules[top], "__spec__", None)
    return importlib.util.find_spec(top)


def _roots(spec: ModuleSpec | None) -> set[str]:
    """The folders that hold a module's top-level package. Only a namespace package has several."""
    if spec is None:
        return set()
    places = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
    up = "/.." * (_plain(spec.name).count(".") + 1)
    return {os.path.realpath(os.path.normpath(f"{place}{up}")) for place in places}


def _private_prefix(top: str, folder: str) -> str:
    """What the modules in `folder` must put before this name in order to import it, if anything."""
    prefix = f"{_package_of(folder)}."
    if prefix + top in sys.modules:
        return prefix
    if PathFinder.find_spec(top, [folder]) is None:
        return ""
    found = _spec_of(top)
    is_missing = found is None and top not in sys.modules
    is_taken = not _roots(found).isdisjoint(set(_folders) - {folder})
    return prefix if is_missing or is_taken else ""


def _import_in(
    folder: str,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> ModuleType:
    """`__import__`, for the modules in `folder`."""
    top = name.partition(".")[0]
    prefix = "" if level else _private_prefix(top, folder)
    module = builtins.__import__(prefix + name, globals, locals, fromlist, level)
    return sys.modules[prefix + top] if prefix and not fromlist else module


class _Finder:
    """Finds modules as Python does, and gives those of the later folders a `_Loader`."""

    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and type(spec.loader) is SourceFileLoader:
            for folder in _roots(spec).intersection(_folders[1:]):
                spec.loader = _Loader(name, str(spec.origin), folder)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, folder: str) -> None:
        super().__init__(name, path)
        self._folder = folder

    def exec_module(self, module: ModuleType) -> None:
        own = {"__import__": functools.partial(_import_in, self._folder)}
        vars(module)["__builtins__"] = vars(builtins) | own
        super().exec_module(module)
