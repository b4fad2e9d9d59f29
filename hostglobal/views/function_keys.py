"""What a user's function depends on, as a key for the cache."""

import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import linecache
import logging
import pickle
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Set
from typing import Any

import jax
import numpy as np

from hostglobal.digest import digest_of_arrays
from hostglobal.errors import ConfigError, printable

logger = logging.getLogger("hostglobal")


def name_of(function: Any) -> str:
    inner = inspect.unwrap(function)
    inner = inner.func if isinstance(inner, functools.partial) else inner
    return str(getattr(inner, "__qualname__", type(inner).__qualname__))


def key_of(function: Callable[..., Any], version: Any) -> list[Any] | None:
    """None without a `version`, so that nothing is cached."""
    if not callable(function):
        raise ConfigError(f"expected a function of one example, but found {function!r:.80}.")
    if version is None:
        return None
    if not isinstance(version, str | int | float):
        raise ConfigError(f"version must be a number or text, but is {version!r:.80}.")
    digester = _Digester()
    digest = digester.digest(function, "the function")
    if digester.undigested:
        logger.warning(
            "%s uses %s, which cannot be digested. What is cached of it will not notice a change "
            "there, so raise its version when you make one.",
            *map(printable, (name_of(function), ", ".join(sorted(digester.undigested)[:8]))),
        )
    return [name_of(function), str(version), digest]


class _Digester:
    """Follows the user's own functions and classes. A library's count by their names alone."""

    def __init__(self) -> None:
        self.undigested: set[str] = set()
        self._seen: dict[int, tuple[int, Any]] = {}

    def digest(self, value: Any, name: str) -> str:
        running = hashlib.sha256()
        pickler = _Pickler(types.SimpleNamespace(write=running.update), 5)
        pickler.fast, pickler.describe = True, self._describe  # equal values, equal bytes
        try:
            pickler.dump(value)
        except Exception:
            self.undigested.add(name)
            return ""
        return running.hexdigest()

    def _describe(self, value: Any) -> Any:
        """What stands for a value whose pickle would say too little, or vary; otherwise None."""
        if isinstance(value, Set):
            is_plain = set(map(type, value)) <= {str, int, bytes}
            return sorted(repr(x) if is_plain else self.digest(x, "a set") for x in value)
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            array = np.asarray(value)
            is_numbers = array.dtype.kind in "biufcV" and array.dtype.names is None
            values = digest_of_arrays([array]) if is_numbers else array.tolist()
            return [str(array.dtype), array.shape, values]
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, staticmethod | classmethod | property):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(getattr(type(value), "fingerprint", None), functools.cached_property):
            return [str(value.fingerprint), getattr(value.fingerprint, "sample", None)]
        if isinstance(value, types.FunctionType | type):
            return self._code(value)
        if callable(value) and (inner := getattr(value, "__wrapped__", None)) is not None:
            return [inner]
        return None

    def _code(self, value: Any) -> Any:
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        is_class = isinstance(value, type)
        module = sys.modules.get(value.__module__)
        file = getattr(module, "__file__", None) if is_class else value.__code__.co_filename
        if _is_library(file, value.__module__) and (is_class or not value.__closure__):
            return [value.__module__, value.__qualname__]
        self._seen[id(value)] = len(self._seen), value
        if is_class:
            parts = {
                key: part
                for key, part in vars(value).items()
                if not key.startswith(("__", "_abc_")) or isinstance(part, types.FunctionType)
            } | {"its bases": value.__bases__}
            text = None
        else:
            parts = dict(_values_used(value, is_library=_is_library(file, value.__module__)))
            text = _text_of(value.__code__)
        return [value.__qualname__, text, {k: self.digest(v, k) for k, v in sorted(parts.items())}]


class _Pickler(pickle.Pickler):
    describe: Callable[[Any], Any]

    def persistent_id(self, value: Any) -> Any:
        return None if type(value) in (str, int, float, list, dict, tuple) else self.describe(value)


def _is_library(file: str | None, module: str | None) -> bool:
    if (module or "").partition(".")[0] in (*sys.stdlib_module_names, "hostglobal"):
        return True
    return bool(file) and str(file).startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()


def _values_used(function: Any, *, is_library: bool) -> Iterator[tuple[str, Any]]:
    yield "its defaults", (function.__defaults__, function.__kwdefaults__)
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is not set yet
            values[name] = cell.cell_contents
    codes = [] if is_library else list(_codes_in(function.__code__))
    for step in (step for code in codes for step in dis.get_instructions(code)):
        if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
            values[step.argval] = function.__globals__[step.argval]
    for code in codes:
        values |= _own_modules_imported(function, code)
    yield from values.items()
    for name, value in values.items():  # such as `settings.THRESHOLD`
        if inspect.ismodule(value) and not _is_library(vars(value).get("__file__"), value.__name__):
            named = {each for code in codes for each in code.co_names} & vars(value).keys()
            yield from ((f"{name}.{each}", vars(value)[each]) for each in named)


def _own_modules_imported(function: Any, code: types.CodeType) -> dict[str, Any]:
    """By `import` statements inside the function. A library is not imported to find that out."""
    found, steps = {}, [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for level, names, step in zip(steps, steps[1:], steps[2:]):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError, ValueError):
                top = step.argval.partition(".")[0]
                spec = None if level.argval else importlib.util.find_spec(top)
                if spec is None or not _is_library(spec.origin, top):
                    arguments = function.__globals__, None, names.argval or [top], level.argval
                    module = function.__builtins__["__import__"](step.argval, *arguments)
                    found[f"import {step.argval}"] = module
    return found


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def _text_of(code: types.CodeType) -> Any:
    """Its source, which is the same on every Python; or if that is gone or edited, its bytecode."""

    def compiled(code: types.CodeType) -> list[Any]:
        return [
            [each.co_code, each.co_names, [x for x in each.co_consts if not inspect.iscode(x)]]
            for each in _codes_in(code)
        ]

    with contextlib.suppress(OSError, SyntaxError, ValueError, TypeError):
        text = "".join(linecache.getlines(code.co_filename))
        fresh = compile(text, code.co_filename, "exec", dont_inherit=True)
        # Lambdas may share a line, so each goes by its place among those that do.
        on_its_line = [x for x in _codes_in(fresh) if x.co_firstlineno == code.co_firstlineno]
        place = list(map(compiled, on_its_line)).index(compiled(code))
        last = max(end or 0 for each in _codes_in(code) for _, end, _, _ in each.co_positions())
        return [text.split("\n")[code.co_firstlineno - 1 : last], place]
    return compiled(code)
