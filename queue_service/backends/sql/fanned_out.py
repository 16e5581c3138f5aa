"""The queued items of a batch. They are counted afresh, within the range of their ids.

So a done item costs its batch nothing, and no kill can leave a count wrong.
"""

from typing import NamedTuple

from sqlalchemy import func, literal_column, null, select

from queue_service.backends.sql import finish
from queue_service.backends.sql.expressions import NOW, among, number, update_by_id, using_index
from queue_service.backends.sql.tables import items
from queue_service.backends.sql.transaction import Transaction

#: One transaction cancels at most this many items.
_STEP = 2000

_c = items.c
_OF_BATCH = (_c.id.between(number("first_id"), number("last_id")), _c.batch_id == number("batch"))
_COUNT = using_index(select(func.count(), func.min(_c.id)).where(*_OF_BATCH), items)
_FIRST = using_index(select(_c.id).where(*_OF_BATCH).order_by(_c.id).limit(1), items)
_HIGHEST_ID = select(func.max(_c.id))
_IS_LEASED = _c.token.is_not(None) & (_c.expire > NOW)
_TO_CANCEL = select(_c.id).where(*_OF_BATCH, _c.mark.is_(None) | ~_IS_LEASED)
_TO_CANCEL = using_index(_TO_CANCEL.order_by(_c.id).limit(_STEP), items)
_AMONG = among(_c.id, "ids")
_LOCK = using_index(select(_c.id, _IS_LEASED).where(_AMONG).with_for_update(), items)
_MARK = update_by_id(items).where(_AMONG).values(mark=int(finish.Mark.CANCELLED))
_IS_DELAYED = (_c.expire > literal_column("0")) & (_c.token == null())
_WAKE = update_by_id(items).where(_AMONG, _IS_DELAYED).values(expire=0)


class Span(NamedTuple):
    batch: int
    first_id: int
    last_id: int


def add(
    tx: Transaction, queue: str, batch_id: int, payloads: list[bytes], rows: list[bytes]
) -> int:
    """Enqueue the payloads, each with what names its row. Return an id that none is above."""
    moments = dict.fromkeys(("position", "created", "due"), tx.now())
    shared = {"queue": queue, "batch_id": batch_id, "expire": 0, "precedence": 0, **moments}
    tx.load(items, shared, {"batch_row": rows, "data": payloads})
    tx.announce(queue)
    return highest_id(tx)


def highest_id(tx: Transaction) -> int:
    return tx.column(_HIGHEST_ID)[0] or 0


def count(tx: Transaction, span: Span) -> tuple[int, int]:
    """Return how many have not ended, and an id that none of those is below."""
    [(total, first_id)] = tx.rows(_COUNT, **span._asdict())
    return total, first_id or span.last_id


def find_first(tx: Transaction, span: Span) -> tuple[int, int]:
    """Like `count`, but it stops at one."""
    ids = tx.column(_FIRST, **span._asdict())
    return len(ids), ids[0] if ids else span.last_id


def cancel_some(tx: Transaction, queue: str, span: Span) -> bool:
    """Return whether there were any left to cancel. A leased one ends when its worker stops."""
    if not (ids := tx.column(_TO_CANCEL, **span._asdict())):
        return False
    is_leased = tx.mapping(_LOCK, ids=ids)
    if leased := [item_id for item_id in is_leased if is_leased[item_id]]:
        tx.run(_MARK, ids=leased)
    others = [item_id for item_id in is_leased if not is_leased[item_id]]
    finish.end_items(tx, others, finish.Ending(queue, "cancelled", may_repeat=False))
    return True


def wake(tx: Transaction, ids: list[int]) -> None:
    """End the delay of the items of these batches, so that they count their own items now."""
    tx.run(_WAKE, ids=ids)
