"""Copies what the hosts print to our own output, with each line marked by its host.

A thread reads each pipe, so a host never blocks on a full one. Lines are written whole, so those
of different hosts do not mix.
"""

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from typing import IO

_SECONDS_BETWEEN_BARS = 30.0
# What Gloo prints between the numbers of its notice, whenever some devices first connect.
_GLOO_PHRASES = re.compile(
    rb"\[Gloo\] Rank | is connected to | peer ranks\. |Expected number of connected peer ranks is :"
)
_output_lock = threading.Lock()


def relay(pipe: IO[bytes], stream_name: str, host: int) -> None:
    """Copies a host's pipe to our "stdout" or "stderr", until the pipe ends."""
    bar_shown_at = time.monotonic()
    with pipe:
        for line in _lines(pipe):
            if line == b"\r" or _is_only_gloo_notices(line):
                continue
            with _output_lock, contextlib.suppress(OSError, ValueError):  # a closed stream
                stream = getattr(sys, stream_name)  # pytest replaces it for each test

                # A progress bar redraws its line. A log gets one of those now and then.
                if line.endswith(b"\r") and not stream.isatty():
                    if time.monotonic() - bar_shown_at < _SECONDS_BETWEEN_BARS:
                        continue
                    line = line[:-1] + b"\n"
                    bar_shown_at = time.monotonic()
                stream.write(f"[host {host}] {line.decode(errors='replace')}")
                stream.flush()


def _is_only_gloo_notices(line: bytes) -> bool:
    """Whether a line has nothing of the job's own. Notices of several devices may be jumbled."""
    rest, phrases_found = _GLOO_PHRASES.subn(b"", line)
    return phrases_found > 0 and not rest.strip(b"0123456789 \n")


def _lines(pipe: IO[bytes]) -> Iterator[bytes]:
    """Lines with their endings. A carriage return ends one too, as a progress bar needs."""
    unfinished = b""
    while True:
        chunk = os.read(pipe.fileno(), 1 << 16)
        if not chunk:
            break
        lines = (unfinished + chunk).splitlines(keepends=True)
        unfinished = b""
        if not lines[-1].endswith((b"\r", b"\n")):
            unfinished = lines.pop()
        yield from lines
    if unfinished:
        yield unfinished + b"\n"
