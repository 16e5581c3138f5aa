"""One reserved job, and the commands that renew it, regain it or store its outcome."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from math import ceil
from time import monotonic
from typing import Any

import greenstalk
from msgspec.structs import replace

from queue_service.backends.beanstalkd import pauses
from queue_service.backends.beanstalkd.connection import Connection
from queue_service.backends.beanstalkd.jobs import FAILED, NORMAL_PRIORITY, Job, write_within
from queue_service.backends.records import (
    CLAIM_BYTES,
    Action,
    Outcome,
    StoredError,
    Suspicion,
)
from queue_service.times import micros

log = logging.getLogger("queue_service")


@dataclass
class Lease:
    job: Job
    token: int
    #: The connection that has reserved the job, or None once it has given the job back.
    connection: Connection | None
    #: These two are on the monotonic clock.
    touched_at: float
    ends_at: float
    #: The attempts that the item has used. A claim by hand is one of them.
    attempts: int
    by_hand: bool = False
    #: Whether it was taken over from another process, only to store an outcome.
    adopted: bool = False
    is_recorded: bool = False

    def is_reserved(self, connection: Connection | None) -> bool:
        """Whether the server is sure not to have taken the job back."""
        is_recent = monotonic() < self.touched_at + 0.8 * self.job.stats["ttr"]
        return self.connection is connection and is_recent and not self.is_recorded


def finish(connection: Connection, lease: Lease, queue: str, outcome: Outcome, ttr: int) -> None:
    job, delay = lease.job, outcome.delay or 0
    header: dict[str, Any] = {"attempts": lease.attempts, "suspicion": Suspicion.NONE}
    match outcome.action:
        case Action.DONE:
            connection.delete(job.raw)
            return
        case Action.RETRY | Action.FAIL:
            error = StoredError(outcome.attempt, micros(time.time()), outcome.error)
            header["attempts"], header["errors"] = outcome.attempt, (*job.header.errors, error)
            header["suspicion"] = Suspicion.CRASHED_BEFORE * outcome.isolate
            queue = FAILED + queue if outcome.action is Action.FAIL else queue
        case Action.REQUEUE:
            header["priority"] = max(job.stats["pri"], NORMAL_PRIORITY)
        case Action.LAPSE if lease.adopted:
            give_back(connection, job)  # Its counters show the lapse already.
            return
        case Action.LAPSE:
            header["suspicion"] = job.header.suspicion | Suspicion.LAPSED
        case Action.RELEASE | Action.SUSPEND:
            if outcome.action is Action.SUSPEND:
                if delay > pauses.seconds_left(connection, queue):
                    pauses.pause(connection, queue, delay)
                delay = 0
            if not (delay or job.header.suspicion):
                release(connection, lease)
                return
    rewrite(connection, job, queue, delay, ttr, **header)


def rewrite(
    connection: Connection, job: Job, tube: str, delay: float, ttr: int, **fields: Any
) -> int | None:
    """Replace a reserved job, and return the new one's id. The old one is deleted last."""
    priority = fields.pop("priority", job.stats["pri"])
    kept = {"id": job.item_id, "attempts": job.attempts}
    header = replace(job.header, created=job.created(micros(time.time())), **kept | fields)
    body = write_within(connection.max_job_size, header, job.payload)
    if body is None:
        log.error("Job %s in beanstalkd is too big to rewrite, and is buried.", job.raw.id)
        connection.bury(job.raw, priority)
        return None
    connection.use(tube)
    job_id = connection.put(body, priority, ceil(delay), max(ttr, job.stats["ttr"]))
    connection.delete(job.raw)
    return job_id


def reserve_some(connection: Connection, queue: str, limit: int) -> tuple[list[Job], bool]:
    """Also return whether it stopped at the limit or at too many bytes, so that more may wait."""
    raws, size = [], 0
    for raw in islice(connection.reserve_each(queue), limit):
        raws.append(raw)
        if (size := size + len(raw.body)) > CLAIM_BYTES:
            break
    pairs = zip(raws, connection.stats_of_all([raw.id for raw in raws]), strict=True)
    jobs = [Job.of(raw, stats) for raw, stats in pairs if stats]
    return jobs, len(raws) == limit or size > CLAIM_BYTES


def touch(connection: Connection, lease: Lease) -> None:
    now, lease.connection = monotonic(), None
    connection.touch(lease.job.raw)
    lease.touched_at, lease.connection = now, connection


def give_back(connection: Connection, job: Job) -> None:
    with suppress(greenstalk.NotFoundError):
        connection.release(job.raw, job.stats["pri"])


def release(connection: Connection, lease: Lease) -> None:
    """Give the job back in its place, and count a claim by hand that is not yet counted."""
    job, lease.connection = lease.job, None
    counts = lease.by_hand and lease.attempts > job.attempts + job.lapses
    connection.release(job.raw, job.stats["pri"], delay=int(counts))
    if counts:
        with suppress(greenstalk.NotFoundError):
            connection.kick_job(job.raw)


def regain(connection: Connection, lease: Lease) -> bool:
    """Reserve the job again if no one else has had it. It may raise `NotFoundError` instead."""
    old, began = lease.job, monotonic()
    if lease.connection is connection:
        with suppress(greenstalk.NotFoundError):
            touch(connection, lease)
            return True
    # After a restart, the id may be another job's. Only a header makes a body unique.
    if not old.header.created and old.stats["age"] + began - lease.touched_at > (
        connection.stats_job(old.raw)["age"] + 2
    ):
        return False
    found = Job.of(connection.peek(old.raw.id), connection.stats_job(old.raw))
    is_same = (found.raw.body, found.stats["tube"]) == (old.raw.body, old.stats["tube"])
    if not is_same or found.stats["state"] == "buried" or found.claims > old.claims:
        return False
    lease.job = Job.of(connection.reserve_job(old.raw.id), connection.stats_job(old.raw))
    lease.touched_at, lease.connection = began, connection
    return True
