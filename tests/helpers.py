"""What tests of several areas share: meshes, oracles, and ways to watch or disturb the library."""

import contextlib
import linecache
import logging
import os
import subprocess
import sys
import time
from pathlib import Path
from traceback import walk_stack

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures"
COMMAND = [sys.executable, "-m", "hostglobal"]


def make_mesh(order=None, explicit=False, **sizes):
    """A mesh that devices fill in order, or in `order`. With no sizes, all are on `data`."""
    sizes = sizes or {"data": jax.device_count()}
    shape = list(sizes.values())
    if order is None:
        order = range(np.prod(shape))
    devices = np.array([jax.devices()[i] for i in order]).reshape(shape)
    kind = AxisType.Explicit if explicit else AxisType.Auto
    return Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))


def assert_stores(array, whole):
    """The oracle: each local device stores what JAX's index map says it should of `whole`."""
    assert array.shape == whole.shape
    assert array.addressable_shards
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(np.asarray(shard.data), whole[shard.index])


def _identity(array):
    """One function for all calls, so that JAX compiles it once for each shape and sharding."""
    return array


def whole_of(array):
    """The value of a global array, through JAX alone."""
    replicated = jax.NamedSharding(array.sharding.mesh, jax.P())
    return np.asarray(jax.jit(_identity, out_shardings=replicated)(array))


def outcome(function):
    """The result of `function`, or the exception that it raised."""
    try:
        return function()
    except Exception as error:
        return error


def drain(stream, read=lambda batch: batch):
    """What `read` makes of each step, and the exception that ended the stream, if any."""
    steps = []
    error = outcome(lambda: steps.extend(map(read, stream)))
    return steps, error


def eventually(condition, seconds=20):
    """Waits until `condition()` is true, and fails if it never is."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


@contextlib.contextmanager
def interrupted_at_line(count):
    """Ctrl-C, as this thread is about to run its `count`th line of hostglobal in the block."""

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_globals.get("__name__", "").startswith("hostglobal."):
            return None
        if event == "call" and "__del__" in (f.f_code.co_name for f, _ in walk_stack(frame)):
            return None  # a finalizer would swallow it
        # No signal is handled between a `with` block and its exit, where there is a line event.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        if event == "line" and not text.lstrip().startswith("with "):
            count -= 1
        if count == 0:
            raise KeyboardInterrupt  # which also ends the tracing
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


@contextlib.contextmanager
def logged():
    """The library's warnings, on hosts too, where there is no `caplog`."""
    lines = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("hostglobal").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("hostglobal").removeHandler(handler)


def warnings_of_subprocesses(folder, monkeypatch):
    """A file to which every Python that starts from now on adds the library's warnings."""
    startup = folder / ".startup"
    startup.mkdir()
    log = startup / "warnings"
    log.touch()
    (startup / "sitecustomize.py").write_text(
        "import logging\n"
        f"logging.getLogger('hostglobal').addHandler(logging.FileHandler({str(log)!r}))\n"
        "logging.getLogger('hostglobal').addHandler(logging.lastResort)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(startup), prepend=os.pathsep)
    return log


def command(*args, **options):
    """Runs `hostglobal ARGS` in a process of its own."""
    return subprocess.run(
        [*COMMAND, *map(str, args)], capture_output=True, text=True, timeout=240, **options
    )


def in_version_3(state):
    """A loader's state of version 2, as it is written today."""
    fingerprint = state["fingerprint"]
    if fingerprint["stages"][0]["weights"]:
        fingerprint = fingerprint | {"unit": "examples", "exact": False}
    return state | {"version": 3, "fingerprint": fingerprint}


def check_resumes_exactly(make, read, *, steps, after):
    """The one checker for every resumable stream: `make()` builds it anew."""
    unbroken = make()
    expected = [read(next(unbroken)) for _ in range(steps)]

    first = make()
    seen = [read(next(first)) for _ in range(after)]
    state = first.get_state()
    second = make()
    second.set_state(state)
    assert seen + [read(next(second)) for _ in range(steps - after)] == expected

    first.set_state(state)  # in mid-run, with batches prefetched
    next(first)
    first.set_state(state)
    assert read(next(first)) == expected[after]
    return expected
