"""`context.fan_out`: enqueues an item for each row, and then waits for those items to end.

ENQUEUING ──▶ WAITING ──▶ ENDED        The operation is called in the first and the last of
    │            │                     these phases. In the others, `advance` takes its place.
    ▼            ▼
       STOPPING ── the batch fails, and is resumed ──▶ RESTARTING ──▶ RERUNNING ──▶ as before
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from sqlalchemy import Row

from queue_service.backends.records import ADD_BYTES, ADD_ITEMS
from queue_service.backends.sql import fanned_out, unfinished
from queue_service.backends.sql.batches import ERRORS
from queue_service.backends.sql.transaction import Transaction
from queue_service.backends.sql.unfinished import Cause, Unfinished
from queue_service.batch.checkpoint import FanOut, Phase
from queue_service.batch.each import RowLoop
from queue_service.batch.record import BatchRecord, RowsDone
from queue_service.batch.row_errors import encode_row_error, reason_in, stopped_at
from queue_service.batch.sources.base import Page, Source
from queue_service.errors import UsageError
from queue_service.queues.queue import Queue
from queue_service.times import SECOND

#: While none of its items ends, a batch counts them less and less often, within these seconds.
_SHORTEST_WAIT, _LONGEST_WAIT = 0.1, 2.0
#: The time between two counts is working time if items have ended, up to this many seconds.
_LONGEST_GAP = 60.0
_ROW = msgspec.json.Decoder(tuple[Any, tuple[str, ...]])
_ENDINGS = {Cause.DELETED: "Its item was deleted.", Cause.CANCELLED: "Its item was cancelled."}


def as_payload(row: Any) -> Any:
    if isinstance(row, Row) or hasattr(row, "__mapper__") or hasattr(row, "_meta"):
        raise UsageError("A query's row cannot be a payload. Give data=, as in lambda row: row.id.")
    return row


@dataclass
class EnqueueLoop(RowLoop):
    """It reads rows as `context.each` does. They write nothing, so they need no savepoints."""

    def enqueue(
        self,
        source: Source[Any],
        worker: Any,
        data: Callable[[Any], object],
        max_errors: int | None,
    ) -> RowsDone:
        queue, record = self._queue_of(worker), self.record
        first_id = record.stored.item_id
        fan = record.checkpoint.fan_out or FanOut(queue.name, first_id, first_id)
        self._fan = fan = msgspec.structs.replace(fan, max_errors=max_errors)
        self._payloads: list[bytes] = []
        self._rows: list[bytes] = []
        encode, add = queue.codec.encode, self._payloads.append
        rows = self.run(source, lambda row: add(encode(data(row))), max_errors)
        ended_badly = self.savepoints.transaction.run(
            lambda tx: unfinished.count(tx, record.stored.id)
        )
        if rows.cursor.complete or fan.is_over_limit(rows.cursor.errors + ended_badly):
            fan.phase = Phase.WAITING
        self.savepoints.keep()
        return rows._replace(fan_out=fan, to_search=0)

    def _queue_of(self, worker: Any) -> Queue[Any]:
        queue = getattr(worker, "queue", worker)
        if not isinstance(queue, Queue):
            raise UsageError(f"worker is {worker!r:.80}: give a worker, a task or a queue.")
        if type(queue) is not Queue or queue.backend.key != self.database.key:
            raise UsageError(
                f"backends keeps {queue.name!r} apart from the batch, so the two cannot commit"
                " together. Fan out to a queue in the service's own database."
            )
        if queue.is_ordered:
            raise UsageError(
                f"The worker of {queue.name!r} is ordered, and the items of a fan-out have no"
                " group. Enqueue them under context.each instead."
            )
        return queue

    def _run_rows(self, page: Page, time_limit: float) -> int:
        self._fan.file, payloads, rows = page.file, self._payloads, self._rows
        done = size = 0
        for row in page.rows:
            try:
                self._call(row)
            except Exception as error:
                self._raise_unless_row_error(error)
                if not self._tolerate(page, done, error):
                    break
            if len(rows) < len(payloads):
                rows.append(msgspec.json.encode((page.label(done), page.cells(done))))
                size += len(payloads[-1]) + len(rows[-1])
            done += 1
            if size >= ADD_BYTES or len(rows) == ADD_ITEMS:
                size = 0
                self._flush()
            if self._time_spent() >= time_limit:
                break
        self._flush()
        return done

    def _flush(self) -> None:
        fan, payloads, rows = self._fan, self._payloads, self._rows
        if payloads:
            fan.last_id = self.savepoints.transaction.run(
                lambda tx: fanned_out.add(tx, fan.queue, self.record.stored.id, payloads, rows)
            )
            fan.pending += len(payloads)
            del payloads[:], rows[:]


def advance(tx: Transaction, record: BatchRecord, pending: int, first_id: int) -> float:
    """Take one short step, and return the seconds to wait before the next.

    `pending` and `first_id` must have been read before this transaction. An item's error is stored
    as it leaves the queue, so then the errors of all that are not pending can be seen here.
    """
    fan, batch_id = record.checkpoint.fan_out, record.stored.id
    assert fan
    fan.first_id, has_progressed = first_id, fan.phase is Phase.WAITING and pending < fan.pending
    if fan.phase is Phase.RERUNNING:
        return _rerun_some(tx, record, fan)
    if fan.phase is Phase.WAITING:
        now, fan.pending = tx.now(), pending
        if has_progressed and fan.counted_at:
            record.checkpoint.elapsed += max(0, min((now - fan.counted_at) / SECOND, _LONGEST_GAP))
        fan.counted_at = now
        if _report_some(tx, record, fan, Cause.CANCELLED):
            return 0
    elif fanned_out.cancel_some(tx, fan.queue, record.span):
        return 0
    if pending:
        fan.wait = min(max(0 if has_progressed else 2 * fan.wait, _SHORTEST_WAIT), _LONGEST_WAIT)
        return fan.wait
    if fan.phase is Phase.RESTARTING:
        fan.phase, fan.pending = Phase.RERUNNING, unfinished.count(tx, batch_id)
    elif fan.phase is Phase.STOPPING:
        # The items that the batch itself has cancelled are not errors.
        if not _report_some(tx, record, fan, Cause.DELETED):
            record.note_failure(fan.failure, fan.reason)
    elif not unfinished.discard_some(tx, batch_id):
        fan.phase = Phase.ENDED
    return 0


def _report_some(tx: Transaction, record: BatchRecord, fan: FanOut, last: Cause) -> bool:
    """Store row errors for items that were not done. Return whether there were any."""
    at, found = record.checkpoint, unfinished.take_new(tx, record.stored.id, last)
    assert at.rows
    for each in found:
        earlier, fan.errors = at.rows.errors + fan.errors, fan.errors + 1
        if fan.phase is Phase.WAITING and fan.is_over_limit(earlier + 1):
            label, _ = _ROW.decode(each.row)
            reason = f"It stopped because row {label} failed." if fan.file else ""
            fan.stop(stopped_at(_error_of(each), label, earlier, fan.max_errors), reason)
    _add_row_errors(tx, record, fan, found)
    return bool(found)


def _rerun_some(tx: Transaction, record: BatchRecord, fan: FanOut) -> float:
    count, skipped = unfinished.enqueue_some(tx, record.stored.id, fan.queue)
    fan.pending -= len(skipped)
    fan.last_id = max(fan.last_id, fanned_out.highest_id(tx))
    _add_row_errors(tx, record, fan, skipped)  # They no longer count towards max_errors.
    if not (count or skipped):
        rows = record.checkpoint.rows
        fan.phase = Phase.WAITING if rows and rows.complete else Phase.ENQUEUING
    return 0


def _add_row_errors(
    tx: Transaction, record: BatchRecord, fan: FanOut, items: list[Unfinished]
) -> None:
    errors = [
        encode_row_error(*_ROW.decode(each.row), fan.file, error, reason_in(error))
        for each, error in zip(items, map(_error_of, items), strict=True)
    ]
    record.checkpoint.errors = record.stored_list(ERRORS).write(
        tx, record.checkpoint.errors, errors
    )


def _error_of(item: Unfinished) -> str:
    return _ENDINGS.get(item.cause, item.error)
