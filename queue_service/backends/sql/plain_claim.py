"""A shortcut for the claims in which `claim.py` would have nothing to decide.

If the queue is not paused, has nothing due and no groups, and all of its first items are small
and ordinary, one statement leases them. If not, that statement takes nothing, and `claim.py` does
the work. MySQL needs two statements, because its UPDATE cannot return rows.
"""

from operator import itemgetter
from time import monotonic

from msgspec.structs import replace
from sqlalchemy import BigInteger, case, func, literal_column, select, update

from queue_service.backends.records import (
    CLAIM_BYTES,
    FOREVER,
    NO_LIMITS,
    ClaimedItem,
    ClaimRequest,
    ClaimResult,
)
from queue_service.backends.sql import claim
from queue_service.backends.sql.expressions import NOW, as_bytes, is_any_of, number
from queue_service.backends.sql.tables import items
from queue_service.backends.sql.transaction import Transaction
from queue_service.times import micros

#: So many small items cannot exceed a claim's bytes. For more, the shortcut saves nothing.
_LARGEST = CLAIM_BYTES // claim.INLINE_BYTES

_c = items.c
_ZERO = literal_column("0", BigInteger)
_IS_ORDINARY = (claim.FLAGS == _ZERO) & (literal_column(str(claim.INLINE_BYTES)) >= claim.SIZE)
_HEAD = claim.HEAD.where(
    func.coalesce(claim.PAUSED_UNTIL, _ZERO) <= NOW,
    claim.ANY_GROUP.is_(None),
    claim.ANY_DUE.is_(None),
)
_UNTIL = NOW + number("length")

# Both ways give the same first six columns.
_LOCK = _HEAD.with_only_columns(
    _c.id, case((_IS_ORDINARY, _c.data)), _c.attempts, _c.created, _c.item_key, _UNTIL
)
_head = _HEAD.with_only_columns(_c.id, _IS_ORDINARY.label("is_ordinary")).cte("head")
_LOCK_AND_LEASE = (
    update(items)
    .where(is_any_of(_c.id, select(_head.c.id)))
    .where(~select(_head.c.id).where(~_head.c.is_ordinary).exists())
    .values(claim.LEASE_VALUES | {"expire": _UNTIL})
    .returning(_c.id, as_bytes(_c.data), _c.attempts - number("attempt"), _c.created, _c.item_key)
    .returning(_c.expire, _c.precedence, _c.position)
)
_CLAIM_ORDER = itemgetter(6, 7, 0)  # These are the precedence, the position and the id.


def is_possible(request: ClaimRequest) -> bool:
    """Whether it asks for nothing but a few of the queue's first items."""
    is_special = request.is_chunk or request.batch or request.item_id or request.running
    return (
        not (is_special or request.resume_point or callable(request.lease_time))
        and request.limits == NO_LIMITS
        and request.limit <= _LARGEST
    )


def attempt(tx: Transaction, request: ClaimRequest) -> ClaimResult | None:
    """Return None if it has leased nothing. The request must be possible."""
    result = ClaimResult(token=request.token, lease_time=request.lease_for(b""))
    length = micros(result.lease_time)
    # With this `now`, an item with any deadline looks expired, and so is left to `claim.py`.
    head = {"name": request.queue, "limit": request.limit, "length": length, "now": FOREVER}
    lease = {"holder": result.token, "isolated": 0, "attempt": int(request.by_hand)}
    if tx.dialect.updates_return_rows:
        rows = sorted(tx.rows(_LOCK_AND_LEASE, **head, **lease), key=_CLAIM_ORDER)
    elif (rows := tx.rows(_LOCK, **head)) and all(row[1] is not None for row in rows):
        tx.run(claim.LEASE, ids=[row[0] for row in rows], until=rows[0][5], **lease)
    else:
        return None
    if not rows:
        return None
    result.items = [
        ClaimedItem(item_id, payload, attempts, 0, created, key, len(payload))
        for item_id, payload, attempts, created, key, *_ in rows
    ]
    result.expire, result.more = rows[0][5], len(rows) == request.limit
    result.resume_point = claim.after_scan(monotonic() - result.asked_at)
    claim.note_claim(tx, request, result, result.expire - length)
    return result


def claim_followers(tx: Transaction, request: ClaimRequest, first: ClaimResult) -> None:
    """If the first queue has too few items for its slot, fill that from the queues that follow.

    Each request's limit is what would fill the slot alone, so the shares must add up to one.
    """
    if first.more or first.met_suspect or not first.items:
        return
    left = 1 - len(first.items) / request.limit
    for follower in request.followers:
        share = replace(follower, limit=min(round(follower.limit * left), _LARGEST))
        if not (share.limit > 0 and is_possible(share) and (result := attempt(tx, share))):
            return
        first.followers.append(result)
        left -= len(result.items) / follower.limit
