"""Where a run went on after its data had changed. A state records this as `resumed`.

A stream is a pure function of its configuration, but with other lengths the same configuration has
another past. So such a stream begins at the position of the change, and each part begins there with
the count that it had reached. Only the latest change is kept, since it has all that later positions
depend on.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hostglobal.loader.order.mix import Origin
from hostglobal.loader.order.positions import FirstEpochs
from hostglobal.stream.state_checks import count_in


class NewEpoch(NamedTuple):
    """The epoch from which a part's present examples are read. By default it is the very first."""

    given_before: int = 0  # how many examples the part had given by then
    number: int = 0  # which decides its shuffle
    epochs_used: int = 0  # of `epochs` or `max_epochs`, without any that were cut short


@dataclasses.dataclass(frozen=True)
class Resumption:
    """The place from which a stream is laid out. The default is its very start.

    Attributes:
      position: Where the data changed.
      counts: How many examples each part had given by then. This and the next two are by name.
      new_epochs: For each part whose length has ever changed, the epoch that it then began.
      exhausted_at: For each part that had reached its cap, the position after its last example.
      step: The number of the step there. Only a `Budget` needs it, whose steps depend on the data.
    """

    position: int = 0
    counts: Mapping[str | None, int] = dataclasses.field(default_factory=dict)
    new_epochs: Mapping[str | None, NewEpoch] = dataclasses.field(default_factory=dict)
    exhausted_at: Mapping[str | None, int] = dataclasses.field(default_factory=dict)
    step: int = 0

    def new_epoch(self, name: str | None) -> NewEpoch:
        return self.new_epochs.get(name, NewEpoch())

    def limit(self, name: str | None, allowed: int, length: int) -> int:
        """The count at which a part stops, if its epochs allow so many examples of this length."""
        epoch = self.new_epoch(name)
        return epoch.given_before + allowed - epoch.epochs_used * length

    def origin(self, names: Sequence[str | None]) -> Origin:
        """Where the turns of these parts begin."""
        counts = [self.counts.get(name, 0) for name in names]
        exhausted_at = {
            part: self.exhausted_at[name]
            for part, name in enumerate(names)
            if name in self.exhausted_at
        }
        return Origin(self.position, counts, exhausted_at)

    def first_epochs(self, names: Sequence[str | None]) -> FirstEpochs | None:
        """Where the epochs of these parts begin, or None if all begin at 0."""
        if not self.new_epochs:
            return None
        epochs = [self.new_epoch(name) for name in names]
        return FirstEpochs(
            counts=np.array([epoch.given_before for epoch in epochs], np.int64),
            numbers=np.array([epoch.number for epoch in epochs], np.int64),
        )

    def as_json(self) -> dict[str, Any]:
        """What a state has as `resumed`."""
        parts = []
        for name, count in self.counts.items():
            part: dict[str, Any] = {"name": name, "count": count}
            if name in self.new_epochs:
                part["new_epoch"] = self.new_epochs[name]._asdict()
            if name in self.exhausted_at:
                part["rests_at"] = self.exhausted_at[name]
            parts.append(part)
        return {"position": self.position, "step": self.step, "parts": parts}

    @staticmethod
    def from_json(saved: Mapping[str, Any]) -> "Resumption":
        """The inverse of `as_json`. It raises if that could not have given `saved`."""
        counts = {}
        new_epochs = {}
        exhausted_at = {}
        for part in saved["parts"]:
            name = part["name"]
            counts[name] = count_in(part, "count")
            if "new_epoch" in part:
                values = [count_in(part["new_epoch"], key) for key in NewEpoch._fields]
                new_epochs[name] = NewEpoch(*values)
            if "rests_at" in part:
                exhausted_at[name] = count_in(part, "rests_at")

        position = count_in(saved, "position")
        if sum(counts.values()) != position:
            raise ValueError("the parts' counts do not add up to the position")
        step = count_in(saved, "step")
        return Resumption(
            position, counts=counts, new_epochs=new_epochs, exhausted_at=exhausted_at, step=step
        )


AT_THE_START = Resumption()
