"""Imports a function that a file names, from Python's path or else from beside the file.

A process has one module of each name, but two files may each lie beside a module `tools`. So a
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

if TYPE_CHECKING:  # a loader's workers import this module, and have no use for YAML
    from hostglobal.config.document import Document
    from hostglobal.config.yaml_data import Keys

_PRIVATE = "_beside_"  # starts the name of a folder's private package
_folders: list[str] = []  # the real paths of those that have supplied a module, oldest first


def import_function(name: str, document: "Document", keys: "Keys") -> Any:
    """Imports the object called `package.module:function`, which the file has at `keys`."""
    module = name.partition(":")[0]
    prefix = _prefix_for(module, document, keys)
    try:
        function = pkgutil.resolve_name(prefix + name)
    except (ImportError, AttributeError) as error:
        raise document.error(
            keys,
            f"{name} cannot be imported ({summarise(error)}). Check the name, and put its "
            "module beside this file or on PYTHONPATH.",
        ) from error

    has_private_packages = len(_folders) > 1
    if has_private_packages and callable(function):
        return _Portable(prefix + name)
    return function


def _prefix_for(module: str, document: "Document", keys: "Keys") -> str:
    """Makes a module beside a file importable, and gives what must go before its name."""
    top = module.partition(".")[0]
    folder = os.path.realpath(document.folder)
    is_beside = PathFinder.find_spec(top, [folder]) is not None
    if not is_beside:
        return ""

    is_missing = top not in sys.modules and importlib.util.find_spec(top) is None
    if is_missing:
        sys.path.append(str(document.folder))

    # A plain import now gives the module of this folder, of an earlier file's, or of Python's path.
    roots = _roots(_spec_of(top))
    if is_missing or not roots.isdisjoint([folder, *_folders]):
        _add_folder(folder)
    elif _differs_from_imported(module, folder, roots):
        raise document.error(
            keys,
            f"{module} is both beside this file, in {folder}, and on Python's path, in "
            f"{min(roots, default='Python itself')}, and the two differ. Rename the "
            "one beside this file, and name the one that you mean; or if the other is an "
            "installed copy of it, install it again.",
        )
    return _private_prefix(top, folder) if folder in _folders[1:] else ""


def _differs_from_imported(module: str, folder: str, imported_from: set[str]) -> bool:
    """Whether `folder` has the source of a module, of which Python's path has no exact copy."""
    stem = module.replace(".", os.sep)
    for name in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
        beside = Path(folder, name)
        if beside.is_file():
            others = [Path(root, name) for root in imported_from]
            other_texts = [path.read_bytes() for path in others if path.is_file()]
            return beside.read_bytes() not in other_texts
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
        function = self.__wrapped__
        arguments = (self._name, tuple(_folders))
        has_own_import = getattr(function, "__builtins__", vars(builtins)) is not vars(builtins)
        if has_own_import:
            return _Portable, arguments  # imported anew: a copy of a closure loses `_import_in`
        return _Portable, arguments, {"__wrapped__": function}

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _add_folder(folder: str) -> None:
    """Notes a folder that supplies modules. Each but the first gets a private package."""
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
    """Gives a module's name without its private package."""
    return name.partition(".")[2] if name.startswith(_PRIVATE) else name


def _spec_of(top: str) -> ModuleSpec | None:
    """Gives the spec of the module that a plain `import` would give."""
    if top in sys.modules:
        return getattr(sys.modules[top], "__spec__", None)
    return importlib.util.find_spec(top)


def _roots(spec: ModuleSpec | None) -> set[str]:
    """The folders that hold a module's top-level package. Only a namespace package has several."""
    if spec is None:
        return set()
    places = list(spec.submodule_search_locations or ())
    if not places and spec.has_location:
        places = [str(spec.origin)]
    up = "/.." * (_plain(spec.name).count(".") + 1)
    return {os.path.realpath(os.path.normpath(f"{place}{up}")) for place in places}


def _private_prefix(top: str, folder: str) -> str:
    """What the modules in `folder` must put before this name in order to import it, if anything."""
    prefix = f"{_package_of(folder)}."
    if prefix + top in sys.modules:
        return prefix
    if PathFinder.find_spec(top, [folder]) is None:
        return ""
    spec = _spec_of(top)
    is_missing = spec is None and top not in sys.modules
    is_taken = not _roots(spec).isdisjoint(set(_folders) - {folder})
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
    if prefix and not fromlist:
        return sys.modules[prefix + top]  # `import a.b` binds `a`, and not the private package
    return module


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
    """Runs a module with an `__import__` of its folder's own."""

    def __init__(self, name: str, path: str, folder: str) -> None:
        super().__init__(name, path)
        self._folder = folder

    def exec_module(self, module: ModuleType) -> None:
        import_in_folder = functools.partial(_import_in, self._folder)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_in_folder}
        super().exec_module(module)
