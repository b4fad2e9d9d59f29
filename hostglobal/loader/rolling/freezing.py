"""Makes the function of a `Rolling` keep the values that its variables have now.

Python looks a variable up when a function runs, and this one runs for days after it was passed. So
in `{side: Rolling(paths, lambda files: split(files)[side]) for side in sides}`, each would read the
last side. A plain source is made at once, and has no such trap.

A frozen function is a copy with cells and globals of its own. The values themselves are shared.
"""

import builtins
import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

from hostglobal.data.views.function_keys import closure_of, globals_of, steps_of

Function = Callable[..., Any]


def frozen(function: Function) -> Function:
    """A function that goes on as this one would now. The script's functions that it uses do too."""
    if isinstance(function, functools.partial):
        return functools.partial(frozen(function.func), *function.args, **function.keywords)

    originals = _functions_used_by(function)
    # What their own code assigns, such as a count or a model that is loaded at need, stays shared.
    assigned = {
        step.argval
        for original in originals
        for step in steps_of(original.__code__)
        if step.opname in ("STORE_GLOBAL", "STORE_DEREF")
    }
    copies = {original: _copy_of(original, assigned) for original in originals}

    # The copies must call each other, and not the originals.
    for original, copy in copies.items():
        for name, cell in zip(copy.__code__.co_freevars, copy.__closure__ or ()):
            value = closure_of(original).get(name)
            if name not in assigned and _is_of_a_script(value):
                cell.cell_contents = copies[value]
        if copy.__globals__ is not original.__globals__:
            for name, value in globals_of(original).items():
                if _is_of_a_script(value):
                    copy.__globals__[name] = copies[value]
    return copies[function] if originals else function


def _is_of_a_script(value: Any) -> bool:
    """Whether it is a function that cannot be imported. A module's globals are its own affair."""
    if not isinstance(value, types.FunctionType):
        return False
    return value.__module__ == "__main__" or "<" in value.__qualname__


def _functions_used_by(function: Function) -> list[Any]:
    """The function and those that it names, at any depth, as far as they are of a script."""
    found: list[Any] = [function] if _is_of_a_script(function) else []
    for user in found:  # which grows meanwhile
        values = [*closure_of(user).values(), *globals_of(user).values()]
        for value in filter(_is_of_a_script, values):
            if value not in found:
                found.append(value)
    return found


def _copy_of(function: Any, assigned: set[str]) -> Any:
    copy = types.FunctionType(
        function.__code__,
        _globals_for(function, assigned),
        function.__name__,
        function.__defaults__,
        tuple(_cells_for(function, assigned)),
    )
    for attribute in ("__qualname__", "__module__", "__kwdefaults__", "__dict__"):
        setattr(copy, attribute, getattr(function, attribute))
    return copy


def _globals_for(function: Any, assigned: set[str]) -> dict[str, Any]:
    """The globals that a function reads, and no others, which a copy would keep alive."""
    live: dict[str, Any] = function.__globals__
    names = {
        step.argval
        for step in steps_of(function.__code__)
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL")
    }
    is_yet_to_be_defined = names - live.keys() - vars(builtins).keys()
    if is_yet_to_be_defined or names & assigned:
        return live
    return {name: value for name, value in live.items() if name in names or name.startswith("__")}


def _cells_for(function: Any, assigned: set[str]) -> Iterator[types.CellType]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        own_cell = cell
        if name not in assigned:
            with contextlib.suppress(ValueError):  # it is not set yet
                own_cell = types.CellType(cell.cell_contents)
        yield own_cell
