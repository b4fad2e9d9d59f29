"""Writes one host's files, and takes part in commits, on one background thread."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from hostglobal.agreement.meetings import Meetings
from hostglobal.errors import StateError
from hostglobal.results import commits, tables
from hostglobal.results.commits import Commit
from hostglobal.storage.folders import Folder

FILE_BYTES = 64 << 20


class Writer:
    """A failure is kept for the next meeting, so that every host raises at the same step."""

    def __init__(self, folder: Folder, meetings: Meetings, last: Commit) -> None:
        self._folder, self._meetings, self.last = folder, meetings, last
        self._schema, self._host = tables.from_text(last.schema), jax.process_index()
        self._batches: list[Any] = []  # that are in no file yet
        self._files: list[str] = []  # since the last commit
        self._rows = self._bytes = 0
        self._failure: Exception | None = None

    def add(self, columns: Mapping[str, Any]) -> None:
        if self._failure is not None:
            return
        try:
            batch = tables.batch_of(columns)
            if batch.schema != self._schema:
                earlier = {"earlier steps": self._schema or batch.schema}
                self._schema = tables.common_schema(earlier | {"this step": batch.schema})
            self._batches.append(batch)
            self._rows, self._bytes = self._rows + len(batch), self._bytes + batch.nbytes
            if self._bytes >= FILE_BYTES:
                self._write_file()
        except Exception as error:
            self._failure, self._batches = error, []

    def _write_file(self) -> None:
        data, self._batches, self._bytes = tables.parquet_of(self._batches, self._schema), [], 0
        self._files.append(
            name := commits.file_name(self.last.number + 1, self._host, len(self._files))
        )
        self._folder.write(commits.pending(self.last.opening, name), data)

    def _raise_any_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def check(self) -> None:
        """Raises if any host has failed."""
        self._meetings.hold(self._raise_any_failure, lambda _: None)

    def commit(self, state: dict[str, Any], *, is_last: bool) -> None:
        def report() -> Any:
            self._raise_any_failure()
            if self._batches:
                self._write_file()
            return [self._files, self._rows, tables.to_text(self._schema), state["position"]]

        def decide(reports: dict[int, Any]) -> Any:
            commit = self._next_commit(reports, state, is_last)
            if not commits.try_to_add(self._folder, commit):
                raise StateError(
                    f"another job has opened {self._folder.name} since this one did, and goes on "
                    "from its last commit. Let that one finish."
                )
            return {key: getattr(commit, key) for key in ("number", "file_count", "rows", "schema")}

        counts = self._meetings.hold(report, decide)
        self.last = dataclasses.replace(self.last, state=state, is_last=is_last, **counts)
        files, self._files, self._rows = self._files, [], 0
        try:
            commits.publish(self._folder, self.last.opening, files)
        except Exception as error:
            self._failure = error
        if is_last:
            self._meetings.hold(
                self._raise_any_failure, lambda _: commits.finish(self._folder, self.last)
            )

    def _next_commit(self, reports: dict[int, Any], state: dict[str, Any], is_last: bool) -> Commit:
        files, rows, schemas, positions = zip(*reports.values())
        if len(set(positions)) > 1:
            raise StateError(
                "hosts came to a commit at different steps. Run the same loop on every host."
            )
        hosts = {text: f"the results of host {n}" for n, text in zip(reports, schemas) if text}
        distinct = {name: tables.from_text(text) for text, name in hosts.items()}
        names = [name for each in files for name in each]
        return dataclasses.replace(
            self.last,
            state=state,
            is_last=is_last,
            number=self.last.number + 1,
            files=names,
            file_count=self.last.file_count + len(names),
            rows=self.last.rows + sum(rows),
            schema=tables.to_text(tables.common_schema(distinct)) if distinct else None,
        )
