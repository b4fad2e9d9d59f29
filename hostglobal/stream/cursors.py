"""The ways in which other libraries' iterables tell where they are, and go back there."""

import copy
import enum
from collections.abc import Iterable
from typing import Any

from hostglobal.base.errors import StateError
from hostglobal.base.extras import is_a


class Cursor(enum.Enum):
    START = "the start of the present pass, whose state is not asked for until it is needed"


def _has(value: Any, *methods: str) -> bool:
    return all(callable(getattr(value, method, None)) for method in methods)


class Iteration:
    """Passes over an iterable that has no state. Its cursor is None."""

    has_state = False
    # Whether reading again from a cursor should give the same values, if the data is the same.
    repeats_values = True

    def __init__(self, iterable: Iterable[Any], iterator: Any) -> None:
        self.iterable: Any = iterable
        self._iterator = iterator
        self._start = self.cursor()

    def next(self) -> Any:
        return next(self._iterator)

    def cursor(self) -> Any:
        return None

    def start(self) -> Any:
        """The cursor at the start of the present pass."""
        return self._start

    def known_start(self) -> Any:
        """As `start`, without beginning a pass in order to find it."""
        return self.start()

    def before_pass(self) -> Any:
        """The cursor just before a pass's first batch, with whatever the loop has set by then."""
        return self.cursor()

    def seek(self, cursor: Any) -> None:
        raise NotImplementedError

    def resumes(self, cursor: Any) -> bool:
        """Whether the pass that comes next is the one that `cursor` is in."""
        return True

    def buffers_lost_at(self, cursor: Any) -> list[int]:
        """The size of each shuffle buffer whose examples are lost by going to `cursor`."""
        return []

    def check_can_rewind(self) -> None:
        if self._iterator is self.iterable and not (self.has_state or _has(self.iterable, "reset")):
            raise self._one_shot()

    def rewind(self) -> None:
        if self._iterator is self.iterable:
            self.seek(self._start) if self.has_state else self.iterable.reset()
            return
        again = iter(self.iterable)
        # With persistent workers, PyTorch's loader starts its one iterator again.
        if again is self._iterator and not getattr(self.iterable, "persistent_workers", False):
            raise self._one_shot()
        self._iterator = again
        self._start = self.cursor()

    def _one_shot(self) -> StateError:
        return StateError(
            f"the wrapped {type(self.iterable).__name__} cannot start again. Wrap the dataset, a "
            "list, or an object whose __iter__ starts anew, and not an iterator over one."
        )


class _GetsState(Iteration):
    """As Grain's iterators."""

    has_state = True

    def cursor(self) -> Any:
        return copy.deepcopy(self._iterator.get_state())

    def seek(self, cursor: Any) -> None:
        self._iterator.set_state(copy.deepcopy(cursor))


class _IteratorStateDict(Iteration):
    has_state = True

    def cursor(self) -> Any:
        return copy.deepcopy(self._iterator.state_dict())

    def seek(self, cursor: Any) -> None:
        self._iterator.load_state_dict(copy.deepcopy(cursor))


class _StateDict(Iteration):
    """As PyTorch has it: the iterable takes a state, for the next pass over it."""

    has_state = True

    def cursor(self) -> Any:
        return copy.deepcopy(self.iterable.state_dict())

    def seek(self, cursor: Any) -> None:
        self.iterable.load_state_dict(copy.deepcopy(cursor))
        self._iterator = iter(self.iterable)

    def rewind(self) -> None:
        self.seek(self._start)


class _Epochs(_StateDict):
    """A pass begins only with its first batch, since loops call `set_epoch` just before that."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self.iterable = iterable
        self._iterator = self._start = self._restored = None

    def next(self) -> Any:
        if self._iterator is None:
            self._begin()
        return super().next()

    def before_pass(self) -> Any:
        return self.known_start()

    def _begin(self) -> None:
        self._iterator = iter(self.iterable)
        self._start = self._start or self.cursor()

    def seek(self, cursor: Any) -> None:
        self._iterator, self._restored = None, cursor
        self.iterable.load_state_dict(copy.deepcopy(cursor))

    def rewind(self) -> None:
        self._iterator = self._start = self._restored = None


class _TorchData(_Epochs):
    repeats_values = False  # its workers are seeded anew, and its sampler's epoch is in no state

    def known_start(self) -> Any:
        return self._start or {}

    def start(self) -> Any:
        if self._start is None:  # asking begins a pass, which loading the answer undoes
            self._start = self.cursor()
            self.seek(self._start)
        return self._start

    def rewind(self) -> None:
        if self._iterator is None and self._restored is self._start:
            return  # it is at the start of a pass, and another would use up a shuffle
        if self._iterator is None and self._restored:
            iter(self.iterable)  # nothing else makes it forget a state that it has been given
        super().rewind()


class _HuggingFace(_Epochs):
    def start(self) -> Any:
        # Until a pass has begun, the dataset's own state is that of the pass before.
        return self._start or {"epoch": self.iterable.epoch}

    def _begin(self) -> None:
        if self._restored and self.iterable.epoch < self._restored["epoch"]:
            raise StateError(
                f"this iterator was restored to epoch {self._restored['epoch']}, but set_epoch has "
                f"since gone back to {self.iterable.epoch}. Start the loop at dataset.epoch."
            )
        self._start = self.start()
        super()._begin()

    def seek(self, cursor: Any) -> None:
        self.iterable.set_epoch(cursor["epoch"])  # or it would ignore the state, and start over
        super().seek(cursor if len(cursor) > 1 else {})
        self._restored = cursor

    def resumes(self, cursor: Any) -> bool:
        return bool(self.iterable.epoch == cursor["epoch"])

    def buffers_lost_at(self, cursor: Any) -> list[int]:
        is_at_start = len(cursor) == 1
        if is_at_start:
            return []
        return _shuffle_buffers(getattr(self.iterable, "_ex_iterable", None))

    def rewind(self) -> None:
        if self._restored:  # or every pass would start there
            self.iterable.load_state_dict({})
        super().rewind()


def _shuffle_buffers(stage: Any) -> list[int]:
    """The sizes of the shuffle buffers in a stage of a Hugging Face dataset, and in those under it.

    No public attribute shows them. If these names change, a restore still finds that it has lost
    examples when it reads its last batch again.
    """
    if stage is None:
        return []
    sizes = []
    is_shuffle = is_a(stage, "datasets.iterable_dataset", "BufferShuffledExamplesIterable")
    if is_shuffle and stage.buffer_size > 1:
        sizes.append(stage.buffer_size)
    for inner in [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]:
        sizes += _shuffle_buffers(inner)
    return sizes


def iterate(iterable: Iterable[Any]) -> Iteration:
    has_state_dict = _has(iterable, "state_dict", "load_state_dict")
    if is_a(iterable, "datasets", "IterableDataset"):
        return _HuggingFace(iterable)
    if is_a(iterable, "torchdata.stateful_dataloader", "StatefulDataLoader"):
        return _TorchData(iterable)
    iterator, kind = iter(iterable), Iteration
    if _has(iterator, "get_state", "set_state"):
        kind = _GetsState
    elif has_state_dict and iterator is not iterable:
        kind = _StateDict
    elif _has(iterator, "state_dict", "load_state_dict"):
        kind = _IteratorStateDict
    return kind(iterable, iterator)
