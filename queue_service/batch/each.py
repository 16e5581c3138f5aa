"""The loop of `context.each`, which works through one page of rows in each step.

A savepoint costs several times a quick row, so rows run without one where no errors are tolerated.
If one then fails, the step is rolled back and replayed with savepoints, to keep the rows before it.
If the commit fails, one replay looks for the rows that caused it, and another leaves them out.
"""

import os
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from math import ceil, inf
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec

from queue_service.backends.sql.batches import VISITED
from queue_service.backends.sql.database import Database
from queue_service.backends.sql.errors import ErrorKind
from queue_service.backends.sql.savepoints import Savepoints
from queue_service.batch.blocks import StoredBlocks
from queue_service.batch.checkpoint import RowCursor
from queue_service.batch.record import BatchRecord, RowsDone
from queue_service.batch.row_errors import (
    encode_row_error,
    explain,
    reason_for_cells,
    reason_for_user,
    stopped_at,
)
from queue_service.batch.sources.base import BadRow, Page, ReadContext, Source, SourceError
from queue_service.errors import DatabaseUnavailable
from queue_service.outcomes import Requeue, SuspendQueue
from queue_service.runner.calls import BodyNotRun, call_user
from queue_service.tracebacks import related

#: The seconds that a page should take. On SQLite, the app's writers wait for that long. For 128 ms
#: they try often enough to get in at our next pause, and the commit has to fit in that too.
_TARGET = 0.1
#: The size of the first page. If rows are so slow that no more fit, savepoints cost little.
_FEW = 10
_GROWTH = 8
#: With more rows in memory at once, Python's garbage collector costs more than a commit.
_LARGEST_PAGE = 5000
#: In the search for bad rows, a group that fails is split into this many.
_GROUPS = 8
#: Among more failing rows than this, looking for those that need each other takes too long.
_MOST_COMPARED = 32
#: Replaces a row that was visited before, and whose key has since moved ahead of the cursor.
_VISITED = object()


class StopStep(BaseException):
    """Leaves the operation at once, past its `except Exception`."""


@dataclass(eq=False)
class Replay(StopStep):
    """Asks for the step to be rolled back, and to run again on so many rows, with savepoints."""

    rows: int
    #: The errors of rows that are known to fail, by the repr of their labels. They are not run.
    errors: dict[str, Exception] = field(default_factory=dict)
    #: The error of the commit, while the rows that caused it are still to be found.
    commit_error: Exception | None = None
    searched: bool = False


@dataclass
class RowLoop:
    database: Database
    record: BatchRecord
    savepoints: Savepoints
    #: These two undo a row's changes to the context. `restore` says whether the sandbox had any.
    snapshot: Callable[[], Any]
    restore: Callable[[Any], bool]
    replay: Replay | None
    #: When the operation was called.
    began: float

    def run(
        self, source: Source[Any], function: Callable[[Any], object], max_errors: int | None
    ) -> RowsDone:
        self._function, self._max_errors = function, max_errors
        at, replay, transaction = self.record.checkpoint, self.replay, self.savepoints.transaction
        # What an operation does before `each`, such as building a list, it does in every step.
        target = _TARGET if transaction.begun else max(_TARGET, min(monotonic() - self.began, 1))
        blocks = StoredBlocks(self.database, self.record)
        context = ReadContext(Path(os.fsdecode(at.folder)), lambda: transaction.session, blocks)
        self._cursor = cursor = copy(at.rows) or _first_cursor(source, context)
        self._errors: list[bytes] = []
        self._failure: str | None = None
        limit = replay.rows if replay else cursor.page_size
        transaction.expect_duration(min(cursor.page_time or target, target))
        began = monotonic()
        page = self._without_visited(source.read(context, cursor.after, limit))
        self._read_at, self._locked_at = monotonic(), 0.0
        if replay and replay.commit_error:
            raise self._search(page, replay.commit_error)
        done = self._run_rows(page, inf if replay else target)
        # The rows before one that failed may need those after it.
        to_search = 0 if replay and replay.searched else cursor.page_size if self._failure else done
        if done:
            cursor.after = page.cursor_after(done)
            pace = max(self._time_spent() / done, (self._read_at - began) / len(page.rows))
            cursor.page_size = max(1, min(int(target / pace), _GROWTH * limit, _LARGEST_PAGE))
            cursor.page_time = pace * cursor.page_size
        new = [index for index in range(done) if page.rows[index] is not _VISITED]
        cursor.current += len(new)
        cursor.complete = done == len(page.rows) < limit
        cursor.total = cursor.current if cursor.complete else max(cursor.total, cursor.current)
        blocks.end_step(self.savepoints, is_last=cursor.complete)
        visited = [page.identities[index] for index in new if page.identities]
        return RowsDone(cursor, self._errors, visited, self._failure, to_search)

    def _without_visited(self, page: Page) -> Page:
        if not page.identities:
            return page
        operation = self.record.checkpoint.operations_done
        visited = self.record.stored_list(VISITED)
        names = [msgspec.json.encode((operation, identity)) for identity in page.identities]
        seen = self.savepoints.transaction.run(lambda tx: visited.find_in_set(tx, names))
        rows = []
        for name, row in zip(names, page.rows, strict=True):
            rows.append(_VISITED if name in seen else row)
            seen.add(name)
        return page._replace(rows=rows, identities=names)

    def _run_rows(self, page: Page, time_limit: float) -> int:
        """Return how many rows the cursor moves past."""
        cursor, savepoints, replay = self._cursor, self.savepoints, self.replay
        save_each = self._max_errors != 0 or replay or cursor.commits or cursor.page_size <= _FEW
        can_undo = True  # Even without savepoints, this holds until a row uses the database.
        savepoints.watch()
        savepoints.keep()
        done = 0
        for row in page.rows:
            before = self.snapshot() if can_undo else None
            try:
                if replay and (known := replay.errors.get(repr(page.label(done)))) is not None:
                    raise known
                self._call(row)
                if savepoints.were_moved():
                    if not can_undo:  # A rollback has taken other rows with it.
                        raise Replay(done + 1)
                    save_each = cursor.commits = True
                    savepoints.watch()
                if save_each:
                    savepoints.keep()
                elif can_undo:
                    can_undo = not savepoints.in_use
            except Exception as error:
                self._raise_unless_row_error(error)
                if before is None:
                    raise Replay(done + 1, {repr(page.label(done)): error}) from None
                savepoints.undo()
                if self.restore(before) or page.expires:
                    time_limit = 0  # The function may still hold objects that are now stale.
                if not self._tolerate(page, done, error):
                    return done
            done += 1
            if self._time_spent() >= time_limit:
                break
        try:
            savepoints.transaction.flush()
        except Exception as error:
            self._raise_unless_row_error(error)
            if replay:
                raise
            raise Replay(done) from None
        return done

    def _search(self, page: Page, commit_error: Exception) -> Exception | Replay:
        """Return a replay without the rows that broke the commit, or its error if none did."""
        savepoints = self.savepoints
        savepoints.transaction.flush()
        check = savepoints.deferred_check()

        def attempt(indexes: list[int]) -> Exception | None:
            """Run these rows. If that gives an error, undo them all and return it."""
            before = self.snapshot()
            try:
                with savepoints.all_or_nothing():
                    for index in indexes:
                        self._call(page.rows[index])
                    savepoints.transaction.flush()
                    check()
            except Exception as error:
                self._raise_unless_row_error(error)
                self.restore(before)
                return error
            return None

        bad = _find_bad_rows(len(page.rows), attempt)
        errors = {repr(page.label(index)): error for index, error in bad.items()}
        return Replay(len(page.rows), errors, searched=True) if bad else commit_error

    def _call(self, row: Any) -> None:
        if type(row) is BadRow:
            raise SourceError(row.reason, reason=row.reason)
        if row is not _VISITED:
            call_user(self._function, row)

    def _time_spent(self) -> float:
        """Count from when the transaction first began, or else from when the page was read."""
        self._locked_at = self._locked_at or self.savepoints.transaction.began_at
        return monotonic() - (self._locked_at or self._read_at)

    def _raise_unless_row_error(self, error: Exception) -> None:
        is_about_step = isinstance(error, Requeue | SuspendQueue | BodyNotRun)
        if is_about_step or is_transient(self.database, error):
            raise error

    def _tolerate(self, page: Page, index: int, error: Exception) -> bool:
        """Record the row's error, and return whether to go on."""
        text, label, cursor = explain(error), page.label(index), self._cursor
        reason = reason_for_cells(error) if page.file else reason_for_user(error)
        self._errors.append(encode_row_error(label, page.cells(index), page.file, text, reason))
        if self._max_errors is None or cursor.errors < self._max_errors:
            cursor.errors += 1
            return True
        cursor.stopped = True
        if page.file:
            cursor.reason = (
                f"It stopped at row {label}. The rows after that one were not processed."
            )
        self._failure = stopped_at(text, label, cursor.errors, self._max_errors)
        return False


def _first_cursor(source: Source[Any], context: ReadContext) -> RowCursor:
    began = monotonic()
    after, total = source.start(context)
    return RowCursor(after, total, _FEW, opening_time=monotonic() - began)


def _find_bad_rows(
    count: int, attempt: Callable[[list[int]], Exception | None]
) -> dict[int, Exception]:
    """Return the error of each row without which the others can be stored, by its index.

    A deferred constraint names no row, and a row that breaks one alone may be sound together with a
    later row. So rows are tried in groups, and those that fail are tried again after the others.
    """
    errors: dict[int, Exception] = {}

    def failing(rows: list[int]) -> list[int]:
        if not rows or (error := attempt(rows)) is None:
            return []
        if len(rows) == 1:
            errors[rows[0]] = error
            return rows
        size = ceil(len(rows) / _GROUPS)
        return [row for at in range(0, len(rows), size) for row in failing(rows[at : at + size])]

    bad = failing(list(range(count)))
    while len(fewer := failing(bad[::-1])) < len(bad):
        bad = fewer

    # Rows that refer to each other fail alone too. A row is bad if its error stays among them.
    doubtful = sorted(bad)
    while 1 < len(doubtful) <= _MOST_COMPARED:
        if (error := attempt(doubtful)) is None:
            bad = [row for row in bad if row not in doubtful]
            break
        others = [row for row in doubtful if _message(errors[row]) != _message(error)]
        doubtful = [] if others == doubtful else others
    return {row: errors[row] for row in bad}


def _message(error: Exception) -> str:
    return repr(getattr(error, "orig", error))


def is_transient(database: Database, error: BaseException) -> bool:
    """Whether a deadlock or an outage caused the error, so that the step is worth a retry."""
    return any(
        isinstance(one, DatabaseUnavailable) or database.error_kind(one) is not ErrorKind.OTHER
        for one in related(error)
    )
