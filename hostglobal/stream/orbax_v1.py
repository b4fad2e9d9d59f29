"""Writes a stream's state for Orbax's v1 API, which has no public way to ask who commits a save."""

import importlib
from collections.abc import Awaitable
from typing import Any

import jax

from hostglobal.stream.state_files import Snapshot

_V1 = "orbax.checkpoint.experimental.v1"


def write_in_background(taken: Snapshot, directory: Any) -> Awaitable[None]:
    try:
        context = importlib.import_module(f"{_V1}._src.context.context").get_context()
        operations = importlib.import_module(f"{_V1}._src.synchronization.synchronization")
        options, operation = context.multiprocessing_options, operations.get_operation_id()
        primary, active = options.primary_host, options.active_processes
    except (ImportError, AttributeError):
        primary = None

    async def write() -> None:
        folder = await directory.await_creation()
        if primary is None:  # each host commits a folder, which the writer may not share
            return taken.write_if_missing(folder)
        if primary == jax.process_index() and active and taken.writer not in active:
            taken.write_if_missing(folder)
        else:
            taken.write_if_writer(folder)
        # Orbax commits as soon as the primary host is done, and leaves it to us to wait for others.
        await importlib.import_module(_V1).multihost.sync_global_processes(
            f"hostglobal:{folder.name}", operation_id=operation, processes=active
        )

    return write()
