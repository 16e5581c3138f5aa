"""The `Backend` protocol on a beanstalkd server. Each queue is the tube of the same name."""

from collections.abc import Collection, Hashable, Sequence
from contextlib import suppress
from math import ceil
from urllib.parse import parse_qsl, urlsplit

import greenstalk
from msgspec.structs import replace

from queue_service.backends.base import Backend, Feature, Pieces
from queue_service.backends.beanstalkd import jobs, pauses
from queue_service.backends.beanstalkd.connection import Connection, Server
from queue_service.backends.beanstalkd.failures import Failures, peek
from queue_service.backends.beanstalkd.jobs import FAILED, NORMAL_PRIORITY, PAUSE, Header, Job
from queue_service.backends.beanstalkd.leases import Leases
from queue_service.backends.records import (
    Added,
    Change,
    ClaimedItem,
    ClaimRequest,
    ClaimResult,
    Placement,
    QueueCounts,
    Recorded,
    Retried,
    State,
    StoredItem,
)
from queue_service.errors import CommitUnknown, PayloadError, SetupError, UsageError
from queue_service.times import SECOND

_DEFAULT_PORT, _DEFAULT_TTR = 11300, 30
_LONGEST_DELAY = 2**32 - 1
_STATES: dict[str, State] = {"ready": "waiting", "delayed": "delayed", "reserved": "leased"}


class BeanstalkdBackend(Backend):
    def __init__(self, url: str, names: Collection[str]) -> None:
        """`names` are the queues that it keeps, perhaps with "*". It ignores other tubes."""
        self._url, self._names = url, set(names)
        for name in self._names - {"*"}:
            self.check_name(name)
        self._server, self._ttr = _parse(url)
        self._leases, self._failures = Leases(self._server, self._ttr), Failures()

    def __str__(self) -> str:
        return str(self._server)

    @property
    def key(self) -> Hashable:
        return self._url

    def check_name(self, queue: str) -> None:
        jobs.check_tube_name(queue)

    def close(self) -> None:
        self._server.close()
        self._leases.close()

    def add(self, queue: str, new: Pieces, placement: Placement, connection: object) -> Added:
        self.check_name(queue)
        now, priority = self.now(), NORMAL_PRIORITY - placement.priority
        delay = max(0, ceil((placement.at - now if placement.at else placement.delay) / SECOND))
        if delay > _LONGEST_DELAY:
            raise UsageError("at is over 136 years away, which beanstalkd cannot wait for.")
        prefix, number = jobs.write(Header(now), b""), 0
        with self._server.connection() as client:
            self._check_sizes(new, client.max_job_size)
            client.use(queue)
            try:
                for body in (prefix + payload for piece in new for payload in piece.payloads):
                    job_id = client.put(body, priority, delay, self._ttr)
                    number += 1
            except (OSError, AssertionError, greenstalk.Error) as error:
                if not number and isinstance(error, greenstalk.BeanstalkdError):
                    raise
                raise CommitUnknown(
                    f"{self} failed ({error!r}) after it had added {number:,} of the items. The"
                    " next one may have been added too, and the rest were not."
                ) from error
        return Added(number, jobs.first_id(job_id, body) if number == 1 else None)

    def claim(self, request: ClaimRequest) -> ClaimResult:
        self.check_name(request.queue)
        return self._leases.claim(request)

    def record(self, changes: Sequence[Change]) -> list[Recorded]:
        return list(map(Recorded, self._leases.record(changes))) if changes else []

    def held_items(
        self, queue: str, token: int, running: list[int], lease_time: float
    ) -> list[ClaimedItem]:
        return self._leases.adopt(queue, token, running, lease_time)

    @property
    def poll_interval(self) -> float:
        return 0.1

    def poll(self, names: list[str]) -> dict[str, float]:
        for name in names:
            self.check_name(name)
        with self._server.connection() as client:
            return {n: pauses.seconds_left(client, n) for n in names if client.count(n)[0]}

    def counts(self, queue: str | None = None, since: int | None = None) -> dict[str, QueueCounts]:
        if queue is not None:
            self.check_name(queue)
        with self._server.connection() as client:
            names = self._queues(client) if queue is None else [queue]
            return {name: self._count(client, name) for name in names}

    def list_ids(self, queue: str, state: State, limit: int, offset: int) -> list[int]:
        if state != "failed":
            self.require(Feature.LISTING, queue)
        return self.failed_ids(queue, 0, 2**62)[::-1][offset:][:limit]

    def failed_ids(self, queue: str, after: int, limit: int) -> list[int]:
        self.check_name(queue)
        with self._server.connection() as client:
            ids = self._failures.ids(client, queue, fresh=not after)
        return [item_id for item_id in ids if item_id > after][:limit]

    def get_items(self, ids: list[int], cut: int | None = None) -> list[StoredItem]:
        if not (ids := [item_id for item_id in ids if item_id >= jobs.ID_FACTOR]):
            return []
        with self._server.connection() as client:
            queues = self._queues(client)
            found = self._first_jobs(client, queues, ids)
            found |= self._failures.find(client, queues, [n for n in ids if n not in found])
        return [_stored(found[item_id], self.now(), cut) for item_id in ids if item_id in found]

    def retry_failed(self, queue: str, ids: list[int]) -> Retried:
        self.check_name(queue)
        number = 0
        with self._server.connection() as client:
            client.use(queue)
            for job in self._failures.reserve(client, queue, ids):
                header = replace(job.header, attempts=0, suspicion=0)
                body = jobs.write_within(client.max_job_size, header, job.payload)
                client.put(body or job.raw.body, job.stats["pri"], ttr=job.stats["ttr"])
                number += client.try_delete(job.raw.id)
        return Retried(number)

    def delete(self, queue: str, ids: list[int], *, only_failed: bool = False) -> int:
        self.check_name(queue)
        with self._server.connection() as client:
            queued = {} if only_failed else self._first_jobs(client, [queue], ids)
            deleted = self._leases.delete(queue, list(queued)) if queued else set()
            deleted |= {n for n, job in queued.items() if client.try_delete(job.raw.id)}
            failed = self._failures.reserve(client, queue, [n for n in ids if n not in queued])
            deleted |= {job.item_id for job in failed if client.try_delete(job.raw.id)}
            if leased := self._first_jobs(client, [queue], list(queued.keys() - deleted)):
                raise SetupError(
                    f"{self} does not support deleting an item that another process has leased,"
                    f" as item {min(leased)} is. {len(deleted):,} of the others were deleted."
                )
        return len(deleted)

    def purge(self, queue: str) -> int:
        self.check_name(queue)
        number = len(self._leases.delete(queue))
        with self._server.connection() as client:
            client.use(queue)
            for first in (client.peek_delayed, client.peek_ready):
                with suppress(greenstalk.NotFoundError):
                    while True:
                        number += client.try_delete(first().id)
        return number

    def pause(self, queue: str, duration: float) -> None:
        self.check_name(queue)
        with self._server.connection() as client:
            pauses.pause(client, queue, duration)

    def create_queue(self, queue: str) -> None:
        self.check_name(queue)
        with self._server.connection() as client:
            if not client.first_ready(PAUSE + queue):
                pauses.pause(client, queue, 0)

    def _check_sizes(self, new: Pieces, max_job_size: int) -> None:
        largest = max(max(map(len, piece.payloads)) for piece in new)
        if largest > (limit := max_job_size - jobs.HEADER_ROOM):
            raise PayloadError(
                f"A payload has {largest:,} bytes of JSON, and {self} has room for {limit:,}, so"
                " nothing was added. Enqueue an id instead, or raise the server's max-job-size"
                " with -z."
            )

    def _queues(self, client: Connection) -> list[str]:
        names = self._names - {"*"}
        for tube in client.tubes() if "*" in self._names else ():
            name = tube.removeprefix(FAILED).removeprefix(PAUSE)
            if jobs.is_tube_name(name) and any(client.count(tube)):
                names.add(name)
        return sorted(names)

    def _count(self, client: Connection, queue: str) -> QueueCounts:
        counts = QueueCounts(*client.count(queue), failed=sum(client.count(FAILED + queue)))
        counts.paused_until = pauses.paused_until(client, queue)
        if counts.waiting and (first := client.first_ready(queue)):
            with suppress(greenstalk.NotFoundError):
                counts.oldest_due = _due(client.stats_job(first), self.now())
        return counts

    def _first_jobs(self, client: Connection, queues: list[str], ids: list[int]) -> dict[int, Job]:
        """Those of these items that are still the job as which they were added."""
        found = filter(None, (peek(client, n // jobs.ID_FACTOR, n) for n in ids))
        return {job.item_id: job for job in found if job.stats["tube"] in queues}


def _due(stats: greenstalk.StatsJob, now: int) -> int:
    return now - max(0, stats["age"] - stats["delay"]) * SECOND


def _stored(job: Job, now: int, cut: int | None) -> StoredItem:
    stats, errors = job.stats, list(job.header.errors)
    state = "failed" if stats["tube"].startswith(FAILED) else _STATES.get(stats["state"], "failed")
    moment = (
        now + stats["time-left"] * SECOND if state in ("delayed", "leased") else _due(stats, now)
    )
    return StoredItem(
        id=job.item_id,
        queue=stats["tube"].removeprefix(FAILED),
        state=state,
        priority=NORMAL_PRIORITY - stats["pri"],
        attempts=job.attempts,
        key=None,
        created=job.created(now),
        moment=errors[-1].moment if errors and state == "failed" else moment,
        size=len(job.payload),
        payload=job.payload[:cut],
        errors=errors,
    )


def _parse(url: str) -> tuple[Server, int]:
    with suppress(ValueError):
        parts = urlsplit(url)
        options = dict(parse_qsl(parts.query, keep_blank_values=True))
        ttr = int(options.pop("ttr", _DEFAULT_TTR))
        has_more = options or "@" in parts.netloc or parts.path.strip("/") or parts.fragment
        if parts.hostname and 0 < ttr <= _LONGEST_DELAY and not has_more:
            return Server(parts.hostname, parts.port or _DEFAULT_PORT), ttr
    raise SetupError(
        "A beanstalkd URL has a host, and perhaps a port and a ttr in whole seconds, but nothing"
        " else. Write it like beanstalk://127.0.0.1:11300 or beanstalk://127.0.0.1:11300?ttr=60."
    )
