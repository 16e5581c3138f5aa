"""Adding items."""

from collections.abc import Iterable
from typing import Any

import msgspec
from sqlalchemy import insert

from queue_service.backends.records import Added, NewItems, Placement
from queue_service.backends.sql import keys as key_store
from queue_service.backends.sql import series, twins
from queue_service.backends.sql.expressions import NOW, values_of
from queue_service.backends.sql.tables import items
from queue_service.backends.sql.transaction import Transaction

_ADD_READY = (
    insert(items)
    .values(**values_of(items, "queue", "precedence", "slack", "data"))
    .values(expire=0, position=NOW, created=NOW, due=NOW)
    .inline()
)
_ADD_READY_RETURNING = _ADD_READY.returning(items.c.id)


def add_ready(tx: Transaction, queue: str, payload: bytes, priority: int = 0) -> int:
    """The common case, in one statement: no key and no delay."""
    numbered = tx.dialect.has_last_id
    statement = _ADD_READY if numbered else _ADD_READY_RETURNING
    slack = _slack(tx, payload)
    result = tx.run(statement, queue=queue, precedence=-priority, slack=slack, data=payload)
    tx.announce(queue)
    item_id: int = result.last_id if numbered and result.last_id else result.rows[0][0]
    return item_id


def add(
    tx: Transaction, queue: str, new: Iterable[NewItems], placement: Placement, caller: int | None
) -> Added:
    now = tx.now()
    due, stored = max(now + placement.delay, placement.at), None
    if placement.repeat:
        due = series.next_tick(placement.repeat, due)
        each = series.Series(placement.repeat, placement.priority, placement.deadline_after)
        stored = msgspec.json.encode(each)
    shared: dict[str, Any] = {
        "queue": queue,
        "expire": due if due > now else 0,
        "precedence": -placement.priority,
        "position": now,
        "created": now,
        "due": due,
    }
    if (
        (deadline := placement.deadline_for(due)) is not None
        or placement.repeat
        or placement.replace
    ):
        shared |= {"deadline": deadline, "series": stored}
    total, item_id = 0, None
    for payloads, keys, groups in new:
        shared["slack"] = _slack(tx, max(payloads, key=len))
        given = {"item_key": keys, "item_group": groups, "data": payloads}
        columns: dict[str, list[Any]] = {name: each for name, each in given.items() if each}
        if placement.repeat or placement.replace:
            count, item_id = twins.add(tx, shared, columns, placement, caller)
        else:
            result = key_store.add(tx, shared, columns) if keys else tx.load(items, shared, columns)
            count, item_id = result.changed, result.last_id
        total += count
    if total:
        tx.announce(queue)
    return Added(total, item_id if total == 1 else None)


def _slack(tx: Transaction, payload: bytes) -> bytes | None:
    """Room in a large row for its first lease, whose token and expiry take eight bytes each.

    SQLite writes a row again whole, payload and all, unless it stays the same size.
    """
    return bytes(16) if len(payload) > 2000 and tx.dialect.single_writer else None
