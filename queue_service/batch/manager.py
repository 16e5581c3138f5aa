"""Runs, inspects, cancels, resumes and prunes the stored batches of one service."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic, sleep
from typing import Any

import msgspec

from queue_service.backends.records import FannedOut
from queue_service.backends.sql import batches, fanned_out
from queue_service.backends.sql.backend import SQLBackend
from queue_service.batch.catalog import Catalog
from queue_service.batch.checkpoint import Checkpoint, Phase
from queue_service.batch.executor import COUNT_SPACING, BatchExecutor
from queue_service.batch.progress import Progress, RowError
from queue_service.batch.record import QUEUE_PREFIX, BatchRecord, not_found
from queue_service.batch.results import read
from queue_service.errors import DatabaseError, SetupError
from queue_service.queues.names import check_integer
from queue_service.queues.registry import Registry
from queue_service.runner.around import AroundCalls
from queue_service.runner.chunks import executor_for
from queue_service.runner.loop import Runner
from queue_service.runner.options import RunOptions
from queue_service.times import UNITS, micros

Watcher = Callable[[Progress], None]

LIST_LIMIT = 50
_KEPT_FOR = micros(10 * UNITS["d"])
#: One run spends this many seconds on deleting what is old, and the next one goes on.
_PRUNING_TIME = 1.0
#: A batch that another process is running is polled this often, in seconds.
_POLL = 0.1
#: A batch is claimed anew after this many seconds, because its timeout counts from the claim.
_LONGEST_CLAIM = 30.0
#: The items of a fan-out run for so many seconds before the batch counts them again.
_SHORTEST_RUN, _LONGEST_RUN = 0.2, 2.0
#: A look at the progress counts up to this many. Of more, it gives the batch's own last count.
_MOST_COUNTED = 50_000


class BatchManager:
    def __init__(
        self, backend: SQLBackend, registry: Registry, max_payload: int, around_calls: AroundCalls
    ) -> None:
        self._backend, self.database, self._registry = backend, backend.database, registry
        self.catalog = Catalog(max_payload, around_calls)

    def workers(self) -> list[BatchExecutor]:
        names = [*self.catalog.operations, *self.catalog.callbacks]
        return [BatchExecutor(QUEUE_PREFIX + name, self._backend, self.catalog) for name in names]

    def find(self, batch_id: int) -> batches.StoredBatch:
        """Updates are not found, because only `updatedb` may run them."""
        possible = isinstance(batch_id, int) and 0 < batch_id < 2**63
        batch = self.database.read(lambda tx: batches.find(tx, batch_id)) if possible else None
        if batch is None or batch.update_name:
            raise not_found(batch_id)
        return batch

    def progress(self, batch_id: int) -> Progress:
        batch, pending = self.find(batch_id), None
        fan = msgspec.json.decode(batch.checkpoint, type=Checkpoint).fan_out
        is_live = fan and fan.phase in (Phase.ENQUEUING, Phase.WAITING) and batch.state == "running"
        if fan and is_live and fan.pending <= _MOST_COUNTED:
            span = fanned_out.Span(batch.id, fan.first_id, fan.last_id)
            pending, _ = self.database.read(lambda tx: fanned_out.count(tx, span))
        return Progress.of(batch, pending)

    def wake(self, only: int | None = None) -> bool:
        """Have the batches that wait for their items look now. Return whether there are any."""
        ids = [
            batch.item_id
            for batch in self.database.read(batches.delayed)
            if only in (None, batch.id)
            and (fan := msgspec.json.decode(batch.checkpoint, type=Checkpoint).fan_out)
            and not fan.calls_operation
        ]
        if ids:
            self.database.write(lambda tx: fanned_out.wake(tx, ids))
        return bool(ids)

    def newest(self, limit: int, offset: int) -> list[Progress]:
        span = check_integer(limit, "limit", 0), check_integer(offset, "offset", 0)
        return list(map(Progress.of, self.database.read(lambda tx: batches.newest(tx, *span))))

    def errors(self, batch: Progress, limit: int | None = None, offset: int = 0) -> list[RowError]:
        errors = batches.StoredList(batch.batch_id, batches.ERRORS)
        return list(read(self.database, errors, _page(batch.error_count, limit, offset), RowError))

    def results(self, batch_id: int, limit: int | None, offset: int) -> list[Any]:
        count = msgspec.json.decode(self.find(batch_id).checkpoint, type=Checkpoint).results
        results = batches.StoredList(batch_id, batches.RESULTS)
        return list(read(self.database, results, _page(count, limit, offset)))

    def process(self, batch_id: int, deadline: float, watch: Watcher | None = None) -> Progress:
        self.find(batch_id)
        progress = self.run(batch_id, deadline, watch)
        if progress.done:
            self.prune()  # The app may have no runner to do it.
        return progress

    def run(self, batch_id: int, deadline: float, watch: Watcher | None) -> Progress:
        """Run a batch or an update in this thread, or wait while another process runs it."""
        load = partial(self.database.read, lambda tx: BatchRecord.load(tx, batch_id))
        record, run_for = load(), _SHORTEST_RUN
        while record.call:
            if not self.catalog.next_function(record):
                raise SetupError(
                    f"Batch {batch_id} needs {record.call.name!r} next, which this app does not"
                    " register. Run it with the release that started it."
                )
            fan = record.checkpoint.fan_out
            if was_waiting := fan and fan.phase is Phase.WAITING:
                self._run_items(record, min(deadline, monotonic() + run_for))
                self.wake(batch_id)
            began = monotonic()
            claimed = self._run_one_claim(record, deadline, watch)
            record = load()
            if was_waiting:
                run_for = min(
                    max(_SHORTEST_RUN, COUNT_SPACING * (monotonic() - began)), _LONGEST_RUN
                )
            if watch:
                watch(Progress.of(record.stored))
            if monotonic() >= deadline:
                break
            if record.call and not claimed:
                sleep(max(0, min(_POLL, deadline - monotonic())))
        return Progress.of(record.stored)

    def cancel(self, batch_id: int) -> bool:
        self.find(batch_id)
        cancelled = self.database.write(lambda tx: BatchRecord.cancel(tx, batch_id))
        while self.database.write(
            lambda tx: BatchRecord.load(tx, batch_id, lock=True).cancel_some_items(tx)
        ):
            self.database.yield_to_app()
        return cancelled

    def resume(self, batch_id: int) -> bool:
        self.find(batch_id)
        return self.database.write(lambda tx: BatchRecord.load(tx, batch_id, lock=True).resume(tx))

    def prune(self) -> None:
        prune_for_a_while(partial(batches.prune, self.database, _KEPT_FOR))

    def _run_items(self, record: BatchRecord, until: float) -> None:
        """Run the items that the batch has fanned out, or wait until then while others do."""
        fan = record.checkpoint.fan_out
        if fan and (worker := self._registry.workers.get(fan.queue)):
            executor = executor_for(worker, self._registry.around, self.catalog.around_calls)
            executor.batch = FannedOut(record.stored.id, record.stored.created)
            one_call = RunOptions(items_limit=worker.options.chunk_size or 1)
            has_time = until - monotonic() > _SHORTEST_RUN / 2
            if Runner([executor], RunOptions(until) if has_time else one_call).run().started:
                return
        if self.database.read(lambda tx: fanned_out.find_first(tx, record.span))[0]:
            sleep(max(0, until - monotonic()))

    def _run_one_claim(self, record: BatchRecord, deadline: float, watch: Watcher | None) -> bool:
        """Return whether the batch could be claimed."""
        watch_errors: list[Exception] = []

        def should_yield(latest: BatchRecord, seconds: float) -> bool:
            try:
                if watch:
                    watch(Progress.of(latest.stored))
            except Exception as error:  # A closed pipe, for example, must not fail the batch.
                watch_errors.append(error)
            return bool(watch_errors) or monotonic() >= deadline or seconds >= _LONGEST_CLAIM

        item_id = record.stored.item_id
        executor = BatchExecutor(record.queue, self._backend, self.catalog, item_id, should_yield)
        executor.is_brief = deadline < inf
        report = Runner([executor], RunOptions(items_limit=1)).run()
        if watch_errors:
            raise watch_errors[0]
        return report.started > 0


def prune_for_a_while(prune_some: Callable[[], bool]) -> None:
    end = monotonic() + _PRUNING_TIME
    with suppress(DatabaseError):  # The runner reports an outage, and the next run goes on.
        while prune_some() and monotonic() < end:
            pass


def _page(count: int, limit: int | None, offset: int) -> range:
    places = range(count)[check_integer(offset, "offset", 0) :]
    return places if limit is None else places[: check_integer(limit, "limit", 0)]
