"""The rows that one step of `context.each` works through.

A savepoint costs several times a quick row. So where no errors are tolerated, rows run without.
If one then fails, the step is rolled back and replayed with savepoints, to keep the rows before it.
If the commit fails, one replay looks for the rows that caused it, and another leaves them out.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import msgspec

from queue_service.backends.sql import deferred
from queue_service.backends.sql.batch_entries import VISITED
from queue_service.batch.faults import explain, is_passing
from queue_service.batch.position import Walk
from queue_service.batch.progress import RowError
from queue_service.batch.search import find_bad_rows
from queue_service.batch.sources import BadRow, Page, Source, SourceError, Surroundings
from queue_service.outcomes import Fail, Requeue, SuspendQueue
from queue_service.runner.calls import BodyNotRun, call_user
from queue_service.tracebacks import headline, storable

if TYPE_CHECKING:
    from queue_service.batch.step import Step

#: Seconds that a chunk should take. On SQLite, the app's writers wait for that long. For 128 ms
#: they try often enough to get in at our next pause, and the commit has to fit in that too.
_TARGET = 0.1
#: The first chunk has this many rows. Beside rows so slow that no more fit, savepoints are free.
_FEW = 10
_GROWTH = 8
_LONGEST_REASON = 1000
#: Stands in a page for a row that was visited before, and has moved ahead since.
_VISITED = object()


class ChunkEnded(BaseException):
    """Leaves the operation at once, past its `except Exception`."""


@dataclass
class Replay:
    """A chunk must run again with savepoints. The rows that are known to fail are not run."""

    rows: int
    #: Their errors, by the repr of their labels.
    errors: dict[str, Exception] = field(default_factory=dict)
    #: The error of the commit, while the rows that caused it are still to be found.
    refusal: Exception | None = None
    searched: bool = False


class Chunk:
    def __init__(self, step: Step, source: Source[Any], max_errors: int | None) -> None:
        self._step, self._source, self._savepoints = step, source, step.savepoints
        self._max_errors = inf if max_errors is None else max_errors
        self.errors: list[bytes] = []
        self.visited: list[bytes] = []
        self.is_last = False
        self._read_at = self._locked_at = 0.0
        self._rows_to_search = 0
        #: Why it ended early: one row too many failed, it has to be replayed, or it broke down.
        self.failure: str | None = None
        self.replay: Replay | None = None
        self.breakdown: Exception | None = None

    @property
    def fraction(self) -> float:
        if self.is_last:
            return 1
        return min(self._walk.current / (self._walk.total or 1), 1 - 1e-15)

    def run(self, function: Callable[[Any], object]) -> None:
        step, at = self._step, self._step.course.position
        # What an operation does before `each`, such as building a list, it does for every chunk.
        target = _TARGET if step.lent.begun else max(_TARGET, min(monotonic() - step.began, 1))
        around = Surroundings(Path(os.fsdecode(at.folder)), lambda: self._savepoints.session)
        if at.walk is None:
            cursor, total = self._source.start(around)
            at.walk = Walk(cursor, total, _FEW)
        self._walk = walk = at.walk
        limit = step.replay.rows if step.replay else walk.chunk
        step.lent.expect_duration(target)
        began = monotonic()
        page = self._without_visited(self._source.read(around, walk.cursor, limit))
        self._read_at = monotonic()
        if step.replay and step.replay.refusal:
            raise self._replay(self._search(page, function, step.replay.refusal))
        done = self._run_rows(page, function, inf if step.replay else target)
        # Rows before one that failed may need those after it.
        self._rows_to_search = walk.chunk if self.failure else done
        if done:
            walk.cursor = page.cursor_after(done)
            pace = max(self._time_spent() / done, (self._read_at - began) / len(page.rows))
            walk.chunk = max(1, min(int(target / pace), _GROWTH * limit))
        new = [index for index in range(done) if page.rows[index] is not _VISITED]
        self.visited = [page.identities[index] for index in new if page.identities]
        walk.current += len(new)
        self.is_last = walk.complete = done == len(page.rows) < limit
        walk.total = walk.current if self.is_last else max(walk.total, walk.current)
        if self.failure:
            raise ChunkEnded

    def replay_after(self, refusal: Exception) -> Replay:
        """What to do about a commit that the database refused. Raises it if no replay can help."""
        if not (self._step.replay and self._step.replay.searched) and self._rows_to_search:
            return Replay(self._rows_to_search, refusal=refusal)
        raise Fail(self.failure) if self.failure else refusal

    def _without_visited(self, page: Page) -> Page:
        if not page.identities:
            return page
        course = self._step.course
        operation = course.position.operations_done
        names = [msgspec.json.encode((operation, identity)) for identity in page.identities]
        seen = self._step.lent.run(lambda tx: course.series(VISITED).find_in_set(tx, names))
        rows = []
        for name, row in zip(names, page.rows, strict=True):
            rows.append(_VISITED if name in seen else row)
            seen.add(name)
        return page._replace(rows=rows, identities=names)

    def _search(self, page: Page, function: Callable[[Any], object], refusal: Exception) -> Replay:
        step, savepoints = self._step, self._savepoints
        savepoints.flush()
        check = deferred.checker(step.lent.connection)

        def attempt(indexes: list[int]) -> Exception | None:
            mark = step.mark()
            try:
                with savepoints.all_or_nothing():
                    for index in indexes:
                        _call(function, page.rows[index])
                    savepoints.flush()
                    check()
            except Exception as error:
                self._raise_unless_of_row(error)
                step.go_back(mark)
                return error
            return None

        if not (bad := find_bad_rows(len(page.rows), attempt)):
            raise refusal
        errors = {repr(page.label(index)): error for index, error in bad.items()}
        return Replay(len(page.rows), errors, searched=True)

    def _time_spent(self) -> float:
        """Without any pause for the app's writers, and without reading that held no lock."""
        self._locked_at = self._locked_at or self._step.lent.began_at  # the first time only
        return monotonic() - (self._locked_at or self._read_at)

    def _run_rows(self, page: Page, function: Callable[[Any], object], allowed: float) -> int:
        """Return how many rows are behind us."""
        step, walk, savepoints = self._step, self._walk, self._savepoints
        replay = step.replay
        careful = bool(self._max_errors or replay or walk.careful or walk.chunk <= _FEW)
        guarded = True  # a row can be undone alone: always so, until one uses the database
        savepoints.watch()
        savepoints.keep()
        done = 0
        for row in page.rows:
            mark = step.mark() if guarded else None
            try:
                if replay and (known := replay.errors.get(repr(page.label(done)))) is not None:
                    raise known
                _call(function, row)
                if savepoints.were_moved():
                    if not guarded:  # a rollback has taken other rows with it
                        raise self._replay(Replay(done + 1))
                    careful = walk.careful = True
                    savepoints.watch()
                if careful:
                    savepoints.keep()
                elif guarded:
                    guarded = not savepoints.in_use
            except Exception as error:
                self._raise_unless_of_row(error)
                if mark is None:
                    raise self._replay(Replay(done + 1, {repr(page.label(done)): error})) from None
                savepoints.undo()
                if step.go_back(mark) or page.expires:
                    allowed = 0  # the function may hold parts of the sandbox as it was
                if not self._tolerate(page.label(done), error):
                    return done
            done += 1
            if self._time_spent() >= allowed:
                break
        try:
            savepoints.flush()
        except Exception as error:
            self._raise_unless_of_row(error)
            if replay:
                raise
            raise self._replay(Replay(done)) from None
        return done

    def _raise_unless_of_row(self, error: Exception) -> None:
        database = self._step.lent.database
        if isinstance(error, Requeue | SuspendQueue | BodyNotRun) or is_passing(database, error):
            raise error

    def _replay(self, replay: Replay) -> ChunkEnded:
        self.replay = replay
        return ChunkEnded()

    def _tolerate(self, label: Any, error: Exception) -> bool:
        """Record the row's error, and return whether to go on."""
        text, walk = explain(error), self._walk
        reason = text[text.rfind(headline(text)) :].partition("\n[SQL: ")[0]
        self.errors.append(msgspec.json.encode(RowError(label, storable(reason, _LONGEST_REASON))))
        if walk.errors < self._max_errors:
            walk.errors += 1
            return True
        walk.stopped = True
        excess = f", which is more than max_errors={self._max_errors} allows" * bool(walk.errors)
        self.failure = storable(f"{text}\nStopped at row {label!r}{excess}.")
        return False


def _call(function: Callable[[Any], object], row: Any) -> None:
    if type(row) is BadRow:
        raise SourceError(row.reason)
    if row is not _VISITED:
        call_user(function, row)
