"""Threads and processes that share the work on examples."""

import contextlib
import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import types

import jax
import numpy as np
import psutil
import pytest

import hostglobal as hg
from hostglobal.data.examples.containers import Deferred, Examples
from hostglobal.data.identity import Identity
from hostglobal.data.root import Extent, Root
from hostglobal.data.sources.source import Source
from hostglobal.loader.workers import handle, ipc, turns
from hostglobal.loader.workers import processes as workers
from tests import writers
from tests.helpers import FIXTURES, command, drain, eventually, make_mesh, whole_of
from tests.loader.order import oracle

UNTRIED = "random-transform"  # so that the constructor does not call a transform


def load(source=range(64), **options):
    return hg.Loader(
        source, **{"mesh": make_mesh(data=2), "batch_size": 8, "epochs": None} | options
    )


def take(loader, steps):
    return [jax.tree.map(whole_of, batch) for batch in itertools.islice(loader, steps)]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stop_the_clock(monkeypatch, folder):
    """Makes time pass for the host's watch on its workers only as a transform says it does.

    Returns the function with which a transform spends some seconds. It hands them to the host 15 at
    a time, through a file that the host removes when it next looks at its clock.
    """
    tick = folder / "tick"
    ticks_seen = []

    def monotonic():
        with contextlib.suppress(FileNotFoundError):
            tick.unlink()
            ticks_seen.append(15)
        return sum(ticks_seen)

    def spend(seconds):
        for _ in range(seconds // 15):
            tick.touch()
            while tick.exists():
                os.sched_yield()

    is_answered = ipc.Slot.is_answered
    monkeypatch.setattr(ipc.Slot, "is_answered", lambda slot, _: is_answered(slot, 0.005))
    clock = types.SimpleNamespace(monotonic=monotonic, sleep=time.sleep)
    monkeypatch.setattr(handle, "time", clock)
    return spend


def test_a_generator_is_its_positions_whatever_became_of_the_last():
    kept = []

    def transform(i, rng):
        if i % 3 == 0:
            kept.append((i, rng if i % 2 else rng.bit_generator))
            return 0.0
        return rng.random(dtype=np.float32) + rng.random(i % 4).sum()  # leaves half a word unused

    loader = load(transform=transform, batch_size=32, prefetch=0, seed=5)
    kept.clear()
    found = next(loader).tolist()
    for i, each in kept:
        assert np.random.default_rng(each).random() == oracle.generator(5, i).random()
    assert found == np.float32([transform(i, oracle.generator(5, i)) for i in range(32)]).tolist()


def test_workers_change_no_batch_of_any_source_and_are_kept(tmp_path):
    class Own:
        def __init__(self):
            self.ids = np.arange(48)
            self.ids.tofile(tmp_path / "ids")
            self.mapped = np.memmap(tmp_path / "ids", np.int64, "r")

        def __len__(self):
            return 48

        def __getitem__(self, index):
            return {"id": self.ids[index] + self.mapped[index]}

    def transform(example, rng):
        number = writers.id_of(example) if "id" in example or "inputs" in example else len(example)
        if number == 7:
            raise ValueError("a bad one")
        return {"x": np.float32([number, rng.random()]), "n": number, "pid": os.getpid()}

    parts = {s: writers.read(writers.write(tmp_path / s, s), s) for s in writers.FORMATS}
    parts |= {"own": Own(), "list": [{"id": 3}], "arrays": {"id": np.arange(9)}}
    parts["tfds"] = hg.sources.tfds(FIXTURES / "tfds/squares", split="train")
    parts["pack"] = hg.Pack(parts["idx"], seq_len=4)
    options = {"transform": transform, "shuffle": True, "batch_size": 64}
    options |= {"skip_bad": 64, "with_valid": True}
    expected, pids = take(load(hg.Mix(parts), **options), 6), set()
    with load(hg.Mix(parts), workers=2, **options) as loader:
        state = loader.get_state()
        for move, first in [
            (loader.reset, 0),
            (lambda: loader.seek(3), 3),
            (lambda: loader.set_state(state), 0),
        ]:
            move()
            for (batch, valid), (same, mask) in zip(take(loader, 3), expected[first:]):
                pids |= set(batch.pop("pid")[valid].tolist())
                np.testing.assert_equal((batch, valid), ({k: same[k] for k in batch}, mask))
    assert len(pids - {os.getpid()}) == len(pids) == 2
    assert all(map(is_gone, pids))


def test_results_larger_than_the_shared_memory_pass_through_it():
    def transform(i, rng):
        return np.arange(i, i + ipc.SLOT_BYTES * 5 // 32, dtype=np.int32), np.uint8([i] * 3)

    with load(transform=transform, workers=1, batch_size=4, prefetch=0) as loader:
        for step, batch in enumerate(take(loader, 2)):
            rows = [transform(i, None) for i in range(4 * step, 4 * step + 4)]
            np.testing.assert_equal(batch, tuple(map(np.stack, zip(*rows))))


@pytest.mark.parametrize("options", [{"read_threads": 2}, {"workers": 2}])
def test_a_slow_example_does_not_idle_the_others(tmp_path, options):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)

    def transform(i, rng):
        with open(pipe, "r+b", buffering=0) as file:
            if i == 0:
                file.read(1)  # which waits until the batch after the next has been begun
            if i in range(16, 24):
                file.write(b".")
        return i

    with (
        open(pipe, "r+b", buffering=0),  # so that the pipe keeps what is written to it
        load(transform=transform, allow=UNTRIED, timeout=60, **options) as loader,
    ):
        assert next(loader).tolist() == list(range(8))


def test_threads_live_as_long_as_the_stream():
    def ours():
        return [t for t in threading.enumerate() if t.name.startswith("hostglobal-prepare")]

    before, seen = set(ours()), set()
    loader = load(
        transform=lambda i, rng: seen.add(threading.current_thread()) or i, read_threads=2
    )
    seen.clear()
    take(loader, 20)
    assert len(seen) <= 2
    del loader
    eventually(lambda: set(ours()) <= before)


def test_a_worker_that_raises_dies_or_hangs_is_named_on_every_host_and_replaced(
    run_hosts, tmp_path
):
    def host():
        spend = stop_the_clock(pytest.MonkeyPatch(), tmp_path)

        def transform(i, rng):
            fault = (tmp_path / "fault").read_text() if i == 21 else ""
            if fault == "raises":
                raise KeyError("no such label")
            if fault == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "hangs":
                spend(570)  # a little less than the stream's own timeout
            return i

        found = {}
        options = {"epochs": 1, "timeout": 600, "workers": jax.process_index()}
        with load(transform=transform, **options) as loader:
            for fault in ("raises", "dies", "hangs", ""):
                if jax.process_index():
                    (tmp_path / "fault").write_text(fault)
                loader.reset()
                hg.all_reduce(0, mesh=make_mesh())
                steps, error = drain(loader, lambda _: 1)
                text = "\n".join([str(error), *getattr(error, "__notes__", ())])
                found[fault] = len(steps), type(error), text, str(error and error.__cause__)
        return found

    peer, own = run_hosts(host)
    assert [each[:2] for each in peer.values()] == [(2, hg.HostFailedError)] * 3 + [(8, type(None))]
    kinds = [KeyError, hg.SourceError, hg.HostTimeoutError]
    assert [each[:2] for each in own.values()] == [(2, kind) for kind in kinds] + [(8, type(None))]
    for fault, words in [("raises", "index 21"), ("dies", "died of SIGKILL"), ("hangs", "stuck")]:
        for text in (peer[fault][2], own[fault][2]):
            assert words in text
            assert "worker 0 of host 1" in text
    assert "in transform" in own["raises"][3]


def test_no_task_overtakes_an_earlier_one_that_it_could_then_hold_up(monkeypatch):
    # The first task is held back until the second has either waited for its turn, or overtaken it.
    is_settled = threading.Event()
    done = []

    class WatchedLock(threading.Semaphore):
        def acquire(self):
            if not super().acquire(blocking=False):
                is_settled.set()
                super().acquire()

    monkeypatch.setattr(turns, "threading", types.SimpleNamespace(Lock=WatchedLock))

    class Example:
        def __init__(self, index):
            self.index = index

        def __reduce__(self):  # on the thread that hands it to a worker
            if self.index == 2:
                is_settled.set()
            if self.index == 0 and threading.current_thread().name == "hostglobal-prepare":
                assert is_settled.wait(60)
            return int, (self.index,)

    def transform(index, rng):
        done.append(index)
        return len(done)

    with load(
        list(map(Example, range(8))), transform=transform, workers=1, allow=UNTRIED
    ) as loader:
        assert next(loader).tolist() == [1, 2, 3, 4, 5, 6, 7, 8]


def test_a_stuck_task_gives_way_to_an_earlier_step(monkeypatch):
    monkeypatch.setattr(workers, "_SHARE_OF_TIMEOUT", 2)  # so that waiting it out is no way out
    monkeypatch.setattr(handle, "ABANDONED_SHARE", 0.002)

    def transform(i, rng):
        if i < 2:  # with no good row, step 0 reads on for the shapes, behind steps 1 and 2
            raise ValueError("a bad one")
        if i == 5:
            threading.Event().wait()
        return i

    options = {"batch_size": 2, "skip_bad": 2, "with_valid": True, "timeout": 60}
    with load(transform=transform, workers=1, **options) as loader:
        (_, valid), (ids, _) = take(loader, 2)
    assert (valid.tolist(), ids.tolist()) == ([False, False], [2, 3])


def test_time_in_a_workers_queue_is_not_time_stuck(monkeypatch, tmp_path):
    spend = stop_the_clock(monkeypatch, tmp_path)

    def transform(i, rng):
        if i < 2:  # a task may take 480 s, and the second is queued while the first runs
            spend(420)
        return i

    with load(transform=transform, workers=1, allow=UNTRIED, timeout=600) as loader:
        assert next(loader).tolist() == list(range(8))


def test_a_loader_that_is_closed_as_its_worker_fails_starts_no_other(monkeypatch):
    monkeypatch.setattr(workers, "_SHARE_OF_TIMEOUT", 0.2 / 600)
    threads, children = set(threading.enumerate()), set(psutil.Process().children())

    def transform(i, rng):
        if i == 0:
            threading.Event().wait()
        return i

    loader = load(transform=transform, workers=1, allow=UNTRIED)
    monkeypatch.setattr(subprocess.Popen, "send_signal", lambda *_: loader._abandon())
    with pytest.raises(hg.StateError, match="closed"):
        next(loader)
    eventually(lambda: set(threading.enumerate()) <= threads)
    assert set(psutil.Process().children()) <= children


def test_workers_run_each_steps_own_make_and_keep_no_old_ones():
    pickles = []

    class Steady(Root):
        identity = Identity("steady")

        def __getstate__(self):
            pickles.append(1)

        def fetch(self, indices, epochs):
            return Deferred(self.read, indices.tolist())

        def read(self, items):
            return Examples((i, i, os.getpid()) for i in items)

    class Changing(Steady):
        def fetch(self, indices, epochs):
            def make(items):
                return Examples((i, make.rows[0] + i % 4, os.getpid()) for i in items)

            make.rows = indices  # so it refers to itself, and has an array in shared memory
            return Deferred(make, indices.tolist())

    def files_of(pid):
        return psutil.Process(pid).num_fds()

    extents = [Extent(400)]
    mix = hg.Mix({"a": Source(Steady(extents)), "b": Source(Changing(extents))})
    with load(mix, workers=1) as loader:
        pid = take(loader, 2)[0][2][0].item()
        before = files_of(pid), files_of(os.getpid())
        for asked, made, _ in take(loader, 40):
            assert made.tolist() == asked.tolist()
        assert files_of(pid) < before[0] + 8
        assert files_of(os.getpid()) < before[1] + 8
    assert len(pickles) == 1


def test_a_script_needs_no_guard_and_a_killed_host_leaves_nothing(tmp_path):
    (tmp_path / "run.py").write_text("""
import ctypes, os, jax, numpy as np, hostglobal as hg
print("the script runs", flush=True)
def transform(i, rng):
    if i >= 8:
        print(os.getpid(), jax.default_backend(), jax.distributed.is_initialized(), flush=True)
        ctypes.PyDLL(None).sleep(999)  # with the GIL
    return i
mesh = hg.make_mesh({"data": 1})
list(hg.Loader(range(64), batch_size=8, mesh=mesh, transform=transform, workers=2))
""")
    before = set(os.listdir("/dev/shm"))
    options = {"stdout": subprocess.PIPE, "text": True, "cwd": tmp_path}
    with subprocess.Popen([sys.executable, "run.py"], **options) as process:
        try:
            first, second = process.stdout.readline(), process.stdout.readline().split()
            pids = [child.pid for child in psutil.Process(process.pid).children()]
            mapped = [m.path for pid in pids for m in psutil.Process(pid).memory_maps()]
        finally:
            process.kill()
        eventually(lambda: all(map(is_gone, pids)))
        assert "script" not in process.stdout.read()
    assert (first, second[1:], len(pids)) == ("the script runs\n", ["cpu", "False"], 2)
    assert not [
        path for path in mapped if os.path.basename(path) in set(os.listdir("/dev/shm")) - before
    ]


def test_other_libraries_workers_do_not_reach_the_real_initialize_under_launch(tmp_path):
    (tmp_path / "run.py").write_text("""
import multiprocessing, jax
assert jax.distributed.initialize.__module__ == "hostglobal.testing.worker"
jax.distributed.initialize()
if __name__ == "__main__":
    for method in ("spawn", "forkserver"):
        child = multiprocessing.get_context(method).Process(target=print, args=(method,))
        child.start()
        child.join()
        assert child.exitcode == 0
""")
    done = command("launch", "--hosts", 1, tmp_path / "run.py")
    assert done.returncode == 0, done.stderr
    assert "forkserver" in done.stdout


def test_what_cannot_be_sent_to_workers_is_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(hg.ConfigError, match="the transform.*read_threads"):
        load(transform=lambda i, rng: lock and i, workers=1)


def test_a_worker_that_is_killed_while_idle_is_named_and_a_copied_generator_is_warned_of(caplog):
    own = np.random.default_rng(0)
    with load(
        transform=lambda i, rng: own and os.getpid(), workers=1, prefetch=0, allow=UNTRIED
    ) as loader:
        os.kill(pid := int(next(loader)[0]), signal.SIGKILL)
        eventually(lambda: is_gone(pid))
        with pytest.raises(hg.SourceError, match=f"process {pid}. died of SIGKILL, between tasks"):
            next(loader)
    del loader
    gc.collect()  # which the failed send's traceback must survive
    assert "a random generator of its own" in caplog.text


class OwnGenerator:
    fingerprint = "noisy"

    def __init__(self, scale):
        self.rng, self.scale = np.random.default_rng(0), scale

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return index + (self.scale and self.rng.random())


def test_a_source_that_draws_from_its_own_generator_is_refused_with_workers(caplog):
    with pytest.raises(hg.ConfigError, match="generator of its own.*random-transform"):
        load(OwnGenerator(1), workers=2)
    with load(OwnGenerator(0), workers=2) as loader:
        assert next(loader).tolist() == list(range(8))
    assert not caplog.text
