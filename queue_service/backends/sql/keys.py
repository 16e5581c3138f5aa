"""Merging by key: finds the unstarted twins of new items, and holds them until the commit.

An item that still has a token is no twin: its holder may finish it, even after the lease has
lapsed. Two producers who race with one new key are settled by the unique index, except on MySQL.
There, merely checking that index locks its neighbours, so producers queue up on a row per key.
"""

import hashlib
from typing import Any

from sqlalchemy import Select, bindparam, null, select

from queue_service.backends.sql import groups
from queue_service.backends.sql.expressions import (
    NOW,
    among,
    delete_by_id,
    update_by_id,
    using_index,
)
from queue_service.backends.sql.tables import items, key_locks
from queue_service.backends.sql.transaction import Result, Transaction
from queue_service.times import SECOND

_c = items.c

TWINS = using_index(
    select(_c.id).where(
        among(_c.item_key, "keys"),
        _c.item_key.is_not(None),
        _c.queue.concat("") == bindparam("queue"),  # This keeps the planner off the claim index.
    ),
    items,
    "qs_items_key",
)
_UNSTARTED_TWINS = TWINS.where(_c.token.is_(None), _c.series.is_(None))
# Locked by id in a second step, since MySQL would lock the gaps of the key index too.
_HOLD = using_index(
    select(_c.id, _c.item_key, (_c.deadline < NOW) | _c.mark.is_not(None), _c.group_hash)
    .where(among(_c.id, "ids"), _c.token == null())
    .with_for_update(),
    items,
)
STOP_MERGING = update_by_id(items).where(among(_c.id, "ids")).values(fresh=null())
_UNUSED_LOCKS = (
    select(key_locks.c.digest)
    .where(key_locks.c.used < NOW - 600 * SECOND)
    .limit(50_000)
    .with_for_update(skip_locked=True)
)
_FORGET_LOCKS = delete_by_id(key_locks).where(among(key_locks.c.digest, "digests"))


def add(tx: Transaction, shared: dict[str, Any], columns: dict[str, list[Any]]) -> Result:
    """Insert those of the rows that have no twin. Their keys must be distinct."""
    keys = columns["item_key"]
    lock(tx, shared["queue"], keys)
    if ids := look_up(tx, _UNSTARTED_TWINS, queue=shared["queue"], keys=keys):
        twins = tx.rows(_HOLD, ids=ids)
        # One that is marked or past its deadline will never run, and a group's head has started.
        apart = {item_id for item_id, _, will_not_run, _ in twins if will_not_run}
        apart.update(row[0] for row in groups.heads_among(tx, [t[0] for t in twins if t[3]]))
        if apart:
            tx.run(STOP_MERGING, ids=list(apart))
        held = {key for item_id, key, _, _ in twins if item_id not in apart}
        wanted = [place for place, key in enumerate(keys) if key not in held]
        if not wanted:
            return Result([], 0, None)
        columns = {name: [values[place] for place in wanted] for name, values in columns.items()}
    if tx.dialect.locks_gaps:
        return tx.load(items, shared, columns)
    return tx.load(items, {**shared, "fresh": 1}, columns, merge=True)


def prune(tx: Transaction) -> None:
    if tx.dialect.locks_gaps and (digests := tx.column(_UNUSED_LOCKS)):
        tx.run(_FORGET_LOCKS, digests=digests)


def lock(tx: Transaction, queue: str, keys: list[str]) -> None:
    """On MySQL, wait for other transactions that use these keys. Then any uncommitted twin is ours,
    so it is safe to look for twins past the caller's snapshot, which may be old."""
    if tx.dialect.locks_gaps:
        digests = sorted(digest(f"{queue}\0{key}".encode()) for key in keys)
        tx.load(key_locks, {"used": tx.now()}, {"digest": digests}, merge=True)


def look_up(tx: Transaction, query: Select[Any], **values: Any) -> list[int]:
    return tx.read_uncommitted(lambda latest: latest.column(query, **values))


def digest(data: bytes) -> int:
    """A hash that fits in a BIGINT column."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)
