"""How `prepare` shares the files among processes, and takes each through all its steps at once."""

import concurrent.futures
import contextlib
import logging
import multiprocessing
import os
import random
import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import jax

from hostglobal.base.errors import SourceError
from hostglobal.base.progress import progress_bar
from hostglobal.cli import options
from hostglobal.config import by_file
from hostglobal.config.objects import Config, with_own_sources
from hostglobal.io.cache.preparation import Preparation, preparing
from hostglobal.io.storage.files import File, Stamp
from hostglobal.io.storage.spool import spooling

# Small files are taken in groups of this many bytes, since opening a source has a fixed cost.
_GROUP_BYTES = 32 << 20
_GROUPS_A_WORKER = 4  # at least, so that the workers end at about the same time


class Request(NamedTuple):
    """What a worker needs to load the configuration."""

    path: str
    overrides: tuple[str, ...]
    loader: str | None
    only_checks: bool


class Work(NamedTuple):
    file: File
    chains: list[int]  # the numbers of those that read it


def work_of(request: Request) -> list[Work]:
    found: dict[Stamp, Work] = {}
    listed: dict[str, list[File]] = {}
    for number, (config, chain) in enumerate(_chains(request)):
        if (key := repr(chain.node)) not in listed:  # loaders mostly share a source
            listed[key] = by_file.files_of(config, chain)
        for file in listed[key]:
            found.setdefault(file.stamp, Work(file, [])).chains.append(number)
    return list(found.values())


def is_small(work: Sequence[Work]) -> bool:
    """Then one process does it best, with its tokenizer's threads."""
    return len(work) < 2 or _size(work) <= _GROUP_BYTES


def use_cores(count: int) -> None:
    """It must be called before the process first tokenizes."""
    os.environ["RAYON_NUM_THREADS"] = str(count)


def fill(request: Request, work: Sequence[Work], cores: int, done: Preparation) -> None:
    """Builds or verifies these files' entries, and adds that to `done`."""
    groups = _grouped(work, min(_GROUP_BYTES, _size(work) // (_GROUPS_A_WORKER * cores)))
    random.SystemRandom().shuffle(groups)  # so that other machines seldom take the same at once
    with (
        progress_bar("preparing", _size(work), "B") as advance,
        contextlib.closing(_results(request, groups, cores)) as results,
    ):
        for group, found in results:
            done.add(found)
            advance(_size(group), found.tokens)


def _size(work: Sequence[Work]) -> int:
    return sum(each.file.size for each in work)


def _grouped(work: Sequence[Work], most: int) -> list[list[Work]]:
    groups, size = list[list[Work]](), 0
    for each in work:
        if not groups or size + each.file.size > most:
            groups.append([])
            size = 0
        groups[-1].append(each)
        size += each.file.size
    return groups


def _results(
    request: Request, groups: list[list[Work]], cores: int
) -> Generator[tuple[list[Work], Preparation], None, None]:
    if (processes := min(cores, len(groups))) < 2:
        yield from ((group, _prepare(request, group)) for group in groups)
        return
    others, context = multiprocessing.active_children(), multiprocessing.get_context("spawn")
    threads = -(-cores // processes)
    with concurrent.futures.ProcessPoolExecutor(processes, context, _start, (threads,)) as pool:
        try:
            started = {pool.submit(_prepare, request, group): group for group in groups}
            for future in concurrent.futures.as_completed(started):
                yield started[future], future.result()
            pool.shutdown()
        except concurrent.futures.BrokenExecutor:
            raise SourceError(
                "a worker process has died, perhaps for lack of memory. What was built is kept, so "
                "run this again, with fewer --workers."
            ) from None
        finally:  # or an error or Ctrl-C would wait for the files that they have begun
            for process in set(multiprocessing.active_children()) - set(others):
                process.kill()


def _start(threads: int) -> None:
    from tqdm import tqdm

    def end_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    use_cores(threads)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leak
    jax.config.update("jax_platforms", "cpu")  # in case a user's function uses JAX
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _prepare(request: Request, group: Sequence[Work]) -> Preparation:
    """Warnings, and errors that the other files may undo, are left to the whole source's opening.

    A filter that keeps nothing of these files is one of those.
    """
    with (
        _without_warnings(),
        preparing(only_checks=request.only_checks, is_partial=True) as done,
        spooling([each.file for each in group]),
    ):
        for number, (config, chain) in enumerate(_chains(request)):
            try:
                if files := [each.file for each in group if number in each.chains]:
                    by_file.apply(config, chain, files)
            except Exception as error:
                # A key that these files lack is null in them, if another file of JSON has it.
                may_be_undone = chain.node.kind == "jsonl" and "has no column" in str(error)
                if error is done.failure and not may_be_undone:
                    raise
    return done


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    def is_about_a_store(record: logging.LogRecord) -> bool:
        return record.module == "requests"  # such as that it is down

    (logger := logging.getLogger("hostglobal")).addFilter(is_about_a_store)
    try:
        yield
    finally:
        logger.removeFilter(is_about_a_store)


def _chains(request: Request) -> list[tuple[Config, by_file.Chain]]:
    config = options.config_of(request.path, list(request.overrides), request.loader)
    return [(x, chain) for x in with_own_sources(config).values() for chain in by_file.chains_of(x)]
