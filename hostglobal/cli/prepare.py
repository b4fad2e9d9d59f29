"""Fill and verify the cache for a configuration's data, so that a job builds nothing."""

import argparse
import contextlib
import os
import sys
import time

from hostglobal.base import settings
from hostglobal.base.errors import SourceError, printable
from hostglobal.cli import filling, options
from hostglobal.config.objects import (
    Config,
    check_overlap,
    open_by_stages,
    setting,
    spec_of,
    variant,
    with_own_sources,
)
from hostglobal.config.opening import Stage
from hostglobal.data.sources.source import Source, dataset_of
from hostglobal.data.text.packed import PackedDataset
from hostglobal.io.cache.drafts import CannotWriteError, remove_abandoned
from hostglobal.io.cache.preparation import CheckFailedError, Preparation, preparing
from hostglobal.io.cache.store import Store
from hostglobal.io.storage.spool import spooling

_PROBLEMS_SHOWN = 20
_WELL_FILLED, _FEW_ROWS = 0.9, 10  # a share of the places, and rows a file
# What building each kind of entry is called, unless it is indexing.
_DOINGS = {"views": "selected from", "kept": "kept columns of", "tokenized": "tokenized"}
_DOINGS |= {"packed": "packed"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument(
        "--check",
        action="store_true",
        help="build nothing, and fail if anything is missing or damaged",
    )
    parser.add_argument(
        "--workers",
        type=options.positive,
        metavar="N",
        help="how many processor cores to use (default: all)",
    )
    parser.add_argument(
        "--share",
        type=_share,
        metavar="I/N",
        help="be job I of N, counting from 0, and take only every Nth file. When all are done, "
        "run once more without this",
    )


def _share(text: str) -> slice:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal() and int(number) < int(count)):
        raise argparse.ArgumentTypeError(f"must be like 3/16, from 0/16 to 15/16, not {text!r}")
    return slice(int(number), None, int(count))


def main(args: argparse.Namespace) -> None:
    config, start = options.config_of(args.config, args.set, args.loader), time.monotonic()
    request = filling.Request(args.config, tuple(args.set), args.loader, args.check)
    cores, parts = args.workers or _cores(), dict[str, list[Stage]]()
    if args.workers:
        filling.use_cores(args.workers)
    with preparing(only_checks=args.check) as done:
        try:
            for each in _loaders(config).values():  # before hours of work
                check_overlap(each, may_open=False)
            work: list[filling.Work] = []
            with contextlib.suppress(CheckFailedError):
                work = filling.work_of(request)
            is_shared = args.share or not filling.is_small(work)
            if is_shared:
                filling.fill(request, work[args.share or slice(None)], cores, done)
            if not args.share:
                # A few files alone may have other columns, and so look for entries that no run
                # needs. Opening the whole source finds again whatever is really missing.
                done.problems.clear()
                with spooling([] if is_shared else [each.file for each in work]):
                    parts = _opened(config)
        except CannotWriteError as error:
            lost = "the rest could not" if done.built.total() else "nothing could"
            raise SourceError(
                f"{lost} be kept: {error} Make room, or point {settings.name_of('cache')} "
                "elsewhere, and run this again."
            ) from None
    if problems := sorted(set(done.problems)):
        for problem in problems[:_PROBLEMS_SHOWN]:
            print(printable(problem))
        raise SourceError(
            f"{len(problems):,} or more entries of the cache are missing or damaged. Run "
            "this without --check, to build them."
        )
    if not args.check:
        remove_abandoned(Store(), of_earlier_releases=True)
    for name, stages in parts.items():
        print(f"{printable(name)}: {_summary(stages[-1].source)}")
        if len(stages) > 1:
            print(*map(_kept, stages), sep="\n")
    root, seconds = printable(str(Store().root)), time.monotonic() - start
    if done.tokens:
        print(f"made {done.tokens:,} tokens, or {done.tokens / seconds:,.0f} a second")
    print(f"{_work(done)} in {seconds:.1f} s; the cache is {root}")
    if args.share:
        print("That was one share. When all are done, run this once without --share.")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _loaders(config: Config) -> dict[str | None, Config]:
    """Those that a run could make. With no `train` among them, the top level may be one."""
    found: dict[str | None, Config] = {}
    for name in setting(config, "loaders"):
        if setting(variant(config, name), "source"):
            found[name] = variant(config, name)
    if "train" not in found and None in with_own_sources(config):
        found[None] = config
    return found


def _opened(config: Config) -> dict[str, list[Stage]]:
    """Opens every source as a run would, and gives each part as it is after each step."""
    parts: dict[str, list[Stage]] = {}
    sources = {}
    owners = with_own_sources(config)
    for loader, each in owners.items():
        with contextlib.suppress(CheckFailedError):
            sources[loader], stages = open_by_stages(each)
            for stage in sorted(stages, key=lambda x: x.part or ""):
                name = ".".join(filter(None, (loader, stage.part))) or "source"
                parts.setdefault(name, []).append(stage)

    # A stream checks that its parts belong together, and with a `Budget` sorts them by length.
    for loader, each in _loaders(config).items():
        with contextlib.suppress(CheckFailedError):
            check_overlap(each)
            source = sources.get(loader if loader in owners else None)
            spec = spec_of(each, source, batch_size=1)  # a trainer's adapter may supply the size
            for part in spec.parts:
                part.dataset.identity.row_digests()  # which the cache keeps, for a run to find
    return parts


def _work(done: Preparation) -> str:
    if done.only_checks:
        text = f"verified {done.verified + done.recovered:,} entries"
        if done.recovered:
            text += f" ({done.recovered:,} are of an earlier release, which prepare would adopt)"
        return text
    others = (*_DOINGS, "tokenizers", "token_counts", "masks", "checks")
    parts = [f"indexed {sum(n for kind, n in done.built.items() if kind not in others):,} files"]
    parts += [
        f"{words} {done.built[kind]:,}" for kind, words in _DOINGS.items() if kind in done.built
    ]
    if done.recovered:
        parts.append(f"adopted {done.recovered:,} of an earlier release")
    return ", ".join([*parts, f"verified {done.verified:,}"])


def _kept(stage: Stage) -> str:
    step, tokens = "  " * stage.depth + stage.step, dataset_of(stage.source).token_count
    text = f"  {printable(step):<16}{len(stage.source):>15,} examples"
    text += "" if tokens is None else f"{tokens:>19,} tokens"
    if stage.step in ("tokenize", "chat", "preferences"):
        found = stage.source.summary
        text += f", {found['targets']:,} targets" if found["targets"] != tokens else ""
        text += f", {found['dropped']:,} records dropped" if found["dropped"] else ""
    return text


def _summary(source: Source) -> str:
    dataset = dataset_of(source)
    size = sum(file.size for file in dataset.storage.files) / 1e6
    what = "rows" if isinstance(dataset, PackedDataset) else "examples"
    text = f"{len(source):,} {what} in {len(dataset.storage.files):,} files of {size:,.1f} MB"
    if dataset.blocks is not None and dataset.blocks.rows is not None:
        text += f", {len(dataset.blocks.rows):,} blocks"
    if isinstance(dataset, PackedDataset):
        found = source.summary
        text += f"; {found['fill']:.2%} full, from {found['documents']:,} documents"
        for key in ("split", "truncated", "dropped", "empty"):
            text += f", {found[key]:,} {key}" if found[key] else ""
        if found["fill"] < _WELL_FILLED and len(source) < _FEW_ROWS * len(dataset.storage.files):
            text += " (rows never cross files, so join small files to fill them better)"
    elif dataset.token_count is not None:
        text += f", {dataset.token_count:,} tokens"
    return text
