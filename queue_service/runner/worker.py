"""Executes one item: calls the user's function, and judges what came of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

from queue_service.errors import LeaseLost, PayloadError, UsageError
from queue_service.queues.item import Item
from queue_service.queues.queue import Queue
from queue_service.queues.tracebacks import describe, headline, storable
from queue_service.runner.board import Cause
from queue_service.runner.calls import await_user, call_user
from queue_service.runner.functions import TRANSACTIONAL, Function
from queue_service.runner.outcomes import (
    COMMITTED,
    DONE,
    LAPSED,
    LOST,
    RELEASED,
    Fail,
    Outcome,
    Requeue,
    SuspendQueue,
    Verdict,
)
from queue_service.runner.policy import Policy
from queue_service.runner.report import Report
from queue_service.storage import leases
from queue_service.storage.leases import ATTEMPTS, DATA, ID
from queue_service.storage.lent import LentTransaction
from queue_service.storage.transaction import Row, Transaction

if TYPE_CHECKING:
    from queue_service.runner.claim import Claim

Around = Callable[[Item[Any]], AbstractContextManager[Any]]


class Worker:
    """The user's function for one queue. Hooks and batches run as subclasses of it."""

    #: Whether its items are the user's own, and so count in reports, rates and `items_limit`.
    counted: ClassVar[bool] = True
    is_hook: ClassVar[bool] = False
    #: If set, the only item that it claims.
    only_id: int | None = None

    def __init__(
        self, queue: Queue[Any], function: Function, policy: Policy, around: Sequence[Around] = ()
    ) -> None:
        self.queue = queue
        self.function = function
        self.policy = policy
        self._around = around
        if function.transactional:
            queue.database.dialect.expect_app()

    def execute(self, claim: Claim, row: Row) -> Outcome:
        """Return the outcome, or raise for `judge` to find one."""
        data = self._decode(claim, row)
        if not (self.function.wants or self._around):
            call_user(self.function.call, data)
            return DONE
        with self._arguments(claim, row, data) as arguments:
            return self.call(claim, row, data, **arguments)

    async def execute_async(self, claim: Claim, row: Row) -> Outcome:
        data = self._decode(claim, row)
        with self._arguments(claim, row, data) as arguments:
            return await self.call_async(data, **arguments)

    def call(self, claim: Claim, row: Row, /, *data: Any, **arguments: Any) -> Outcome:
        """Call the function, in a transaction with the item's deletion if it asks for one."""
        if not self.function.transactional:
            call_user(self.function.call, *data, **arguments)
            return DONE

        def fence(tx: Transaction) -> None:
            if not leases.delete(tx, claim.token, [row[ID]]):
                raise LeaseLost

        with self.lend(claim) as lent:
            for name in self.function.wants.intersection(TRANSACTIONAL):
                arguments[name] = getattr(lent, name)
            call_user(self.function.call, *data, **arguments)
            # One that wrote nothing is deleted with the other quick items, which saves a sync.
            return COMMITTED if lent.commit(fence, only_if_written=True) else DONE

    async def call_async(self, /, *data: Any, **arguments: Any) -> Outcome:
        await await_user(self.function.call, *data, **arguments)
        return DONE

    def lease_time(self, row: Row) -> float:
        """For the claim that starts with this row."""
        return self.policy.lease_time

    def lend(self, claim: Claim) -> LentTransaction:
        claim.lent = LentTransaction(
            self.queue.database, self.policy.timeout + 1, claim.token ^ claim.item_id
        )
        if claim.cause:
            raise LeaseLost
        return claim.lent

    def judge(self, claim: Claim, row: Row, error: BaseException) -> Outcome:
        match error:
            case Requeue():
                return Outcome(Verdict.REQUEUE, error.delay)
            case SuspendQueue():
                return Outcome(Verdict.SUSPEND, error.delay)
            case Fail():
                return Outcome(Verdict.FAIL, error=describe(error))
            case LeaseLost():
                return LOST
        if claim.lent and claim.lent.refusal:
            return RELEASED
        return self.blame(row, describe(error))

    def blame(self, row: Row, error: str, *, killer: bool = False) -> Outcome:
        """The outcome of a failed attempt."""
        attempt = row[ATTEMPTS] + 1
        if attempt >= self.policy.max_attempts:
            return Outcome(Verdict.FAIL, error=error)
        try:
            delay = self.policy.delay_after(attempt)
        except BaseException as mistake:
            delay = Policy().delay_after(attempt)
            error = storable(f"The backoff function failed: {headline(describe(mistake))}\n{error}")
        return Outcome(Verdict.RETRY, delay, error, killer)

    def note(self, tx: Transaction, row: Row, outcome: Outcome, length: float, to: Report) -> None:
        """For workers that are not `counted`: called as an outcome is recorded."""

    def interrupted(self, row: Row, cause: Cause) -> Outcome:
        """The outcome of an item that did not get to its end."""
        if cause in (Cause.TIMED_OUT, Cause.BLOCKED):
            text = f"Timed out after {self.policy.timeout:g} s."
            return self.blame(row, text, killer=cause is Cause.BLOCKED)
        return RELEASED if cause is Cause.BYSTANDER else LAPSED

    def _decode(self, claim: Claim, row: Row) -> Any:
        try:
            return claim.decode(row[DATA])
        except PayloadError as error:
            raise Fail(error) from None

    @contextmanager
    def _arguments(self, claim: Claim, row: Row, data: Any) -> Iterator[dict[str, Any]]:
        """Enter the `around_item` hooks, and yield what the function wants beside its data."""
        if not (self._around or "item" in self.function.wants):
            yield {}
            return
        item = claim.lane.source.item(claim, row, data)
        with ExitStack() as stack:
            for around in self._around:
                stack.enter_context(around(item))
            yield {"item": item} if "item" in self.function.wants else {}
            return
        raise UsageError("An around_item hook swallowed the worker's error. Raise it again.")
