"""Orbax's arguments for saving and restoring a `Loader` or a `GlobalIterator`."""

import dataclasses
from typing import TYPE_CHECKING, Any

from hostglobal.errors import ConfigError
from hostglobal.extras import require
from hostglobal.streaming.stream import Stream, restore_from, snapshot

if TYPE_CHECKING:
    ocp: Any
else:
    ocp = require("orbax.checkpoint", extra="orbax")

__all__ = ["Restore", "Save"]


class StreamHandler(ocp.AsyncCheckpointHandler):  # type: ignore[misc]
    """Checkpoints record it by this name."""

    async def async_save(self, directory: Any, args: "Save") -> list[Any]:
        write = snapshot(args.stream)  # now, while the loop is still at this step

        async def commit() -> None:
            write(directory)

        return [ocp.future.CommitFutureAwaitingContractedSignals(commit(), name="hostglobal")]

    def save(self, directory: Any, args: "Save") -> None:
        snapshot(args.stream)(directory)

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
    """Saves the stream's state as it is when the manager's `save` is called."""


class Restore(_Args):
    """Sets the stream's state in place."""


ocp.args.register_with_handler(StreamHandler, for_save=True)(Save)
ocp.args.register_with_handler(StreamHandler, for_restore=True)(Restore)
