"""Threads and processes that share the work on examples, and advice on when to use them."""

import gc
import itertools
import mmap
import os
import signal
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import psutil
import pytest

import hostglobal as hg
from hostglobal.data.examples.containers import Deferred, Examples
from hostglobal.data.identity import Identity
from hostglobal.data.root import Extent, Root
from hostglobal.data.sources.source import Source
from hostglobal.loader.workers import handle, ipc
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
    def transform(i, rng):
        (tmp_path / str(i)).touch()
        deadline = time.monotonic() + 20
        while i == 0 and not any((tmp_path / str(n)).exists() for n in range(16, 24)):
            assert time.monotonic() < deadline, "nobody went on to a later batch"
            time.sleep(0.01)
        return i

    with load(transform=transform, allow=UNTRIED, **options) as loader:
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
    def transform(i, rng):
        fault = (tmp_path / "fault").read_text() if i == 21 else ""
        if fault == "raises":
            raise KeyError("no such label")
        if fault == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "hangs":
            time.sleep(999)
        return i

    def host():
        found, options = {}, {"epochs": 1, "timeout": 5, "workers": jax.process_index()}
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


def test_no_task_overtakes_an_earlier_one_that_it_could_then_hold_up():
    third_is_ready, done = threading.Event(), []

    class Example:
        def __init__(self, index):
            self.index = index

        def __reduce__(self):  # on the thread that hands it to a worker
            if self.index == 2:
                third_is_ready.set()
            if self.index == 0 and threading.current_thread().name == "hostglobal-prepare":
                third_is_ready.wait(0.2)  # in vain, unless the second has overtaken it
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
            time.sleep(999)
        return i

    options = {"batch_size": 2, "skip_bad": 2, "with_valid": True, "timeout": 60}
    with load(transform=transform, workers=1, **options) as loader:
        (_, valid), (ids, _) = take(loader, 2)
    assert (valid.tolist(), ids.tolist()) == ([False, False], [2, 3])


def test_time_in_a_workers_queue_is_not_time_stuck(monkeypatch):
    monkeypatch.setattr(workers, "_SHARE_OF_TIMEOUT", 1.5 / 600)
    with load(
        transform=lambda i, rng: time.sleep(0.8 * (i < 2)) or i, workers=1, allow=UNTRIED
    ) as loader:
        assert next(loader).tolist() == list(range(8))


def test_a_loader_that_is_closed_as_its_worker_fails_starts_no_other(monkeypatch):
    monkeypatch.setattr(workers, "_SHARE_OF_TIMEOUT", 0.2 / 600)
    threads, children = set(threading.enumerate()), set(psutil.Process().children())
    loader = load(transform=lambda i, rng: i or time.sleep(999), workers=1, allow=UNTRIED)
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

    with load(
        hg.Mix({"a": Source(Steady([Extent(400)])), "b": Source(Changing([Extent(400)]))}), workers=1
    ) as loader:
        pid = take(loader, 2)[0][2][0].item()
        before = files_of(pid), files_of(os.getpid())
        for asked, made, _ in take(loader, 40):
            assert made.tolist() == asked.tolist()
        assert files_of(pid) < before[0] + 8
        assert files_of(os.getpid()) < before[1] + 8
    assert len(pickles) == 1


def stored_and_loaded(value, meanwhile=lambda: None):
    """What a worker gets of `value`, and how many bytes were copied for it."""
    stored = ipc.Stored(value)
    meanwhile()
    return ipc.load(os.dup(stored.file.fileno()), stored.sizes), sum(stored.sizes)


def mapped_range(path, mode="r", first=0):
    np.save(path, np.arange(first, first + 100_000).reshape(-1, 100))
    return np.load(path, mmap_mode=mode)


VIEWS = {
    "whole": lambda x: x,
    "slice": lambda x: x[300:900],
    "strided and reversed": lambda x: x[::-2, 5::3],
    "transposed": lambda x: x[1:].T,
    "plain array": lambda x: np.asarray(x[7:]),
    "column": lambda x: x.view([("a", "i4"), ("b", "i4")])["a"],
    "records": lambda x: x.view([("a", "i8")]).view(np.recarray),
    "windows": lambda x: np.lib.stride_tricks.sliding_window_view(x.ravel()[9:], 3),
    "through a buffer": lambda x: np.frombuffer(x[3:].data, np.uint16),
    "far into the file": lambda x: np.memmap(x.filename, "i8", "r", 3 * mmap.PAGESIZE + 8)[1:],
}


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
@pytest.mark.parametrize("kind", VIEWS)
def test_views_of_a_memmap_are_shared_unless_it_is_copy_on_write(tmp_path, kind, mode):
    mapped = mapped_range(tmp_path / "x.npy", mode)
    if mode != "r":
        mapped[500] = -1
    view = VIEWS[kind](mapped)
    found, copied = stored_and_loaded(view)
    np.testing.assert_array_equal(found, view, strict=True)
    assert type(found) is type(view)
    assert (copied < view.nbytes / 10) == (mode != "c" or kind == "far into the file")


def test_a_workers_edits_reach_neither_a_mapped_file_nor_its_host(tmp_path):
    mapped = mapped_range(tmp_path / "x.npy", "r+")
    (rows, same_rows), _ = stored_and_loaded([mapped[1:], mapped[1:]])
    rows[0, 0] = -1
    assert (same_rows[0, 0], mapped[1, 0], rows.filename) == (-1, 100, mapped.filename)


@pytest.mark.parametrize("kind", ["whole", "slice"])
@pytest.mark.parametrize("when", ["before pickling", "before a worker starts"])
@pytest.mark.parametrize("change", ["deleted", "replaced", "renamed"])
def test_a_memmap_keeps_its_contents_whatever_becomes_of_its_name(tmp_path, change, when, kind):
    path = tmp_path / "x.npy"
    view = VIEWS[kind](mapped_range(path))

    def change_file():
        path.rename(tmp_path / "y.npy") if change == "renamed" else path.unlink()
        if change != "deleted":
            mapped_range(path, first=1)

    if when == "before pickling":
        change_file()
        found, _ = stored_and_loaded(view)
    else:
        found, _ = stored_and_loaded(view, change_file)
    np.testing.assert_array_equal(found, view)


def test_workers_map_the_files_of_a_source_and_a_transform(tmp_path):
    class Column:
        def __init__(self):
            self.values = mapped_range(tmp_path / "source.npy")[2:, 1]

        def __len__(self):
            return len(self.values)

        def __getitem__(self, index):
            return self.values[index]

    table = np.asarray(mapped_range(tmp_path / "table.npy")).ravel()[5:]
    with load(Column(), transform=lambda x, rng: (table[x], os.getpid()), workers=1) as loader:
        values, pids = take(loader, 1)[0]
        paths = {each.path for each in psutil.Process(pids[0].item()).memory_maps()}
    assert values.tolist() == [206, 306, 406, 506, 606, 706, 806, 906]
    assert {str(tmp_path / "source.npy"), str(tmp_path / "table.npy")} <= paths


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


class Slow:
    fingerprint = "slow"

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return time.sleep(0.005) or index


class SlowBatches(Slow):
    def read_batch(self, indices):
        return time.sleep(0.04) or indices


def advice_after(stream, pause=0.0):
    for _ in itertools.islice(stream, 8):
        time.sleep(pause)
    return stream.stats.advice


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: load(Slow()), "on decoding: try more workers"),
        (lambda: load(SlowBatches()), "on fetching"),
        (lambda: load(transform=lambda i, rng: Slow()[i], read_threads=2), "on the transform"),
        (
            lambda: hg.GlobalIterator(
                map(SlowBatches().read_batch, np.ones((9, 8))), mesh=make_mesh()
            ),
            "on the wrapped iterator",
        ),
    ],
)
def test_stats_name_the_stage_that_the_loop_waits_on(make, words):
    assert words in advice_after(stream := make())
    assert words in str(stream.stats)


def test_stats_name_a_slow_peer_and_say_nothing_if_nobody_waits(run_hosts):
    def host():
        delay = 0.02 * jax.process_index()
        return advice_after(load(transform=lambda i, rng: time.sleep(delay) or i))

    fast, slow = run_hosts(host)
    assert "slow peer: look at the stats of host 1" in fast
    assert "on the transform" in slow
    assert advice_after(load(prefetch=8), 0.1) is None
