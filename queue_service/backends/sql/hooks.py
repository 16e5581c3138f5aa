"""Each hook's last tick, which decides who fires the next one, and its last run."""

from typing import NamedTuple

from sqlalchemy import bindparam, select, update

from queue_service.backends.sql.expressions import NOW, as_bytes, number, upsert, values_of
from queue_service.backends.sql.tables import hooks
from queue_service.backends.sql.transaction import Row, Transaction


class HookState(NamedTuple):
    timetable: str | None = None
    last_tick: int = 0
    last_run: int = 0
    duration: int = 0
    error: str | None = None


_c = hooks.c
_NAMED = _c.name == bindparam("hook")
_ALL = select(_c.name, _c.timetable, _c.last_tick, _c.last_run, _c.duration, as_bytes(_c.error))
_ONE = _ALL.where(_NAMED)
_LOCK = upsert(hooks)
_SET_TICK = upsert(hooks, replace=["timetable", "last_tick"])
_NOTE_RUN = (
    update(hooks)
    .where(_NAMED)
    .values(last_run=NOW - number("duration"), **values_of(hooks, "duration", "error"))
)


def states(tx: Transaction) -> dict[str, HookState]:
    return {row[0]: _state(row) for row in tx.rows(_ALL)}


def lock(tx: Transaction, name: str) -> HookState:
    tx.run(_LOCK, name=name)
    return _state(tx.rows(_ONE, hook=name)[0])


def set_tick(tx: Transaction, name: str, timetable: str, tick: int) -> None:
    tx.run(_SET_TICK, name=name, timetable=timetable, last_tick=tick)


def note_run(tx: Transaction, name: str, duration: int, error: str | None) -> None:
    tx.run(_NOTE_RUN, hook=name, duration=duration, error=error and error.encode())


def _state(row: Row) -> HookState:
    _, timetable, last_tick, last_run, duration, error = row
    text = None if error is None else bytes(error).decode(errors="replace")
    return HookState(timetable, last_tick, last_run, duration, text)
