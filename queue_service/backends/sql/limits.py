"""Limits that hold across all hosts. A claim under one first locks its queue's row."""

from collections import Counter

from sqlalchemy import bindparam, delete, func, insert, literal_column, select, update

from queue_service.backends.records import ClaimRequest, ClaimResult
from queue_service.backends.sql.expressions import number, using_index, values_of
from queue_service.backends.sql.tables import items, queues, starts
from queue_service.backends.sql.transaction import Transaction
from queue_service.times import SECOND, micros

_q, _s = queues.c, starts.c
_NAMED = _q.name == bindparam("queue")
_OF_QUEUE = _s.queue == bindparam("queue")

_STATE = select(_q.longest_lease, _q.started).where(_NAMED)
_NOTE_LEASE = (
    update(queues)
    .where(_NAMED, _q.longest_lease < number("length"), _q.longest_lease >= number("least"))
    .values(longest_lease=number("length"))
)
_LEASED = using_index(
    select(func.count()).where(
        items.c.queue == bindparam("queue"),
        items.c.expire > number("now"),
        items.c.expire <= number("horizon"),  # beyond it lie only delays, and maybe millions
        items.c.token.is_not(None),
    ),
    items,
    "qs_items_claim",
)
_LEASED_CHUNKS = _LEASED.with_only_columns(func.count(items.c.token.distinct()))
#: An item that is due, but is locked and so not yet in its backlog, counts like a lease.
_GROUP_LEASES = using_index(
    select(items.c.group_hash, items.c.token)
    .distinct()
    .where(
        items.c.queue == bindparam("queue"),
        items.c.expire.between(literal_column("1"), number("horizon")),
        items.c.token.is_not(None) | (items.c.expire <= number("now")),
    ),
    items,
    "qs_items_claim",
)
_FORGET = delete(starts).where(_OF_QUEUE, _s.moment <= number("cutoff"))
_OLDEST = (
    select(_s.moment, _s.earlier)
    .where(_OF_QUEUE, _s.moment > number("cutoff"))
    .order_by(_s.moment, _s.earlier)
    .limit(literal_column("1"))
)
_LOG = insert(starts).values(values_of(starts, "queue", "moment", "earlier")).inline()
_COUNT = update(queues).where(_NAMED).values(started=_q.started + number("more"))

#: A renewal may have read the clock a little after the claim that is counting it.
_CLOCK_SLACK = 10_000_000


def allowance(tx: Transaction, request: ClaimRequest, now: int) -> tuple[int, float | None]:
    """How many items may be claimed and, if the rate allows none, the seconds until it does."""
    queue, concurrency, rate = request.queue, request.limits.concurrency, request.limits.rate
    if concurrency is None and rate is None:
        return request.limit, None
    calls, wait = 1 if request.is_chunk else request.limit, None
    longest_lease, started = tx.rows(_STATE, queue=queue)[0]
    if concurrency is not None:
        count = _LEASED_CHUNKS if request.is_chunk else _LEASED
        [leased] = tx.column(
            count, queue=queue, now=now, horizon=now + longest_lease + _CLOCK_SLACK
        )
        calls = min(calls, concurrency - leased)
    if calls > 0 and rate:
        moment, earlier = tx.first(_OLDEST, queue=queue, cutoff=now - rate.period) or (0, started)
        calls = min(calls, rate.limit - (started - earlier))
        wait = (moment + rate.period - now) / SECOND
    return max(0, calls) * (request.limit if request.is_chunk else 1), wait


def leases_by_group(tx: Transaction, request: ClaimRequest, now: int) -> Counter[int]:
    """They are counted afresh for each claim, so a runner that is killed leaves no count behind."""
    if not request.limits.per_group:
        return Counter()
    horizon = now + tx.rows(_STATE, queue=request.queue)[0][0] + _CLOCK_SLACK
    return Counter(tx.column(_GROUP_LEASES, queue=request.queue, now=now, horizon=horizon))


def note_claim(tx: Transaction, request: ClaimRequest, result: ClaimResult) -> None:
    queue, (concurrency, rate, per_group, _) = request.queue, request.limits
    if concurrency is not None or per_group:
        tx.run(_NOTE_LEASE, queue=queue, length=micros(result.lease_time), least=0)
    if rate:
        now = tx.now()
        tx.run(_FORGET, queue=queue, cutoff=now - rate.period)
        tx.run(_LOG, queue=queue, moment=now, earlier=tx.rows(_STATE, queue=queue)[0][1])
        tx.run(_COUNT, queue=queue, more=1 if request.is_chunk else len(result.items))


def note_lease(tx: Transaction, queue: str, length: int) -> None:
    """A lease that is extended by hand must still count, if the queue's leases are counted."""
    tx.run(_NOTE_LEASE, queue=queue, length=length, least=1)
