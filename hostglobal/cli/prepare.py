"""`hostglobal prepare` fills and verifies the cache, so that a job builds nothing.

Its last act is to open every source just as a run would, which builds whatever is missing. That
alone would do the whole job, in one process. Before it, filling.py does most of the work in
parallel, a few files at a time.

A source that comes in waves is opened one wave after another. With `--steps`, that is all that is
done for it, since only a wave's length says whether another is needed.
"""

import argparse
import contextlib
import os
import sys
import time
from typing import Any

from hostglobal.base import settings
from hostglobal.base.errors import ConfigError, SourceError, printable
from hostglobal.cli import filling, options
from hostglobal.config import overlap
from hostglobal.config.opening import Stage
from hostglobal.config.section import Section
from hostglobal.data.sources.source import Source, dataset_of
from hostglobal.data.text.packed import PackedDataset
from hostglobal.data.views import lineage
from hostglobal.io.cache.drafts import CannotWriteError, remove_abandoned
from hostglobal.io.cache.preparation import CheckFailedError, Preparation, preparing
from hostglobal.io.cache.store import Store
from hostglobal.loader.rolling.waves import Waves
from hostglobal.loader.rolling_spec import RollingSpec

_PROBLEMS_SHOWN = 20
_WELL_FILLED = 0.9  # of the places in packed rows
_FEW_ROWS = 10  # for each file

# What building each kind of entry is called. Any other kind is an index, unless it is uncounted.
_VERBS = {
    "views": "selected from",
    "kept": "kept columns of",
    "tokenized": "tokenized",
    "packed": "packed",
}
_UNCOUNTED = ("tokenizers", "token_counts", "masks", "checks")

# By a name such as "eval.web": each part's stages; or for a `Rolling`, its waves.
Parts = dict[str, list[Stage] | Waves]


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
    parser.add_argument(
        "--steps",
        type=options.positive,
        metavar="N",
        help="of a source with `rolling`, build only the waves that the first N steps need",
    )


def _share(text: str) -> slice:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal() and int(number) < int(count)):
        raise argparse.ArgumentTypeError(f"must be like 3/16, from 0/16 to 15/16, not {text!r}")
    return slice(int(number), None, int(count))


def main(args: argparse.Namespace) -> None:
    section = options.section_of(args)
    start = time.monotonic()
    if args.steps and args.share:
        raise ConfigError(
            "--steps cannot go with --share, since no share knows how many waves the steps need. "
            "Run it without --share on each machine, and they share the work by themselves."
        )
    if args.workers:
        filling.use_cores(args.workers)

    parts: Parts = {}
    put_off: list[str] = []
    with preparing(only_checks=args.check) as done:
        try:
            if args.share:
                put_off = _prepare_share(section, args, done)
            else:
                parts = _prepare_all(section, args, done)
        except CannotWriteError as error:
            lost = "the rest could not" if done.built.total() else "nothing could"
            raise SourceError(
                f"{lost} be kept: {error} Make room, or point {settings.name_of('cache')} "
                "elsewhere, and run this again."
            ) from None
    _raise_if_problems(done)
    if not args.check:
        remove_abandoned(Store(), of_earlier_releases=True)

    _report(parts, done, seconds=time.monotonic() - start)
    if put_off:
        print("Some files' steps are left for the whole source, since on those files alone:")
        for reason in sorted(set(put_off))[:_PROBLEMS_SHOWN]:
            print(f"  {printable(reason)}")
    if args.share:
        print("That was one share. When all are done, run this once without --share.")


def _prepare_share(section: Section, args: argparse.Namespace, done: Preparation) -> list[str]:
    """Does what can be done on one share of the files, and gives the refusals that it put off."""
    _check_listings(section)
    with contextlib.suppress(CheckFailedError):
        work = filling.Work(options.choice_of(args), section)
        with work.spooling(args.share):
            return work.fill(args.share, args.workers or _core_count(), done)
    return []


def _prepare_all(section: Section, args: argparse.Namespace, done: Preparation) -> Parts:
    suspects = _check_listings(section)
    with contextlib.ExitStack() as until_the_end:
        with contextlib.suppress(CheckFailedError):
            work = filling.Work(options.choice_of(args), section, with_rolling=not args.steps)
            until_the_end.enter_context(work.spooling(slice(None)))
            if not work.is_small:
                work.fill(slice(None), args.workers or _core_count(), done)

        # A few files alone may have other columns, and so look for entries that no run needs.
        # Opening the whole source finds again whatever is really missing.
        done.problems.clear()
        for suspect in suspects:
            with contextlib.suppress(CheckFailedError):
                suspect.check()
        return _open_as_a_run_would(section, args.steps)


def _check_listings(section: Section) -> list[overlap.Suspect]:
    """Refuses a plain overlap before hours of work, and gives what only the data can decide."""
    return overlap.check_listings([*_loaders(section).values(), *section.with_own_data().values()])


def _core_count() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))  # a batch system may give a job only some
    return os.cpu_count() or 1


def _loaders(section: Section) -> dict[str | None, Section]:
    """Gives those that a run could make. With no `train` among them, the top level may be one."""
    loaders: dict[str | None, Section] = {
        name: loader for name, loader in section.loaders.items() if loader.settings.source
    }
    if "train" not in loaders and None in section.with_own_data():
        loaders[None] = section
    return loaders


def _open_as_a_run_would(section: Section, steps: int | None) -> Parts:
    """Opens every source, and lays out every stream. A check goes on past those that it cannot."""
    parts: Parts = {}
    sources: dict[str | None, Any] = {}
    owners = section.with_own_data()
    for name, owner in owners.items():
        with contextlib.suppress(CheckFailedError):
            opened = owner.open()
            sources[name] = opened.source
            for part in sorted(opened.stages, key=str):
                parts[_title(name, part)] = opened.stages[part]

    # A stream checks that its parts belong together, and with a `Budget` sorts them by length.
    for name, loader in _loaders(section).items():
        with contextlib.suppress(CheckFailedError):
            loader.configure_process()
            source = sources.get(name if name in owners else None)
            if source is None:
                source = loader.open().source
            stream = loader.stream(source, default_batch_size=1)  # a trainer may supply the size
            for stream_part in stream.parts:
                stream_part.dataset.identity.row_digests()  # which the cache keeps for a run

            if isinstance(stream, RollingSpec):
                _build_waves(loader, stream, steps)
                for number, timeline in stream.timelines.items():
                    parts[_title(name, stream.parts[number].name)] = timeline.waves
    return parts


def _title(loader: str | None, part: str | None) -> str:
    return ".".join(filter(None, (loader, part))) or "source"


def _build_waves(loader: Section, stream: RollingSpec, steps: int | None) -> None:
    """Builds the waves that so many steps need, or with None all of them."""
    if steps is not None:
        if loader.batch_size is None:
            raise ConfigError("--steps needs the batch size. Pass it, as in --set batch_size=256.")
        stream.waves_before(steps)
        return

    for timeline in stream.timelines.values():
        waves = timeline.waves
        for number in range(waves.listing.wave_count):
            if number not in waves.facts:
                with contextlib.suppress(CheckFailedError):
                    waves.open(number)


def _raise_if_problems(done: Preparation) -> None:
    """Lists what a check found to be missing or damaged, and fails if there is any."""
    problems = sorted(set(done.problems))
    for problem in problems[:_PROBLEMS_SHOWN]:
        print(printable(problem))
    if problems:
        raise SourceError(
            f"{len(problems):,} or more entries of the cache are missing or damaged. Run "
            "this without --check, to build them."
        )


# The report.


def _report(parts: Parts, done: Preparation, seconds: float) -> None:
    for title, stages in parts.items():
        if isinstance(stages, Waves):
            print(f"{printable(title)}: {_about_waves(stages)}")
            continue
        print(f"{printable(title)}: {_about_source(stages[-1].source)}")
        if len(stages) > 1:
            for stage in stages:
                print(_about_stage(stage))
        _report_if_uncached(stages[-1].source)
    if done.tokens:
        print(f"made {done.tokens:,} tokens, or {done.tokens / seconds:,.0f} a second")
    work = _about_check(done) if done.only_checks else _about_building(done)
    print(f"{work} in {seconds:.1f} s; the cache is {printable(str(Store().root))}")


def _report_if_uncached(source: Source) -> None:
    roots = lineage.deepest_of(dataset_of(source))
    are_uncached = list(map(lineage.is_never_cached, roots))
    if all(are_uncached):
        print("  there is nothing to cache for this source, so each run applies any steps anew")
    elif any(are_uncached):
        print("  there is nothing to cache for a part of it, so each run applies its steps anew")


def _about_source(source: Source) -> str:
    dataset = dataset_of(source)
    files = dataset.storage.files
    megabytes = sum(file.size for file in files) / 1e6
    is_packed = isinstance(dataset, PackedDataset)
    unit = "rows" if is_packed else "examples"
    text = f"{len(source):,} {unit} in {len(files):,} files of {megabytes:,.1f} MB"
    if dataset.blocks is not None and dataset.blocks.rows is not None:
        text += f", {len(dataset.blocks.rows):,} blocks"
    if not is_packed:
        return text if dataset.token_count is None else f"{text}, {dataset.token_count:,} tokens"

    summary = source.summary
    text += f"; {summary['fill']:.2%} full, from {summary['documents']:,} documents"
    for fate in ("split", "truncated", "dropped", "empty"):
        if summary[fate]:
            text += f", {summary[fate]:,} {fate}"
    if summary["fill"] < _WELL_FILLED and len(source) < _FEW_ROWS * len(files):
        text += " (rows never cross files, so join small files to fill them better)"
    return text


def _about_waves(waves: Waves) -> str:
    built = waves.facts
    files = [file for number in built for file in waves.listing.files_of(number)]
    megabytes = sum(file.size for file in files) / 1e6
    examples = sum(facts.length for facts in built.values())
    text = (
        f"{len(built):,} of {waves.listing.wave_count:,} waves, with {examples:,} examples in "
        f"{len(files):,} files of {megabytes:,.1f} MB"
    )
    tokens = sum(facts.tokens or 0 for facts in built.values())
    return f"{text}, {tokens:,} tokens" if tokens else text


def _about_stage(stage: Stage) -> str:
    """Gives a row of the table of what each step keeps."""
    dataset = dataset_of(stage.source)
    label = printable("  " * stage.depth + stage.label)
    text = f"  {label:<16}{len(dataset):>15,} examples"
    if dataset.token_count is not None:
        text += f"{dataset.token_count:>19,} tokens"

    summary = dataset.summary or {}
    has_tokenized = "targets" in summary
    if has_tokenized and summary["targets"] != dataset.token_count:
        text += f", {summary['targets']:,} targets"
    if has_tokenized and summary["dropped"]:
        text += f", {summary['dropped']:,} records dropped"
    if summary.get("unused"):
        text += f", {summary['unused']:,} in no window"
    return text


def _about_check(done: Preparation) -> str:
    text = f"verified {done.verified + done.recovered:,} entries"
    if done.recovered:
        text += f" ({done.recovered:,} are of an earlier release, which prepare would adopt)"
    return text


def _about_building(done: Preparation) -> str:
    index_kinds = done.built.keys() - {*_VERBS, *_UNCOUNTED}
    phrases = [f"indexed {sum(done.built[kind] for kind in index_kinds):,} files"]
    for kind, verb in _VERBS.items():
        if kind in done.built:
            phrases.append(f"{verb} {done.built[kind]:,}")
    if done.recovered:
        phrases.append(f"adopted {done.recovered:,} of an earlier release")
    phrases.append(f"verified {done.verified:,}")
    return ", ".join(phrases)
