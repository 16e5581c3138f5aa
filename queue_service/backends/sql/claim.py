"""The one claim path, for runners and for claims by hand. `plain_claim.py` is a shortcut to it.

An item's `expire` is 0 while it is ready, and otherwise says when its lease or its delay ends. A
claim makes due items ready, locks the first ready ones, and stamps them with a random token. If the
queue has groups, `turns.py` says which items are the first.
"""

from itertools import accumulate, starmap
from math import inf
from time import monotonic
from typing import NamedTuple

from sqlalchemy import BigInteger, bindparam, case, func, literal_column, null, select, tuple_

from queue_service.backends.records import (
    CLAIM_BYTES,
    NO_LIMITS,
    ClaimedItem,
    ClaimRequest,
    ClaimResult,
    State,
    Suspects,
)
from queue_service.backends.sql import finish, groups, limits, queues, tables
from queue_service.backends.sql.expressions import (
    NOW,
    among,
    among_ids,
    as_bytes,
    number,
    update_by_id,
    using_index,
)
from queue_service.backends.sql.tables import CLAIM_ORDER, items
from queue_service.backends.sql.transaction import Transaction
from queue_service.backends.sql.turns import Turns
from queue_service.times import SECOND, micros

#: One claim makes at most this many due items ready, so that no claim takes long.
_MOST_DUE = 5000
#: Cancelled and expired items mostly come in a row, so a claim that meets one looks at this many.
_MOST_UNWANTED = 1000
#: A chunk that waits to be filled is looked at again after this many seconds.
_FILL_INTERVAL = 0.1
#: Larger payloads are fetched in a second step, once it is known how many are wanted.
INLINE_BYTES = 16 * 1024
#: While another transaction stays open, the index keeps the entries of deleted items, and claims
#: slow down. After one that took this many seconds, they go on from a cursor for ten times as long.
_SLOW_SCAN = 0.025
#: Holders who had to wait for SQLite's write lock get this many seconds to renew their leases.
_RENEWAL_TIME = 0.25

_c = items.c
_IN_QUEUE = _c.queue == bindparam("name")
_ZERO, _ONE = literal_column("0", BigInteger), literal_column("1", BigInteger)
_CURSOR_NAMES = ("precedence", "position", "id")
SIZE = func.length(_c.data)

#: Flags that the query adds to an item's suspicion, so that plain items cost no further column.
#: The item was cancelled or replaced, its deadline has passed, or that will pass within a second.
_MARKED, _EXPIRED, _EXPIRES_SOON = 16, 8, 4
_FLAGS = case(
    (_c.mark.is_not(None), literal_column(str(_MARKED))),
    (_c.deadline.is_(None), _ZERO),
    (_c.deadline < number("now"), literal_column(str(_EXPIRED))),
    (_c.deadline < number("now") + literal_column(str(SECOND)), literal_column(str(_EXPIRES_SOON))),
    else_=_ZERO,
)
#: A `Suspicion` is 1 for the token of a lease that has lapsed, plus 2 for an isolated run.
_SUSPICION = case((_c.token.is_(None), _ZERO), else_=_ONE) + _c.suspect * literal_column("2")
FLAGS = _SUSPICION + _FLAGS
#: The fields of a `ClaimedItem`.
_FIELDS = select(
    _c.id,
    case((SIZE <= INLINE_BYTES, as_bytes(_c.data))),
    _c.attempts,
    FLAGS,
    _c.created,
    _c.item_key,
    SIZE,
)
_LOCKED = _FIELDS.with_for_update(skip_locked=True)
#: Only claims of chunks and of groups read these.
_MORE_FIELDS = (_c.group_hash, _c.chunk_limit)
HEAD = using_index(
    _LOCKED.where(_IN_QUEUE, _c.expire == _ZERO).order_by(*CLAIM_ORDER).limit(number("limit")),
    items,
    "qs_items_claim",
)
_AFTER_CURSOR = HEAD.where(tuple_(*CLAIM_ORDER) > tuple_(*map(number, _CURSOR_NAMES)))
_OF_BATCH = _AFTER_CURSOR.where(_c.batch_id == number("batch"))
_FOR_CHUNK = {each: each.add_columns(*_MORE_FIELDS) for each in (HEAD, _AFTER_CURSOR, _OF_BATCH)}
_CHOSEN = _LOCKED.add_columns(*_MORE_FIELDS).where(among(_c.id, "ids"))
_CHOSEN = using_index(_CHOSEN.where(_c.expire + _ZERO <= _ZERO), items)
_EARLIEST = using_index(
    select(func.min(_c.due), func.min(_c.deadline)).where(among(_c.id, "ids")), items
)
_BY_ID = _LOCKED.where(_c.id == number("id"), _c.expire <= NOW)
_CURSOR = select(*CLAIM_ORDER).where(_c.id == number("id"))
_PAYLOADS = select(_c.id, as_bytes(_c.data)).where(among(_c.id, "ids"))

_NOT_READY = using_index(
    select(_c.id).where(_IN_QUEUE, _c.expire > _ZERO).order_by(_c.expire), items, "qs_items_claim"
)
_q, _t = tables.queues.c, tables.group_turns.c
PAUSED_UNTIL = select(_q.paused_until).where(_q.name == bindparam("name")).scalar_subquery()
# The bound stops PostgreSQL short of the dead index entries of all the leases that ended early.
ANY_DUE = _NOT_READY.where(_c.expire <= NOW).limit(_ONE).correlate(None).scalar_subquery()
_TURNS = select(_ONE).where(_t.queue == bindparam("name")).order_by(_t.precedence)
ANY_GROUP = _TURNS.limit(_ONE).scalar_subquery()
_STATE = select(NOW, PAUSED_UNTIL, ANY_GROUP, ANY_DUE)
_STATE_WITHOUT_DUE = select(NOW, PAUSED_UNTIL, ANY_GROUP, null())
_DUE = _NOT_READY.with_only_columns(_c.position, _c.id, _c.group_hash, _c.precedence, _c.token)
_DUE = _DUE.where(_c.expire <= number("now")).limit(_MOST_DUE).with_for_update(skip_locked=True)
_UPDATE = update_by_id(items).where(among_ids(items))
_MAKE_READY = _UPDATE.values(expire=func.coalesce(_c.group_hash, _ZERO))
LEASE_VALUES = {
    "token": number("holder"),
    "fresh": func.nullif(_c.fresh, _ONE),  # From now on, its key may be enqueued again.
    "slack": null(),
    "suspect": number("isolated"),
    "attempts": _c.attempts + number("attempt"),
}
LEASE = _UPDATE.values(expire=number("until"), **LEASE_VALUES)
#: The halved size is stored beforehand, so that it holds even if the chunk kills its process.
_LEASE_CHUNK = LEASE.values(chunk_limit=number("half"))

_HELD = _c.token == number("holder")
_HELD_IDS = select(_c.id).where(_IN_QUEUE, _c.expire.between(_ONE, NOW + number("length")), _HELD)
_HELD_ITEMS = using_index(
    _FIELDS.add_columns(*_MORE_FIELDS).where(among(_c.id, "ids"), _HELD), items
)


class _ResumePoint(NamedTuple):
    #: Where in the claim index the last claim ended, if the next is to go on from there.
    cursor: dict[str, int] | None = None
    #: The time at which claims return to the head of the queue.
    head_at: float = 0
    waited_for_renewals: bool = False


def claim(tx: Transaction, request: ClaimRequest) -> ClaimResult:
    result, name = ClaimResult(), request.queue
    cursor, head_at, waited = request.resume_point or _ResumePoint()
    cursor = cursor if result.asked_at < head_at else None
    if is_limited := request.limits != NO_LIMITS:
        queues.lock(tx, name)
    [(now, paused_until, has_groups, due)] = tx.rows(
        _STATE_WITHOUT_DUE if cursor else _STATE, name=name
    )
    if (paused_until or 0) > now:
        return ClaimResult(paused_for=(paused_until - now) / SECOND)
    if due is not None:
        if not (request.by_hand or waited) and tx.dialect.just_stalled():
            return ClaimResult(
                wait=_RENEWAL_TIME, resume_point=_ResumePoint(waited_for_renewals=True)
            )
        grouped = _make_ready(tx, request, now)
        if grouped == _MOST_DUE and request.limits.per_group:
            return ClaimResult(more=True)  # Those that are left would count as leases.
        has_groups = has_groups or grouped > 0

    limit, wait = limits.allowance(tx, request, now)
    if not limit:
        has_items = wait and (has_groups or tx.rows(HEAD, name=name, limit=1, now=now))
        return ClaimResult(wait=wait if has_items else None)
    if has_groups and not request.batch:
        if not is_limited:
            queues.lock(tx, name)
        return _claim_by_turns(tx, request, limit, now)
    ready = _lock_ready(tx, request, limit, cursor, now)
    if _end_unwanted(tx, request, ready):
        _end_unwanted(tx, request, _lock_ready(tx, request, _MOST_UNWANTED, cursor, now))
        return ClaimResult(more=True)
    if not cursor and (slow := after_scan(monotonic() - result.asked_at)):
        head_at = slow.head_at
    result.more = (len(ready) == limit and not request.item_id) or bool(cursor)
    _choose(tx, request, ready, result, now)
    if len(result.items) == limit > 1 and monotonic() < head_at:
        [row] = tx.rows(_CURSOR, id=ready[-1].id)
        result.resume_point = _ResumePoint(dict(zip(_CURSOR_NAMES, row, strict=True)), head_at)
    _lease(tx, request, result, now)
    return result


def after_scan(seconds: float) -> _ResumePoint | None:
    """If it was slow to find the head of the queue, the next claims go on from a cursor."""
    return _ResumePoint(None, monotonic() + min(10 * seconds, 2)) if seconds > _SLOW_SCAN else None


def held_items(
    tx: Transaction, queue: str, token: int, running: list[int], lease_time: float
) -> list[ClaimedItem]:
    ids = tx.column(_HELD_IDS, name=queue, holder=token, length=micros(lease_time + 1))
    return list(
        starmap(ClaimedItem, tx.rows(_HELD_ITEMS, holder=token, ids=[*ids, *running], now=0))
    )


def _make_ready(tx: Transaction, request: ClaimRequest, now: int) -> int:
    """Make items ready whose lease or delay has ended. Return how many of them have a group."""
    if rows := tx.rows(_DUE, name=request.queue, now=now):
        tx.run(_MAKE_READY, ids=[row[1] for row in rows])
    if grouped := [row for row in rows if row[2]]:
        groups.note_due(tx, request.queue, grouped, now, ordered=request.limits.ordered)
    return len(grouped)


def _claim_by_turns(tx: Transaction, request: ClaimRequest, limit: int, now: int) -> ClaimResult:
    def lock(ids: list[int]) -> list[ClaimedItem]:
        locked = starmap(ClaimedItem, tx.rows(_CHOSEN, ids=ids, now=now))
        return [item for item in locked if item.id not in request.running]

    result, turns = ClaimResult(), Turns(tx, request, now, lock)
    ready = turns.next_items(limit)
    if _end_unwanted(tx, request, ready):
        _end_unwanted(tx, request, Turns(tx, request, now, lock).next_items(_MOST_UNWANTED))
        return ClaimResult(more=True)
    result.more = turns.has_more
    _choose(tx, request, ready, result, now)
    result.more |= turns.end(result.items)
    _lease(tx, request, result, now)
    return result


def _lock_ready(
    tx: Transaction, request: ClaimRequest, limit: int, cursor: dict[str, int] | None, now: int
) -> list[ClaimedItem]:
    """The next ready items that no one else is claiming, merging with, or running here."""
    statement = _BY_ID if request.item_id else _AFTER_CURSOR if cursor else HEAD
    values = {"name": request.queue, "id": request.item_id, "now": now}
    if batch := request.batch:
        statement = _OF_BATCH
        values |= {"batch": batch.batch_id, "precedence": 0, "position": batch.since, "id": 0}
    statement = _FOR_CHUNK[statement] if request.is_chunk else statement
    values |= cursor or {}
    ready = list(starmap(ClaimedItem, tx.rows(statement, limit=limit, **values)))
    if request.running and any(item.id in request.running for item in ready):
        rows = tx.rows(statement, limit=limit + len(request.running), **values)
        ready = [item for item in starmap(ClaimedItem, rows) if item.id not in request.running]
    return ready[:limit]


def _end_unwanted(tx: Transaction, request: ClaimRequest, ready: list[ClaimedItem]) -> bool:
    """End those of the items that must not start, and return whether there were any."""
    unwanted = [item for item in ready if item.flags >= _EXPIRED]
    endings: list[tuple[int, State]] = [(_MARKED, "cancelled"), (_EXPIRED, "expired")]
    for flag, state in endings if unwanted else ():
        ids = [item.id for item in unwanted if item.flags & flag]
        finish.end_items(tx, ids, finish.Ending(request.queue, state, request.keep))
    return bool(unwanted)


def _choose(
    tx: Transaction, request: ClaimRequest, ready: list[ClaimedItem], result: ClaimResult, now: int
) -> None:
    """Stop before a suspect or too many bytes. A suspect at the head is taken by itself."""
    sizes, wanted = [item.size for item in ready], len(ready)
    if sum(sizes) > CLAIM_BYTES:
        wanted = max(1, sum(total <= CLAIM_BYTES for total in accumulate(sizes)))
    if request.is_chunk:
        wanted = _size_of_chunk(ready[:wanted])
    all_flags = [item.flags for item in ready[:wanted]]
    if any(all_flags):
        # An item whose deadline is near must start at once, so it may only be a claim's first.
        near = [n for n, flags in enumerate(all_flags) if n and flags & _EXPIRES_SOON]
        wanted = min([wanted, *near])
        all_flags[0] = ready[0].flags = all_flags[0] & ~_EXPIRES_SOON
        if not request.by_hand and any(all_flags[:wanted]):
            wanted, result.met_suspect = list(map(bool, all_flags)).index(True), True
            if not wanted and request.suspects is not Suspects.LEAVE:
                wanted, result.isolated = 1, request.suspects is Suspects.ISOLATE
    result.items = ready[:wanted]
    result.more |= wanted < len(ready)
    if request.max_wait and ready and not result.more and not ready[0].chunk_limit:
        [(due, deadline)] = tx.rows(_EARLIEST, ids=[item.id for item in ready])
        wait_until = min(due + micros(request.max_wait), (deadline or inf) - SECOND)
        if (left := (wait_until - now) / SECOND) > 0:
            result.items, result.wait = [], min(left, _FILL_INTERVAL)


def _size_of_chunk(ready: list[ClaimedItem]) -> int:
    """A chunk is no larger than any of its items allows. They are suspects only when alone."""
    size = len(ready)
    for index, item in enumerate(ready):
        if index < size and (most := item.chunk_limit):
            size = min(size, max(most, index))
        item.flags = item.flags & ~_EXPIRES_SOON if item.chunk_limit == 1 else 0
    return size


def _lease(tx: Transaction, request: ClaimRequest, result: ClaimResult, now: int) -> None:
    if not result.items:
        return
    if large := {item.id: item for item in result.items if item.size > INLINE_BYTES}:
        for item_id, payload in tx.rows(_PAYLOADS, ids=list(large)):
            large[item_id].payload = payload
    result.token, result.lease_time = request.token, request.lease_for(result.items[0].payload)
    result.expire = now + micros(result.lease_time)
    tx.run(
        _LEASE_CHUNK if request.is_chunk else LEASE,
        ids=[item.id for item in result.items],
        holder=result.token,
        until=result.expire,
        isolated=int(result.isolated),
        attempt=int(request.by_hand),
        half=(len(result.items) + 1) // 2,
    )
    note_claim(tx, request, result, now)


def note_claim(tx: Transaction, request: ClaimRequest, result: ClaimResult, now: int) -> None:
    """Store what later claims must know of this one, which has leased items."""
    limits.note_claim(tx, request, result)
    if request.starts_turn and result.more:  # A queue that is now empty can starve no other.
        queues.mark_served(tx, request.queue, now)
