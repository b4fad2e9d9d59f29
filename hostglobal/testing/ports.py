"""A port on loopback for a coordinator that another process will start."""

import contextlib
import socket
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A free port, which on Linux is given to no other socket until the block ends.

    A host takes seconds to import JAX. In that time the system could give a port that is merely
    free to some outgoing connection, and the coordinator would then crash as it starts.
    """
    with socket.socket() as holder:
        # Linux lets a server bind beside a socket that has this option and does not listen.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port: int = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()
        yield port
