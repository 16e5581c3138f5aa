"""A stored batch, and every change that it can go through."""

import os
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import msgspec

from queue_service.backends.records import RESERVED
from queue_service.backends.sql import batches, enqueue, fanned_out, finish
from queue_service.backends.sql.batches import ERRORS, PARTS, RESULTS, VISITED, StoredList
from queue_service.backends.sql.transaction import Transaction
from queue_service.batch.checkpoint import Call, Checkpoint, FanOut, Part, Phase, RowCursor
from queue_service.errors import NotFoundError

#: A batch's item waits in a queue that is named after the function that it needs next.
QUEUE_PREFIX = f"{RESERVED}batch:"
#: No runner serves this queue. Only `updatedb` does.
UPDATE_QUEUE = f"{RESERVED}update"

#: An operation fails after so many calls in a row that show no progress. Calls that use the
#: database may be making progress there, as by deleting rows, so more of them are allowed.
IDLE_CALLS, IDLE_DATABASE_CALLS = 100, 1000


class NewPart(NamedTuple):
    part: Part
    calls: list[bytes]


class RowsDone(NamedTuple):
    """What `context.each` did in one step."""

    cursor: RowCursor
    errors: list[bytes]
    visited: list[bytes]
    #: The error that fails the batch, if one row too many has failed.
    failure: str | None
    #: How many rows to search for the cause if the database refuses the commit.
    to_search: int
    #: It is set if the rows were fanned out.
    fan_out: FanOut | None = None

    @property
    def fraction(self) -> float:
        """Rows that were fanned out count only once their items have ended."""
        return 0 if self.fan_out else self.cursor.fraction


class StepResult(NamedTuple):
    """What one call of an operation has changed, apart from its own writes."""

    fraction: float
    message: str
    sandbox: bytes
    used_database: bool
    results: Iterable[bytes]
    calls: list[bytes]
    parts: list[NewPart]
    rows: RowsDone | None


class BatchRecord:
    """After a rollback, it must be loaded again."""

    def __init__(self, stored: batches.StoredBatch, checkpoint: Checkpoint) -> None:
        self.stored, self.checkpoint = stored, checkpoint
        self.sandbox = bytes(stored.sandbox or b"{}")
        #: After a failure, the batch has an error but is still running until its callback has run.
        self.error = stored.error
        #: The operation or callback that comes next.
        self.call: Call | None = None

    @classmethod
    def create(
        cls, tx: Transaction, parts: list[NewPart], lease_time: float, update: str | None = None
    ) -> int:
        checkpoint = Checkpoint(parts[0].part, lease_time, _working_directory())
        record = cls(batches.create(tx, secrets.token_urlsafe(24), update), checkpoint)
        record._add_parts(tx, parts)
        record._enter_next_part(tx)
        record._enqueue(tx)
        return record.stored.id

    @classmethod
    def load(cls, tx: Transaction, batch_id: int, *, lock: bool = False) -> Self:
        stored = batches.find(tx, batch_id, sandbox=True, lock=lock)
        if stored is None:
            raise not_found(batch_id)
        record = cls(stored, msgspec.json.decode(stored.checkpoint, type=Checkpoint))
        record.call = record._call_in_part(tx) if stored.state == "running" else None
        return record

    @classmethod
    def cancel(cls, tx: Transaction, batch_id: int) -> bool:
        """Deleting the item ends its lease, so a step that is running is rolled back."""
        batches.remove_item(tx, cls.load(tx, batch_id).stored)
        record = cls.load(tx, batch_id, lock=True)
        if record.stored.state != "running":
            return False
        batches.remove_item(tx, record.stored)  # It has a new item if it was resumed just now.
        record._save(tx, "cancelled")
        record.cancel_some_items(tx)
        return True

    @property
    def queue(self) -> str:
        assert self.call
        return UPDATE_QUEUE if self.stored.update_name else QUEUE_PREFIX + self.call.name

    @property
    def at_operation(self) -> bool:
        return self.error is None and self.checkpoint.place < self.checkpoint.part.size

    @property
    def span(self) -> fanned_out.Span:
        fan = self.checkpoint.fan_out
        assert fan
        return fanned_out.Span(self.stored.id, fan.first_id, fan.last_id)

    @property
    def waits_for_items(self) -> bool:
        """Whether its next step is one of a fan-out, and not a call of the app's code."""
        fan = self.checkpoint.fan_out
        return bool(fan and not fan.calls_operation and self.call and self.at_operation)

    def cancel_some_items(self, tx: Transaction) -> bool:
        """If the batch is cancelled, return whether any items that it fanned out were left."""
        fan, is_cancelled = self.checkpoint.fan_out, self.stored.state == "cancelled"
        return bool(fan and is_cancelled and fanned_out.cancel_some(tx, fan.queue, self.span))

    def stored_list(self, number: int) -> StoredList:
        return StoredList(self.stored.id, number)

    def resume(self, tx: Transaction) -> bool:
        """Let a failed or cancelled batch go on. Return False if it is neither."""
        if self.stored.state not in ("failed", "cancelled"):
            return False
        at = self.checkpoint
        self.error, at.reason, at.called_back, at.idleness = None, "", False, 0
        errors = at.errors  # The rows that have stopped it get another try.
        if (fan := at.fan_out) and fan.phase is not Phase.ENDED:
            at.errors, fan.errors, fan.phase = at.errors - fan.errors, 0, Phase.RESTARTING
        if at.rows and at.rows.stopped:
            at.errors, at.rows.stopped = at.errors - 1, False
        self.stored_list(ERRORS).remove(tx, at.errors, errors)
        self._enqueue(tx)
        return True

    def end_step(self, tx: Transaction, step: StepResult | None, elapsed: float) -> None:
        """Store a call of an operation or, if `step` is None, of the callback."""
        if step:
            self._apply(tx, step)
        else:
            self.checkpoint.called_back = True
        self.advance(tx, elapsed)

    def fail(self, tx: Transaction, error: str, elapsed: float, reason: str = "") -> None:
        """Store that the current operation or callback has failed. The first error is kept."""
        self.checkpoint.called_back = not self.at_operation
        self.note_failure(error, reason)
        self.advance(tx, elapsed)

    def note_failure(self, error: str, reason: str = "") -> None:
        """If it has fanned out items, it fails only once those have stopped."""
        if (fan := self.checkpoint.fan_out) and fan.is_active:
            fan.stop(error, reason)
        elif not self.error:
            self.error, self.checkpoint.reason = error.encode(), reason

    def _apply(self, tx: Transaction, step: StepResult) -> None:
        at, rows = self.checkpoint, step.rows
        failure = (rows and rows.failure) or self._count_idle_call(step)
        self.sandbox, at.fraction, at.message = step.sandbox, step.fraction, step.message
        at.results = self.stored_list(RESULTS).write(tx, at.results, list(step.results))
        if rows:
            at.rows, at.fan_out = rows.cursor, rows.fan_out
            at.errors = self.stored_list(ERRORS).write(tx, at.errors, rows.errors)
            self.stored_list(VISITED).add_to_set(tx, rows.visited)
        at.part.size = self.stored_list(at.part_number).write(tx, at.part.size, step.calls)
        at.operations += len(step.calls)
        self._add_parts(tx, step.parts)
        if failure:
            self.note_failure(failure)
        if step.fraction >= 1:
            at.finish_operation()

    def _count_idle_call(self, step: StepResult) -> str | None:
        """Return an error if too many calls in a row have made no progress."""
        at = self.checkpoint
        before = self.sandbox, at.fraction, at.message
        has_more_rows = step.rows and not step.rows.cursor.complete
        if has_more_rows or before != (step.sandbox, step.fraction, step.message):
            at.idleness = 0
        else:
            at.idleness += 1 if step.used_database else IDLE_DATABASE_CALLS // IDLE_CALLS
        if at.idleness < IDLE_DATABASE_CALLS:
            return None
        assert self.call
        return (
            f"{self.call.name} does not advance: call after call, it leaves context.finished at"
            f" {at.fraction:g} and its sandbox as it was. Keep its place in context.sandbox or,"
            " to wait for something, raise Requeue(delay)."
        )

    def _add_parts(self, tx: Transaction, parts: Sequence[NewPart]) -> None:
        at, encoded = self.checkpoint, []
        for number, (part, calls) in enumerate(parts, at.parts):
            at.operations += self.stored_list(number).write(tx, 0, calls)
            encoded.append(msgspec.json.encode(msgspec.structs.replace(part, size=len(calls))))
        at.parts = self.stored_list(PARTS).write(tx, at.parts, encoded)

    def advance(self, tx: Transaction, elapsed: float) -> None:
        """Store the checkpoint, and find what comes next."""
        self.checkpoint.elapsed += elapsed
        state = self._find_call(tx)
        if state != "running":
            finish.end_items(tx, [self.stored.item_id])
        self._save(tx, state)

    def _enqueue(self, tx: Transaction) -> None:
        state = self._find_call(tx)
        if state == "running":
            payload = msgspec.json.encode((self.stored.id, self.checkpoint.lease_time))
            self.stored = self.stored._replace(item_id=enqueue.add_ready(tx, self.queue, payload))
        self._save(tx, state)

    def _find_call(self, tx: Transaction) -> batches.State:
        while True:
            self.call = self._call_in_part(tx)
            if self.call:
                return "running"
            if self.error:
                return "failed"
            if not self._enter_next_part(tx):
                return "succeeded"

    def _call_in_part(self, tx: Transaction) -> Call | None:
        at = self.checkpoint
        if self.at_operation:
            [call] = self.stored_list(at.part_number).read(tx, at.place, at.place + 1)
            return msgspec.json.decode(call, type=Call)
        return Call(at.part.callback) if at.part.callback and not at.called_back else None

    def _enter_next_part(self, tx: Transaction) -> bool:
        number = self.checkpoint.take_next_part()
        if number is not None:
            [part] = self.stored_list(PARTS).read(tx, number, number + 1)
            self.checkpoint.enter_part(number, msgspec.json.decode(part, type=Part))
        return number is not None

    def _save(self, tx: Transaction, state: batches.State) -> None:
        checkpoint = msgspec.json.encode(self.checkpoint)
        self.stored = self.stored._replace(
            state=state, checkpoint=checkpoint, sandbox=self.sandbox, error=self.error
        )
        batches.save(tx, self.stored)


def not_found(batch_id: object) -> NotFoundError:
    return NotFoundError(f"There is no batch {batch_id!r}. See: queue-service batch list")


def _working_directory() -> bytes:
    with suppress(FileNotFoundError):  # A deploy may have removed it.
        return os.getcwdb()
    return b""
