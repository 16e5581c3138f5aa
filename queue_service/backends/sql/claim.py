"""The one claim path, for runners and for claims by hand.

An item's `expire` is 0 while it is ready, and otherwise says when its lease or its delay ends. A
claim makes due items ready, locks the first ready ones, and stamps them with a random token.
"""

from itertools import accumulate, starmap
from time import monotonic
from typing import NamedTuple

from sqlalchemy import BigInteger, bindparam, case, func, literal_column, null, select, tuple_

from queue_service.backends.records import (
    CLAIM_BYTES,
    ClaimedItem,
    ClaimRequest,
    ClaimResult,
    State,
    Suspects,
    new_token,
)
from queue_service.backends.sql import finish, limits, queues, tables
from queue_service.backends.sql.expressions import (
    NOW,
    among,
    as_bytes,
    number,
    tiebreak,
    update_by_id,
    using_index,
)
from queue_service.backends.sql.tables import items
from queue_service.backends.sql.transaction import Transaction
from queue_service.times import SECOND, micros

#: One claim makes at most this many due items ready, so that no claim takes long.
_MOST_DUE = 5000
#: Larger payloads are fetched in a second step, once it is known how many are wanted.
_INLINE_BYTES = 16 * 1024
#: While another transaction stays open, the index keeps the entries of deleted items, and claims
#: slow down. After one that took this many seconds, they go on from a cursor for ten times as long.
_SLOW_SCAN = 0.025
#: Holders who had to wait for SQLite's write lock get this many seconds to renew their leases.
_RENEWAL_TIME = 0.25

_c = items.c
_IN_QUEUE = _c.queue == bindparam("name")
_ZERO, _ONE = literal_column("0", BigInteger), literal_column("1", BigInteger)
_ORDER = (_c.precedence, _c.position, tiebreak(_c.id))
_CURSOR_NAMES = ("precedence", "position", "id")
_SIZE = func.length(_c.data)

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
#: The fields of a `ClaimedItem`.
_FIELDS = select(
    _c.id,
    case((_SIZE <= _INLINE_BYTES, as_bytes(_c.data))),
    _c.attempts,
    _SUSPICION + _FLAGS,
    _c.created,
    _c.item_key,
    _SIZE,
)
_LOCKED = _FIELDS.with_for_update(skip_locked=True)
_HEAD = using_index(
    _LOCKED.where(_IN_QUEUE, _c.expire == _ZERO).order_by(*_ORDER).limit(number("limit")),
    items,
    "qs_items_claim",
)
_AFTER_CURSOR = _HEAD.where(tuple_(*_ORDER) > tuple_(*map(number, _CURSOR_NAMES)))
_BY_ID = _LOCKED.where(_c.id == number("id"), _c.expire <= NOW)
_CURSOR = select(*_ORDER).where(_c.id == number("id"))
_PAYLOADS = select(_c.id, as_bytes(_c.data)).where(among(_c.id, "ids"))

_NOT_READY = using_index(
    select(_c.id).where(_IN_QUEUE, _c.expire > _ZERO).order_by(_c.expire), items, "qs_items_claim"
)
_PAUSED = select(tables.queues.c.paused_until).where(tables.queues.c.name == bindparam("name"))
# The bound stops PostgreSQL short of the dead index entries of all the leases that ended early.
_ANY_DUE = _NOT_READY.where(_c.expire <= NOW).limit(_ONE)
_STATE = select(NOW, _PAUSED.scalar_subquery(), _ANY_DUE.scalar_subquery())
_STATE_WITHOUT_DUE = select(NOW, _PAUSED.scalar_subquery(), null())
_DUE = _NOT_READY.where(_c.expire <= number("now")).limit(_MOST_DUE)
_DUE = _DUE.with_for_update(skip_locked=True)
_MAKE_READY = update_by_id(items).where(among(_c.id, "ids")).values(expire=_ZERO)
_LEASE = _MAKE_READY.values(
    token=number("holder"),
    expire=number("until"),
    fresh=func.nullif(_c.fresh, _ONE),
    slack=null(),
    suspect=number("isolated"),
    attempts=_c.attempts + number("attempt"),
)

_HELD = _c.token == number("holder")
_HELD_IDS = select(_c.id).where(_IN_QUEUE, _c.expire.between(_ONE, NOW + number("length")), _HELD)
_HELD_ITEMS = using_index(_FIELDS.where(among(_c.id, "ids"), _HELD), items)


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
    if request.limits != (None, None):
        queues.lock(tx, name)
    now, paused_until, due = tx.rows(_STATE_WITHOUT_DUE if cursor else _STATE, name=name)[0]
    if (paused_until or 0) > now:
        return ClaimResult(paused_for=(paused_until - now) / SECOND)
    if due is not None:
        if not (request.by_hand or waited) and tx.dialect.just_stalled():
            return ClaimResult(
                wait=_RENEWAL_TIME, resume_point=_ResumePoint(waited_for_renewals=True)
            )
        if ids := tx.column(_DUE, name=name, now=now):
            tx.run(_MAKE_READY, ids=ids)

    limit, wait = limits.allowance(tx, request, now)
    if not limit:
        return ClaimResult(
            wait=wait if wait and tx.rows(_HEAD, name=name, limit=1, now=now) else None
        )
    ready = _lock_ready(tx, request, limit, cursor, now)
    all_flags = [item.flags for item in ready]
    if any(all_flags) and _end_unwanted(tx, request, ready):
        # Such items mostly come in a row, so many more are looked at than the request asked for.
        _end_unwanted(tx, request, _lock_ready(tx, request, _MOST_DUE // 5, cursor, now))
        return ClaimResult(more=True)
    if not cursor and (took := monotonic() - result.asked_at) > _SLOW_SCAN:
        head_at = monotonic() + min(10 * took, 2)
    _choose(ready, all_flags, request, result)
    is_full = len(ready) == limit and not request.item_id
    result.more = is_full or len(result.items) < len(ready) or bool(cursor)
    if len(result.items) == limit > 1 and monotonic() < head_at:
        [row] = tx.rows(_CURSOR, id=ready[-1].id)
        result.resume_point = _ResumePoint(dict(zip(_CURSOR_NAMES, row, strict=True)), head_at)
    if result.items:
        _lease(tx, request, result, now)
    return result


def held_items(
    tx: Transaction, queue: str, token: int, running: list[int], lease_time: float
) -> list[ClaimedItem]:
    ids = tx.column(_HELD_IDS, name=queue, holder=token, length=micros(lease_time + 1))
    return list(
        starmap(ClaimedItem, tx.rows(_HELD_ITEMS, holder=token, ids=[*ids, *running], now=0))
    )


def _lock_ready(
    tx: Transaction, request: ClaimRequest, limit: int, cursor: dict[str, int] | None, now: int
) -> list[ClaimedItem]:
    """The next ready items that no one else is claiming, merging with, or running here."""
    statement = _BY_ID if request.item_id else _AFTER_CURSOR if cursor else _HEAD
    values = {"name": request.queue, "id": request.item_id, "now": now, **(cursor or {})}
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
    ready: list[ClaimedItem], all_flags: list[int], request: ClaimRequest, result: ClaimResult
) -> None:
    """Stop before a suspect or too many bytes. A suspect at the head is taken by itself."""
    sizes, wanted = [item.size for item in ready], len(ready)
    if sum(sizes) > CLAIM_BYTES:
        wanted = max(1, sum(total <= CLAIM_BYTES for total in accumulate(sizes)))
    if any(all_flags[:wanted]):
        # An item whose deadline is near must start at once, so it may only be a claim's first.
        near = [n for n, flags in enumerate(all_flags) if n and flags & _EXPIRES_SOON]
        wanted = min([wanted, *near])
        all_flags[0] = ready[0].flags = all_flags[0] & ~_EXPIRES_SOON
    if not request.by_hand and any(all_flags[:wanted]):
        wanted, result.met_suspect = list(map(bool, all_flags)).index(True), True
        if not wanted and request.suspects is not Suspects.LEAVE:
            wanted, result.isolated = 1, request.suspects is Suspects.ISOLATE
    result.items = ready[:wanted]


def _lease(tx: Transaction, request: ClaimRequest, result: ClaimResult, now: int) -> None:
    if large := {item.id: item for item in result.items if item.size > _INLINE_BYTES}:
        for item_id, payload in tx.rows(_PAYLOADS, ids=list(large)):
            large[item_id].payload = payload
    result.token, result.lease_time = new_token(), request.lease_time(result.items[0].payload)
    result.expire = now + micros(result.lease_time)
    tx.run(
        _LEASE,
        ids=[item.id for item in result.items],
        holder=result.token,
        until=result.expire,
        isolated=int(result.isolated),
        attempt=int(request.by_hand),
    )
    limits.note_claim(tx, request, result)
    if request.starts_turn and result.more:  # A queue that is now empty can starve no other.
        queues.mark_served(tx, request.queue, now)
