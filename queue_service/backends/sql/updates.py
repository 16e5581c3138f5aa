"""Which updates this database has had, and which batch runs each of the others."""

from typing import NamedTuple

from sqlalchemy import bindparam, select

from queue_service.backends.sql.expressions import upsert
from queue_service.backends.sql.tables import updates
from queue_service.backends.sql.transaction import Transaction


class UpdateState(NamedTuple):
    applied: int = 0
    batch_id: int = 0


_c = updates.c
_ALL = select(_c.name, _c.applied, _c.batch_id)
_ONE = _ALL.where(_c.name == bindparam("name"))
_HOLD = upsert(updates)
_SET = upsert(updates, replace=UpdateState._fields)


def states(tx: Transaction) -> dict[str, UpdateState]:
    return {name: UpdateState(*state) for name, *state in tx.rows(_ALL)}


def lock(tx: Transaction, name: str) -> UpdateState:
    tx.run(_HOLD, name=name)
    return UpdateState(*tx.rows(_ONE, name=name)[0][1:])


def save(tx: Transaction, name: str, state: UpdateState) -> None:
    tx.run(_SET, name=name, **state._asdict())
