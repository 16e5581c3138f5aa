"""The items that one slot runs in turn, while the loop looks after their leases.

Three threads share a claim without a lock. The slot takes items from the front of a deque and
appends outcomes to a list. The loop takes items back from the other end, and reads that list. The
watchdog only sets the cause of an interruption.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from time import monotonic
from typing import NamedTuple, TypeVar

from queue_service.backends.base import Backend, Feature, WorkerTransaction
from queue_service.backends.records import (
    NOT_STARTED,
    Action,
    ClaimedItem,
    ClaimResult,
    Outcome,
    Progress,
    attempt_label,
)
from queue_service.errors import LeaseLost
from queue_service.queues.item import CHECK_INTERVAL
from queue_service.queues.workers import WorkerOptions
from queue_service.runner.claim_sizes import CLAIM_TIME, LONGEST_CLAIM_TIME
from queue_service.runner.process_health import ProcessHealth
from queue_service.runner.retries import interrupted
from queue_service.runner.slot_table import Cause, SlotStatus, SlotTable, queue_hash
from queue_service.tracebacks import storable

W = TypeVar("W", bound=WorkerTransaction)

#: After this many seconds, what a claim has finished is recorded, and the rest is given back.
_SLOW = 0.25
#: An async item is cancelled at its timeout. This many seconds later, we stop waiting for it.
CANCEL_TIME = 1.0
#: A change to an item that another transaction has locked is tried again after this many seconds.
RETRY_LOCKED = 0.1


class ServedQueue(NamedTuple):
    """A queue that a runner serves, with the options of its worker."""

    name: str
    backend: Backend
    options: WorkerOptions
    is_async: bool


@dataclass
class PendingWrites:
    """What the backend has not yet been told about one claim."""

    queue: ServedQueue
    token: int
    #: The items that have ended, and the outcome of each.
    items: list[ClaimedItem]
    outcomes: list[Outcome]
    #: The items that never started, and are given back.
    unstarted: list[ClaimedItem]
    duration: float
    #: What is still running, and the seconds for which its lease is to be renewed.
    running: list[ClaimedItem] = field(default_factory=list)
    lease_time: float = 0
    is_final: bool = True
    #: The latest reports of any of these items, by id.
    reports: dict[int, Progress] = field(default_factory=dict)


#: The claims that are running in this process, under any runner.
_running: set["SlotClaim"] = set()


def running_here(queue: ServedQueue) -> list["SlotClaim"]:
    return [
        claim
        for claim in _running.copy()
        if claim.queue.name == queue.name and claim.queue.backend is queue.backend
    ]


class SlotClaim:
    def __init__(
        self,
        queue: ServedQueue,
        result: ClaimResult,
        items: list[ClaimedItem],
        budget_end: float,
        table: SlotTable,
        health: ProcessHealth,
    ) -> None:
        self.queue, self.table, self.health = queue, table, health
        self.token, self.expire, self.isolated = result.token, result.expire, result.isolated
        self.outcomes: list[Outcome] = []
        self.transaction: WorkerTransaction | None = None
        #: The latest item whose end was committed in its own transaction.
        self.committed_id = 0
        self.finished = False
        #: The seconds that the slot worked on it, once that has stopped.
        self.duration = 0.0
        #: Why the running item was interrupted. That decides its outcome, whatever it then does.
        self.cause: Cause | None = None
        #: Whether the running item goes on although its lease has ended.
        self.is_unleased = False
        self.first, self._items, self._unstarted = items[0], items, deque(items)
        self._task: asyncio.Task[None] | None = None
        self._halted = self._abandoned = False
        self._reports: dict[int, Progress] = {}
        self._has_new_report, self._report_at = False, monotonic() + _SLOW
        self._unwanted: set[int] = set()
        self._began, self.waited = monotonic(), 0.0
        #: The seconds of its work that do not count towards `CLAIM_TIME`.
        self._uncounted = 0.0
        self._budget_end = budget_end
        self._start_by = min(budget_end, result.asked_at + result.lease_time / 2)
        # Items before `_recorded` are recorded, and those from `_returned_from` are given back.
        self._recorded, self._started_count, self._returned_from = 0, len(items), len(items)
        timeout = queue.options.timeout + 1.5 * CANCEL_TIME * queue.is_async
        self._index, self._status = table.add(
            SlotStatus(
                token=result.token,
                queue_hash=queue_hash(queue.name),
                timeout=timeout,
                lease_time=result.lease_time,
                isolated=result.isolated,
            )
        )
        self._note_renewal(result.asked_at)
        self._write_at: float = min(self._write_at, self._began + min(_SLOW, timeout))
        _running.add(self)

    # Called by the slot

    def start_each(self, seconds: float = CLAIM_TIME) -> Iterator[ClaimedItem]:
        """Yield items until they have run for so long. The slot adds the outcome of each."""
        items = self._start_each(seconds)
        return self._keeping_order(items) if self.queue.options.limits.ordered else items

    def _keeping_order(self, items: Iterator[ClaimedItem]) -> Iterator[ClaimedItem]:
        """After an item that did not succeed, the rest of its group are given back."""
        stopped = None
        for item in items:
            if stopped and item.group == stopped:
                self.outcomes.append(NOT_STARTED)
                continue
            yield item
            if not self.outcomes[-1].succeeded:
                stopped = item.group

    def _start_each(self, seconds: float) -> Iterator[ClaimedItem]:
        status, table, take = self._status, self.table, self._unstarted.popleft
        now = self._began = monotonic()
        end, latest = min(self._start_by, now + seconds), now + LONGEST_CLAIM_TIME
        with suppress(IndexError):
            while now < end and not (self._halted or table.closed):
                item = take()
                status.started = now
                status.item_id = item.id
                yield item
                if self.cause:  # The supervisor may kill us now, and must know which item it was.
                    return
                status.item_id = 0
                now = monotonic()
                if self.transaction:
                    # A wait for SQLite's lock is no work, and a kill repeats no committed item.
                    waited, self.transaction = self.transaction.waited, None
                    self.waited += waited
                    uncounted = now - status.started if self.committed_id == item.id else waited
                    self._uncounted += uncounted
                    end = min(end + uncounted, self._start_by, latest + self.waited)

    def begin(self, item_id: int, begin: Callable[[float, int], W]) -> W:
        """Give the running item a transaction, which is cut if it times out or loses its lease."""
        # The server's own timeout is a second longer, because it serves only if we are killed.
        timeout, own = self.queue.options.timeout + 1, attempt_label(self.token, item_id)
        self.transaction = transaction = begin(timeout, own)
        if self.queue.is_async:
            # The next item starts while a cancelled one's session is being ended by its label.
            self._status.label = own
        else:
            self._status.label = shared = attempt_label(self.token, self.first.id)
            transaction.share_session(shared, is_followed=bool(self._unstarted))
        if self.cause:
            raise LeaseLost
        return transaction

    def use_task(self, task: asyncio.Task[None]) -> None:
        self._task = task

    def report(self, item_id: int, progress: Progress) -> None:
        if not self._reports:
            self.queue.backend.require(Feature.REPORT, self.queue.name)
        self._reports[item_id], self._has_new_report = progress, True

    def withdraw_report(self, item_id: int) -> None:
        """It was only for while the item ran. If it is not stored yet, that saves a statement."""
        self._reports.pop(item_id, None)

    def last_report(self, item_id: int) -> Progress | None:
        report = self._reports.get(item_id)
        return report and (report[0], storable(report[1]))

    def reports(self) -> dict[int, Progress]:
        return {n: report for n in list(self._reports) if (report := self.last_report(n))}

    def is_cancelled(self, item_id: int) -> bool:
        return item_id in self._unwanted

    def mark_not_at_fault(self) -> None:
        """The interrupted item was only waiting for something that other items held."""
        self.cause = Cause.NOT_AT_FAULT

    def halt(self) -> None:
        """Start no more of the items."""
        self._halted = True

    @property
    def should_yield(self) -> bool:
        """For work that runs in steps, whether the run wants its slot back."""
        return self.table.closed or monotonic() >= self._budget_end

    def stop_clock(self) -> float:
        """No more of its items will run. Return the seconds that count towards `CLAIM_TIME`."""
        elapsed = monotonic() - self._began
        self.duration = elapsed - self.waited
        return elapsed - self._uncounted

    def finish(self) -> None:
        _running.discard(self)
        self.finished = True

    # Called by the watchdog

    @property
    def item_id(self) -> int:
        """The id of the running item, or 0."""
        return 0 if self.finished else self._status.item_id

    @property
    def holds_event_loop(self) -> bool:
        task = self._task
        return task is not None and asyncio.current_task(task.get_loop()) is task

    def running_for(self) -> float:
        started: float = self._status.started
        return monotonic() - started if self.item_id else -inf

    def overdue_by(self) -> float:
        return self.running_for() - self.queue.options.timeout

    def postpone_timeout(self, length: float) -> None:
        self._status.started = min(self._status.started + length, monotonic())

    def interrupt(self, cause: Cause) -> None:
        """Cancel the running item's task, or stop its query."""
        if not self.cause:
            self._halted, self.cause = True, cause
            if task := self._task:
                task.get_loop().call_soon_threadsafe(task.cancel)
            self.abort_transaction()

    def abandon(self, cause: Cause) -> None:
        """Stop waiting for the running item. Only a supervisor can really end it."""
        if not (self._abandoned or self.finished):
            self.interrupt(cause)
            self._abandoned = True
            if self.table.supervised:
                self.table.close(draining=True)
                self._status.cause = self.cause

    # Called by the loop

    @property
    def write_at(self) -> float:
        """When the backend must next hear about this claim, unless it finishes before then."""
        gives_up_lease = self._abandoned and not (self.table.supervised or self.is_unleased)
        report_at = self._report_at if self._has_new_report and not self.is_unleased else inf
        return 0 if gives_up_lease else min(self._write_at, report_at)

    @property
    def running_ids(self) -> list[int]:
        """The id of the running item, or those of the running chunk."""
        item_id = self.item_id
        return self.first.ids if item_id == self.first.id else [item_id] * bool(item_id)

    def note_unwanted(self, item_id: int, *, cancelled: bool) -> None:
        """A running item was cancelled, or is no longer ours. A chunk stops only if all were."""
        if item_id not in self._unwanted:
            self._unwanted.add(item_id)
            running = self.running_ids
            if cancelled and self._task and running and self._unwanted.issuperset(running):
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    def pending_writes(self, *, is_final: bool) -> PendingWrites:
        """Take back what has not started, and say what to write. It can be asked again."""
        with suppress(IndexError):
            while self._unstarted.pop():
                self._started_count -= 1
        self._has_new_report, self._report_at = False, monotonic() + CHECK_INTERVAL
        ended, cause, options = len(self.outcomes), self.cause, self.queue.options
        if is_final:
            self._started_count = max(ended, self._recorded)
        elif cause and ended == self._started_count:
            ended = max(ended - 1, self._recorded)  # Its outcome is replaced in the final writes.
        pending = PendingWrites(
            self.queue,
            self.token,
            self._items[self._recorded : ended],
            self.outcomes[self._recorded : ended],
            self._items[self._started_count : self._returned_from],
            monotonic() - self._began,
            is_final=is_final,
            reports=self.reports() if self._reports else {},
        )
        if is_final:
            if cause and pending.items and pending.outcomes[-1].action is not Action.COMMITTED:
                pending.outcomes[-1] = interrupted(options, pending.items[-1], cause)
        elif self._recorded <= ended < self._started_count:
            item = self._items[ended]
            if cause and self._abandoned and not self.table.supervised:
                pending.items.append(item)
                pending.outcomes.append(interrupted(options, item, cause))
                self.is_unleased = True
            else:
                pending.running, pending.lease_time = [item], self._status.lease_time
        return pending

    def written(self, pending: PendingWrites, *, renewed_at: float | None, is_locked: bool) -> None:
        """The backend has stored these writes. `renewed_at` is None if no lease was renewed.

        `is_locked` says that another transaction has kept us from the running item for now.
        """
        self._recorded += len(pending.items)
        self._returned_from -= len(pending.unstarted)
        if pending.is_final:
            self.table.remove(self._index)
        elif is_locked:
            self._write_at, self._has_new_report = monotonic() + RETRY_LOCKED, bool(self._reports)
        elif renewed_at is not None:
            self._note_renewal(renewed_at)
        else:
            self._write_at = self._status.renew_by = inf
            self.is_unleased = True
            self.abort_transaction()

    def abort_transaction(self) -> None:
        """The worker's transaction can no longer commit, so free its locks."""
        if transaction := self.transaction:
            threading.Thread(target=transaction.abort, daemon=True).start()

    def _note_renewal(self, asked_at: float) -> None:
        lease_time = self._status.lease_time
        self._write_at = asked_at + lease_time / 4
        self._status.renew_by = asked_at + lease_time * 0.4
        self.lapses_at: float = asked_at + lease_time
