"""Takes one claimed item, calls the user's code, and returns the outcome. It stores nothing."""

import asyncio
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from subprocess import CalledProcessError
from time import monotonic, sleep
from typing import Any

from queue_service.backends import greenlets
from queue_service.backends.records import (
    COMMITTED,
    DONE,
    LAPSED,
    LOST,
    RELEASED,
    Action,
    Change,
    ClaimedItem,
    Outcome,
    Suspicion,
)
from queue_service.errors import ItemCancelled, LeaseLost, PayloadError, UsageError
from queue_service.outcomes import Fail, Requeue, SuspendQueue, delay_of
from queue_service.queues.functions import Function
from queue_service.queues.item import Item
from queue_service.queues.results import encode_result
from queue_service.queues.workers import Around, Worker
from queue_service.runner.around import AroundCalls
from queue_service.runner.calls import await_user, call_user
from queue_service.runner.claim import ServedQueue, SlotClaim
from queue_service.runner.dispatcher import LARGEST_CLAIM, Pool, QueueSpec
from queue_service.runner.report import Report
from queue_service.runner.retries import killed_its_process, retry_or_fail
from queue_service.runner.signals import stop_signals
from queue_service.tracebacks import describe, headline

log = logging.getLogger("queue_service")


class Executor(ABC):
    """Serves one queue. Workers, hooks and batches each have a subclass."""

    #: If set, the only item of the queue that it runs.
    item_id: int | None = None

    def __init__(self, queue: ServedQueue, spec: QueueSpec) -> None:
        self.queue, self.spec = queue, spec

    def execute(self, claim: SlotClaim, item: ClaimedItem) -> Outcome:
        try:
            return self._after_crash(item) if item.flags == _DIED else self.call(claim, item)
        except BaseException as error:
            # Under a supervisor, Ctrl-C raises nothing, so the exception is the worker's own.
            on_main_thread = threading.current_thread() is threading.main_thread()
            if type(error) is KeyboardInterrupt and on_main_thread and not claim.table.supervised:
                raise
            return self._outcome_of(error, claim, item)

    async def execute_async(self, claim: SlotClaim, item: ClaimedItem) -> Outcome:
        try:
            if item.flags == _DIED:
                return self._after_crash(item)
            return await self.call_async(claim, item)
        except BaseException as error:
            return self._outcome_of(error, claim, item)

    @abstractmethod
    def call(self, claim: SlotClaim, item: ClaimedItem) -> Outcome:
        """Do the item's work. Whatever this raises is turned into an outcome too."""

    async def call_async(self, claim: SlotClaim, item: ClaimedItem) -> Outcome:
        raise NotImplementedError

    def done(self, result: Any) -> Outcome:
        """The outcome of an item whose function has returned this."""
        return DONE

    @abstractmethod
    def count(self, report: Report, outcome: Outcome, items: Sequence[ClaimedItem]) -> None:
        """Add to the run's report that these items had this outcome."""

    def lease_time(self, payload: bytes) -> float:
        return self.queue.options.lease_time

    def call_function(
        self, function: Function, claim: SlotClaim, item: ClaimedItem, /, *args: Any, **kwargs: Any
    ) -> Outcome:
        """Call it, in one transaction with the item's end if it declares a session."""
        if not function.transactional:
            return self.done(call_user(function.call, *args, **kwargs))
        name, backend, options, _ = self.queue
        with claim.begin(item.id, function.transaction_kind(backend)) as transaction:
            kwargs |= function.transaction_arguments(transaction)
            done = self.done(call_user(function.call, *args, **kwargs))
            results = {item.id: done.result} if done.result else {}
            changes = [
                Change(name, claim.token, [item.id], DONE, keep=options.keep, results=results)
            ]
            if options.keep and (report := claim.last_report(item.id)):
                changes.insert(
                    0, changes[0]._replace(outcome=Outcome(Action.REPORT, progress=report))
                )
            # An item that wrote nothing ends with the other quick items, which saves a commit.
            if not backend.commit(transaction, changes):
                return done
            claim.committed_id = item.id
            return COMMITTED

    def _after_crash(self, item: ClaimedItem) -> Outcome:
        return killed_its_process(self.queue.options, item, "ended or lost its lease")

    def _outcome_of(self, error: BaseException, claim: SlotClaim, item: ClaimedItem) -> Outcome:
        kind: Any = type(error)  # An exception's own attributes, even `__class__`, may raise.
        was_interrupted = issubclass(kind, asyncio.CancelledError) and claim.is_cancelled(item.id)
        if was_interrupted or issubclass(kind, ItemCancelled):
            return RELEASED  # The backend ends a cancelled item, whatever outcome it is given.
        if issubclass(kind, Fail):
            return Outcome(Action.FAIL, None, describe(error), item.attempts + 1)
        if issubclass(kind, Requeue):
            return Outcome(Action.REQUEUE, delay_of(error))
        if issubclass(kind, SuspendQueue):
            claim.halt()
            return Outcome(Action.SUSPEND, delay_of(error))
        if issubclass(kind, LeaseLost):
            claim.halt()
            return LOST
        text = describe(error)
        if kind is CalledProcessError and claim.table.supervised:
            _await_own_signal(claim, error)
        if claim.table.stopping:  # The signal may have killed a program that the item started.
            log.info("%r item %s was put back after:\n%s", self.queue.name, item.id, text)
            return RELEASED
        if claim.health.check(error) and not claim.isolated:
            return LAPSED
        if claim.transaction and claim.transaction.begin_error:
            claim.halt()
            return RELEASED
        return retry_or_fail(self.queue.options, item, text)


def _await_own_signal(claim: SlotClaim, error: Any) -> None:
    """A signal to every process may end an item's program before our own handler has run."""
    if error.returncode in [-number for number in stop_signals()]:
        give_up_at = monotonic() + 1
        while not (claim.table.stopping or claim.table.signalled) and monotonic() < give_up_at:
            sleep(0.01)


_DIED = int(Suspicion.DIED_ALONE)


class WorkerExecutor(Executor):
    def __init__(self, worker: Worker, around: Sequence[Around], around_calls: AroundCalls) -> None:
        name, function, options = worker.queue.name, worker.function, worker.options
        pool = Pool.TASKS if function.is_async else Pool.THREADS
        # A limit counts leases, so such a queue claims only the items that start at once.
        largest = 1 if any(options.limits) or worker.adapter else LARGEST_CLAIM
        super().__init__(
            ServedQueue(name, worker.backend, options, function.is_async),
            QueueSpec(name, pool, options.budget, largest, code=function.identity),
        )
        self._function, self._around, self._around_calls = function, around, around_calls
        self._is_plain = not (function.wants or around or around_calls)
        self._decode, self._results = worker.queue.codec.decode, worker.settings.results
        self._parse, self._call = worker.queue.codec.parse, function.call
        #: A task's data is its keyword arguments.
        self._is_task = function.data_parameter is None

    def call(self, claim: SlotClaim, item: ClaimedItem) -> Outcome:
        try:
            data = self._parse(item.payload)
        except Exception:  # This slower way explains the error, and serves a subclass's items.
            data = self._data(item)
        if self._is_plain:
            result = call_user(self._call, **data) if self._is_task else call_user(self._call, data)
            return DONE if result is None else self.done(result)
        with self._around_item(claim, item, data) as supplied:
            args, kwargs = ((), data | supplied) if self._is_task else ((data,), supplied)
            return self.call_function(self._function, claim, item, *args, **kwargs)

    async def call_async(self, claim: SlotClaim, item: ClaimedItem) -> Outcome:
        if self._function.transactional:
            return await greenlets.run_sync(self.call, claim, item)
        data = self._data(item)
        with self._around_item(claim, item, data) as supplied:
            args, kwargs = ((), data | supplied) if self._is_task else ((data,), supplied)
            return self.done(await await_user(self._function.call, *args, **kwargs))

    def done(self, result: Any) -> Outcome:
        if result is None or not self.queue.options.keep:
            return DONE
        return Outcome(Action.DONE, result=encode_result(self._results, result))

    def count(self, report: Report, outcome: Outcome, items: Sequence[ClaimedItem]) -> None:
        if outcome.action in (Action.DONE, Action.COMMITTED):
            report.add(Report(processed=len(items)))
        elif outcome.action is Action.RETRY:
            report.add(Report(retried=1))
        elif outcome.action is Action.FAIL:
            problem = f"{self.queue.name!r} item {items[0].id} failed: {headline(outcome.error)}"
            report.add(Report(failed=1, problems=[problem]))

    def _data(self, item: ClaimedItem) -> Any:
        try:
            return self._decode(item.payload) if item.original is None else item.original.data
        except PayloadError as error:
            raise Fail(error) from None

    @contextmanager
    def _around_item(
        self, claim: SlotClaim, item: ClaimedItem, data: Any
    ) -> Iterator[dict[str, Any]]:
        """Enter the app's context managers, and yield `item` if the worker wants it."""
        wants_item = "item" in self._function.wants
        if not (self._around or self._around_calls or wants_item):
            yield {}
            return
        public = item.original or Item.of(
            item, data, self.queue.name, claim.token, claim.expire, claim
        )
        with self._around_calls.held(lambda: claim.committed_id == item.id), ExitStack() as stack:
            for around in self._around:
                stack.enter_context(around(public))
            yield {"item": public} if wants_item else {}
            return
        raise UsageError("An around_item hook swallowed the worker's error. Raise it again.")
