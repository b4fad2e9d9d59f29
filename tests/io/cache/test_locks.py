"""A lock holds against other processes, whatever this one's other threads do."""

import concurrent.futures
import errno
import fcntl
import subprocess
import sys

import pytest

from hostglobal.io.cache.store import Store

# It takes the byte that release 0.1 takes for a name.
TRY_TO_LOCK = """
import fcntl, sys, zlib
with open(sys.argv[1], "ab") as file:
    for name in sys.argv[2:]:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, zlib.crc32(name.encode()) >> 1)
        except OSError:
            print(name)
"""


@pytest.fixture
def held(cache_folder):
    """Gives those of the names "a" and "b" that another process cannot lock."""
    cache_folder.mkdir(exist_ok=True)
    command = [sys.executable, "-S", "-c", TRY_TO_LOCK, cache_folder / "locks", "a", "b"]
    return lambda: subprocess.check_output(command, text=True).split()


def lock_and_unlock(name):
    with Store().locked(name):
        pass


def test_a_thread_that_is_done_leaves_another_threads_lock_in_place(held):
    with Store().locked("a"), concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(lock_and_unlock, "b").result()
        assert held() == ["a"]
    assert held() == []


@pytest.mark.parametrize("inner", ["a", "b"])
def test_an_inner_lock_leaves_the_outer_one_in_place(held, inner):
    with Store().locked("a"):
        lock_and_unlock(inner)
        assert held() == ["a"]


def test_a_deadlock_that_the_system_only_suspects_is_waited_out(held, monkeypatch):
    real = fcntl.lockf

    def refuse_once(*_):
        monkeypatch.setattr(fcntl, "lockf", real)
        raise OSError(errno.EDEADLK, "Resource deadlock avoided")

    monkeypatch.setattr(fcntl, "lockf", refuse_once)
    with Store().locked("a"):
        assert held() == ["a"]
