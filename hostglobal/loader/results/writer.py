"""Writes one host's files, and takes part in commits.

`Results` calls every method of its `Writer` on one background thread, in order, so nothing here
needs a lock. Rows gather in memory until they fill a file, or a commit comes. A file then waits in
`_pending/` until a commit names it, and the host that wrote it moves it out.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from hostglobal.base.errors import StateError
from hostglobal.data.formats.arrow.library import bytes_in
from hostglobal.io.storage.folders import Folder
from hostglobal.loader.results import commits, rewriting, tables
from hostglobal.loader.results.commits import Commit
from hostglobal.stream.agreement.meetings import Meetings

FILE_BYTES = 64 << 20
_REWRITTEN_A_ROUND = 16  # files for each host, so that a round ends well within the timeout


class _SchemaFiles(NamedTuple):
    """Consecutive files that were written with one schema."""

    schema: Any
    names: list[str]


class Writer:
    """One host's part in a run of results.

    A failure is kept for the next meeting, so that every host raises at the same step.

    Attributes:
      last: The latest commit.
    """

    def __init__(
        self, folder: Folder, meetings: Meetings, last: Commit, types: Mapping[str, Any]
    ) -> None:
        self.last = last
        self._folder = folder
        self._meetings = meetings
        self._types = types
        self._host = jax.process_index()
        self._schema = tables.from_text(last.schema)
        self._failure: Exception | None = None

        # What is in no file yet.
        self._batches: list[Any] = []
        self._bytes = 0
        # What is in no commit yet.
        self._files: list[str] = []
        self._rows = 0
        # For the end of the run: this job's files by their schema, and how many earlier jobs left.
        self._written: list[_SchemaFiles] = []
        self._earlier_file_count = last.file_count

    def add(self, columns: Mapping[str, Any]) -> None:
        """Takes a step's rows, and writes a file once there are enough."""
        if self._failure is not None:
            return
        try:
            batch = tables.batch_of(columns, self._types)
            if self._schema is None:
                self._schema = batch.schema
            elif batch.schema != self._schema:
                schemas = {"earlier steps": self._schema, "this step": batch.schema}
                self._schema = tables.common_schema(schemas)
            self._batches.append(batch)
            self._rows += len(batch)
            self._bytes += bytes_in(batch)
            if self._bytes >= FILE_BYTES:
                self._write_file()
        except Exception as error:
            self._failure = error
            self._batches = []

    def _write_file(self) -> None:
        """Writes the rows that have gathered to a file, for the next commit."""
        content = tables.parquet_of(self._batches, self._schema)
        self._batches = []
        self._bytes = 0
        name = commits.file_name(self.last.number + 1, self._host, len(self._files))
        self._files.append(name)
        if not self._written or self._written[-1].schema != self._schema:
            self._written.append(_SchemaFiles(self._schema, []))
        self._written[-1].names.append(name)
        self._folder.write(commits.pending(self.last.opening, name), content)

    def _raise_any_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def check(self) -> None:
        """Raises if any host has failed."""
        self._meetings.hold(self._raise_any_failure, lambda _: None)

    def commit(self, state: dict[str, Any], *, is_last: bool = False) -> None:
        """Makes all hosts' rows so far a part of the results, along with the loader's state."""

        def report() -> dict[str, Any]:
            self._raise_any_failure()
            if self._batches:
                self._write_file()
            return {
                "files": self._files,
                "rows": self._rows,
                "schema": tables.to_text(self._schema),
                "position": state["position"],
            }

        def decide(reports: dict[int, Any]) -> Any:
            commit = self._next_commit(reports, state, is_last)
            if not commits.try_to_add(self._folder, commit):
                raise StateError(
                    f"another job has opened {self._folder.name} since this one did, and goes on "
                    "from its last commit. Let that one finish."
                )
            # Every host hears this, so it leaves out the list of all hosts' files.
            return {
                "number": commit.number,
                "file_count": commit.file_count,
                "rows": commit.rows,
                "schema": commit.schema,
            }

        changed_fields = self._meetings.hold(report, decide)
        self.last = dataclasses.replace(self.last, state=state, is_last=is_last, **changed_fields)
        self._schema = tables.from_text(self.last.schema)  # with what other hosts have learnt

        committed_files = self._files
        self._files = []
        self._rows = 0
        try:
            commits.publish(self._folder, self.last.opening, committed_files)
        except Exception as error:
            self._failure = error

        if is_last:
            # The folder is marked as finished only once every host has moved its files.
            self._meetings.hold(
                self._raise_any_failure, lambda _: commits.finish(self._folder, self.last)
            )

    def _next_commit(self, reports: dict[int, Any], state: dict[str, Any], is_last: bool) -> Commit:
        """The commit that adds what all hosts have reported."""
        if len({report["position"] for report in reports.values()}) > 1:
            raise StateError(
                "hosts came to a commit at different steps. Run the same loop on every host."
            )
        # Most hosts have the same schema, so one stands for all that do.
        host_by_schema = {report["schema"]: host for host, report in reports.items()}
        schemas = {
            f"the results of host {host}": tables.from_text(text)
            for text, host in host_by_schema.items()
            if text is not None
        }
        names = []
        for report in reports.values():
            names += report["files"]
        return dataclasses.replace(
            self.last,
            state=state,
            is_last=is_last,
            number=self.last.number + 1,
            files=names,
            file_count=self.last.file_count + len(names),
            rows=self.last.rows + sum(report["rows"] for report in reports.values()),
            schema=tables.to_text(tables.common_schema(schemas)) if schemas else None,
        )

    def files_to_look_at(self, hosts: Sequence[int]) -> list[str]:
        """This host's share of the files that may lack the final schema. All rows are committed.

        Those are its own from before the schema last grew, and some of those of earlier jobs.
        """
        names = []
        for files in self._written:
            if files.schema != self._schema:
                names += files.names
        if self._earlier_file_count:
            try:
                earlier = commits.files_before(self._folder, self.last, self._earlier_file_count)
                names += earlier[hosts.index(self._host) :: len(hosts)]
            except Exception as error:
                self._failure = error
        return names

    def rewrite_some(self, names: list[str]) -> bool:
        """Brings a few files up to date, and removes them from the list.

        Returns:
          Whether any host has more.
        """

        def rewrite() -> bool:
            self._raise_any_failure()
            for name in names[:_REWRITTEN_A_ROUND]:
                rewriting.bring_up_to_date(self._folder, name, self._schema, self.last.opening)
            del names[:_REWRITTEN_A_ROUND]
            return bool(names)

        def any_has_more(has_more_by_host: dict[int, bool]) -> bool:
            return any(has_more_by_host.values())

        return bool(self._meetings.hold(rewrite, any_has_more))
