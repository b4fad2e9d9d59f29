"""The ways in which other libraries' iterables tell where they are, and go back there.

`iterate` looks at what a user has wrapped, and returns the `Iteration` that suits it. Each kind
gives `WrappedFeed` the same few methods. A *cursor* is the iterable's own state, and a *pass* is
one loop over it, from `iter` to its end.

Cursors are copied on the way in and out, because some libraries go on changing a state that they
have handed over or been given.
"""

import copy
from collections.abc import Iterable
from typing import Any

from hostglobal.base.errors import StateError
from hostglobal.base.extras import is_a


def iterate(iterable: Iterable[Any]) -> "Iteration":
    """Begins to go through an iterable, with whichever kind of state it has."""
    # These two come before any call of `iter`, which would begin a pass too soon.
    if is_a(iterable, "datasets", "IterableDataset"):
        return _HuggingFace(iterable)
    if is_a(iterable, "torchdata.stateful_dataloader", "StatefulDataLoader"):
        return _TorchData(iterable)

    iterator = iter(iterable)
    if _has_methods(iterator, "get_state", "set_state"):
        return _IteratorGetState(iterable, iterator)
    if iterator is not iterable and _has_methods(iterable, "state_dict", "load_state_dict"):
        return _IterableStateDict(iterable, iterator)
    if _has_methods(iterator, "state_dict", "load_state_dict"):
        return _IteratorStateDict(iterable, iterator)
    return Iteration(iterable, iterator)


def _has_methods(value: Any, *names: str) -> bool:
    return all(callable(getattr(value, name, None)) for name in names)


class Iteration:
    """Passes over an iterable. This base is for one that has no state, whose cursor is None."""

    has_state = False
    # Whether reading again from a cursor should give the same values, if the data is the same.
    repeats_values = True

    def __init__(self, iterable: Iterable[Any], iterator: Any) -> None:
        self.iterable: Any = iterable
        self._iterator = iterator
        self._start = self.cursor()

    def next(self) -> Any:
        """The next batch. It raises StopIteration at the end of the pass."""
        return next(self._iterator)

    def cursor(self) -> Any:
        """The cursor just after the last batch that `next` gave."""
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
        """Goes to a cursor. Only an iteration that `has_state` can."""
        raise NotImplementedError

    def resumes(self, cursor: Any) -> bool:
        """Whether the pass that comes next is the one that `cursor` is in."""
        return True

    def buffers_lost_at(self, cursor: Any) -> list[int]:
        """The size of each shuffle buffer whose examples are lost by going to `cursor`."""
        return []

    def check_can_rewind(self) -> None:
        """Raises if `rewind` is sure to fail, so that a stream can refuse before it moves."""
        is_own_iterator = self._iterator is self.iterable
        if is_own_iterator and not self.has_state and not _has_methods(self.iterable, "reset"):
            raise self._cannot_start_again()

    def rewind(self) -> None:
        """Begins another pass."""
        if self._iterator is self.iterable:  # then `iter` would only go on from where it is
            if self.has_state:
                self.seek(self._start)
            else:
                self.iterable.reset()
            return

        iterator = iter(self.iterable)
        # The same iterator as before is a used one. But with persistent workers, PyTorch's loader
        # starts its one iterator again.
        if iterator is self._iterator and not getattr(self.iterable, "persistent_workers", False):
            raise self._cannot_start_again()
        self._iterator = iterator
        self._start = self.cursor()

    def _cannot_start_again(self) -> StateError:
        return StateError(
            f"the wrapped {type(self.iterable).__name__} cannot start again. Wrap the dataset, a "
            "list, or an object whose __iter__ starts anew, and not an iterator over one."
        )


class _IteratorGetState(Iteration):
    """An iterator with `get_state` and `set_state`, as Grain's have."""

    has_state = True

    def cursor(self) -> Any:
        return copy.deepcopy(self._iterator.get_state())

    def seek(self, cursor: Any) -> None:
        self._iterator.set_state(copy.deepcopy(cursor))


class _IteratorStateDict(Iteration):
    """An iterator with `state_dict` and `load_state_dict`."""

    has_state = True

    def cursor(self) -> Any:
        return copy.deepcopy(self._iterator.state_dict())

    def seek(self, cursor: Any) -> None:
        self._iterator.load_state_dict(copy.deepcopy(cursor))


class _IterableStateDict(Iteration):
    """As PyTorch has it: the iterable takes a state, for the next pass over it."""

    has_state = True

    def cursor(self) -> Any:
        return copy.deepcopy(self.iterable.state_dict())

    def seek(self, cursor: Any) -> None:
        self.iterable.load_state_dict(copy.deepcopy(cursor))
        self._iterator = iter(self.iterable)

    def rewind(self) -> None:
        self.seek(self._start)


class _LazyPasses(_IterableStateDict):
    """A pass begins only with its first batch, since loops call `set_epoch` just before that."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self.iterable = iterable
        self._forget_pass()

    def _forget_pass(self) -> None:
        self._iterator = None  # until the pass has begun
        self._start = None  # until it is known
        self._restored: Any = None  # the cursor of the last `seek` in this pass

    def next(self) -> Any:
        if self._iterator is None:
            self._begin_pass()
        return super().next()

    def before_pass(self) -> Any:
        return self.known_start()

    def _begin_pass(self) -> None:
        self._iterator = iter(self.iterable)
        if not self._start:
            self._start = self.cursor()

    def seek(self, cursor: Any) -> None:
        self._iterator = None
        self._restored = cursor
        self.iterable.load_state_dict(copy.deepcopy(cursor))

    def rewind(self) -> None:
        self._forget_pass()


class _TorchData(_LazyPasses):
    """torchdata's `StatefulDataLoader`, which takes `{}` for the start of a pass."""

    repeats_values = False  # its workers are seeded anew, and its sampler's epoch is in no state

    def known_start(self) -> Any:
        return self._start or {}

    def start(self) -> Any:
        if self._start is None:  # asking begins a pass, which loading the answer undoes
            self._start = self.cursor()
            self.seek(self._start)
        return self._start

    def rewind(self) -> None:
        has_begun = self._iterator is not None
        if not has_begun and self._restored is self._start:
            return  # it is at the start of a pass, and another would use up a shuffle
        if not has_begun and self._restored:
            iter(self.iterable)  # nothing else makes it forget a state that it has been given
        super().rewind()


class _HuggingFace(_LazyPasses):
    """Hugging Face's `IterableDataset`. At the start of a pass, the cursor has only the epoch."""

    def start(self) -> Any:
        # Until a pass has begun, the dataset's own state is that of the pass before.
        if self._start:
            return self._start
        return {"epoch": self.iterable.epoch}

    def _begin_pass(self) -> None:
        if self._restored and self.iterable.epoch < self._restored["epoch"]:
            raise StateError(
                f"this iterator was restored to epoch {self._restored['epoch']}, but set_epoch has "
                f"since gone back to {self.iterable.epoch}. Start the loop at dataset.epoch."
            )
        self._start = self.start()
        super()._begin_pass()

    def seek(self, cursor: Any) -> None:
        self.iterable.set_epoch(cursor["epoch"])  # or it would ignore the state, and start over
        super().seek({} if _has_only_epoch(cursor) else cursor)
        self._restored = cursor

    def resumes(self, cursor: Any) -> bool:
        return bool(self.iterable.epoch == cursor["epoch"])

    def buffers_lost_at(self, cursor: Any) -> list[int]:
        if _has_only_epoch(cursor):
            return []
        return _shuffle_buffers(getattr(self.iterable, "_ex_iterable", None))

    def rewind(self) -> None:
        if self._restored:  # or every pass would start there
            self.iterable.load_state_dict({})
        super().rewind()


def _has_only_epoch(cursor: Any) -> bool:
    return len(cursor) == 1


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
    inner_stages = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    for inner_stage in inner_stages:
        sizes += _shuffle_buffers(inner_stage)
    return sizes
