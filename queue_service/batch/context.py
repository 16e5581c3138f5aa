"""The first argument of an operation, which collects what one call of it changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from numbers import Real
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar, cast

import msgspec

from queue_service.backends import greenlets
from queue_service.backends.sql.database import Database
from queue_service.backends.sql.savepoints import Savepoints
from queue_service.backends.sql.worker.transaction import SQLWorkerTransaction
from queue_service.batch.catalog import Batch, Catalog, Named, Operation, parts_of
from queue_service.batch.checkpoint import Phase
from queue_service.batch.each import Replay, RowLoop, StopStep
from queue_service.batch.fan_out import EnqueueLoop, as_payload
from queue_service.batch.record import BatchRecord, NewPart, RowsDone, StepResult
from queue_service.batch.results import Results
from queue_service.batch.sources.base import Source, as_source
from queue_service.errors import UsageError
from queue_service.queues.functions import require_arguments
from queue_service.queues.item import checked_progress
from queue_service.queues.names import check_integer
from queue_service.runner.calls import call_user
from queue_service.runner.slot_claim import SlotClaim
from queue_service.tracebacks import storable

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.orm import Session

T = TypeVar("T")


class Context:
    """One call of an operation. Its writes, its sandbox and its results commit together."""

    # With slots, a misspelt attribute raises.
    __slots__ = (
        *(
            "_calls",
            "_catalog",
            "_each_error",
            "_for_loop",
            "_parts",
            "_record",
            "_results",
            "_rows",
        ),
        *("_began", "_claim", "_savepoints", "_used_each", "finished", "message", "sandbox"),
    )

    def __init__(
        self,
        database: Database,
        record: BatchRecord,
        catalog: Catalog,
        transaction: SQLWorkerTransaction,
        replay: Replay | None,
        claim: SlotClaim,
    ) -> None:
        #: Kept between the calls of one operation, as JSON.
        self.sandbox: dict[str, Any] = msgspec.json.decode(record.sandbox)
        #: Set it below 1 to be called again. It is the share of the operation that is done.
        self.finished: float = 1
        #: Shown with the batch's progress.
        self.message: str = record.checkpoint.message
        self._record, self._catalog, self._claim = record, catalog, claim
        self._savepoints = savepoints = Savepoints(transaction)
        self._for_loop = (database, record, savepoints, self._snapshot, self._restore, replay)
        self._began = monotonic()
        self._results = Results(database, record)
        self._calls: list[bytes] = []
        self._parts: list[NewPart] = []
        self._rows: RowsDone | None = None
        self._each_error: BaseException | None = None
        self._used_each = False

    @property
    def batch_id(self) -> int:
        return self._record.stored.id

    @property
    def results(self) -> Results:
        """Append to it. Later operations and the finished callback can read it."""
        return self._results

    @results.setter
    def results(self, results: Results) -> None:
        if results is not self._results:  # `+=` assigns the same object.
            raise UsageError("context.results cannot be replaced. Append to it.")

    @property
    def session(self) -> Session:
        """In an async operation it is an `AsyncSession`. Declare `session` to get that type."""
        return cast("Session", self._savepoints.transaction.argument("session"))

    @property
    def connection(self) -> Connection:
        return cast("Connection", self._savepoints.transaction.argument("connection"))

    @property
    def cancelled(self) -> bool:
        """Whether the step should return, because nothing that it does can be committed now."""
        return self._claim.is_cancelled(self._record.stored.item_id)

    def report(self, progress: float, message: str = "") -> None:
        """Show how far this operation is, from 0 to 1, without waiting for the step's end."""
        self._claim.report(self._record.stored.item_id, checked_progress(progress, message))
        self.message = message or self.message

    def add_operation(self, operation: Named, /, *args: Any, **kwargs: Any) -> None:
        """Add an operation at the end of this batch."""
        self._calls.append(self._catalog.operation(operation).encode_call(args, kwargs))

    def add_batch(self, batch: Batch) -> None:
        """Have a batch run after this one and those that it added before, ahead of the chain."""
        self._parts += parts_of(batch)

    def each(
        self,
        source: Sequence[T] | Source[T],
        function: Callable[[T], object],
        *,
        max_errors: int | None = 0,
    ) -> bool:
        """Call `function` for the next rows, and return whether they were the last.

        The operation is called again until they were. A row that raises is rolled back alone and
        recorded. Past `max_errors` such rows, the operation fails.
        """
        require_arguments(function, 1, "context.each needs a function of one row")
        self._begin_rows("each", max_errors)
        loop = RowLoop(*self._for_loop, self._began)
        return self._run_rows(partial(loop.run, as_source(source), function, max_errors))

    def fan_out(
        self,
        source: Sequence[T] | Source[T],
        worker: Any,
        *,
        data: Callable[[T], object] | None = None,
        max_errors: int | None = 0,
    ) -> bool:
        """Enqueue an item for each row, and return whether all of those items have ended.

        The payload is the row, or what `data` makes of it. An item that fails for good, or is
        cancelled or deleted, is a row error. Past `max_errors` of them, the operation fails.
        """
        data = data or as_payload
        require_arguments(data, 1, "context.fan_out's data must be a function of one row")
        fan = self._record.checkpoint.fan_out
        if fan and fan.phase is Phase.ENDED and not self._used_each:
            self._used_each = True
            return True
        self._begin_rows("fan_out", max_errors)
        loop = EnqueueLoop(*self._for_loop, self._began)
        return self._run_rows(partial(loop.enqueue, as_source(source), worker, data, max_errors))

    async def afan_out(self, source: Sequence[T] | Source[T], worker: Any, **options: Any) -> bool:
        """`fan_out` for an async operation."""
        return await greenlets.run_sync(self.fan_out, source, worker, **options)

    async def aeach(
        self,
        source: Sequence[T] | Source[T],
        function: Callable[[T], object],
        *,
        max_errors: int | None = 0,
    ) -> bool:
        """`each` for an async operation. It awaits `function` for one row at a time."""
        return await greenlets.run_sync(self.each, source, function, max_errors=max_errors)

    def run_step(self, operation: Operation) -> StepResult:
        """For the executor: call the operation, and return what is to be stored with its writes."""
        assert self._record.call
        args, kwargs = operation.arguments(self._record.call, self._savepoints.transaction)
        try:
            returned = call_user(operation.call, self, *args, **kwargs)
            if self._record.stored.update_name and isinstance(returned, str):
                self.message = returned
        except StopStep:  # `suppress` would walk through all of a user's exception group.
            pass
        if self._each_error:  # Even if the operation caught it, its writes are ahead of the cursor.
            raise self._each_error
        rows = self._rows
        fraction = rows.fraction if rows and rows.fraction < 1 else self._fraction()
        return StepResult(
            fraction=fraction,
            message="" if self.message is None else storable(str(self.message)),
            sandbox=self._encode_sandbox() if fraction < 1 else b"{}",
            used_database=self._savepoints.in_use,
            # They are encoded after the session's last flush, whose events may append more.
            results=(self._catalog.codec.encode(one, "A result") for one in self._results.added),
            calls=self._calls,
            parts=self._parts,
            rows=rows,
        )

    def _begin_rows(self, method: str, max_errors: int | None) -> None:
        if self._savepoints.transaction.would_block:
            raise UsageError(f"The operation is async, so write: await context.a{method}(...)")
        cursor = self._record.checkpoint.rows
        if self._used_each or (cursor and cursor.complete):
            raise UsageError(
                "context.each or fan_out was called twice. Give each source its own operation."
            )
        if max_errors is not None:
            check_integer(max_errors, "max_errors", 0)

    def _run_rows(self, run: Callable[[], RowsDone]) -> bool:
        self._used_each = True
        try:
            self._rows = rows = run()
        except BaseException as error:
            self._each_error = error
            raise
        if rows.failure:
            raise StopStep
        self.finished = rows.fraction
        return rows.fraction == 1

    def _fraction(self) -> float:
        finished: object = self.finished
        if not isinstance(finished, Real | Decimal) or math.isnan(finished):
            raise UsageError(f"context.finished is {finished!r:.80}: give a number from 0 to 1.")
        return min(max(float(finished), 0), 1)

    def _encode_sandbox(self) -> bytes:
        if not isinstance(sandbox := self.sandbox, dict):
            raise UsageError(f"context.sandbox is {sandbox!r:.80}: it must stay a dict.")
        return self._catalog.codec.encode(sandbox, "context.sandbox") if sandbox else b"{}"

    def _snapshot(self) -> tuple[int, int, int, bytes]:
        return len(self._results.added), len(self._calls), len(self._parts), self._encode_sandbox()

    def _restore(self, snapshot: tuple[int, int, int, bytes]) -> bool:
        results, calls, parts, sandbox = snapshot
        del self._results.added[results:], self._calls[calls:], self._parts[parts:]
        if self.sandbox == (before := msgspec.json.decode(sandbox)):
            return False
        self.sandbox.clear()
        self.sandbox.update(before)
        return True
