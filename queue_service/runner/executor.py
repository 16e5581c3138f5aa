"""Takes one claimed item, calls the user's code, and returns the outcome. It stores nothing."""

import asyncio
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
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
    FannedOut,
    Outcome,
    Suspicion,
)
from queue_service.errors import ItemCancelled, LeaseLost, PayloadError
from queue_service.outcomes import Fail, Requeue, SuspendQueue, delay_of
from queue_service.queues.functions import Function
from queue_service.queues.item import Item
from queue_service.queues.results import encode_result
from queue_service.queues.workers import Around, Worker
from queue_service.runner.around import AroundCalls
from queue_service.runner.calls import await_user, call_user
from queue_service.runner.claim_sizes import LARGEST_CLAIM
from queue_service.runner.dispatcher import Pool, QueueSpec
from queue_service.runner.report import Report
from queue_service.runner.retries import killed_its_process, retry_or_fail
from queue_service.runner.signals import stop_signals
from queue_service.runner.slot_claim import PendingWrites, ServedQueue, SlotClaim
from queue_service.tracebacks import describe, headline

log = logging.getLogger("queue_service")


class Executor(ABC):
    """Serves one queue. Workers, hooks and batches each have a subclass."""

    #: If set, the only item of the queue that it runs.
    item_id: int | None = None
    #: If set, it runs only the items that this batch has fanned out.
    batch: FannedOut | None = None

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
            return self.outcome_of(error, claim, item)

    async def execute_async(self, claim: SlotClaim, item: ClaimedItem) -> Outcome:
        try:
            if item.flags == _DIED:
                return self._after_crash(item)
            return await self.call_async(claim, item)
        except BaseException as error:
            return self.outcome_of(error, claim, item)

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

    def calls_for(self, items: list[ClaimedItem]) -> list[ClaimedItem]:
        """What a slot is given for these items. It makes one call for each."""
        return items

    def expand_chunks(self, pending: PendingWrites) -> PendingWrites:
        """Turn what became of those calls into what becomes of the items."""
        return pending

    def outcomes_of(self, claim: SlotClaim) -> list[Outcome]:
        """What the dispatcher should know of a claim that has finished."""
        return claim.outcomes

    def lease_time(self) -> float | Callable[[bytes], float]:
        return self.queue.options.lease_time

    def call_function(
        self, function: Function, claim: SlotClaim, item: ClaimedItem, /, *args: Any, **kwargs: Any
    ) -> Outcome:
        """Call it, in one transaction with the item's end if it declares a session."""
        if not function.transactional:
            return self.done(call_user(function.call, *args, **kwargs))
        backend = self.queue.backend
        with claim.begin(item.id, function.transaction_kind(backend)) as transaction:
            kwargs |= function.transaction_arguments(transaction)
            done = self.done(call_user(function.call, *args, **kwargs))
            # An item that wrote nothing ends with the other quick items, which saves a commit.
            if not backend.commit(transaction, self.changes_at_commit(claim, item, done)):
                return done
            claim.committed_id = item.id
            return COMMITTED

    def changes_at_commit(self, claim: SlotClaim, item: ClaimedItem, done: Outcome) -> list[Change]:
        """What is stored together with the writes of a function that has returned."""
        name, _, options, _ = self.queue
        keep, ordered = options.keep, options.limits.ordered
        results = {item.id: done.result} if done.result else {}
        end = Change(
            name, claim.token, [item.id], DONE, keep=keep, results=results, ordered=ordered
        )
        if keep and (report := claim.last_report(item.id)):
            return [end._replace(outcome=Outcome(Action.REPORT, progress=report)), end]
        return [end]

    def _after_crash(self, item: ClaimedItem) -> Outcome:
        return killed_its_process(self.queue.options, item, "ended or lost its lease")

    def outcome_of(self, error: BaseException, claim: SlotClaim, item: ClaimedItem) -> Outcome:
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
#: A worker's positional and keyword arguments, and the items that `around_item` hooks get.
Arguments = tuple[tuple[Any, ...], dict[str, Any], list[Item[Any]]]


class WorkerExecutor(Executor):
    def __init__(self, worker: Worker, around: Sequence[Around], around_calls: AroundCalls) -> None:
        name, function, options = worker.queue.name, worker.function, worker.options
        pool = Pool.ASYNC if function.is_async else Pool.THREADS
        # A limit counts leases, so such a queue claims only the items that start at once.
        is_limited = options.limits.concurrency or options.limits.rate
        largest = 1 if is_limited or worker.adapter else LARGEST_CLAIM
        is_free = not (is_limited or options.limits.per_group or function.is_async)
        spec = QueueSpec(
            *(name, pool, options.budget, largest),
            code=function.identity,
            chunk_size=options.chunk_size,
            limits_groups=bool(options.limits.per_group),
            shares_slots=is_free and largest > 1 and not options.chunk_size,
            claims_ahead=is_free and worker.backend.has_parallel_writers,
        )
        super().__init__(ServedQueue(name, worker.backend, options, function.is_async), spec)
        self._function, self._around, self._around_calls = function, around, around_calls
        has_extras = function.wants or function.transactional or options.chunk_size
        self._is_plain = not (has_extras or around or around_calls)
        self._decode, self._results = worker.queue.codec.decode, worker.settings.results
        self._parse, self._call = worker.queue.codec.parse, function.call
        #: A task's data is its keyword arguments.
        self._is_task = function.data_parameter is None

    def call(self, claim: SlotClaim, item: ClaimedItem) -> Outcome:
        if not self._is_plain:
            args, kwargs, items = self.arguments(claim, item)
            with self._held(claim, item, items):
                return self.call_function(self._function, claim, item, *args, **kwargs)
        try:
            data = self._parse(item.payload)
        except Exception:  # This slower way explains the error, and serves a subclass's items.
            data = self._data(item)
        result = call_user(self._call, **data) if self._is_task else call_user(self._call, data)
        return DONE if result is None else self.done(result)

    async def call_async(self, claim: SlotClaim, item: ClaimedItem) -> Outcome:
        if self._function.transactional:
            return await greenlets.run_sync(self.call, claim, item)
        args, kwargs, items = self.arguments(claim, item)
        with self._held(claim, item, items):
            return self.done(await await_user(self._function.call, *args, **kwargs))

    def done(self, result: Any) -> Outcome:
        if result is None or not self.queue.options.keep:
            return DONE
        return Outcome(Action.DONE, result=encode_result(self._results, result))

    def count(self, report: Report, outcome: Outcome, items: Sequence[ClaimedItem]) -> None:
        if outcome.succeeded:
            report.add(Report(processed=len(items)))
        elif outcome.action is Action.RETRY:
            report.add(Report(retried=len(items)))
        elif outcome.action is Action.FAIL:
            name, cause = self.queue.name, headline(outcome.error)
            problems = [f"{name!r} item {item.id} failed: {cause}" for item in items]
            report.add(Report(failed=len(items), problems=problems))

    def _data(self, item: ClaimedItem) -> Any:
        try:
            return self._decode(item.payload) if item.original is None else item.original.data
        except PayloadError as error:
            raise Fail(error) from None

    def arguments(self, claim: SlotClaim, item: ClaimedItem) -> Arguments:
        data, wants_item = self._data(item), "item" in self._function.wants
        args, kwargs = ((), data) if self._is_task else ((data,), {})
        if not (self._around or wants_item):
            return args, kwargs, []
        public = item.original or Item.of(
            item, data, self.queue.name, claim.token, claim.expire, claim
        )
        return args, kwargs | {"item": public} if wants_item else kwargs, [public]

    def _held(
        self, claim: SlotClaim, call: ClaimedItem, items: list[Item[Any]]
    ) -> AbstractContextManager[None]:
        inner = [partial(around, item) for item in items for around in self._around]
        return self._around_calls.held(lambda: claim.committed_id == call.id, inner)
