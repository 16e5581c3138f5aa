"""Runs the steps of a batch as the work of its item. Each commits only if the lease still holds."""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from math import inf
from time import monotonic

from queue_service.backends.records import COMMITTED, RELEASED, Action, ClaimedItem, Outcome
from queue_service.backends.sql import batches, fanned_out, finish
from queue_service.backends.sql.backend import SQLBackend
from queue_service.backends.sql.transaction import Transaction
from queue_service.batch import fan_out
from queue_service.batch.catalog import Catalog, Operation
from queue_service.batch.checkpoint import Phase
from queue_service.batch.context import Context
from queue_service.batch.each import Replay, is_transient
from queue_service.batch.progress import Progress
from queue_service.batch.record import UPDATE_QUEUE, BatchRecord
from queue_service.batch.results import BatchOutcome
from queue_service.batch.row_errors import explain, reason_for_user
from queue_service.batch.sources.base import SourceError
from queue_service.errors import DatabaseError, LeaseLost
from queue_service.outcomes import Requeue, SuspendQueue
from queue_service.queues.functions import Function
from queue_service.queues.payloads import Codec
from queue_service.queues.queue import DEFAULT_LEASE_TIME
from queue_service.queues.workers import WorkerKeywords, WorkerOptions
from queue_service.runner.calls import call_user
from queue_service.runner.dispatcher import QueueSpec
from queue_service.runner.executor import Executor
from queue_service.runner.report import Report
from queue_service.runner.slot_claim import ServedQueue, SlotClaim
from queue_service.tracebacks import headline, storable

#: After so many deadlocks, lost connections, kills and timeouts in a row, a step fails its batch.
MAX_ATTEMPTS = 10
#: The claim that follows those attempts fails the batch, so the item itself needs a few more.
_OPTIONS: WorkerKeywords = {"max_attempts": 2 * MAX_ATTEMPTS, "backoff": 0}
#: An update is watched by whoever started it, and one statement of it may rightly take hours.
_UPDATE_OPTIONS: WorkerKeywords = {**_OPTIONS, "timeout": 7 * 86400}
#: An operation that asks to wait does so for at least this many seconds.
_SHORTEST_WAIT = 0.1
#: In seconds. Someone who watches a page waits this long after the web server is restarted.
_BRIEF_LEASE = 5.0
#: A batch waits this many times as long as it took to count the items that it has fanned out.
COUNT_SPACING = 10
#: The item's payload is the batch's id and its lease time.
_PAYLOAD = Codec(tuple[int, float])


class BatchExecutor(Executor):
    """Serves the batches in one queue, or `only` the one whose item has that id.

    After each step, `should_yield` gets the batch and the seconds since its claim. By default, the
    batch gives up its slot to other queues after half a second.
    """

    #: Whether it runs for a limited time, as in a web request, and so takes a short lease.
    is_brief = False

    def __init__(
        self,
        queue: str,
        backend: SQLBackend,
        catalog: Catalog,
        only: int | None = None,
        should_yield: Callable[[BatchRecord, float], bool] = lambda _, seconds: seconds >= 0.5,
    ) -> None:
        options = WorkerOptions(**(_UPDATE_OPTIONS if queue == UPDATE_QUEUE else _OPTIONS))
        super().__init__(
            ServedQueue(queue, backend, options, is_async=False),
            QueueSpec(queue, budget=inf if only else None, largest_claim=1, counted=bool(only)),
        )
        self.item_id, self._should_yield = only, should_yield
        self._backend, self._catalog = backend, catalog

    def lease_time(self) -> Callable[[bytes], float]:
        return self._lease_time_of

    def _lease_time_of(self, payload: bytes) -> float:
        asked = float(_PAYLOAD.decode(payload)[1])
        return _BRIEF_LEASE if self.is_brief and asked == DEFAULT_LEASE_TIME else asked

    def call(self, claim: SlotClaim, item: ClaimedItem) -> Outcome:
        began, database = monotonic(), self._backend.database
        batch = _ClaimedBatch(self._backend, self._catalog, claim, item)
        if item.attempts >= MAX_ATTEMPTS:
            last = database.read(lambda tx: batches.last_attempt_error(tx, item.id))
            batch.fail(storable(f"{last}\nThe step was tried {item.attempts} times."))
        try:
            while function := self._catalog.next_function(batch.record):
                if not batch.record.waits_for_items:
                    batch.step(function)
                elif wait := batch.check_items():
                    return batch.outcome(wait)
                if self._should_yield(batch.record, monotonic() - began) or claim.should_yield:
                    break
        except (Requeue, SuspendQueue) as request:
            return batch.outcome(max(request.delay or 0, _SHORTEST_WAIT))
        except Exception as error:
            if not (batch.advanced and is_transient(database, error)):
                raise
            return RELEASED  # A committed step has reset the attempts, so ours are out of date.
        return batch.outcome()

    def count(self, report: Report, outcome: Outcome, items: Sequence[ClaimedItem]) -> None:
        if outcome.error and outcome.action in (Action.COMMITTED, Action.FAIL):
            report.add(Report(failed=1, problems=[headline(outcome.error)]))


class _ClaimedBatch:
    def __init__(self, backend: SQLBackend, catalog: Catalog, claim: SlotClaim, item: ClaimedItem):
        self._backend, self._database, self._catalog = backend, backend.database, catalog
        self._claim, self._item_id = claim, item.id
        self._batch_id, _ = _PAYLOAD.decode(item.payload)
        self._timed_until = monotonic()
        #: Whether anything has been committed under this claim.
        self.advanced = False
        self.record = self._database.read(self._load)

    def step(self, function: Function) -> None:
        replay = None
        while True:
            try:
                # What one try sets in context variables must not reach the next.
                return copy_context().run(self._try_step, function, replay)
            except Replay as request:
                replay = request
            except (Requeue, SuspendQueue, LeaseLost, KeyboardInterrupt):
                raise
            except BaseException as error:
                if is_transient(self._database, error):
                    raise
                return self.fail(explain(error), reason_for_user(error))
            finally:
                if self._claim.last_report(self._item_id):  # It must not show for the next step.
                    self._claim.report(self._item_id, (0, ""))
            self.record = self._database.read(self._load)

    def check_items(self) -> float:
        """Take a step of a fan-out, and return the seconds to wait before the next."""
        began, fan, span = monotonic(), self.record.checkpoint.fan_out, self.record.span
        # Only while it waits does it need to know how many are left, which takes longer.
        look = fanned_out.count if fan and fan.phase is Phase.WAITING else fanned_out.find_first
        counted = self._database.read(lambda tx: look(tx, span))
        took = monotonic() - began

        def store(tx: Transaction) -> tuple[BatchRecord, float]:
            self._check_lease(tx)
            record = self._load(tx)
            wait = fan_out.advance(tx, record, *counted)
            record.advance(tx, monotonic() - self._timed_until)
            return record, wait

        self._database.yield_to_app()
        self.record, wait = self._database.write(store)
        self._timed_until, self.advanced = monotonic(), True
        return wait and max(wait, COUNT_SPACING * took)

    def fail(self, error: str, reason: str = "") -> None:
        def store(tx: Transaction) -> BatchRecord:
            self._check_lease(tx)
            record = self._load(tx)
            record.fail(tx, error, monotonic() - self._timed_until, reason)
            return record

        self.record = self._database.write(store)
        self._timed_until, self.advanced = monotonic(), True

    def outcome(self, delay: float = 0) -> Outcome:
        if self.record.call:
            return Outcome(Action.REQUEUE, delay, move_to=self.record.queue)
        if self.record.stored.state != "failed":
            return COMMITTED
        progress = Progress.of(self.record.stored)
        cause = headline(progress.error or "")
        text = f"batch {progress.batch_id} {progress.title!r:.80} failed: {cause}"
        return Outcome(Action.COMMITTED, error=text)

    def _try_step(self, function: Function, replay: Replay | None) -> None:
        record, step, stored_at = self.record, None, None
        # An operation may use its transaction without declaring it.
        is_used = isinstance(function, Operation) or function.transactional
        begin = function.transaction_kind(self._backend) if is_used else self._backend.begin

        def store(tx: Transaction) -> None:
            nonlocal stored_at
            self._check_lease(tx)
            now = monotonic()
            record.end_step(tx, step, now - self._timed_until)
            stored_at = now

        with (
            self._catalog.around_calls.held(lambda: stored_at is not None),
            self._claim.begin(self._item_id, begin) as transaction,
        ):
            if record.stored.update_name:
                transaction.allow_schema_changes()
            if isinstance(function, Operation):
                context = Context(
                    self._database, record, self._catalog, transaction, replay, self._claim
                )
                step = context.run_step(function)
            else:
                arguments = function.transaction_arguments(transaction)
                call_user(function.call, BatchOutcome(self._database, record), **arguments)
            try:
                transaction.commit(store)
            except DatabaseError as error:
                rows = step.rows if step and stored_at and not transaction.ended else None
                if not rows or is_transient(self._database, error):
                    raise
                # The commit itself was refused, as when a row breaks a deferred constraint.
                if rows.to_search:
                    raise Replay(rows.to_search, commit_error=error) from None
                if rows.failure:
                    raise SourceError(rows.failure) from error
                raise
        assert stored_at
        self._timed_until, self.advanced = stored_at, True

    def _check_lease(self, tx: Transaction) -> None:
        if not finish.clear_attempts(tx, self._claim.token, self._item_id):
            raise LeaseLost

    def _load(self, tx: Transaction) -> BatchRecord:
        return BatchRecord.load(tx, self._batch_id)
