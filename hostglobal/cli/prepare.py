"""Fill the cache for a configuration's data, so that a job starts at once."""

import argparse
import time

from hostglobal.cli import options
from hostglobal.config.objects import open_source, with_own_sources
from hostglobal.errors import ConfigError, printable
from hostglobal.loading.mix import parts_of
from hostglobal.sources.source import BuiltInSource
from hostglobal.storage import catalog
from hostglobal.storage.cache import Cache
from hostglobal.text.pack import Pack
from hostglobal.text.tokenized import TokenizedSource


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)


def main(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    config, start = options.config_of(args.config, args.set, args.loader), time.monotonic()
    with tqdm(total=0, unit="file", disable=None) as bar:

        def begin(files: int) -> None:
            bar.total = (bar.total or 0) + files
            bar.refresh()

        progress = catalog.Progress(begin, bar.update)
        with catalog.reporting(progress):
            parts = [
                (".".join(filter(None, (loader, name))) or "source", source)
                for loader, each in with_own_sources(config).items()
                for name, source in parts_of(open_source(each))
            ]
            for _, source in parts:
                source.prepare()
    root = printable(str(Cache().root))
    if not progress.is_kept:
        raise ConfigError(f"nothing could be kept in {root}. Point HOSTGLOBAL_CACHE elsewhere.")
    for name, source in parts:
        print(f"{printable(name)}: {_summary(source)}")
    further = {kind: progress.built.pop(kind, None) for kind in ("tokenized", "packed")}
    done = [f"indexed {progress.built.total():,} files"]
    done += [f"{kind} {count:,}" for kind, count in further.items() if count is not None]
    print(f"{', '.join(done)} in {time.monotonic() - start:.1f} s; the cache is {root}")


def _summary(source: BuiltInSource) -> str:
    size, blocks = sum(file.size for file in source.files) / 1e6, source.block_rows()
    text = f"{len(source):,} examples in {len(source.files):,} files of {size:,.1f} MB"
    text += "" if blocks is None else f", {len(blocks):,} blocks"
    if isinstance(source, TokenizedSource):
        text += f", {source.token_count:,} tokens"
    if isinstance(source, Pack):
        found = source.summary
        text += f"; {found['fill']:.2%} full, from {found['documents']:,} documents"
        for key in ("split", "truncated", "dropped", "empty"):
            text += f", {found[key]:,} {key}" * bool(found[key])
    return text
