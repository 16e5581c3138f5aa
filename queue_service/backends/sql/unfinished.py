"""Copies of the items that a batch has fanned out, and that ended without being done.

The batch reports them as row errors and, if it is resumed, enqueues them again.
"""

from enum import IntEnum
from typing import NamedTuple

from sqlalchemy import BigInteger, bindparam, func, insert, literal_column, select

from queue_service.backends.sql import failures
from queue_service.backends.sql.expressions import (
    NOW,
    among,
    as_bytes,
    number,
    update_by_id,
    using_index,
)
from queue_service.backends.sql.tables import items, unfinished
from queue_service.backends.sql.transaction import Transaction

#: One transaction handles at most this many.
_STEP = 1000


class Cause(IntEnum):
    FAILED = 0
    DELETED = 1
    CANCELLED = 2


class Unfinished(NamedTuple):
    id: int
    item_id: int
    cause: Cause
    #: What the batch stored with the item, to name its row.
    row: bytes
    error: str


_i, _u = items.c, unfinished.c
_ZERO = literal_column("0", BigInteger)
_OF_BATCH = select(_i.id, _i.batch_id, number("cause"), _ZERO, _i.batch_row, _i.errors, _i.data)
_OF_BATCH = _OF_BATCH.where(among(_i.id, "ids"), _i.batch_id.is_not(None)).with_for_update()
_NOTE = insert(unfinished).from_select(
    ["item_id", "batch_id", "cause", "reported", "batch_row", "errors", "data"],
    using_index(_OF_BATCH, items),
)
_IDS = select(_u.id).where(_u.batch_id == number("batch"))
_IDS = _IDS.order_by(_u.reported, _u.cause, _u.id).limit(_STEP)
_ALL = _IDS.add_columns(_u.item_id, _u.cause, as_bytes(_u.batch_row), as_bytes(_u.errors))
_NEW = _ALL.where(_u.reported == _ZERO, _u.cause <= number("last"))
_COUNT = select(func.count()).where(_u.batch_id == number("batch"))
_AMONG = among(_u.id, "ids")
_REPORT = update_by_id(unfinished).where(_AMONG).values(reported=1)
_MOMENTS = ("position", "created", "due")
_AGAIN = select(_u.batch_id, _u.batch_row, _u.data, bindparam("queue", type_=_i.queue.type))
_AGAIN = _AGAIN.add_columns(_ZERO, _ZERO, *(NOW.label(name) for name in _MOMENTS))
_ENQUEUE = insert(items).from_select(
    ["batch_id", "batch_row", "data", "queue", "expire", "precedence", *_MOMENTS],
    using_index(_AGAIN.where(_AMONG).order_by(_u.item_id), unfinished),
)


def note(tx: Transaction, ids: list[int], cause: Cause) -> None:
    """Copy those of these items that a batch has fanned out, before they are deleted."""
    tx.run(_NOTE, ids=ids, cause=int(cause))


def count(tx: Transaction, batch_id: int) -> int:
    total: int = tx.column(_COUNT, batch=batch_id)[0]
    return total


def take_new(tx: Transaction, batch_id: int, last: Cause) -> list[Unfinished]:
    """Return some that have not been reported yet, of the causes up to `last`."""
    if rows := tx.rows(_NEW, batch=batch_id, last=int(last)):
        tx.run(_REPORT, ids=[row[0] for row in rows])
    return [_unfinished(*row) for row in rows]


def enqueue_some(tx: Transaction, batch_id: int, queue: str) -> tuple[int, list[Unfinished]]:
    """Return how many were enqueued again, and those that someone has deleted or dealt with."""
    found = [_unfinished(*row) for row in tx.rows(_ALL, batch=batch_id)]
    failed = [each.item_id for each in found if each.cause is Cause.FAILED]
    discarded = set(failures.take(tx, queue, failed))
    again = {e.id for e in found if e.cause is Cause.CANCELLED or e.item_id in discarded}
    if again:
        tx.run(_ENQUEUE, ids=list(again), queue=queue)
        tx.announce(queue)
    tx.delete_ids(unfinished, [each.id for each in found])
    return len(again), [each for each in found if each.id not in again]


def discard_some(tx: Transaction, batch_id: int) -> bool:
    return tx.delete_ids(unfinished, tx.column(_IDS, batch=batch_id)) > 0


def _unfinished(own_id: int, item_id: int, cause: int, row: bytes, errors: bytes) -> Unfinished:
    error = "".join(each.text for each in failures.read_errors(errors)[-1:])
    return Unfinished(own_id, item_id, Cause(cause), bytes(row), error)
