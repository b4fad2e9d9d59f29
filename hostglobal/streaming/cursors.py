"""The ways in which other libraries' iterables tell where they are, and go back there."""

import copy
from collections.abc import Iterable
from typing import Any

from hostglobal.errors import StateError
from hostglobal.extras import is_a


def _has(value: Any, *methods: str) -> bool:
    return all(callable(getattr(value, method, None)) for method in methods)


class Iteration:
    """One pass over an iterable that has no state. Its cursor is None."""

    has_state = False

    def __init__(self, iterable: Iterable[Any], iterator: Any) -> None:
        self.iterable: Any = iterable
        self.iterator = iterator
        self.start = self._first_cursor()

    def _first_cursor(self) -> Any:
        return self.cursor()

    def cursor(self) -> Any:
        return None

    def seek(self, cursor: Any) -> None:
        raise NotImplementedError

    def check_can_rewind(self) -> None:
        if self.iterator is self.iterable and not (self.has_state or _has(self.iterable, "reset")):
            raise self._one_shot()

    def rewind(self) -> Any:
        """Starts again, and gives the cursor there."""
        if self.iterator is self.iterable:
            if self.has_state:
                self.seek(self.start)
                return self.start
            self.iterable.reset()
        elif (again := iter(self.iterable)) is not self.iterator or self._restarts_in_place():
            self.iterator = again
        else:
            raise self._one_shot()
        return self._first_cursor()

    def _restarts_in_place(self) -> bool:
        return bool(getattr(self.iterable, "persistent_workers", False))  # PyTorch's loaders

    def _one_shot(self) -> StateError:
        return StateError(
            f"the wrapped {type(self.iterable).__name__} cannot start again. Wrap the dataset, a "
            "list, or an object whose __iter__ starts anew, and not an iterator over one."
        )


class _GetsState(Iteration):
    """As Grain's iterators."""

    has_state = True

    def cursor(self) -> Any:
        return copy.deepcopy(self.iterator.get_state())

    def seek(self, cursor: Any) -> None:
        self.iterator.set_state(copy.deepcopy(cursor))


class _StateDict(Iteration):
    """As PyTorch has it: the iterable takes a state, for the next pass over it."""

    has_state = True

    def cursor(self) -> Any:
        return copy.deepcopy(self.iterable.state_dict())

    def seek(self, cursor: Any) -> None:
        self.iterable.load_state_dict(copy.deepcopy(cursor))
        self.iterator = iter(self.iterable)

    def rewind(self) -> Any:
        if is_a(self.iterable, "torch.utils.data", "DataLoader"):  # each pass is a new epoch
            return super().rewind()
        self.seek(self.start)
        return self.start


class _IteratorStateDict(Iteration):
    """The same two methods, on an iterator that its iterable makes."""

    has_state = True

    def cursor(self) -> Any:
        return copy.deepcopy(self.iterator.state_dict())

    def seek(self, cursor: Any) -> None:
        self.iterator.load_state_dict(copy.deepcopy(cursor))


class _HuggingFace(_StateDict):
    def _first_cursor(self) -> Any:
        # Until a pass has begun, the dataset's own state is that of the pass before.
        return {"epoch": self.iterable.epoch}

    def seek(self, cursor: Any) -> None:
        self.iterable.set_epoch(cursor["epoch"])  # or it would ignore the state, and start over
        super().seek(cursor if len(cursor) > 1 else {})

    def rewind(self) -> Any:
        self.seek(cursor := self._first_cursor())
        return cursor


def iterate(iterable: Iterable[Any]) -> Iteration:
    iterator, kind = iter(iterable), Iteration
    if _has(iterator, "get_state", "set_state"):
        kind = _GetsState
    elif is_a(iterable, "datasets", "IterableDataset"):
        kind = _HuggingFace
    elif iterator is not iterable and _has(iterable, "state_dict", "load_state_dict"):
        kind = _StateDict
    elif _has(iterator, "state_dict", "load_state_dict"):
        kind = _IteratorStateDict
    return kind(iterable, iterator)
