"""Gives a file of results the run's final schema.

Other libraries take a folder's schema from its first file, and then fail on the others or drop what
those add. So before a run is finished, each file that was written under an earlier schema is
written again. That changes no row, and any job may do it, at any time and any number of times.
"""

from typing import Any

from hostglobal.base.errors import SourceError
from hostglobal.data.formats.arrow.errors import naming_errors
from hostglobal.data.formats.arrow.library import pa
from hostglobal.io.storage.files import SeekableFile
from hostglobal.io.storage.folders import Folder
from hostglobal.io.storage.listing import one
from hostglobal.loader.results import commits, tables


def bring_up_to_date(folder: Folder, name: str, schema: Any, opening: int) -> None:
    """Rewrites a committed file, unless it has that schema. Readers see it whole throughout."""
    # Parquet changes some types a little, so the comparison is with what a new file would have.
    empty_file = pa.BufferReader(tables.parquet_of([], schema))
    wanted = tables.parquet().read_schema(empty_file)
    if _schema_of(folder, name) == wanted:
        return

    file = one(f"{folder.name}/{name}")
    with naming_errors(file, "its rows"):
        content = pa.BufferReader(file.head(file.size))
        reader = tables.parquet().ParquetFile(content, page_checksum_verification=True)
        batches = reader.read().to_batches()
    draft = commits.pending(opening, name)
    folder.write(draft, tables.parquet_of(batches, schema))
    folder.move(draft, name)

    # A move counts as made if its target exists, and here that was so from the start.
    if _schema_of(folder, name) != wanted:
        raise SourceError(f"{file.name} could not be replaced. Run the job again, to finish it.")


def _schema_of(folder: Folder, name: str) -> Any:
    file = one(f"{folder.name}/{name}")
    with naming_errors(file, "the footer"):
        return tables.parquet().read_schema(SeekableFile(file))
