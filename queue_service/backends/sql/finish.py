"""Stores what became of claimed items. Every change checks the holder's token, never the clock."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import starmap
from typing import NamedTuple

import msgspec
from sqlalchemy import BigInteger, bindparam, case, func, literal_column, null, select

from queue_service.backends.records import KEPT_ERRORS, Action, Change, Recorded, State, StoredError
from queue_service.backends.sql import ended, failures, limits, queues, series
from queue_service.backends.sql.expressions import (
    NOW,
    among,
    as_bytes,
    delete_by_id,
    number,
    update_by_id,
    using_index,
    values_of,
)
from queue_service.backends.sql.tables import items
from queue_service.backends.sql.transaction import Transaction
from queue_service.times import UNITS, micros

#: Cancelled and expired items are kept for at least this many seconds.
_SHORTEST_KEEP = UNITS["d"]
_RETURNS = (Action.RETRY, Action.REQUEUE, Action.RELEASE, Action.SUSPEND)


class Mark(IntEnum):
    """What someone has decided about an item while it was leased."""

    CANCELLED = 1  # It ends as cancelled, whatever its outcome.
    REPLACED = 2  # It may finish or fail, but it is cancelled rather than queued again.


class Ending(NamedTuple):
    queue: str
    state: State
    #: The seconds for which its worker keeps items that are done.
    keep: float = 0
    #: Whether it ends with an attempt that is not counted in its row yet.
    attempt: bool = False


class _Held(msgspec.Struct, gc=False):
    id: int
    mark: int | None
    time_left: int | None
    errors: bytes | None


_c = items.c
_ZERO, _DELAY = literal_column("0", BigInteger), number("delay")
_IN_QUEUE = _c.queue == bindparam("name")
_AMONG = among(_c.id, "ids")
_HELD = _AMONG & (_c.token == number("holder"))
_PLAIN = _HELD & _c.mark.is_(None) & _c.series.is_(None)

_DELETE = delete_by_id(items).where(_AMONG)
_DELETE_PLAIN = delete_by_id(items).where(_PLAIN)
_FREE = using_index(select(_c.id).where(_PLAIN), items).with_for_update(skip_locked=True)
_DELETE_FREE = delete_by_id(items).where(_c.id == _FREE.scalar_subquery())
_COUNT_FREE = _FREE.with_only_columns(func.count())
_IDS = select(_c.id).where(_IN_QUEUE).limit(number("limit"))
_UNLEASED_IDS = _IDS.where(_c.token.is_(None)).with_for_update()
_MARKS = using_index(select(_c.id, _c.mark).where(_HELD), items)
_ROWS = _MARKS.add_columns(_c.deadline - NOW, as_bytes(_c.errors))
_LOCK, _LOCK_FREE = _ROWS.with_for_update(), _ROWS.with_for_update(skip_locked=True)

_UPDATE = update_by_id(items).where(_AMONG)
_RENEW = _UPDATE.values(expire=NOW + _DELAY)
_REPORT = _UPDATE.values(values_of(items, "progress"))
_CLEAR_ATTEMPTS = (
    update_by_id(items).where(_HELD).values(attempts=_ZERO, errors=null(), progress=null())
)
_RELEASE = _UPDATE.values(
    token=null(),
    suspect=number("isolate"),
    expire=case((_DELAY > _ZERO, NOW + _DELAY), else_=_ZERO),
    due=case((_DELAY > _ZERO, NOW + _DELAY), else_=_c.due),
)
_LAST_PRECEDENCE = select(func.max(_c.precedence)).where(_IN_QUEUE, _c.expire == _ZERO)
_REQUEUE = _RELEASE.values(
    queue=bindparam("name"),
    position=number("back"),
    precedence=case((_c.precedence < number("last"), number("last")), else_=_c.precedence),
)
_STORE_ERRORS = _UPDATE.values(values_of(items, "attempts", "errors"))


def end_items(
    tx: Transaction, ids: list[int], ending: Ending | None = None, *, token: int | None = None
) -> int:
    """The one function through which every item leaves its queue. It returns how many did.

    With an `ending`, the items must be locked. They are kept as it says, and those that repeat get
    their successors. Without one they are just deleted. With a `token` too, that spares those which
    are not leased under it, or which need an ending.
    """
    if not ids:
        return 0
    if ending:
        queue, state, keep, attempt = ending
        end_items(tx, series.add_successors(tx, ids), Ending(queue, "failed"))
        if state == "failed":
            failures.keep(tx, ids)
        elif keep := keep if state == "done" else max(keep, _SHORTEST_KEEP):
            ended.keep(tx, queue, ids, state, micros(keep), attempt=attempt)
    if token is None:
        return tx.change(_DELETE, ids=ids)
    # For one item, PostgreSQL can skip a lock within the same statement at little cost.
    can_skip = len(ids) == 1 and not (tx.dialect.single_writer or tx.dialect.locks_gaps)
    return tx.change(_DELETE_FREE if can_skip else _DELETE_PLAIN, ids=ids, holder=token)


def end_some(tx: Transaction, queue: str, limit: int, *, spare_leased: bool = False) -> int:
    ids = tx.column(_UNLEASED_IDS if spare_leased else _IDS, name=queue, limit=limit)
    end_items(tx, ids)
    return len(ids)


def record(
    tx: Transaction, changes: Sequence[Change], *, wait: bool = True, expect_locks: bool = False
) -> list[Recorded]:
    """Make the changes. Unless we are to `wait`, items that someone has locked are left out.

    Most items are simply deleted. For several on PostgreSQL, that statement cannot skip locks, so
    the caller gives it a short lock timeout, and tries again with `expect_locks`.
    """
    counts = [_end_plain(tx, change, wait, expect_locks) for change in changes]
    unfinished: dict[int, list[int]] = defaultdict(list)
    for change, count in zip(changes, counts, strict=True):
        if count < len(change.ids) and change.outcome.action is not Action.LOST:
            unfinished[change.token] += change.ids
    locks = {token: _lock(tx, token, ids, wait) for token, ids in unfinished.items()}
    endings: dict[Ending, list[int]] = defaultdict(list)
    recorded = []
    for change, count in zip(changes, counts, strict=True):
        if change.token not in locks or change.outcome.action is Action.LOST:
            recorded.append(Recorded(count))
            continue
        rows, busy = locks[change.token]
        held = [rows[item_id] for item_id in change.ids if item_id in rows]
        cancelled = _apply(tx, change, held, endings) if held else []
        locked = [item_id for item_id in change.ids if item_id in busy] if busy else []
        recorded.append(Recorded(count + len(held) - len(cancelled), cancelled, locked))
    for ending, ids in endings.items():
        end_items(tx, ids, ending)
        if ending.state == "done" and ending.keep:
            kept = set(ids)
            values = (each for change in changes for each in change.results.items())
            ended.store_results(
                tx, {item_id: value for item_id, value in values if item_id in kept}
            )
    return recorded


def marks(tx: Transaction, token: int, ids: list[int]) -> Mapping[int, int | None]:
    """The marks of those of these items that are still leased under the token."""
    return tx.mapping(_MARKS, holder=token, ids=ids)


def clear_attempts(tx: Transaction, token: int, item_id: int) -> bool:
    """Work that commits in steps does this with each. It returns False if the lease is lost."""
    return bool(tx.change(_CLEAR_ATTEMPTS, holder=token, ids=[item_id]))


def _end_plain(tx: Transaction, change: Change, wait: bool, expect_locks: bool) -> int:
    """Delete those items that are done and need nothing else, and return how many are gone."""
    action, ids, token = change.outcome.action, change.ids, change.token
    if action is Action.COMMITTED:
        return len(ids)
    if action is not Action.DONE or change.keep or expect_locks:
        return 0
    # On MySQL a lock timeout is a second at least, but taking the locks first is cheap.
    locks_first = tx.dialect.locks_gaps and not wait
    if locks_first and tx.column(_COUNT_FREE, ids=ids, holder=token) != [len(ids)]:
        return 0
    return end_items(tx, ids, token=token)


def _lock(
    tx: Transaction, token: int, ids: list[int], wait: bool
) -> tuple[dict[int, _Held], set[int]]:
    """Return the holder's items that we could lock, and the ids of those that we could not."""
    found = starmap(_Held, tx.rows(_LOCK if wait else _LOCK_FREE, holder=token, ids=ids))
    rows = {row.id: row for row in found}
    missing = [] if wait else list(set(ids).difference(rows))
    return rows, set(marks(tx, token, missing) if missing else ())


def _apply(
    tx: Transaction, change: Change, held: list[_Held], endings: dict[Ending, list[int]]
) -> list[int]:
    """Change these locked items, or add them to `endings`. Return those that were cancelled."""
    queue, outcome, action = change.queue, change.outcome, change.outcome.action
    delay, by_runner = micros(outcome.delay or 0), change.duration is not None
    if action is Action.REPORT:
        tx.run(_REPORT, ids=change.ids, progress=msgspec.json.encode(outcome.progress))
        return []
    if action in (Action.RENEW, Action.LAPSE):
        if not by_runner:
            limits.note_lease(tx, queue, delay)
        tx.run(_RENEW, ids=[row.id for row in held], delay=delay)
        return []
    if action is Action.SUSPEND and delay:
        queues.suspend(tx, queue, delay)
        delay = 0
    if action in (Action.RETRY, Action.FAIL):
        _store_errors(tx, held, StoredError(outcome.attempt, 0, outcome.error))

    by_state: dict[State, list[int]] = defaultdict(list)
    for row in held:
        if row.mark == Mark.CANCELLED or (row.mark and action in _RETURNS):
            by_state["cancelled"].append(row.id)
        elif action not in _RETURNS:
            by_state["done" if action is Action.DONE else "failed"].append(row.id)
        else:
            is_late = row.time_left is not None and row.time_left < delay
            by_state["expired" if is_late else "waiting"].append(row.id)
    if ids := by_state.pop("waiting", None):
        values = {"ids": ids, "delay": delay, "isolate": int(outcome.isolate)}
        if action is Action.REQUEUE:
            # It goes behind every ready item, and gives up priority if it must.
            name = outcome.move_to or queue
            [last] = tx.column(_LAST_PRECEDENCE, name=name)
            place = {"back": tx.now() + delay + 1, "last": -(2**62) if last is None else last}
            tx.run(_REQUEUE, name=name, **place, **values)
        else:
            tx.run(_RELEASE, **values)
            tx.announce()
    for state, ids in by_state.items():
        endings[Ending(queue, state, change.keep, by_runner and action is Action.DONE)] += ids
    return by_state.get("cancelled", [])


def _store_errors(tx: Transaction, held: list[_Held], error: StoredError) -> None:
    error = msgspec.structs.replace(error, moment=tx.now())
    for row in held:
        errors = [*failures.read_errors(row.errors), error]
        del errors[1 : max(1, len(errors) - KEPT_ERRORS + 1)]
        stored = failures.encode_errors(errors)
        tx.run(_STORE_ERRORS, ids=[row.id], attempts=error.attempt, errors=stored)
