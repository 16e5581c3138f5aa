"""Adding items."""

from collections.abc import Iterable
from typing import Any

import msgspec
from sqlalchemy import insert

from queue_service.backends.records import Added, NewItems, Placement
from queue_service.backends.sql import groups, series, twins
from queue_service.backends.sql import keys as key_store
from queue_service.backends.sql.expressions import NOW, values_of
from queue_service.backends.sql.tables import items
from queue_service.backends.sql.transaction import Transaction

#: One call remembers so many groups that it has given a turn. A second turn does no harm.
_MOST_REMEMBERED = 50_000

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
    position = tx.refine(now) if due == now else due  # It orders the items of a group.
    total, item_id, has_turn = 0, None, set[int]()
    for payloads, keys, names in new:
        own = shared | {"slack": _slack(tx, max(payloads, key=len))}
        given = {"item_key": keys, "item_group": names, "data": payloads}
        columns: dict[str, list[Any]] = {name: each for name, each in given.items() if each}
        has_twins = placement.repeat or placement.replace
        if names:
            hashes = {name: groups.hash_of(name) for name in dict.fromkeys(names)}
            columns = {"group_hash": list(map(hashes.get, names)), **columns}
            own |= {"expire": due, "position": position}
        if names and has_twins:  # A replaced item keeps its id, so that cannot break a tie.
            columns = {"position": list(range(position, position + len(names))), **columns}
            position += len(names)
            del own["position"]
        if names and due == now and not has_twins:  # They go straight to their backlogs.
            del own["expire"]
            columns = {"expire": columns["group_hash"], **columns}
            without = [group for group in hashes.values() if group not in has_turn]
            groups.add_turns(tx, queue, dict.fromkeys(without, -placement.priority), now)
            has_turn = has_turn.union(without) if len(has_turn) < _MOST_REMEMBERED else set()
        if has_twins:
            count, item_id = twins.add(tx, own, columns, placement, caller)
        else:
            result = key_store.add(tx, own, columns) if keys else tx.load(items, own, columns)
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
