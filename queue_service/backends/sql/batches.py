"""The row of each batch. Whoever changes a running one locks its item first."""

from typing import Literal, NamedTuple

from sqlalchemy import bindparam, case, select

from queue_service.backends.sql import failures, finish
from queue_service.backends.sql.expressions import (
    NOW,
    as_bytes,
    delete_by_id,
    number,
    update_by_id,
    values_of,
)
from queue_service.backends.sql.tables import batches, items
from queue_service.backends.sql.transaction import Transaction

State = Literal["running", "succeeded", "failed", "cancelled"]


class StoredBatch(NamedTuple):
    id: int
    state: State
    secret: str
    update_name: str | None
    created: int
    item_id: int
    position: bytes
    error: bytes | None
    #: Lists and progress do without it.
    sandbox: bytes | None = None


#: The state of a batch whose lists are being deleted. Nothing finds it any more.
_DISCARDED = "discarded"

_c = batches.c
_THIS = _c.id == number("batch_id")
_ALL = select(
    *(_c.id, _c.state, _c.secret, _c.update_name, _c.created, _c.item_id),
    *(as_bytes(_c.position), as_bytes(_c.error)),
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


def create(tx: Transaction, secret: str, update_name: str | None) -> StoredBatch:
    """An empty row, to be saved in the same transaction."""
    now = tx.now()
    shared = {"state": "running", "secret": secret, "created": now, "position": b"{}"}
    batch_id = tx.load(batches, shared, {"update_name": [update_name]}).last_id
    assert batch_id
    return StoredBatch(batch_id, "running", secret, update_name, now, 0, b"{}", None)


def find(tx: Transaction, batch_id: int) -> StoredBatch | None:
    row = tx.first(_ONE, batch_id=batch_id)
    return StoredBatch(*row) if row else None


def whole(tx: Transaction, batch_id: int, *, lock: bool = False) -> StoredBatch | None:
    row = tx.first(_LOCKED if lock else _WHOLE, batch_id=batch_id)
    return StoredBatch(*row) if row else None


def newest(tx: Transaction, limit: int, offset: int) -> list[StoredBatch]:
    return [StoredBatch(*row) for row in tx.rows(_NEWEST, limit=limit, skipped=offset)]


def save(tx: Transaction, batch: StoredBatch) -> None:
    tx.run(_SAVE, batch_id=batch.id, over=int(batch.state != "running"), **batch._asdict())


def remove_item(tx: Transaction, batch: StoredBatch, queue_prefix: str) -> None:
    """After a TRUNCATE, another item may have its id. Its own has the batch's id in its payload."""
    for queue, data in tx.rows(_ITEM, item_id=batch.item_id):
        if queue.startswith(queue_prefix) and bytes(data).startswith(b"[%d," % batch.id):
            finish.end_items(tx, [batch.item_id])


def last_attempt_error(tx: Transaction, item_id: int) -> str:
    stored = next(iter(tx.column(_ITEM_ERRORS, item_id=item_id)), None)
    return "".join(error.text for error in failures.read_errors(stored)[-1:])


def older_than(tx: Transaction, age: int, limit: int) -> list[int]:
    return tx.column(_OLD, age=age, limit=limit)


def discard(tx: Transaction, batch_id: int, age: int) -> bool:
    """Put an old batch out of reach, unless it was resumed just now."""
    return bool(tx.change(_DISCARD, batch_id=batch_id, age=age))


def remove(tx: Transaction, batch_id: int) -> None:
    tx.run(_REMOVE, batch_id=batch_id)
