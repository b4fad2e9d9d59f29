"""Orbax's arguments for saving and restoring a `Loader` or a `GlobalIterator`.

Users pass `Save(stream)` or `Restore(stream)` to Orbax, which hands them to `StreamHandler`.
Importing this module registers that handler, and so needs Orbax. The files that it writes are
described in `stream/state_files.py`.
"""

import collections
import dataclasses
from typing import TYPE_CHECKING, Any

from hostglobal.base.errors import ConfigError
from hostglobal.base.extras import require
from hostglobal.stream.state_files import Snapshot
from hostglobal.stream.stream import Stream, restore_from, snapshot

if TYPE_CHECKING:
    ocp: Any
else:
    ocp = require("orbax.checkpoint", extra="orbax")

__all__ = ["Restore", "Save"]

_MOST_PENDING = 64  # saves that one handler has under way; Orbax makes a handler for each item


class StreamHandler(ocp.AsyncCheckpointHandler):  # type: ignore[misc]
    """Writes a stream's state into a checkpoint's folder, and reads it back.

    One host writes each file, and then each primary host writes its own if its folder lacks it.
    Orbax does not tell a handler which hosts are primary, but calls `finalize` on just those.
    """

    def __init__(self) -> None:
        # Each save's folder and snapshot, for `finalize`. It is bounded, since nothing tells the
        # hosts that are not primary that a save is over.
        self._pending = collections.deque[tuple[Any, Snapshot]](maxlen=_MOST_PENDING)

    @classmethod
    def typestr(cls) -> str:
        """Checkpoints record the handler by this name."""
        return "hostglobal.checkpoint.StreamHandler"

    async def async_save(self, directory: Any, args: "Save") -> list[Any]:
        # The state is taken at once, while the training loop is still at this step. It is written
        # in the background, when Orbax signals that it has made the folder.
        state = self._take_snapshot(directory, args)

        async def commit() -> None:
            state.write_if_writer(directory)

        return [ocp.future.CommitFutureAwaitingContractedSignals(commit(), name="hostglobal")]

    def save(self, directory: Any, args: "Save") -> None:
        state = self._take_snapshot(directory, args)
        state.write_if_writer(directory)

    def _take_snapshot(self, directory: Any, args: "Save") -> Snapshot:
        state = snapshot(args.stream)
        self._pending.append((directory, state))
        return state

    def finalize(self, directory: Any) -> None:
        """Runs after every host's writes, and before the checkpoint is committed."""
        # This is on Orbax's thread, while the training loop may be adding another save.
        states_by_folder = dict(self._pending.copy())
        state = states_by_folder.get(directory)
        if state is not None:
            state.write_if_missing(directory)

    def restore(self, directory: Any, args: "Restore | None" = None) -> Stream[Any]:
        if args is None:
            raise ConfigError(
                f"{directory} has the state of a stream, which is restored in place. Make the "
                "stream, and pass hg.checkpoint.Restore(stream) for it."
            )
        restore_from(args.stream, directory)
        return args.stream


@dataclasses.dataclass
class _Args(ocp.args.CheckpointArgs):  # type: ignore[misc]
    stream: Stream[Any]

    def __post_init__(self) -> None:
        if not isinstance(self.stream, Stream):
            raise ConfigError(
                f"{type(self).__name__} takes a Loader or a GlobalIterator, but was given a "
                f"{type(self.stream).__name__}. Pass the stream itself, and not its state."
            )


class Save(_Args):
    """Orbax's argument for saving a stream's state, as it is when the manager's `save` is called.

    Args:
      stream: A `Loader` or a `GlobalIterator`.
    """


class Restore(_Args):
    """Orbax's argument for restoring a stream's state, which it sets in place.

    Args:
      stream: A `Loader` or a `GlobalIterator`.
    """


ocp.args.register_with_handler(StreamHandler, for_save=True)(Save)
ocp.args.register_with_handler(StreamHandler, for_restore=True)(Restore)
