"""Drives, inspects, cancels, resumes and prunes the stored batches of one service."""

from contextlib import suppress
from functools import partial
from time import monotonic, sleep

from queue_service.backends.sql import batch_entries, batches
from queue_service.backends.sql.backend import SQLBackend
from queue_service.backends.sql.batch_entries import ERRORS, Series
from queue_service.backends.sql.batches import StoredBatch
from queue_service.backends.sql.database import RUNNER_TIMEOUT
from queue_service.backends.sql.transaction import Transaction
from queue_service.batch import results
from queue_service.batch.catalog import Catalog
from queue_service.batch.course import QUEUE_PREFIX, Course, not_found
from queue_service.batch.progress import Progress, RowError
from queue_service.batch.worker import BatchWorker, Driver, Watcher, unknown_function
from queue_service.errors import DatabaseBusy
from queue_service.queues.names import check_integer
from queue_service.times import UNITS, micros

_KEPT_FOR = micros(10 * UNITS["d"])
#: Seconds that one run spends on deleting old batches. The next one goes on.
_PRUNING_TIME = 1.0
#: Seconds between looks at a batch that another process is running.
_POLL = 0.1


class BatchManager:
    def __init__(self, backend: SQLBackend, max_payload: int) -> None:
        self._backend, self.database = backend, backend.database
        self.catalog = Catalog(max_payload)

    def workers(self) -> list[BatchWorker]:
        names = [*self.catalog.operations, *self.catalog.callbacks]
        return [BatchWorker(QUEUE_PREFIX + name, self._backend, self.catalog) for name in names]

    def find(self, batch_id: int) -> StoredBatch:
        """Updates are not found: only `updatedb` may run them."""
        possible = isinstance(batch_id, int) and 0 < batch_id < 2**63
        batch = self.database.read(lambda tx: batches.find(tx, batch_id)) if possible else None
        if batch is None or batch.update_name:
            raise not_found(batch_id)
        return batch

    def newest(self, limit: int, offset: int) -> list[Progress]:
        span = check_integer(limit, "limit", 0), check_integer(offset, "offset", 0)
        return list(map(Progress.of, self.database.read(lambda tx: batches.newest(tx, *span))))

    def errors(
        self, progress: Progress, limit: int | None = None, offset: int = 0
    ) -> list[RowError]:
        places = range(progress.error_count)[check_integer(offset, "offset", 0) :]
        if limit is not None:
            places = places[: check_integer(limit, "limit", 0)]
        return list(
            results.read(self.database, Series(progress.batch_id, ERRORS), places, RowError)
        )

    def process(self, batch_id: int, deadline: float, watch: Watcher | None = None) -> Progress:
        self.find(batch_id)
        progress = self.drive(batch_id, deadline, watch)
        if progress.done:
            self.prune()  # an app may have no runner to do it
        return progress

    def drive(self, batch_id: int, deadline: float, watch: Watcher | None) -> Progress:
        """Run the batch until the deadline. While another process runs it, wait for a turn."""
        load = partial(self.database.read, lambda tx: Course.load(tx, batch_id))
        course = load()
        while course.call:
            driver = Driver(course, self._backend, self.catalog, watch)
            if not driver.function_for(course):
                raise unknown_function(course)
            driver.run(deadline)
            course = load()
            if watch:
                watch(Progress.of(course.batch))
            if monotonic() >= deadline:
                break
            if course.call:
                sleep(max(0, min(_POLL, deadline - monotonic())))
        return Progress.of(course.batch)

    def cancel(self, batch_id: int) -> bool:
        self.find(batch_id)
        return self.database.write(lambda tx: Course.cancel(tx, batch_id))

    def resume(self, batch_id: int) -> bool:
        def work(tx: Transaction) -> bool:
            course = Course.load(tx, batch_id, lock=True)
            stopped = course.batch.state in ("failed", "cancelled")
            if stopped:
                course.resume(tx)
            return stopped

        self.find(batch_id)
        return self.database.write(work)

    def prune(self) -> None:
        """Delete batches that ended long ago, in transactions that keep no one waiting."""
        database, until = self.database, monotonic() + _PRUNING_TIME
        with suppress(DatabaseBusy):
            old = database.read(
                lambda tx: batches.older_than(tx, _KEPT_FOR, 1000), timeout=RUNNER_TIMEOUT
            )
            while old and monotonic() < until:
                database.yield_to_app()
                if database.write(lambda tx: _prune_some(tx, old[-1]), timeout=RUNNER_TIMEOUT):
                    old.pop()


def _prune_some(tx: Transaction, batch_id: int) -> bool:
    """Return whether there is no more to do for this batch."""
    if not batches.discard(tx, batch_id, _KEPT_FOR):
        return True
    if batch_entries.remove_some(tx, batch_id):
        return False
    batches.remove(tx, batch_id)
    return True
