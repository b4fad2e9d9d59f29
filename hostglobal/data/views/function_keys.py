"""What a user's function depends on, as a key for the cache.

The function is pickled into a hash, with each function or class of the user's own replaced by its
source text and the values that it names. A library's count by their names alone. `versioned.py`
makes up for what reading code cannot find.
"""

import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import linecache
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Set
from typing import Any

import numpy as np

from hostglobal.base.digest import digest_of_arrays
from hostglobal.base.errors import ConfigError
from hostglobal.base.extras import is_a
from hostglobal.data.views import installed

_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")

# A function may name one of our own, as in `from hostglobal.images import decode`. Stored keys have
# the module that it lay in when it was first released.
_RELEASED_MODULES = {
    "hostglobal.base.errors": "hostglobal.errors",
    "hostglobal.base.trees": "hostglobal.plan.trees",
    "hostglobal.data.media.crops": "hostglobal.images.crops",
}


def name_of(function: Any) -> str:
    """What errors and keys call a function."""
    inner = _innermost(function)
    return str(getattr(inner, "__qualname__", type(inner).__qualname__))


def _innermost(function: Any) -> Any:
    """The function within any decorators and `partial`."""
    inner = inspect.unwrap(function)
    return inner.func if isinstance(inner, functools.partial) else inner


def check_arguments(function: Any, version: Any) -> None:
    """Raises unless these are a function and a version, as `map` and `filter` take them."""
    if not callable(function):
        raise ConfigError(f"expected a function of one example, but found {function!r:.80}.")
    if not isinstance(version, str | int | float | None):
        raise ConfigError(f"version must be a number or text, but is {version!r:.80}.")


def key_of(function: Callable[..., Any], version: Any) -> tuple[list[Any], list[str]]:
    """A function's key, and the names of the values that could not be digested into it."""
    digester = _Digester(installed.package_of(getattr(_innermost(function), "__module__", None)))
    key: list[Any] = [name_of(function), str(version), digester.digest(function, "the function")]
    # Most functions have none of these, and so keep the key that their stored entries have.
    attributes = digester.digests_of_attributes()
    if attributes:
        key.append(attributes)
    return key, sorted(digester.undigested)


def variables_of(function: Any) -> dict[str, int]:
    """The `id` of each outer variable's value, except of those that the function itself sets."""
    inner = _innermost(function)
    if not inspect.isfunction(inner):
        return {}
    steps = steps_of(inner.__code__)
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    values = closure_of(inner) | globals_of(inner)
    return {name: id(value) for name, value in values.items() if name not in assigned}


class _Digester:
    """Digests values. `home` is the function's package, which is the user's wherever it lies."""

    def __init__(self, home: str) -> None:
        self.undigested: set[str] = set()
        self._home = home
        self._seen: dict[int, tuple[int, Any]] = {}
        # The user's modules and functions that were met, and what their code reads from anything.
        self._modules: dict[str, types.ModuleType] = {}
        self._functions: list[Any] = []
        self._attribute_names: set[str] = set()
        self._digested_attributes: set[tuple[str, str]] = set()

    def digests_of_attributes(self) -> dict[str, str]:
        """Of what the code that was digested may read from modules and from functions.

        A module may be reached by a long path, as in `project.quality.is_good`, or be passed
        around. So every attribute name that any of the code reads is tried on every module that
        was met, and what that finds may bring more of both.
        """
        digests = {}
        while True:
            wanted = {
                (module_name, name)
                for module_name, module in self._modules.items()
                for name in self._attribute_names & vars(module).keys()
            }
            wanted -= self._digested_attributes
            if not wanted:
                break
            self._digested_attributes |= wanted
            for module_name, name in sorted(wanted):
                path = f"{module_name}.{name}"
                value = vars(self._modules[module_name])[name]
                digest = self.digest(value, path)
                # A submodule is an attribute only once something has imported it.
                if not inspect.ismodule(value) or value.__name__ != path:
                    digests[path] = digest

        for function in list(self._functions):
            for name in sorted(self._attribute_names & vars(function).keys()):
                path = f"{function.__qualname__}.{name}"
                digests[path] = self.digest(vars(function)[name], path)
        return digests

    def digest(self, value: Any, name: str) -> str:
        """A hash of a value's pickle. If it has none, its name is noted in `undigested`."""
        running = hashlib.sha256()
        pickler = _Pickler(types.SimpleNamespace(write=running.update), 5)
        pickler.fast = True  # so that equal values give equal bytes
        pickler.describe = self._describe
        try:
            pickler.dump(value)
        except Exception:
            self.undigested.add(name)
            return ""
        return running.hexdigest()

    def _describe(self, value: Any) -> Any:
        """What stands for a value whose pickle would say too little, or vary; otherwise None."""
        if isinstance(value, Set):
            # A set's order differs from one process to the next.
            if set(map(type, value)) <= {str, int, bytes}:
                return sorted(map(repr, value))
            return sorted(self.digest(item, "a set") for item in value)
        if isinstance(value, np.ndarray | np.generic) or is_a(value, "jax", "Array"):
            array = np.asarray(value)
            is_numbers = array.dtype.kind in "biufcV" and array.dtype.names is None
            values = digest_of_arrays([array]) if is_numbers else array.tolist()
            return [str(array.dtype), array.shape, values]
        if isinstance(value, types.ModuleType):
            if not self._is_library(_file_of(value), value.__name__):
                self._modules[value.__name__] = value
            return value.__name__
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, staticmethod | classmethod | property):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, functools.cached_property) and hasattr(value, "lock"):
            return [value.func]  # before Python 3.12 it has a lock, and so no pickle
        # One of our own sources, as a function that looks examples up may name.
        if isinstance(getattr(type(value), "fingerprint", None), functools.cached_property):
            return [str(value.fingerprint), getattr(value.fingerprint, "sample", None)]
        if isinstance(value, types.FunctionType | type):
            return self._code(value)
        if callable(value) and getattr(value, "__wrapped__", None) is not None:
            return [value.__wrapped__]
        return None

    def _code(self, value: Any) -> Any:
        """What stands for a function or a class."""
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        is_class = isinstance(value, type)
        if is_class:
            file = _file_of(sys.modules.get(value.__module__))
        else:
            file = value.__code__.co_filename
        is_library = self._is_library(file, value.__module__)
        if is_library and (is_class or not value.__closure__):
            module = _RELEASED_MODULES.get(value.__module__, value.__module__)
            return [module, value.__qualname__]

        # The value is kept, so that no other can get its `id`.
        self._seen[id(value)] = (len(self._seen), value)
        if is_class:
            text = None
            parts = {
                key: part
                for key, part in vars(value).items()
                if not key.startswith(("__", "_abc_")) or isinstance(part, types.FunctionType)
            }
            parts["its bases"] = value.__bases__
        else:
            text = _text_of(value.__code__)
            parts = {"its defaults": (value.__defaults__, value.__kwdefaults__)}
            # A library's decorator may close over the user's function.
            parts |= closure_of(value) if is_library else self._values_used(value)

        undigested_before = set(self.undigested)
        digests = {name: self.digest(part, name) for name, part in sorted(parts.items())}
        # Another installed package may be a library that came from its repository. Its locks and
        # handles must not keep everything that uses it out of the cache.
        is_home = installed.package_of(value.__module__) == self._home
        if installed.site_folder_of(file) is not None and not is_library and not is_home:
            self.undigested = undigested_before
        return [value.__qualname__, text, digests]

    def _is_library(self, file: str | None, module: str | None) -> bool:
        """Whether code counts by its name alone, since it is not the user's to change."""
        if installed.is_standard(file, module):
            return True
        folder = installed.site_folder_of(file)
        if folder is None:
            return False
        # A wrapper takes the `__module__` of what it wraps, so the file says whose code it is.
        package = os.path.relpath(str(file), folder).split(os.sep)[0].partition(".")[0]
        return package != self._home and installed.is_from_an_index(folder, package)

    def _values_used(self, function: Any) -> dict[str, Any]:
        """What a function of the user's own names, beyond its arguments."""
        codes = list(_codes_in(function.__code__))
        values = closure_of(function) | globals_of(function)
        for code in codes:
            values |= self._own_modules_imported(function, code)

        names = {name for code in codes for name in code.co_names}
        for variable, module in list(values.items()):  # such as `settings.THRESHOLD`
            if inspect.ismodule(module) and not self._is_library(_file_of(module), module.__name__):
                for name in names & vars(module).keys():
                    values[f"{variable}.{name}"] = vars(module)[name]
                    self._digested_attributes.add((module.__name__, name))

        steps = steps_of(function.__code__)
        read = {step.argval for step in steps if step.opname in _ATTRIBUTE_READS}
        if "getattr" in names:
            constants = [constant for code in codes for constant in code.co_consts]
            read |= {constant for constant in constants if isinstance(constant, str)}
        self._attribute_names |= {name for name in read if not name.startswith("__")}
        self._functions.append(function)
        return values

    def _own_modules_imported(self, function: Any, code: types.CodeType) -> dict[str, Any]:
        """The user's modules that a function imports for itself. It imports no library."""
        modules = {}
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        # The two steps before an import load its level, and the names after `from ... import`.
        for level, names, step in zip(steps, steps[1:], steps[2:]):
            if step.opname != "IMPORT_NAME":
                continue
            with contextlib.suppress(ImportError, ValueError):
                top = installed.package_of(step.argval)
                spec = None if level.argval else importlib.util.find_spec(top)
                if spec is None or not self._is_library(spec.origin, top):
                    # With no names to import, Python would give only the top package.
                    wanted = names.argval or [top]
                    run_import = function.__builtins__["__import__"]
                    module = run_import(
                        step.argval, function.__globals__, None, wanted, level.argval
                    )
                    modules[f"import {step.argval}"] = module
        return modules


class _Pickler(pickle.Pickler):
    """Pickles what `describe` gives in place of a value, unless that is None."""

    describe: Callable[[Any], Any]

    def persistent_id(self, value: Any) -> Any:
        return None if type(value) in (str, int, float, list, dict, tuple) else self.describe(value)


def _file_of(module: types.ModuleType | None) -> str | None:
    return None if module is None else vars(module).get("__file__")


def closure_of(function: Any) -> dict[str, Any]:
    """The variables of enclosing functions that a function uses."""
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is not set yet
            values[name] = cell.cell_contents
    return values


def globals_of(function: Any) -> dict[str, Any]:
    """The global variables that a function reads."""
    steps = steps_of(function.__code__)
    names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    return {name: function.__globals__[name] for name in names & function.__globals__.keys()}


def steps_of(code: types.CodeType) -> list[dis.Instruction]:
    """The instructions of some code, and of all that is defined within it."""
    return [step for inner in _codes_in(code) for step in dis.get_instructions(inner)]


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """Some code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes_in(constant)


def _text_of(code: types.CodeType) -> Any:
    """Its source, which is the same on every Python; or if that is gone or edited, its bytecode."""
    with contextlib.suppress(OSError, SyntaxError, ValueError, TypeError):
        # Python keeps the lines that it read before, which a reloaded module no longer has.
        linecache.checkcache(code.co_filename)
        text = "".join(linecache.getlines(code.co_filename))
        fresh = compile(text, code.co_filename, "exec", dont_inherit=True)

        # Lambdas may share a line, so each goes by its place among those that do. If the file no
        # longer has this code, `index` raises.
        first_line = code.co_firstlineno
        on_its_line = [other for other in _codes_in(fresh) if other.co_firstlineno == first_line]
        place = list(map(_bytecode, on_its_line)).index(_bytecode(code))

        positions = [position for inner in _codes_in(code) for position in inner.co_positions()]
        last_line = max(end_line or 0 for _, end_line, _, _ in positions)
        return [text.split("\n")[first_line - 1 : last_line], place]
    return _bytecode(code)


def _bytecode(code: types.CodeType) -> list[Any]:
    """What some code does, without its file and its lines."""
    described = []
    for inner in _codes_in(code):
        constants = [constant for constant in inner.co_consts if not inspect.iscode(constant)]
        described.append([inner.co_code, inner.co_names, constants])
    return described
