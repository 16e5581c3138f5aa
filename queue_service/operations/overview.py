"""How every queue stands, and how much work has been done lately."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from difflib import get_close_matches
from typing import Any

from queue_service.backends.base import Backend
from queue_service.backends.records import (
    HOOK_QUEUES,
    KEPT_MINUTES,
    RESERVED,
    HeldGroup,
    QueueCounts,
    Totals,
)
from queue_service.errors import DatabaseUnavailable, NotFoundError
from queue_service.queues.item import Stats
from queue_service.queues.names import check_integer, matching
from queue_service.queues.queue import Queue
from queue_service.service import QueueService
from queue_service.times import MINUTE, from_stamp

#: Rates are averaged over the current minute and this many before it.
RATE_MINUTES = 5


@dataclass(frozen=True)
class QueueStatus(Stats):
    name: str
    processed_per_minute: float
    retried_per_minute: float
    failed_per_minute: float
    #: None if the app's workers are not known.
    missing_worker: bool | None


@dataclass(frozen=True)
class Stranded:
    """Items that no runner sees, because `backends` now keeps their queue elsewhere."""

    queue: str
    database: str
    items: int


@dataclass(frozen=True)
class Status:
    now: datetime
    queues: list[QueueStatus]
    last_cron: datetime | None
    last_queue_cron: datetime | None
    #: For each hook whose tick is fired but not started, how long that tick has waited.
    waiting_ticks: dict[str, timedelta]
    stranded: list[Stranded]
    #: The error of each other backend that is away. Its queues are missing from `queues`.
    unreachable: dict[str, str]


@dataclass(frozen=True)
class Period:
    start: datetime
    processed: int
    retried: int
    failed: int


class _Reading:
    """One backend's counts, of one queue or of all."""

    def __init__(self, backend: Backend, queue: str | None = None) -> None:
        now = backend.now()
        self._since = now - now % MINUTE - RATE_MINUTES * MINUTE
        self.counts = backend.counts(queue, self._since)
        self.now = backend.now()

    def of(self, name: str) -> QueueCounts:
        return self.counts.get(name, QueueCounts())

    def stats(self, name: str) -> Stats:
        return Stats.of(self.of(name), self.now)

    def status(self, service: QueueService, queue: Queue[Any], has_app: bool) -> QueueStatus:
        stats = self.stats(queue.name) if type(queue).stats is Queue.stats else queue.stats()
        minutes = (self.now - self._since) / MINUTE
        processed, retried, failed = (round(n / minutes, 2) for n in self.of(queue.name).recent)
        return QueueStatus(
            **vars(stats),
            name=queue.name,
            processed_per_minute=processed,
            retried_per_minute=retried,
            failed_per_minute=failed,
            missing_worker=queue.name not in service.registry.workers if has_app else None,
        )


def status(service: QueueService, *, has_app: bool = True) -> Status:
    """Every queue that has a worker or a trace in a database, by name.

    `has_app=False` says that the service is only a URL, so its lack of workers means nothing.
    """
    readings: dict[Backend, _Reading] = {service.backend: _Reading(service.backend)}
    unreachable = {}
    for backend in service.registry.backends[1:]:
        try:
            readings[backend] = _Reading(backend)
        except DatabaseUnavailable as error:
            unreachable[str(backend)] = str(error)
    names = {name for reading in readings.values() for name in reading.counts}
    names.update(service.registry.workers)
    queues = [service.queue(name) for name in sorted(names) if not name.startswith(RESERVED)]
    queues = [queue for queue in queues if queue.backend in readings]
    own, runs = readings[service.backend], service.backend.last_runs()
    return Status(
        now=from_stamp(own.now),
        queues=[readings[q.backend].status(service, q, has_app) for q in queues],
        last_cron=from_stamp(runs["cron"]) if "cron" in runs else None,
        last_queue_cron=from_stamp(runs["queue-cron"]) if "queue-cron" in runs else None,
        waiting_ticks={
            name.removeprefix(HOOK_QUEUES): wait
            for name in own.counts
            if name.startswith(HOOK_QUEUES) and (wait := own.stats(name).oldest_wait) is not None
        },
        stranded=[
            Stranded(queue.name, str(backend), left)
            for queue in queues
            for backend, reading in readings.items()
            if backend is not queue.backend and (left := reading.of(queue.name).queued)
        ],
        unreachable=unreachable,
    )


def queue_names(service: QueueService, pattern: str) -> list[str]:
    """The known queues that match a pattern such as `mail.*`. Other text is one queue's name."""
    if {"*", "?"}.isdisjoint(pattern):
        return [pattern]
    if names := matching(pattern, [queue.name for queue in status(service).queues]):
        return names
    raise NotFoundError(f"No queue matches {pattern!r}. `queue-service status` lists them.")


def queue_status(service: QueueService, name: str, *, has_app: bool = True) -> QueueStatus:
    """One queue's part of `status`, without counting the others."""
    queue = service.queue(name)
    return _Reading(queue.backend, name).status(service, queue, has_app)


def held_groups(service: QueueService, queue: str, limit: int = 50) -> list[HeldGroup]:
    """The ordered groups of a queue that wait for a failed item, oldest item first."""
    return service.queue(queue).backend.held_groups(queue, check_integer(limit, "limit", 0))


def require_queue(service: QueueService, name: str) -> None:
    """Raise unless `status` would list this queue."""
    if name in service.registry.workers or service.queue(name).number_of_items():
        return
    if name not in (known := [each.name for each in status(service).queues]):
        similar = "".join(f" Did you mean {n!r}?" for n in get_close_matches(name, known, 1))
        raise NotFoundError(f"There is no queue {name!r}: it has no worker and no items.{similar}")


def throughput(
    service: QueueService, queue: str | None = None, *, minutes: int = 60, step: int = 1
) -> list[Period]:
    """Results of the last `minutes`, oldest first, in periods of `step` minutes."""
    check_integer(minutes, "minutes", 1, KEPT_MINUTES)
    length = check_integer(step, "step", 1, minutes) * MINUTE
    now = service.backend.now()
    starts = [now - now % length - back * length for back in reversed(range(minutes // step))]
    found: dict[int, list[Totals]] = {start: [Totals()] for start in starts}
    for backend in service.registry.backends:
        for minute, counts in backend.totals_by_minute(starts[0], queue).items():
            found[min(minute - minute % length, starts[-1])].append(counts)
    return [Period(from_stamp(at), *map(sum, zip(*found[at], strict=True))) for at in starts]
