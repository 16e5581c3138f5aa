"""Failed items, which are ready jobs in a tube that no runner watches.

beanstalkd shows only the first job of a tube. To list them all, we reserve them all and release
them again, which writes nothing to its log.
"""

import random
import time
from collections.abc import Iterator
from contextlib import suppress

import greenstalk

from queue_service.backends.beanstalkd.connection import Connection
from queue_service.backends.beanstalkd.jobs import FAILED, Job, read
from queue_service.errors import DatabaseBusy

_LONGEST_WAIT = 30.0


class Failures:
    def __init__(self) -> None:
        #: For each queue, the job id of each failed item as of the last listing.
        self._jobs: dict[str, dict[int, int]] = {}

    def ids(self, connection: Connection, queue: str, *, fresh: bool = True) -> list[int]:
        if fresh or queue not in self._jobs:
            self._jobs[queue] = _list_jobs(connection, FAILED + queue)
        return sorted(self._jobs[queue])

    def find(self, connection: Connection, queues: list[str], ids: list[int]) -> dict[int, Job]:
        """Look where the last listing saw them, and list again only if some are not there."""
        found: dict[int, Job] = {}
        for fresh in (False, True):
            for queue in queues:
                missing = [item_id for item_id in ids if item_id not in found]
                if fresh and missing:
                    self.ids(connection, queue)
                known = self._jobs.get(queue, {})
                for item_id in filter(known.get, missing):
                    job = peek(connection, known[item_id], item_id)
                    if job and job.stats["tube"] == FAILED + queue:
                        found[item_id] = job
        return found

    def reserve(self, connection: Connection, queue: str, ids: list[int]) -> Iterator[Job]:
        """Reserve each of these failed items in turn, for the caller to delete."""
        for job in self.find(connection, [queue], ids).values():
            for _ in _tries(job.stats["tube"]):
                with suppress(greenstalk.NotFoundError):
                    connection.reserve_job(job.raw.id)
                    break
                if not peek(connection, job.raw.id, job.item_id):
                    job = job._replace(item_id=0)
                    break
            if job.item_id:
                yield job


def peek(connection: Connection, job_id: int, item_id: int) -> Job | None:
    """The job of that id, if it exists and is that item's."""
    with suppress(greenstalk.NotFoundError):
        job = Job.of(connection.peek(job_id), connection.stats_job(job_id))
        return job if job.item_id == item_id else None
    return None


def _list_jobs(connection: Connection, tube: str) -> dict[int, int]:
    tries = _tries(tube)
    while True:
        next(tries)
        item_ids = {raw.id: read(raw)[0] for raw in connection.reserve_each(tube)}
        is_whole = connection.count(tube)[2] == len(item_ids)
        jobs = {item_id: job_id for job_id, item_id in sorted(item_ids.items())}
        for job_id, item_id in item_ids.items():
            with suppress(greenstalk.NotFoundError):
                if jobs[item_id] == job_id:
                    priority = connection.stats_job(job_id)["pri"]
                    connection.release(greenstalk.Job(job_id, b""), priority)
                else:  # A crash in the middle of a rewrite made the item fail twice.
                    connection.delete(job_id)
        if is_whole:
            return jobs


def _tries(tube: str) -> Iterator[None]:
    """Wait between tries, while someone else's listing has reserved some of the jobs."""
    began = time.monotonic()
    while (waited := time.monotonic() - began) < _LONGEST_WAIT:
        yield
        time.sleep(random.uniform(0, 0.02 + waited))
    raise DatabaseBusy(f"Another client keeps jobs of the tube {tube!r} reserved. Try again.")
