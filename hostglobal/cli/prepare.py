"""Fill the cache for a configuration's data, so that a job starts at once."""

import argparse
import time

from hostglobal.cli import options
from hostglobal.config.objects import load_config, open_source
from hostglobal.errors import ConfigError, printable
from hostglobal.loading.mix import parts_of
from hostglobal.storage import catalog
from hostglobal.storage.cache import Cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)


def main(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    config, start = load_config(args.config, overrides=args.set), time.monotonic()
    with tqdm(total=0, unit="file", disable=None) as bar:

        def begin(files: int) -> None:
            bar.total = (bar.total or 0) + files
            bar.refresh()

        progress = catalog.Progress(begin, bar.update)
        with catalog.reporting(progress):
            parts = parts_of(open_source(config))
            for _, source, _ in parts:
                source.prepare()
    root = printable(str(Cache().root))
    if not progress.is_kept:
        raise ConfigError(f"nothing could be kept in {root}. Point HOSTGLOBAL_CACHE elsewhere.")
    for name, source, _ in parts:
        blocks = "" if source.blocks is None else f", {len(source.blocks.rows):,} blocks"
        size = sum(file.size for file in source.files) / 1e6
        print(
            f"{printable(name or 'source')}: {len(source):,} examples in {len(source.files):,} "
            f"files of {size:,.1f} MB{blocks}"
        )
    print(
        f"indexed {progress.built:,} files in {time.monotonic() - start:.1f} s; the cache is {root}"
    )
