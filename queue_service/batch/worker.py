"""Runs the steps of a batch as the work of its item, under the usual lease and drain loop."""

from collections.abc import Callable, Sequence
from math import inf
from time import monotonic

from queue_service.backends.records import RELEASED, Action, ClaimedItem, Outcome
from queue_service.backends.sql import batches
from queue_service.backends.sql.backend import SQLBackend
from queue_service.batch.catalog import Catalog, Operation
from queue_service.batch.course import Course, Ticket
from queue_service.batch.faults import is_passing
from queue_service.batch.progress import Progress
from queue_service.batch.turn import Turn
from queue_service.errors import SetupError
from queue_service.outcomes import Requeue, SuspendQueue
from queue_service.queues.functions import Function
from queue_service.queues.payloads import Codec
from queue_service.queues.workers import WorkerKeywords, WorkerOptions
from queue_service.runner.claim import Claim, ServedQueue
from queue_service.runner.dispatcher import QueueSpec
from queue_service.runner.executor import Executor
from queue_service.runner.loop import Runner
from queue_service.runner.options import RunOptions
from queue_service.runner.report import Report
from queue_service.tracebacks import headline, storable

Watcher = Callable[[Progress], None]

#: Deadlocks, lost connections, kills and timeouts in a row after which a step fails its batch.
MAX_ATTEMPTS = 10
#: The claim that follows those attempts fails the batch, so the item itself needs a few more.
_OPTIONS: WorkerKeywords = {"max_attempts": 2 * MAX_ATTEMPTS, "backoff": 0}
#: An update is watched by whoever started it, and one statement of it may rightly take hours.
_UPDATE_TIMEOUT = 7 * 86400.0
#: Seconds that an operation waits at least when it asks to.
_SHORTEST_WAIT = 0.1
_TICKETS = Codec(Ticket)


class BatchWorker(Executor):
    #: Seconds of steps after which other queues get their turn.
    _turn_length = 0.5

    def __init__(
        self, queue: str, backend: SQLBackend, catalog: Catalog, keywords: WorkerKeywords = _OPTIONS
    ) -> None:
        super().__init__(
            ServedQueue(queue, backend, WorkerOptions(**keywords), is_async=False),
            QueueSpec(queue, budget=inf if self.item_id else None, largest_claim=1, counted=False),
        )
        self._backend, self._database, self._catalog = backend, backend.database, catalog

    def lease_time(self, payload: bytes) -> float:
        return float(_TICKETS.decode(payload)[1])

    def call(self, claim: Claim, item: ClaimedItem) -> Outcome:
        batch_id, _ = _TICKETS.decode(item.payload)
        turn = Turn(self._backend, claim, item.id, batch_id)
        if item.attempts >= MAX_ATTEMPTS:
            last = self._database.read(lambda tx: batches.last_attempt_error(tx, item.id))
            turn.fail(storable(f"{last}\nThe step was tried {item.attempts} times."))
        try:
            while function := self.function_for(turn.course):
                turn.step(function, self._catalog)
                if self._should_yield(claim, turn):
                    break
        except (Requeue, SuspendQueue) as wish:
            return turn.outcome(max(wish.delay or 0, _SHORTEST_WAIT))
        except Exception as error:
            if not (turn.advanced and is_passing(self._database, error)):
                raise
            return RELEASED  # not blamed: the row's attempts are out of date
        return turn.outcome()

    def function_for(self, course: Course) -> Operation | Function | None:
        """What the batch needs next, unless it has ended or this app does not have it."""
        if course.call is None:
            return None
        if not course.at_operation:
            return self._catalog.callbacks.get(course.call.name)
        is_update = course.call.name == course.batch.update_name
        known = self._catalog.updates if is_update else self._catalog.operations
        return known.get(course.call.name)

    def count(self, report: Report, outcome: Outcome, items: Sequence[ClaimedItem]) -> None:
        if outcome.error and outcome.action in (Action.COMMITTED, Action.FAIL):
            report.add(Report(failed=1, problems=[headline(outcome.error)]))

    def _should_yield(self, claim: Claim, turn: Turn) -> bool:
        return claim.should_yield or monotonic() - turn.began >= self._turn_length


class Driver(BatchWorker):
    """Runs one batch in the calling thread, for one step at least."""

    _turn_length = 30.0  # nothing else waits, but a timeout counts from the claim

    def __init__(
        self, course: Course, backend: SQLBackend, catalog: Catalog, watch: Watcher | None
    ) -> None:
        self.item_id = course.batch.item_id
        longer: WorkerKeywords = {"timeout": _UPDATE_TIMEOUT} if course.batch.update_name else {}
        super().__init__(course.queue, backend, catalog, _OPTIONS | longer)
        self._watch = watch
        self._watch_error: Exception | None = None
        self._deadline, self._stuck = inf, False
        self._runner = Runner([self], RunOptions())

    def run(self, deadline: float) -> None:
        """Return at the deadline, or when the batch has ended or cannot be claimed."""
        self._deadline = deadline
        self._runner.run()
        if self._watch_error:
            raise self._watch_error

    def call(self, claim: Claim, item: ClaimedItem) -> Outcome:
        try:
            return super().call(claim, item)
        finally:
            if monotonic() >= self._deadline or self._stuck:
                self._runner.stop()

    def function_for(self, course: Course) -> Operation | Function | None:
        function = super().function_for(course)
        self._stuck = function is None
        return function

    def _should_yield(self, claim: Claim, turn: Turn) -> bool:
        try:
            if self._watch:
                self._watch(Progress.of(turn.course.batch))
        except Exception as error:  # such as a closed pipe, which is no fault of the batch
            self._watch_error, self._deadline = error, -inf
        return monotonic() >= self._deadline or super()._should_yield(claim, turn)


def unknown_function(course: Course) -> SetupError:
    assert course.call
    return SetupError(
        f"Batch {course.batch.id} needs {course.call.name!r} next, which this app does not"
        " register. Run it with the release that started it."
    )
