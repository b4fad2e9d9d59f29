"""Opens version 1 of the index of a CSV file, which earlier releases wrote.

Its scan did not look for booleans or decimal commas, and it counted empty rows. Its summary is
still right if that, and the opening of a file, show that none of today's rules applies. If they
do not show it, the files are scanned again, which leaves their tokens and views valid.
"""

from collections.abc import Sequence
from typing import Any

from hostglobal.data.formats.arrow import csv_header, csv_types
from hostglobal.data.formats.arrow.csv_dialect import Opening, Rows, Stated, usual_delimiter
from hostglobal.data.formats.arrow.library import pa
from hostglobal.io.cache import manifests
from hostglobal.io.cache.builder import keys_of
from hostglobal.io.cache.entries import Kind, Summary, read_entry
from hostglobal.io.cache.store import Store
from hostglobal.io.storage.files import File

_KIND = Kind("csv", 1)
_NUMBERS = {"whole", "fraction", "not finite"}


def usable_summaries(
    files: Sequence[File], options: Any, stated: Stated, *, has_all_columns: bool
) -> list[Summary] | None:
    """The files' released summaries in today's form, if the cache has them all and they hold."""
    summaries = _cached(keys_of(files, options))
    if summaries is None:
        return None
    filled = [(file, summary) for file, summary in zip(files, summaries) if summary["groups"]]
    if not filled:
        return None

    for file, summary in filled:
        if not _has_the_same_rows(file, summary, stated):
            return None
        # A scan of some columns noted nothing about whole rows.
        if not has_all_columns and not _has_only_plain_rows(file, summary, stated):
            return None
    if not _has_the_same_types(filled, stated):
        return None

    # All the files have the same names, so the first one shows whether those are data.
    first_file, first_summary = filled[0]
    must_check_header = stated.header is None and has_all_columns
    if must_check_header and _may_lack_header(first_file, first_summary, stated):
        return None
    return [_in_todays_form(summary) for summary in summaries]


def _cached(keys: Sequence[Any]) -> list[Summary] | None:
    """The released summary for each key, or None if any is missing."""
    store = Store()
    names = [_KIND.name_of(key) for key in keys]
    entries = manifests.read_released(store, names)
    if entries is None:
        entries = []
        for name in names:
            entry = read_entry(store, name, _KIND.version)
            if entry is None:
                return None
            entries.append(entry)
    return [entry.summary for entry in entries]


def _has_the_same_rows(file: File, summary: Summary, stated: Stated) -> bool:
    """Whether a scan would still divide a file into the rows and the cells that it did then."""
    if summary.get("has_empty_row") or summary.get("has_rows_in_a_cell"):
        return False
    names = summary["names"]
    if len(names) == 1 and usual_delimiter(file, stated) == "\t":  # its quotes were not looked at
        return False
    # A title, or a row with another delimiter, may have been taken for the header.
    are_plain = all(name and not set(name) & set(",;\t|") for name in names)
    if len(names) > 1 and are_plain and not isinstance(stated.header, list):
        return True
    return not Opening(file, stated).facts()


def _may_lack_header(file: File, summary: Summary, stated: Stated) -> bool:
    """Whether the row that was taken for the header resembles the data below it."""
    # A word above a column of numbers is a name, and then the file need not be read.
    for name, kinds in summary["kinds"].items():
        if csv_header.is_word(name) and kinds and set(kinds) <= _NUMBERS:
            return False
    return Opening(file, stated).starts_with_data(usual_delimiter(file, stated))


def _has_only_plain_rows(file: File, summary: Summary, stated: Stated) -> bool:
    """Whether the opening is all of a file, and has no empty row and no cell of several lines."""
    rows = _first_rows(file, summary, stated)
    has_every_row = len(rows) == sum(count for _, count, _ in summary["groups"])
    cells = [cell for row in rows for cell in row]
    return has_every_row and not any("\n" in cell or "\r" in cell for cell in cells)


def _first_rows(file: File, summary: Summary, stated: Stated) -> Rows:
    """The rows of a file's opening that are not empty, without its header."""
    opening = Opening(file, stated._replace(quoting=not summary.get("bare")))
    rows = opening.rows(usual_delimiter(file, stated))
    return rows if isinstance(stated.header, list) else rows[1:]


def _has_the_same_types(filled: Sequence[tuple[File, Summary]], stated: Stated) -> bool:
    """Whether each column that was text is so today. A few cells are mostly enough to prove it."""
    kinds: dict[str, set[str]] = {}
    for _, summary in filled:
        for name, own_kinds in summary["kinds"].items():
            kinds.setdefault(name, set()).update(own_kinds)
    texts = [name for name in kinds if csv_types.TEXT in kinds[name]]
    if not texts:
        return True

    file, summary = filled[0]
    names = summary["names"]
    rows = _first_rows(file, summary, stated)
    for name in texts:
        cells = [dict(zip(names, row)).get(name, "") for row in rows]
        census = csv_types.new_census()
        csv_types.count_cells(census, pa.array(cells, pa.large_string()))
        if not csv_types.is_surely_text(census, has_numbers=bool(kinds[name] & _NUMBERS)):
            return False
    return True


def _in_todays_form(summary: Summary) -> Summary:
    """A released summary, with a census of each column that has only its kinds of cell."""
    kinds = summary.get("kinds", {})
    censuses = {
        name: csv_types.new_census(kinds.get(name, ())) for name in summary.get("names", ())
    }
    return summary | {"censuses": censuses}
