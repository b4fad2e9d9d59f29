"""The names in a folder of results, and its commits, as both its writers and its readers need them.

loader/results/commits.py describes the layout, and has the protocol by which it is written.
"""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

from hostglobal.base.errors import StateError
from hostglobal.io.storage.folders import Folder

FORMAT = 1

# Every name that a folder of results may have.
KNOWN_NAME = re.compile(
    r"""
      _commits/(?P<commit>\d+)\.json
    | part-(?P<part>\d+)-\d+-\d+\.parquet
    | _pending/(?P<pending>\d+)/.*
    | _pending/probe-\w+
    | _SUCCESS
    | (.*/)?\.[^/]*   # a hidden file, in any folder
    """,
    re.VERBOSE,
)


@dataclasses.dataclass(frozen=True)
class Commit:
    """A record of how far the results have come. Its counts include all earlier commits.

    Its fields are the keys of its JSON file, beside a `format`, so none may be renamed.
    """

    version: Any  # of the model
    examples: int  # in the whole stream
    state: dict[str, Any]  # the loader's
    is_last: bool = False  # whether the results are finished
    number: int = 0
    opening: int = 0  # the number of the first commit that this job made
    files: Sequence[str] = ()  # that this commit adds
    file_count: int = 0
    rows: int = 0
    schema: str | None = None  # Arrow's, in base64
    token: str = ""  # tells it from any other job's commit of this number

    @property
    def summary(self) -> dict[str, int]:
        """The rows that are written, and those that the loader passed but left out."""
        return {"rows": self.rows, "lost_rows": self.state["position"] - self.rows}


def pending(opening: int, name: str) -> str:
    """Where a file lies until it has been committed."""
    return f"_pending/{opening:06}/{name}"


def path_of(number: int) -> str:
    return f"_commits/{number:06}.json"


def number_in(name: str, kind: str) -> int | None:
    """The commit's number in a name of this kind, which is a group of `KNOWN_NAME`, or None."""
    match = KNOWN_NAME.fullmatch(name)
    if match is None or match[kind] is None:
        return None
    return int(match[kind])


def read(folder: Folder, number: int) -> Commit:
    """Reads the commit of that number."""
    path = path_of(number)
    try:
        fields = json.loads(folder.read(path) or b"")
        stored_format = fields.pop("format")
        if stored_format == FORMAT:
            return Commit(**fields)
        problem = f"has format {stored_format}, from a later release. Upgrade hostglobal"
    except (ValueError, TypeError, KeyError, AttributeError):
        problem = "is damaged. Start anew in another folder"
    raise StateError(f"{folder.name}/{path} {problem}.")
