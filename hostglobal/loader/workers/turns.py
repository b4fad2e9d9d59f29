"""Keeps threads in a set order, however they are scheduled.

Turns form a chain. Each holds a lock from when it is handed out until it ends, and the next one
begins by waiting for that lock.
"""

import threading


class Turn:
    """`with turn:` waits until the turn before has ended, and ends this one on the way out."""

    def __init__(self, previous: "Turn | None") -> None:
        self._previous = previous
        self._has_ended = False
        self._until_ended = threading.Lock()  # an `Event` would add microseconds to every task
        self._until_ended.acquire()

    def __enter__(self) -> None:
        if self._previous is not None:
            self._previous._until_ended.acquire()

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        """Lets the next turn begin. Every turn must be ended, even one that is never used."""
        if not self._has_ended:
            self._has_ended = True
            self._previous = None  # or the chain would grow for as long as the stream runs
            self._until_ended.release()


class Turns:
    """Hands out turns in order. Call `take` from one thread at a time."""

    def __init__(self) -> None:
        self._last: Turn | None = None

    def take(self) -> Turn:
        self._last = Turn(self._last)
        return self._last
