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


def add_ready(
    tx: Transaction, queue: str, payload: bytes, priority: int = 0, *, notify: bool = True
) -> int:
    """The common case, in one statement: no key and no delay."""
    has_last_id = tx.dialect.has_last_id
    row = {"queue": queue, "precedence": -priority, "slack": _slack(tx, payload), "data": payload}
    sql, values = tx.render(_ADD_READY if has_last_id else _ADD_READY_RETURNING, row)
    # A separate NOTIFY could fail after the insert had committed, and a retry would add a copy.
    if notify and (notification := tx.notification(queue)):
        sql += f", {notification}"
    result = tx.send(sql, values)
    item_id: int = result.last_id if has_last_id and result.last_id else result.rows[0][0]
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
    has_twins, total, item_id = bool(placement.repeat or placement.replace), 0, None
    # Items that are due go straight to their groups' backlogs. A claim moves the others there.
    grouping = _Grouping(tx, shared, to_backlogs=due == now and not has_twins)
    for payloads, keys, names in new:
        given = {"item_key": keys, "item_group": names, "data": payloads}
        columns: dict[str, list[Any]] = {name: each for name, each in given.items() if each}
        columns = grouping.columns(names) | columns if names else columns
        own = {name: value for name, value in shared.items() if name not in columns}
        own["slack"] = _slack(tx, max(payloads, key=len))
        if has_twins:
            count, item_id = twins.add(tx, own, columns, placement, caller)
        else:
            result = key_store.add(tx, own, columns) if keys else tx.load(items, own, columns)
            count, item_id = result.changed, result.last_id
        total += count
    if total:
        tx.announce(queue)
    return Added(total, item_id if total == 1 else None)


class _Grouping:
    """Gives the items of one call their places in their groups."""

    def __init__(self, tx: Transaction, shared: dict[str, Any], *, to_backlogs: bool) -> None:
        self._tx, self._shared, self._to_backlogs = tx, shared, to_backlogs
        self._is_due = not shared["expire"]
        self._position = tx.refine(shared["due"]) if self._is_due else shared["due"]
        self._have_turns: set[int] = set()

    def columns(self, names: list[str]) -> dict[str, list[Any]]:
        by_name = {name: groups.hash_of(name) for name in dict.fromkeys(names)}
        hashes, shared, count = list(map(by_name.get, names)), self._shared, len(names)
        if self._to_backlogs:
            self._add_turns([group for group in by_name.values() if group not in self._have_turns])
            return {"group_hash": hashes, "expire": hashes, "position": [self._position] * count}
        # A replaced item keeps its old id, which therefore cannot break a tie.
        positions = [self._position + n * self._is_due for n in range(count)]
        self._position += count * self._is_due
        return {"group_hash": hashes, "expire": [shared["due"]] * count, "position": positions}

    def _add_turns(self, hashes: list[int]) -> None:
        queue, precedence, now = map(self._shared.__getitem__, ("queue", "precedence", "due"))
        groups.add_turns(self._tx, queue, dict.fromkeys(hashes, precedence), now)
        if len(self._have_turns) < _MOST_REMEMBERED:
            self._have_turns.update(hashes)


def _slack(tx: Transaction, payload: bytes) -> bytes | None:
    """Room in a large row for its first lease, whose token and expiry take eight bytes each.

    SQLite writes a row again whole, payload and all, unless it stays the same size.
    """
    return bytes(16) if len(payload) > 2000 and tx.dialect.single_writer else None
