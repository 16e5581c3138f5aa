"""Claims items and stores their outcomes. A lease is a job that this process has reserved.

Only the connection that reserved a job can renew or release it, so one connection holds them all.
The server ends a reservation after the job's `ttr`, which was fixed when the job was put. To give
each claim its own length, a thread renews reservations until their leases end.
"""

import os
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from time import monotonic

import greenstalk

from queue_service.backends.beanstalkd import pauses
from queue_service.backends.beanstalkd.connection import Connection, Server
from queue_service.backends.beanstalkd.jobs import Job
from queue_service.backends.beanstalkd.reservations import (
    Lease,
    finish,
    give_back,
    regain,
    release,
    reserve_some,
    rewrite,
    touch,
)
from queue_service.backends.records import (
    Action,
    Change,
    ClaimedItem,
    ClaimRequest,
    ClaimResult,
    Suspects,
    Suspicion,
)
from queue_service.errors import DatabaseError
from queue_service.times import micros

#: Each outcome costs the server a sync, and a crash makes suspects of a whole claim.
_LARGEST_CLAIM = 100
_INTERVAL = 0.05
#: A holder can still finish an item that no one else has taken, this long after its lease ended.
_REMEMBERED = 600.0
#: The low bits of a token are the id of its claim's first job, so that a successor can find it.
_JOB_BITS = 2**40 - 1


class Leases:
    def __init__(self, server: Server, ttr: int) -> None:
        self._server, self._ttr = server, ttr
        self.reset()
        _instances.add(self)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._leases: dict[int, Lease] = {}
        self._is_renewing = False

    def close(self) -> None:
        with self._lock:
            held = (lease.is_reserved(self._connection) for lease in self._leases.values())
            if self._connection and not any(held):
                self._connection.close()

    def claim(self, request: ClaimRequest) -> ClaimResult:
        result = ClaimResult()
        with self._connected() as connection:
            if paused_for := pauses.seconds_left(connection, request.queue):
                return ClaimResult(paused_for=paused_for)
            self._end_due_leases(connection)
            jobs = self._reserve(connection, request, result)
            if not jobs:
                return result
            result.items = list(map(_claimed, jobs))
            if result.isolated:
                if not (marked := self._mark_isolated(connection, jobs[0])):
                    return ClaimResult(more=True)
                jobs = [marked]
            result.token = request.token & ~_JOB_BITS | jobs[0].raw.id & _JOB_BITS
            result.lease_time = request.lease_for(jobs[0].payload)
            result.expire = micros(time.time() + result.lease_time)
            ends_at, by_hand = monotonic() + result.lease_time, request.by_hand
            for job, item in zip(jobs, result.items, strict=True):
                item.attempts += job.lapses * by_hand
                used = item.attempts + by_hand
                self._add(
                    Lease(job, result.token, connection, result.asked_at, ends_at, used, by_hand)
                )
        return result

    def adopt(
        self, queue: str, token: int, item_ids: list[int], length: float
    ) -> list[ClaimedItem]:
        """Take the items that a dead process was running, unless another runner was quicker.

        The server has made them ready again, and they are at the head of the tube unless isolated.
        """
        if not any(item_ids):
            return []
        with self._connected() as connection:
            began, raws = monotonic(), []
            with suppress(greenstalk.NotFoundError):
                stats = connection.stats_job(token & _JOB_BITS)
                if (stats["tube"], stats["state"]) == (queue, "ready"):
                    raws.append(connection.reserve_job(stats["id"]))
            raws += islice(connection.reserve_each(queue), 2 * _LARGEST_CLAIM)
            items = []
            for job in [Job.of(raw, connection.stats_job(raw)) for raw in raws]:
                earlier = self._leases.get(job.item_id)
                if job.item_id in item_ids and job.lapses and not (earlier and earlier.adopted):
                    ends_at = began + length
                    self._add(
                        Lease(job, token, connection, began, ends_at, job.attempts, adopted=True)
                    )
                else:
                    give_back(connection, job)
            for item_id in item_ids:  # An earlier try at recovery may have adopted some.
                if (lease := self._leases.get(item_id)) and lease.token == token:
                    items.append(_claimed(lease.job))
            return items

    def record(self, changes: Sequence[Change]) -> list[int]:
        with self._connected() as connection:
            for change in changes:
                if change.outcome.action is Action.DONE:
                    self._delete_together(connection, change)
            matched = [sum(self._apply(connection, c, n) for n in c.ids) for c in changes]
            # They are forgotten only now, because after an error the same changes are sent again.
            for item_id in (item_id for change in changes for item_id in change.ids):
                if (lease := self._leases.get(item_id)) and lease.is_recorded:
                    del self._leases[item_id]
            return matched

    def delete(self, queue: str, item_ids: list[int] | None = None) -> set[int]:
        """Delete those of these items, or of all the queue's, that this process holds."""
        with self._connected() as connection:
            return {
                item_id
                for item_id, lease in list(self._leases.items())
                if lease.job.stats["tube"] == queue
                and (item_ids is None or item_id in item_ids)
                and lease.is_reserved(connection)
                and connection.try_delete(self._leases.pop(item_id).job.raw.id)
            }

    @contextmanager
    def _connected(self) -> Iterator[Connection]:
        with self._lock:
            if not (self._connection and self._connection.is_open):
                if self._connection:
                    self._connection.close()
                self._connection = self._server.connect()
            with self._server.guarding(self._connection):
                yield self._connection

    def _reserve(
        self, connection: Connection, request: ClaimRequest, result: ClaimResult
    ) -> list[Job]:
        """Stop before a suspect, or after too many bytes. A suspect at the head is taken alone."""
        limit = min(request.limit, _LARGEST_CLAIM)
        # Items that still run here although their leases have ended may be in the way.
        held = {n for n, lease in self._leases.items() if lease.is_reserved(connection)}
        wanted = limit + len(request.running - held)
        jobs, result.more = reserve_some(connection, request.queue, wanted)
        taken: dict[int, Job] = {}
        for job in jobs:
            # A crash in the middle of a rewrite leaves two jobs for one item. They run in turn.
            if job.item_id in taken or job.item_id in held or job.item_id in request.running:
                continue
            if len(taken) == limit:
                result.more = True
                break
            if _suspicion(job) and not request.by_hand:
                result.met_suspect = result.more = True
                if not taken and request.suspects is not Suspects.LEAVE:
                    taken[job.item_id] = job
                    result.isolated = request.suspects is Suspects.ISOLATE
                break
            taken[job.item_id] = job
        for job in jobs:
            if taken.get(job.item_id) is not job:
                give_back(connection, job)
        result.more = result.more and bool(taken or result.met_suspect)
        return list(taken.values())

    def _mark_isolated(self, connection: Connection, job: Job) -> Job | None:
        """If the new job's holder vanishes too, that adds up to `Suspicion.DIED_ALONE`."""
        # The delay keeps other runners from taking the new job before we have reserved it.
        queue, delay = job.stats["tube"], self._ttr
        with suppress(greenstalk.NotFoundError):
            if job_id := rewrite(
                connection, job, queue, delay, self._ttr, suspicion=Suspicion.CRASHED_BEFORE
            ):
                return Job.of(connection.reserve_job(job_id), connection.stats_job(job_id))
        return None

    def _delete_together(self, connection: Connection, change: Change) -> None:
        """The usual case of `_apply`, for many items in one round trip."""
        leases = filter(None, map(self._leases.get, change.ids))
        sure = [x for x in leases if x.token == change.token and x.is_reserved(connection)]
        deleted = connection.delete_all([lease.job.raw.id for lease in sure])
        for lease, is_deleted in zip(sure, deleted, strict=True):
            lease.is_recorded, lease.connection = is_deleted, None

    def _apply(self, connection: Connection, change: Change, item_id: int) -> bool:
        lease, outcome = self._leases.get(item_id), change.outcome
        if lease is None or lease.token != change.token:
            return False
        if lease.is_recorded:
            return True
        try:
            if lease.is_reserved(connection) or regain(connection, lease):
                if outcome.action is not Action.RENEW:
                    finish(connection, lease, change.queue, outcome, self._ttr)
                    lease.is_recorded = True
                    return True
                if not lease.adopted:
                    touch(connection, lease)
                    lease.ends_at = monotonic() + (outcome.delay or 0)
                    return True
                give_back(connection, lease.job)  # Its holder is alive, and may yet regain it.
        except greenstalk.NotFoundError:
            pass
        del self._leases[item_id]
        return False

    def _add(self, lease: Lease) -> None:
        self._leases[lease.job.item_id] = lease
        if not self._is_renewing:
            threading.Thread(target=self._renew, name="queue-service-leases", daemon=True).start()
            self._is_renewing = True

    def _renew(self) -> None:
        while True:
            time.sleep(_INTERVAL)
            with self._lock, suppress(DatabaseError):
                now, connection = monotonic(), self._connection
                self._leases = {
                    n: x for n, x in self._leases.items() if now < x.ends_at + _REMEMBERED
                }
                if not self._leases:
                    self._is_renewing = False
                    return
                if connection and connection.is_open:
                    with self._server.guarding(connection):
                        self._end_due_leases(connection)
                        for lease in self._leases.values():
                            is_due = (
                                lease.touched_at + lease.job.stats["ttr"] / 4 < now < lease.ends_at
                            )
                            if is_due and lease.connection is connection and not lease.is_recorded:
                                with suppress(greenstalk.NotFoundError):
                                    touch(connection, lease)

    def _end_due_leases(self, connection: Connection) -> None:
        """A runner that is late may only have been waiting for the GIL, so its jobs are left."""
        now = monotonic()
        for lease in self._leases.values():
            if lease.by_hand and lease.ends_at <= now and lease.is_reserved(connection):
                with suppress(greenstalk.NotFoundError):
                    release(connection, lease)


def _suspicion(job: Job) -> int:
    return job.header.suspicion | bool(job.lapses)


def _claimed(job: Job) -> ClaimedItem:
    created, size = job.created(micros(time.time())), len(job.payload)
    return ClaimedItem(job.item_id, job.payload, job.attempts, _suspicion(job), created, None, size)


_instances: weakref.WeakSet[Leases] = weakref.WeakSet()


def _forget_inherited() -> None:
    for leases in _instances:
        leases.reset()


os.register_at_fork(after_in_child=_forget_inherited)
