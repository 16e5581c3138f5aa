"""Batches, their lists, and updates. Whoever changes a running batch locks its item first."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from sqlalchemy import bindparam, case, delete, select

from queue_service.backends.records import ADD_BYTES, ADD_ITEMS, RESERVED
from queue_service.backends.sql import failures, finish, keys, unfinished
from queue_service.backends.sql.database import RUNNER_TIMEOUT, Database
from queue_service.backends.sql.expressions import (
    NOW,
    among,
    as_bytes,
    delete_by_id,
    number,
    update_by_id,
    upsert,
    values_of,
)
from queue_service.backends.sql.tables import batch_entries, batches, items, updates
from queue_service.backends.sql.transaction import Transaction

State = Literal["running", "succeeded", "failed", "cancelled"]
#: The numbers of a batch's lists. From 0 on, a list holds the operations of that part.
PARTS, RESULTS, ERRORS, VISITED, BLOCKS = -1, -2, -3, -4, -5


class StoredBatch(NamedTuple):
    id: int
    state: State
    secret: str
    update_name: str | None
    created: int
    item_id: int
    checkpoint: bytes
    error: bytes | None
    #: What the running step has reported, as JSON.
    report: bytes | None = None
    #: The token of the claim that runs it, or that did so until its lease lapsed.
    token: int | None = None
    #: It may be large, so it is read only on request.
    sandbox: bytes | None = None


#: The state of a batch whose lists are being deleted. Nothing finds it any more.
_DISCARDED = "discarded"

_c = batches.c
_THIS = _c.id == number("batch_id")
_ALL = select(
    *(_c.id, _c.state, _c.secret, _c.update_name, _c.created, _c.item_id),
    *(as_bytes(_c.position), as_bytes(_c.error)),
    select(as_bytes(items.c.progress)).where(items.c.id == _c.item_id).scalar_subquery(),
    select(items.c.token).where(items.c.id == _c.item_id).scalar_subquery(),
).where(_c.state != _DISCARDED)
_ONE = _ALL.where(_THIS)
_WHOLE = _ONE.add_columns(as_bytes(_c.sandbox))
_LOCKED = _WHOLE.with_for_update()
_NEWEST = (
    _ALL.where(_c.update_name.is_(None))
    .order_by(_c.id.desc())
    .limit(number("limit"))
    .offset(number("skipped"))
)
_ITEM_EXPIRY = select(items.c.expire).where(items.c.id == _c.item_id, items.c.token.is_(None))
_DELAYED = _ALL.where(_c.ended == 0, _ITEM_EXPIRY.scalar_subquery() > 0)
_SAVE = (
    update_by_id(batches)
    .where(_THIS)
    .values(values_of(batches, "state", "item_id", "position", "sandbox", "error"))
    .values(ended=case((number("over") > 0, NOW), else_=0))
)
_IS_OLD = _c.ended.between(1, NOW - number("age")) & (
    # An update that stopped keeps its sandbox for as long as it is pending.
    _c.update_name.is_(None) | (_c.state != bindparam("failed", "failed"))
)
_OLD = select(_c.id).where(_IS_OLD).limit(number("limit"))
_DISCARD = update_by_id(batches).where(_THIS, _IS_OLD).values(state=_DISCARDED)
_REMOVE = delete_by_id(batches).where(_THIS)
_ITEM = select(items.c.queue, as_bytes(items.c.data)).where(items.c.id == number("item_id"))
_ITEM_ERRORS = select(as_bytes(items.c.errors)).where(items.c.id == number("item_id"))

_e = batch_entries.c
_OF_BATCH = _e.batch_id == number("batch")
_SPAN = (
    _OF_BATCH,
    _e.series == number("list"),
    _e.place >= number("start"),
    _e.place < number("stop"),
)
_READ = select(as_bytes(_e.data)).where(*_SPAN).order_by(_e.place)
_REMOVE_SPAN = delete(batch_entries).where(*_SPAN)
_AMONG = select(as_bytes(_e.data)).where(*_SPAN[:2], among(_e.place, "places"))
_FIRST = select(_e.series, _e.place).where(_OF_BATCH).order_by(_e.series, _e.place).limit(ADD_ITEMS)

_u = updates.c
_APPLIED = select(_u.name, _u.applied)
_UPDATE = select(_u.applied, _u.batch_id).where(_u.name == bindparam("name"))
_LOCK_UPDATE = upsert(updates)
_SAVE_UPDATE = upsert(updates, replace=["applied", "batch_id"])


class StoredList(NamedTuple):
    """One list of one batch. An entry is a row, so appending costs the same at any length."""

    batch_id: int
    number: int

    def read(self, tx: Transaction, start: int, stop: int) -> list[bytes]:
        return tx.column(_READ, batch=self.batch_id, list=self.number, start=start, stop=stop)

    def write(self, tx: Transaction, start: int, entries: Sequence[bytes]) -> int:
        """Store the entries from the place `start` on, and return the place after them."""
        self._insert(tx, range(start, start + len(entries)), entries)
        return start + len(entries)

    def add_to_set(self, tx: Transaction, entries: Sequence[bytes]) -> None:
        """Use the list as a set of short entries, each of which is placed by its digest."""
        self._insert(tx, list(map(keys.digest, entries)), entries)

    def find_in_set(self, tx: Transaction, entries: Sequence[bytes]) -> set[bytes]:
        places = list(map(keys.digest, entries))
        found = tx.column(_AMONG, batch=self.batch_id, list=self.number, places=places)
        return set(map(bytes, found))

    def remove(self, tx: Transaction, start: int, stop: int) -> None:
        tx.run(_REMOVE_SPAN, batch=self.batch_id, list=self.number, start=start, stop=stop)

    def _insert(self, tx: Transaction, places: Sequence[int], entries: Sequence[bytes]) -> None:
        shared = {"batch_id": self.batch_id, "series": self.number}
        first = size = 0
        for stop, entry in enumerate(entries, 1):
            size += len(entry)
            if size >= ADD_BYTES or stop in (first + ADD_ITEMS, len(entries)):
                columns = {"place": places[first:stop], "data": entries[first:stop]}
                tx.load(batch_entries, shared, columns)
                first, size = stop, 0


def create(tx: Transaction, secret: str, update_name: str | None) -> StoredBatch:
    """Insert an empty row, which must be saved in the same transaction."""
    now = tx.now()
    shared = {"state": "running", "secret": secret, "created": now, "position": b"{}"}
    batch_id = tx.load(batches, shared, {"update_name": [update_name]}).last_id
    assert batch_id
    return StoredBatch(batch_id, "running", secret, update_name, now, 0, b"{}", None)


def find(
    tx: Transaction, batch_id: int, *, sandbox: bool = False, lock: bool = False
) -> StoredBatch | None:
    row = tx.first(_LOCKED if lock else _WHOLE if sandbox else _ONE, batch_id=batch_id)
    return StoredBatch(*row) if row else None


def newest(tx: Transaction, limit: int, offset: int) -> list[StoredBatch]:
    return [StoredBatch(*row) for row in tx.rows(_NEWEST, limit=limit, skipped=offset)]


def delayed(tx: Transaction) -> list[StoredBatch]:
    """The running batches that wait for something, and those whose wait has only just ended."""
    return [StoredBatch(*row) for row in tx.rows(_DELAYED)]


def save(tx: Transaction, batch: StoredBatch) -> None:
    over = int(batch.state != "running")
    tx.run(_SAVE, batch_id=batch.id, over=over, position=batch.checkpoint, **batch._asdict())
    if batch.update_name and batch.state == "succeeded":
        save_update(tx, batch.update_name, applied=tx.now(), batch_id=batch.id)


def remove_item(tx: Transaction, batch: StoredBatch) -> None:
    """After a TRUNCATE, another item may have its id. Its own has the batch's id in its payload."""
    for queue, data in tx.rows(_ITEM, item_id=batch.item_id):
        if queue.startswith(RESERVED) and bytes(data).startswith(b"[%d," % batch.id):
            finish.end_items(tx, [batch.item_id])


def last_attempt_error(tx: Transaction, item_id: int) -> str:
    stored = next(iter(tx.column(_ITEM_ERRORS, item_id=item_id)), None)
    return "".join(error.text for error in failures.read_errors(stored)[-1:])


def prune(database: Database, age: int) -> bool:
    """Delete a little of a batch that ended `age` ago. Return False if there is no such batch."""

    def delete_some(tx: Transaction) -> None:
        if not tx.change(_DISCARD, batch_id=old[0], age=age):
            return  # It was resumed just now.
        if first := tx.rows(_FIRST, batch=old[0]):
            series, start = first[0]
            last = max(place for number, place in first if number == series)
            StoredList(old[0], series).remove(tx, start, last + 1)
        elif not unfinished.discard_some(tx, old[0]):
            tx.run(_REMOVE, batch_id=old[0])

    if old := database.read(lambda tx: tx.column(_OLD, age=age, limit=1), timeout=RUNNER_TIMEOUT):
        database.yield_to_app()
        database.write(delete_some, timeout=RUNNER_TIMEOUT)
    return bool(old)


def applied_updates(tx: Transaction) -> dict[str, int]:
    return {name: applied for name, applied in tx.rows(_APPLIED) if applied}


def lock_update(tx: Transaction, name: str) -> tuple[int, int]:
    """Return when it was applied and the id of its batch, or 0 for either that it lacks."""
    tx.run(_LOCK_UPDATE, name=name)
    [(applied, batch_id)] = tx.rows(_UPDATE, name=name)
    return applied, batch_id


def save_update(tx: Transaction, name: str, *, applied: int = 0, batch_id: int = 0) -> None:
    tx.run(_SAVE_UPDATE, name=name, applied=applied, batch_id=batch_id)
