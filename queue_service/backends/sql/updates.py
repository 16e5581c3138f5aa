"""Which updates this database has had, and which batch runs each of the others."""

from datetime import datetime

from sqlalchemy import bindparam, select

from queue_service.backends.sql.expressions import upsert
from queue_service.backends.sql.tables import updates
from queue_service.backends.sql.transaction import Transaction
from queue_service.times import from_stamp

_c = updates.c
_APPLIED = select(_c.name, _c.applied)
_ONE = select(_c.applied, _c.batch_id).where(_c.name == bindparam("name"))
_HOLD = upsert(updates)
_SET = upsert(updates, replace=["applied", "batch_id"])


def applied_at(tx: Transaction) -> dict[str, datetime]:
    return {name: from_stamp(applied) for name, applied in tx.rows(_APPLIED) if applied}


def lock(tx: Transaction, name: str) -> tuple[int, int]:
    """Return when it was applied and the id of its batch, or 0 for either that it lacks."""
    tx.run(_HOLD, name=name)
    [(applied, batch_id)] = tx.rows(_ONE, name=name)
    return applied, batch_id


def save(tx: Transaction, name: str, *, applied: int = 0, batch_id: int = 0) -> None:
    tx.run(_SET, name=name, applied=applied, batch_id=batch_id)
