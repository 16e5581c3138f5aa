"""What holds for a queue as a whole: its pause, when it was served, and whether it has work."""

import itertools
from collections.abc import Iterable

from sqlalchemy import bindparam, case, delete, func, literal_column, select, update

from queue_service.backends.sql.expressions import NOW, among, number, upsert
from queue_service.backends.sql.tables import group_turns, items, metadata, queues, schema, starts
from queue_service.backends.sql.transaction import Transaction
from queue_service.times import SECOND

_tiebreaks = itertools.count()
_c = queues.c
_NAMED = _c.name == bindparam("queue")

_LOCK = upsert(queues)
_TRY_LOCK = select(_c.name).where(_NAMED).with_for_update(skip_locked=True)
_SERVE = update(queues).where(_NAMED).values(served=number("moment"))
_SET_PAUSE = upsert(queues, replace=["paused_until"])
_UNTIL = NOW + number("length")
_SUSPEND = (
    update(queues)
    .where(_NAMED)
    .values(paused_until=case((_c.paused_until < _UNTIL, _UNTIL), else_=_c.paused_until))
)
_SERVED = select(_c.name, _c.served).where(among(_c.name, "names"))
_FIRST_EXPIRY = (
    select(items.c.expire)
    .where(items.c.queue == _c.name, items.c.expire >= literal_column("0"))
    .order_by(items.c.expire)
    .limit(literal_column("1"))
    .scalar_subquery()
)
_ANY_GROUP = (
    select(literal_column("0"))
    .where(group_turns.c.queue == _c.name)
    .order_by(group_turns.c.precedence)
    .limit(literal_column("1"))
    .scalar_subquery()
)
_READY_AT = func.coalesce(_ANY_GROUP, _FIRST_EXPIRY)
_POLL = select(_c.name, _READY_AT - NOW, _c.paused_until - NOW).where(among(_c.name, "names"))
_FORGET_STARTS = delete(starts).where(starts.c.queue == bindparam("queue"))


def lock(tx: Transaction, queue: str) -> None:
    """Make sure that the queue has its row, and lock it until the commit."""
    tx.run(_LOCK, name=queue)


def create(tx: Transaction, names: Iterable[str]) -> None:
    tx.load(queues, {}, {"name": sorted(names)}, merge=True)


def reset(tx: Transaction, queue: str) -> None:
    """Forget the pause and the limits. The row stays, because runners find work through it."""
    pause(tx, queue, until=0)
    tx.run(_FORGET_STARTS, queue=queue)


def pause(tx: Transaction, queue: str, until: int) -> None:
    tx.run(_SET_PAUSE, name=queue, paused_until=until)
    tx.announce()


def suspend(tx: Transaction, queue: str, length: int) -> None:
    """Pause for at least this long, without cutting short a longer pause."""
    tx.run(_SUSPEND, queue=queue, length=length)


def mark_served(tx: Transaction, queue: str, moment: int) -> None:
    """Store when the queue had its turn, unless another runner has the row and is serving it."""
    if tx.rows(_TRY_LOCK, queue=queue):
        # SQLite's clock counts milliseconds, in which several queues may be served.
        tx.run(_SERVE, queue=queue, moment=moment + next(_tiebreaks) % 1000)


def last_served(tx: Transaction, names: list[str]) -> dict[str, int]:
    return tx.mapping(_SERVED, names=names)


def poll(tx: Transaction, names: list[str]) -> dict[str, float]:
    """It costs two index probes for each queue."""
    rows = tx.rows(_POLL, names=names)
    return {name: max(0, wait, pause) / SECOND for name, wait, pause in rows if wait is not None}


def clear_all_tables(tx: Transaction) -> None:
    for table in reversed(metadata.sorted_tables):
        if table is not schema:
            tx.run(delete(table))
