"""Stores what became of claimed items. Every change checks the holder's token, never the clock."""

import os
import socket
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum, IntEnum, auto
from itertools import chain, starmap
from typing import NamedTuple

import msgspec
from sqlalchemy import BigInteger, bindparam, case, func, literal_column, null, select

from queue_service.backends.records import (
    KEPT_ERRORS,
    NOT_STARTED,
    Action,
    Change,
    Recorded,
    State,
    StoredError,
)
from queue_service.backends.sql import (
    ended,
    failures,
    groups,
    limits,
    queues,
    series,
    tables,
    unfinished,
)
from queue_service.backends.sql.expressions import (
    NOW,
    among_ids,
    as_bytes,
    delete_by_id,
    is_any_of,
    number,
    update_by_id,
    using_index,
    values_of,
)
from queue_service.backends.sql.tables import items
from queue_service.backends.sql.transaction import Transaction
from queue_service.backends.sql.unfinished import Cause
from queue_service.times import UNITS, micros

#: Cancelled and expired items are kept for at least this many seconds.
_SHORTEST_KEEP = UNITS["d"]
_RETURNS = (Action.RETRY, Action.REQUEUE, Action.RELEASE, Action.SPLIT, Action.SUSPEND)
_WHILE_RUNNING = (Action.RENEW, Action.REPORT)


class Mark(IntEnum):
    """What someone has decided about an item while it was leased."""

    CANCELLED = 1  # It ends as cancelled, whatever its outcome.
    REPLACED = 2  # It may finish or fail, but it is cancelled rather than queued again.


class OnLock(Enum):
    """What `record` does about an item that another transaction has locked."""

    WAIT = auto()
    SKIP = auto()  # Leave it out, and say so.
    #: The same, except that PostgreSQL ends many items in a quicker way, which waits until the
    #: transaction's short lock timeout. The caller then runs the transaction again with SKIP.
    WAIT_BRIEFLY = auto()


class Ending(NamedTuple):
    queue: str
    state: State
    #: The seconds for which its worker keeps items that are done.
    keep: float = 0
    #: Whether it ends with an attempt that is not counted in its row yet.
    attempt: bool = False
    #: It is False if the items are known not to repeat, which saves a query.
    may_repeat: bool = True


class _Held(msgspec.Struct, gc=False):
    id: int
    mark: int | None
    time_left: int | None
    errors: bytes | None
    repeats: bool
    group: int | None


_c = items.c
_ZERO, _DELAY = literal_column("0", BigInteger), number("delay")
_IN_QUEUE = _c.queue == bindparam("name")
_AMONG = among_ids(items)
_HELD = _AMONG & (_c.token == number("holder"))
_UNMARKED = _HELD & _c.mark.is_(None) & _c.series.is_(None)

_DELETE_UNMARKED = delete_by_id(items).where(_UNMARKED)
_UNLOCKED = using_index(select(_c.id).where(_UNMARKED), items).with_for_update(skip_locked=True)
_DELETE_UNLOCKED = delete_by_id(items).where(is_any_of(_c.id, _UNLOCKED))
_COUNT_UNLOCKED = _UNLOCKED.with_only_columns(func.count())
_DELETED = _DELETE_UNMARKED.returning(*(_c[name] for name in ended.COPIED), _c.attempts).cte()
_MOVE_UNMARKED = ended.copying_from(_DELETED).returning(tables.ended.c.id)
_IDS = select(_c.id).where(_IN_QUEUE).limit(number("limit"))
_UNLEASED_IDS = _IDS.where(_c.token.is_(None)).with_for_update()
_MARKS = using_index(select(_c.id, _c.mark).where(_HELD), items)
_ROWS = _MARKS.add_columns(
    _c.deadline - NOW, as_bytes(_c.errors), _c.series.is_not(None), _c.group_hash
)
_LOCK, _LOCK_UNLOCKED = _ROWS.with_for_update(), _ROWS.with_for_update(skip_locked=True)

_UPDATE = update_by_id(items).where(_AMONG)
_RENEW = _UPDATE.values(expire=NOW + _DELAY)
#: A runner first renews a lease after a quarter of a second, so only slow items get its name.
#: Each claim clears that column.
_RENEW_AS_RUNNER = _RENEW.values(values_of(items, "slack"))
_REPORT = _UPDATE.values(values_of(items, "progress"))
_CLEAR_ATTEMPTS = (
    update_by_id(items).where(_HELD).values(attempts=_ZERO, errors=null(), progress=null())
)
_RELEASE = _UPDATE.values(
    token=null(),
    suspect=number("isolate"),
    progress=null(),
    chunk_limit=case((number("halve") > _ZERO, _c.chunk_limit)),
    expire=case((_DELAY > _ZERO, NOW + _DELAY), (_c.group_hash.is_(None), _ZERO), else_=groups.DUE),
    due=case((_DELAY > _ZERO, NOW + _DELAY), else_=_c.due),
)
_t = tables.group_turns.c
_LAST_PRECEDENCES = select(
    select(func.max(_c.precedence)).where(_IN_QUEUE, _c.expire == _ZERO).scalar_subquery(),
    select(func.max(_t.precedence)).where(_t.queue == bindparam("name")).scalar_subquery(),
)
_REQUEUE = _RELEASE.values(
    queue=bindparam("name"),
    position=number("back"),
    precedence=case((_c.precedence < number("last"), number("last")), else_=_c.precedence),
)
_STORE_ERRORS = _UPDATE.values(values_of(items, "attempts", "errors"))


def end_items(
    tx: Transaction,
    ids: list[int],
    ending: Ending | None = None,
    *,
    token: int | None = None,
    on_lock: OnLock = OnLock.WAIT,
    results: Mapping[int, bytes] = {},
) -> int:
    """The one function through which every item leaves its queue. It returns how many did.

    They are kept as `ending` says, or else just deleted. With a `token`, only those end
    that are leased under it, have no mark and do not repeat. Otherwise, items that are to be kept
    must be locked, and those that repeat get their successors.
    """
    if not ids:
        return 0
    if ending is None and token is not None:
        return _delete_unmarked(tx, ids, token, on_lock)
    if ending is None:
        unfinished.note(tx, ids, Cause.DELETED)
        deleted = tx.delete_ids(items, ids)
        groups.free(tx, ids)
        return deleted
    queue, state, keep, attempt, may_repeat = ending
    if token is not None:
        ids = ended.move(tx, _MOVE_UNMARKED, queue, micros(keep), ids=ids, holder=token)
        ended.store_results(tx, ids, results)
        return len(ids)
    if may_repeat:
        end_items(tx, series.add_successors(tx, ids), Ending(queue, "failed"))
    if state != "done":
        unfinished.note(tx, ids, Cause.FAILED if state == "failed" else Cause.CANCELLED)
    if state == "failed":
        failures.keep(tx, ids)
    elif keep := keep if state == "done" else max(keep, _SHORTEST_KEEP):
        ended.keep(tx, queue, ids, state, micros(keep), attempt=attempt)
        ended.store_results(tx, ids, results if state == "done" else {})
    if state in ("cancelled", "expired"):
        groups.free(tx, ids)
    return tx.delete_ids(items, ids)


def end_some(tx: Transaction, queue: str, limit: int, *, spare_leased: bool = False) -> int:
    ids = tx.column(_UNLEASED_IDS if spare_leased else _IDS, name=queue, limit=limit)
    end_items(tx, ids)
    return len(ids)


def record(tx: Transaction, changes: Sequence[Change], on_lock: OnLock) -> list[Recorded]:
    """Make the changes. Most items are done, and one statement ends them. The rest are locked."""
    # A report must be stored before its item is kept, so the quick way is then left out.
    has_reports = any(change.keep and change.outcome.action is Action.REPORT for change in changes)
    counts = [_end_done_directly(tx, change, on_lock, has_reports) for change in changes]
    left: dict[int, list[int]] = defaultdict(list)
    for change, count in zip(changes, counts, strict=True):
        if count < len(change.ids) and change.outcome.action is not Action.LOST:
            left[change.token] += change.ids
    locks = {token: _lock(tx, token, ids, on_lock is OnLock.WAIT) for token, ids in left.items()}
    for change in changes:
        if change.ordered and change.token in locks:
            _keep_order(change, changes, *locks[change.token])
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
    results = {n: r for change in changes for n, r in change.results.items()} if endings else {}
    for ending, ids in endings.items():
        end_items(tx, ids, ending, results=results)
    return recorded


def marks(tx: Transaction, token: int, ids: list[int]) -> Mapping[int, int | None]:
    """The marks of those of these items that are still leased under the token."""
    return tx.mapping(_MARKS, holder=token, ids=ids)


def clear_attempts(tx: Transaction, token: int, item_id: int) -> bool:
    """Work that commits in steps does this with each. It returns False if the lease is lost."""
    return bool(tx.change(_CLEAR_ATTEMPTS, holder=token, ids=[item_id]))


def _end_done_directly(tx: Transaction, change: Change, on_lock: OnLock, has_reports: bool) -> int:
    """End the items that are done, unless they are marked or repeat. Return how many."""
    action, ids, token = change.outcome.action, change.ids, change.token
    if action is Action.COMMITTED or change.outcome.is_stored:
        return len(ids)
    # Skipping some of an ordered group's items would store the ends of those behind them.
    skips_in_order = change.ordered and on_lock is OnLock.SKIP and len(ids) > 1
    if action is not Action.DONE or has_reports or skips_in_order:
        return 0
    if not change.keep:
        return end_items(tx, ids, token=token, on_lock=on_lock)
    if len(ids) == 1 or on_lock is OnLock.SKIP or not tx.dialect.has_writable_cte:
        return 0
    ending = Ending(change.queue, "done", change.keep)
    return end_items(tx, ids, ending, token=token, results=change.results)


def _delete_unmarked(tx: Transaction, ids: list[int], token: int, on_lock: OnLock) -> int:
    dialect, values = tx.dialect, {"ids": ids, "holder": token}
    if on_lock is OnLock.WAIT or dialect.single_writer:
        return tx.change(_DELETE_UNMARKED, **values)
    if dialect.has_writable_cte:  # Only then can a DELETE skip locked rows, through a subquery.
        may_wait = on_lock is OnLock.WAIT_BRIEFLY and len(ids) > 1
        return tx.change(_DELETE_UNMARKED if may_wait else _DELETE_UNLOCKED, **values)
    sql, parameters = tx.render(_DELETE_UNMARKED, values)
    deleted = dialect.change_at_once(sql, lambda sql: tx.send(sql, parameters).changed)
    if deleted is not None:
        return deleted
    return tx.delete_ids(items, ids) if tx.column(_COUNT_UNLOCKED, **values) == [len(ids)] else 0


def _lock(
    tx: Transaction, token: int, ids: list[int], wait: bool
) -> tuple[dict[int, _Held], set[int]]:
    """Return the holder's items that we could lock, and the ids of those that we could not."""
    found = starmap(_Held, tx.rows(_LOCK if wait else _LOCK_UNLOCKED, holder=token, ids=ids))
    rows = {row.id: row for row in found}
    missing = [] if wait else list(set(ids).difference(rows))
    return rows, set(marks(tx, token, missing) if missing else ())


def _keep_order(
    change: Change, changes: Sequence[Change], rows: dict[int, _Held], busy: set[int]
) -> None:
    """If an ordered item's outcome must wait for a lock, the others of its lease wait with it."""
    if change.outcome.action not in _WHILE_RUNNING and not busy.isdisjoint(change.ids):
        ended = (each for each in changes if each.outcome.action not in _WHILE_RUNNING)
        for item_id in rows.keys() & chain.from_iterable(each.ids for each in ended):
            del rows[item_id]
            busy.add(item_id)


def _apply(
    tx: Transaction, change: Change, held: list[_Held], endings: dict[Ending, list[int]]
) -> list[int]:
    """Change these locked items, or add them to `endings`. Return those that were cancelled."""
    queue, outcome, action = change.queue, change.outcome, change.outcome.action
    delay, by_runner = micros(outcome.delay or 0), not change.by_hand
    if action is Action.REPORT:
        tx.run(_REPORT, ids=change.ids, progress=msgspec.json.encode(outcome.progress))
        return []
    if action in (Action.RENEW, Action.LAPSE):
        if not by_runner:
            limits.note_lease(tx, queue, delay)
        ids = [row.id for row in held]
        if change.duration:  # The renewer, which is another process, gives none.
            runner = f"{socket.gethostname()}:{os.getpid()}".encode(errors="replace")
            tx.run(_RENEW_AS_RUNNER, ids=ids, delay=delay, slack=runner)
        else:
            tx.run(_RENEW, ids=ids, delay=delay)
        return []
    if action is Action.SUSPEND and delay:
        queues.suspend(tx, queue, delay)
        delay = 0
    if action in (Action.RETRY, Action.FAIL):
        _store_errors(tx, held, StoredError(outcome.attempt, 0, outcome.error))

    by_state: dict[State, list[int]] = defaultdict(list)
    end: State | None = (
        None if action in _RETURNS else "done" if action is Action.DONE else "failed"
    )
    for row in held:
        if row.mark and (row.mark == Mark.CANCELLED or not end):
            by_state["cancelled"].append(row.id)
        elif end:
            by_state[end].append(row.id)
        else:
            is_late = row.time_left is not None and row.time_left < delay
            by_state["expired" if is_late else "waiting"].append(row.id)
    if change.ordered and outcome is not NOT_STARTED:
        staying = {*by_state.get("waiting", ()), *by_state.get("failed", ())}
        groups.set_heads(tx, queue, {r.id: r.group for r in held if r.group and r.id in staying})
    if ids := by_state.pop("waiting", []):
        halve = action in (Action.RETRY, Action.SPLIT)
        values = {"ids": ids, "delay": delay, "isolate": int(outcome.isolate), "halve": int(halve)}
        if action is Action.REQUEUE:
            # It goes behind every ready item, and gives up priority if it must.
            name = outcome.move_to or queue
            others = [each for each in tx.rows(_LAST_PRECEDENCES, name=name)[0] if each is not None]
            place = {"back": tx.now() + delay + 1, "last": max(others, default=groups.EARLIEST)}
            tx.run(_REQUEUE, name=name, **place, **values)
        else:
            tx.run(_RELEASE, **values)
            tx.announce()
    attempt, may_repeat = by_runner and action is Action.DONE, any(row.repeats for row in held)
    for state, ids in by_state.items():
        endings[Ending(queue, state, change.keep, attempt, may_repeat)] += ids
    return by_state.get("cancelled", [])


def _store_errors(tx: Transaction, held: list[_Held], error: StoredError) -> None:
    error = msgspec.structs.replace(error, moment=tx.now())
    alike: dict[bytes, list[int]] = defaultdict(list)
    for row in held:
        alike[bytes(row.errors or b"")].append(row.id)
    for earlier, ids in alike.items():
        errors = [*failures.read_errors(earlier), error]
        del errors[1 : max(1, len(errors) - KEPT_ERRORS + 1)]
        stored = failures.encode_errors(errors)
        tx.run(_STORE_ERRORS, ids=ids, attempts=error.attempt, errors=stored)
