"""Where a lane's items come from, and where their outcomes go: our own tables."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from time import monotonic
from typing import TYPE_CHECKING, Any

from queue_service.queues.item import Item
from queue_service.storage import failures, leases, limits, queues
from queue_service.storage.failures import Charge
from queue_service.storage.leases import ID, SIZE, SUSPICION, Suspicion
from queue_service.storage.transaction import Row, Transaction
from queue_service.times import SECOND, micros

if TYPE_CHECKING:
    from queue_service.runner.claim import Claim
    from queue_service.runner.worker import Worker

#: The most payload that one claim brings into memory, unless one item alone is larger.
CLAIM_BYTES = 8 * 2**20
#: A claim from the head that takes this long is wading through dead index entries, which an old
#: snapshot keeps. For ten times as long, claims then go on from where the last one ended.
_SLOW_HEAD = 0.025
#: Seconds for holders who were shut out of SQLite to renew, before we take their items.
_RENEWAL_TIME = 0.25


@dataclass
class Haul:
    """The answer to one request for items."""

    asked_at: float = field(default_factory=monotonic)
    rows: list[Row] = field(default_factory=list)
    token: int = 0
    #: When the lease began on the database's clock, and its length in seconds.
    since: int = 0
    lease_time: float = 0
    #: Asking again at once may bring more.
    more: bool = False
    #: Seconds after which there will be more.
    wait: float | None = None
    #: The next item is a suspect. If it is here, it must run `alone` or has `died` already.
    suspect: bool = False
    alone: bool = False
    died: bool = False

    @property
    def until(self) -> int:
        return self.since + micros(self.lease_time)


@dataclass(frozen=True)
class Request:
    limit: int
    #: Whether anything else is running in this process, and whether a suspect may run even so.
    crowded: bool
    impatient: bool
    #: The queue's items that are running in this process, and how many of them have no lease.
    running: frozenset[int] = frozenset()
    unleased: int = 0


class TableSource:
    """Claims and records many items in one statement."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._name = worker.queue.name
        self._lease = micros(worker.policy.lease_time)
        self.decode: Callable[[Any], Any] = worker.queue.codec.decode
        self._behind: leases.Place | None = None
        self._head_at = 0.0
        self._waited_for_renewals = self._suspended = False

    def item(self, claim: Claim, row: Row, data: Any) -> Item[Any]:
        return Item.leased(row, data, self._name, claim.token, claim.until)

    def claim(self, tx: Transaction, request: Request) -> Haul:
        haul, policy = Haul(), self._worker.policy
        if policy.limited:
            queues.hold(tx, self._name)
        if haul.asked_at >= self._head_at:
            self._behind = None
        now, paused_until, has_due = leases.glance(tx, self._name, for_due=self._behind is None)
        if paused_until > now:
            left = (paused_until - now) / SECOND
            return Haul(wait=left + 0.001) if self._suspended and left < 1 else haul
        if has_due:
            if self._should_wait_for_renewals(tx):
                return Haul(wait=_RENEWAL_TIME)
            leases.wake(tx, self._name, now)
        limit = self._allowed(tx, request, now, haul)
        rows = self._lock(tx, limit, haul) if limit else []
        if request.running and not request.running.isdisjoint(map(itemgetter(ID), rows)):
            self._behind = None
            rows = self._lock(tx, limit + len(request.running), haul)
            rows = [row for row in rows if row[ID] not in request.running][:limit]
            haul.more, self._behind = len(rows) == limit, None
        haul.rows = self._vet(rows, request, haul)
        if haul.rows:
            haul.token, haul.since = leases.new_token(), now
            haul.lease_time = self._worker.lease_time(haul.rows[0])
            haul.rows = leases.lease(tx, haul.rows, haul.token, haul.until, alone=haul.alone)
            if policy.rate:
                limits.log_starts(tx, self._name, policy.rate, len(haul.rows))
        return haul

    def delete(self, tx: Transaction, token: int, ids: list[int]) -> int:
        return leases.delete(tx, token, ids)

    def release(self, tx: Transaction, token: int, ids: list[int]) -> None:
        leases.release(tx, token, ids)
        self._behind = None

    def requeue(self, tx: Transaction, token: int, item_id: int, to: str, delay: float) -> None:
        leases.requeue(tx, token, [item_id], to, micros(delay))

    def extend(self, tx: Transaction, token: int, item_id: int, length: float) -> bool:
        return bool(leases.extend(tx, token, [item_id], micros(length)))

    def charge(self, tx: Transaction, token: int, charges: list[Charge]) -> list[Charge]:
        return failures.charge(tx, token, charges)

    def suspend(self, tx: Transaction, delay: float) -> None:
        queues.suspend(tx, self._name, micros(delay))
        self._suspended = True  # the lane's own rest began a little earlier, and ends too soon

    def _should_wait_for_renewals(self, tx: Transaction) -> bool:
        wait = tx.database.dialect.just_stalled() and not self._waited_for_renewals
        self._waited_for_renewals = wait
        return wait

    def _allowed(self, tx: Transaction, request: Request, now: int, haul: Haul) -> int:
        policy, limit = self._worker.policy, request.limit
        if policy.concurrency:
            allowed = policy.concurrency - request.unleased
            limit = min(limit, limits.free_slots(tx, self._name, allowed, self._lease, now))
        if policy.rate and limit:
            room, wait = limits.free_starts(tx, self._name, policy.rate, now)
            limit = min(limit, room)
            if not room and leases.lock_ready(tx, self._name, 1):
                haul.wait = wait / SECOND
        return limit

    def _lock(self, tx: Transaction, limit: int, haul: Haul) -> list[Row]:
        if self._worker.only_id is not None:
            return leases.lock_one(tx, self._worker.only_id)
        behind, self._behind = self._behind, None
        rows = leases.lock_ready(tx, self._name, limit, behind)
        haul.more = len(rows) == limit or behind is not None
        if behind is None and (took := monotonic() - haul.asked_at) > _SLOW_HEAD:
            self._head_at = monotonic() + min(10 * took, 2)
        if len(rows) == limit > 1 and monotonic() < self._head_at:
            self._behind = leases.place_of(tx, rows[-1][ID])
        return rows

    def _vet(self, rows: list[Row], request: Request, haul: Haul) -> list[Row]:
        """Stop before a suspect or too many bytes. A suspect at the head is taken by itself."""
        wanted = len(rows)
        if any(map(itemgetter(SUSPICION), rows)):
            wanted = next(place for place, row in enumerate(rows) if row[SUSPICION])
            haul.suspect = haul.more = True
            if not wanted:
                haul.died = rows[0][SUSPICION] == Suspicion.DIED_ALONE
                haul.alone = haul.died or not request.crowded
                wanted = int(haul.alone or request.impatient)
        if sum(map(itemgetter(SIZE), rows)) > CLAIM_BYTES:
            sizes = itertools.accumulate(row[SIZE] for row in rows)
            wanted = min(wanted, max(1, sum(size <= CLAIM_BYTES for size in sizes)))
        if wanted < len(rows):
            haul.more, self._behind = True, None
        return rows[:wanted]
