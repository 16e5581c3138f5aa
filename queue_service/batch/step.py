"""One call of an operation or a callback, and what is stored with its writes."""

from __future__ import annotations

import math
from decimal import Decimal
from numbers import Real
from time import monotonic

import msgspec

from queue_service.backends.sql.batch_entries import ERRORS, RESULTS, VISITED
from queue_service.backends.sql.transaction import Transaction
from queue_service.backends.sql.worker.transaction import SQLWorkerTransaction
from queue_service.batch.catalog import Catalog, Operation
from queue_service.batch.chunk import Chunk, ChunkEnded, Replay
from queue_service.batch.context import Context
from queue_service.batch.course import Course, Draft
from queue_service.batch.results import BatchOutcome, Results
from queue_service.batch.savepoints import Savepoints
from queue_service.errors import UsageError
from queue_service.queues.functions import Function
from queue_service.runner.calls import call_user
from queue_service.tracebacks import storable

#: An operation is stopped after so many calls in a row that show no progress.
IDLE_CALLS = 100
#: Calls that use the database may be making progress there, as by deleting rows. They get more.
IDLE_DATABASE_CALLS = 1000

_Mark = tuple[int, int, int, bytes]


class Step:
    def __init__(
        self, course: Course, catalog: Catalog, lent: SQLWorkerTransaction, replay: Replay | None
    ) -> None:
        self.course, self.catalog, self.lent, self.replay = course, catalog, lent, replay
        self.began = monotonic()
        self.savepoints = Savepoints(lent)
        self.results = Results(lent.database, course)
        self.calls: list[bytes] = []
        self.drafts: list[Draft] = []
        self.chunk: Chunk | None = None
        self._context = Context(self)

    def call_back(self, callback: Function) -> None:
        arguments = {name: getattr(self.lent, name) for name in callback.wants}
        call_user(callback.call, BatchOutcome(self.lent.database, self.course), **arguments)
        self.course.position.called_back = True

    def operate(self, operation: Operation) -> Replay | None:
        """Call the operation. If it returns a replay, the transaction must be rolled back."""
        course, context = self.course, self._context
        assert course.call
        args, kwargs = operation.arguments_of(course.call)
        try:
            said = call_user(operation.function, context, *args, **kwargs)
            if course.batch.update_name and isinstance(said, str):
                context.message = said
        except ChunkEnded:
            pass
        if self.chunk and self.chunk.breakdown:
            raise self.chunk.breakdown  # even if it was caught: the writes are ahead of the cursor
        if self.chunk and self.chunk.replay:
            return self.chunk.replay
        self._take_note(operation.name)
        return None

    def store(self, tx: Transaction) -> None:
        """Append to the batch's lists, and move on."""
        course, at, encode = self.course, self.course.position, self.catalog.codec.encode
        results = [encode(result, "A result") for result in self.results.added]
        at.results = course.series(RESULTS).write(tx, at.results, results)
        if self.chunk:
            at.errors = course.series(ERRORS).write(tx, at.errors, self.chunk.errors)
            course.series(VISITED).add_to_set(tx, self.chunk.visited)
        course.add_calls(tx, self.calls)
        course.add_parts(tx, self.drafts)
        if at.fraction >= 1:
            at.finish_operation()
            course.sandbox = b"{}"
        course.move_on(tx)

    def mark(self) -> _Mark:
        """What `go_back` needs to undo a row's changes to the context."""
        return len(self.results.added), len(self.calls), len(self.drafts), self._sandbox()

    def go_back(self, mark: _Mark) -> bool:
        """Return whether the sandbox had changed."""
        results, calls, drafts, stored = mark
        del self.results.added[results:], self.calls[calls:], self.drafts[drafts:]
        sandbox, before = self._context.sandbox, msgspec.json.decode(stored)
        if sandbox == before:
            return False
        sandbox.clear()
        sandbox.update(before)
        return True

    def _sandbox(self) -> bytes:
        if not isinstance(sandbox := self._context.sandbox, dict):
            raise UsageError(f"context.sandbox is {sandbox!r:.80}: it must stay a dict.")
        return self.catalog.codec.encode(sandbox, "context.sandbox") if sandbox else b"{}"

    def _take_note(self, name: str) -> None:
        course, at, chunk = self.course, self.course.position, self.chunk
        before = course.sandbox, at.fraction, at.message
        at.fraction = chunk.fraction if chunk and not chunk.is_last else self._finished()
        message = self._context.message
        at.message = "" if message is None else storable(str(message))
        if at.fraction < 1:
            course.sandbox = self._sandbox()
        if chunk and chunk.failure:
            course.fail(chunk.failure)
        elif before != (course.sandbox, at.fraction, at.message) or (chunk and not chunk.is_last):
            at.idleness = 0
        else:
            at.idleness += 1 if self.savepoints.in_use else IDLE_DATABASE_CALLS // IDLE_CALLS
            if at.idleness >= IDLE_DATABASE_CALLS:
                course.fail(
                    f"{name} does not advance: call after call, it leaves context.finished at"
                    f" {at.fraction:g} and its sandbox as it was. Keep its place in"
                    " context.sandbox or, to wait for something, raise Requeue(delay)."
                )

    def _finished(self) -> float:
        finished: object = self._context.finished
        if not isinstance(finished, Real | Decimal) or math.isnan(finished):
            raise UsageError(f"context.finished is {finished!r:.80}: give a number from 0 to 1.")
        return min(max(float(finished), 0), 1)
