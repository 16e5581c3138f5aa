"""APScheduler decides when to look for due ticks. The database decides which host fires each."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from apscheduler.executors.pool import ThreadPoolExecutor
from apscheduler.jobstores.base import JobLookupError
from apscheduler.jobstores.memory import MemoryJobStore
from apscheduler.schedulers.background import BackgroundScheduler

from queue_service.errors import DatabaseError

log = logging.getLogger("queue_service")

#: The name of our own job store and executor, and the prefix of our jobs' ids.
ALIAS = "queue_service"
#: A job waits this many seconds at most, which bounds the harm of a clock that is changed.
_LONGEST_WAIT = 20.0
_RETRY_AFTER = 1.0

#: Does some work, and may return the seconds after which it wants to be called again.
Job = Callable[[], float | None]


class _JobStore(MemoryJobStore):  # type: ignore[misc]
    def get_due_jobs(self, now: datetime) -> Any:
        """No job of ours waits long. If one seems to, the host's clock has been set back."""
        for job in self.get_all_jobs():
            if job.next_run_time and (job.next_run_time - now).total_seconds() > _LONGEST_WAIT + 1:
                job.next_run_time = now
                self.update_job(job)
        return super().get_due_jobs(now)


def add_jobs(scheduler: Any, jobs: dict[str, Job]) -> None:
    """Our jobs are not stored with the app's, and take none of its threads."""
    scheduler.add_jobstore(_JobStore(), ALIAS)
    scheduler.add_executor(ThreadPoolExecutor(2 * len(jobs)), ALIAS)
    for name, job in jobs.items():
        job_id = f"{ALIAS}:{name}"
        scheduler.add_job(
            _self_timed(scheduler, name, job),
            "interval",
            seconds=_LONGEST_WAIT,
            id=job_id,
            name=job_id,
            jobstore=ALIAS,
            executor=ALIAS,
            next_run_time=datetime.now(UTC),
            misfire_grace_time=None,  # By default, a call that is a second late is dropped.
            coalesce=True,
            max_instances=3,  # An overlapping call returns at once. At 1, APScheduler would warn.
        )


def run_soon(scheduler: Any, name: str, wait: float = 0) -> None:
    moment = datetime.now(UTC) + timedelta(seconds=max(wait, 0.001))
    # Once it is shutting down, the scheduler holds its lock while it waits for this very job.
    if scheduler.running:
        with suppress(JobLookupError):
            scheduler.modify_job(f"{ALIAS}:{name}", ALIAS, next_run_time=moment)


@contextmanager
def running(jobs: dict[str, Job]) -> Iterator[None]:
    scheduler = BackgroundScheduler(timezone=UTC)
    add_jobs(scheduler, jobs)
    scheduler.start()
    try:
        yield
    finally:
        scheduler.shutdown(wait=False)


def _self_timed(scheduler: Any, name: str, job: Job) -> Callable[[], None]:
    """A job gives a wait rather than a time, since this host's clock may not be the database's."""
    busy = threading.Lock()

    def run() -> None:
        if not busy.acquire(blocking=False):
            return
        wait: float | None = _RETRY_AFTER
        try:
            wait = job()
        except DatabaseError as error:
            log.warning("%s", error)
        finally:
            busy.release()
            if wait is not None and wait < _LONGEST_WAIT:
                run_soon(scheduler, name, wait)

    return run
