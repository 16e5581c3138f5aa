"""The items that one slot runs in turn, while the drain loop looks after their leases.

The two threads share it without a lock. The slot takes rows from the front of a deque and appends
outcomes to a list; the loop takes rows back from the other end, and reads the list.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from queue_service.runner.board import CAUSE, ITEM_ID, RENEW_BY, STARTED, Beacon, Cause
from queue_service.runner.outcomes import LAPSED, RELEASED, Fail, Outcome, Verdict
from queue_service.storage.leases import ID
from queue_service.storage.lent import LentTransaction
from queue_service.storage.transaction import Row

if TYPE_CHECKING:
    from queue_service.runner.lane import Lane
    from queue_service.runner.shift import Shift
    from queue_service.runner.source import Haul

#: Seconds of work after which a slot starts nothing more until its results are recorded.
SLICE = 0.02
#: Seconds after which a claim is slow: what it finished is recorded, and the rest is given back.
_SLOW = 0.25
#: An async item is cancelled at its timeout. This much later, we give up on it.
CANCEL_TIME = 1.0

log = logging.getLogger("queue_service")

#: The claims that any runner in this process is running.
_RUNNING: set[Claim] = set()


def running_here(lane: Lane) -> list[Claim]:
    """The claims on the lane's queue that are running in this process."""
    return [c for c in _RUNNING.copy() if c.lane.name == lane.name and c.lane.home is lane.home]


@dataclass
class Settlement:
    """What is to be written for one claim."""

    token: int
    rows: list[Row] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    #: Items that never started.
    returned: list[int] = field(default_factory=list)
    #: The item whose lease is to be renewed, and then whether that worked.
    running: int | None = None
    lease_time: float = 0
    renewed: bool = False
    #: For how long the claim had been running.
    length: float = 0
    final: bool = True


class Claim:
    def __init__(
        self, lane: Lane, haul: Haul, rows: list[Row], shift: Shift, deadline: float
    ) -> None:
        self.lane = lane
        self.token, self.until, self.alone = haul.token, haul.until, haul.alone
        self.decode = lane.source.decode
        self.rows = rows
        self.outcomes: list[Outcome] = []
        self.lent: LentTransaction | None = None
        #: No item starts after this.
        self.deadline = min(deadline, haul.asked_at + haul.lease_time / 2)
        self.budget_end = deadline
        #: The slot says when it has `finished`; the loop, when it has taken note of that.
        self.finished = self.closed = False
        self.length = self._waited = 0.0
        self._pending = deque(rows)
        self._kept = len(rows)  # less those that were taken back
        self._halted = False
        self._recorded = 0
        self._returned = 0
        self._board = board = shift.board
        self._supervised = shift.supervised
        self._began = monotonic()
        self._shift = shift
        self.is_async = lane.worker.function.is_async
        self._task: asyncio.Task[None] | None = None
        #: Set once the running item is interrupted. It decides the outcome, whatever the item does.
        self.cause: Cause | None = None
        #: Whether we no longer wait for the running item, and whether its lease has ended.
        self._abandoned = self.is_unleased = False
        self._stalls: list[float] = []
        timeout = lane.policy.timeout + 1.5 * CANCEL_TIME * self.is_async
        self._lease_time = lease_time = haul.lease_time
        self._place = board.put_up(
            Beacon(0, 0, inf, 0, self.token, lane.fingerprint, self.alone, timeout, lease_time)
        )
        #: When the loop must next see to this claim, and when its lease would lapse.
        self.tend_at = self.lapses_at = inf
        self._note_renewal(haul.asked_at)
        self.tend_at = min(self.tend_at, self._began + min(_SLOW, timeout))
        _RUNNING.add(self)

    # In the slot

    def run(self) -> None:
        worker, record = self.lane.worker, self.outcomes.append
        execute = worker.execute
        try:
            for row in self._start_each():
                try:
                    record(copy_context().run(execute, self, row))
                except BaseException as error:
                    if isinstance(error, KeyboardInterrupt) and self._hears_ctrl_c():
                        raise
                    self._judge(row, error)
        finally:
            self._finish()

    def run_async(self, on_finish: Callable[[], None]) -> None:
        """Run each item as a task of its own, so that it shares no state with the one before."""
        rows = self._start_each()

        async def attempt(row: Row) -> None:
            try:
                self.outcomes.append(await self.lane.worker.execute_async(self, row))
            except BaseException as error:
                self._judge(row, error)

        def start_next(last: asyncio.Task[None] | None, started: int) -> None:
            if len(self.outcomes) < started:  # another task cancelled it before it began
                self.outcomes.append(RELEASED)
            if row := next(rows, None):
                self._task = asyncio.create_task(attempt(row))
                self._task.add_done_callback(lambda task: start_next(task, started + 1))
            else:
                self._finish()
                on_finish()

        start_next(None, 0)

    def skip(self, outcome: Outcome) -> None:
        """Give the claim's one item an outcome without running it."""
        self.outcomes.append(outcome)
        self._pending.popleft()
        self._finish()

    @property
    def should_yield(self) -> bool:
        """For work that runs in steps: whether the run wants its slot back."""
        return self._board.stopping or monotonic() >= self.budget_end

    def _start_each(self) -> Iterator[Row]:
        integers, floats, take = self._board.integers, self._board.floats, self._pending.popleft
        item_id, started = self._place + ITEM_ID, self._place + STARTED
        now = self._began = monotonic()
        end = min(self.deadline, now + SLICE)
        with suppress(IndexError):
            while now < end and not (integers[0] or self._halted):
                row = take()
                floats[started] = now
                integers[item_id] = row[ID]
                yield row
                integers[item_id] = 0
                now = monotonic()
                if self.lent:  # waiting for SQLite's lock is not work, and would shrink the claims
                    self._waited += self.lent.waited
                    end, self.lent = min(self.deadline, end + self.lent.waited), None

    def _hears_ctrl_c(self) -> bool:
        """Under a supervisor, signals only ask to stop: an interrupt is then the worker's own."""
        return not self._supervised and threading.current_thread() is threading.main_thread()

    def _judge(self, row: Row, error: BaseException) -> None:
        outcome = self.lane.worker.judge(self, row, error)
        failed = outcome.verdict in (Verdict.RETRY, Verdict.FAIL) and not isinstance(error, Fail)
        if failed and self._board.signalled:  # the signal may have killed a program of its own
            log.info("%r item %s was put back after:\n%s", self.lane.name, row[ID], outcome.error)
            outcome = RELEASED
        elif failed and not self._shift.check_health(error) and not self.alone:
            outcome = LAPSED
        self.outcomes.append(outcome)
        if outcome.verdict in (Verdict.SUSPEND, Verdict.RELEASE, Verdict.LOST):
            self._halted = True

    def finish(self) -> None:
        _RUNNING.discard(self)
        self.finished = True

    def _finish(self) -> None:
        self.length = monotonic() - self._began - self._waited
        self.finish()

    # In the watchdog

    @property
    def item_id(self) -> int:
        """That of the running item, or 0."""
        return 0 if self.finished else self._board.integers[self._place + ITEM_ID]

    @property
    def holds_event_loop(self) -> bool:
        task = self._task
        return task is not None and asyncio.current_task(task.get_loop()) is task

    def overdue_by(self) -> float:
        if not self.item_id:
            return -inf
        started: float = self._board.floats[self._place + STARTED]
        return monotonic() - started - self.lane.policy.timeout

    def excuse(self, stall: float) -> None:
        """Do not count these seconds towards the timeout, unless that happens again and again."""
        if self.cause or not self.item_id:
            return
        self._stalls.append(stall)
        if self.is_async and sum(self._stalls) - max(self._stalls) > self.lane.policy.timeout:
            self.interrupt(Cause.SUSPECT)
        self.postpone(stall)

    def postpone(self, length: float) -> None:
        floats, started = self._board.floats, self._place + STARTED
        floats[started] = min(floats[started] + length, monotonic())

    def interrupt(self, cause: Cause) -> None:
        """Cancel the running item's task, or stop its query."""
        if not self.cause:
            self._halted, self.cause = True, cause
            if task := self._task:
                task.get_loop().call_soon_threadsafe(task.cancel)
            self.cut()

    def abandon(self, cause: Cause) -> None:
        """Stop waiting for the running item. Only a supervisor can really end it."""
        if self._abandoned or self.finished:
            return
        self.interrupt(cause)
        self._abandoned = True
        if self._supervised:
            self._board.retire()
            self._board.integers[self._place + CAUSE] = self.cause or cause
        else:
            self.tend_at = 0

    # In the drain loop

    def is_due(self, now: float) -> bool:
        """Whether there is anything to write."""
        return self.closed or now >= self.tend_at

    def settlement(self, now: float) -> Settlement:
        """Take back what has not started, and say what to write. It can be asked again."""
        final = self.closed
        with suppress(IndexError):
            while not final:
                self._pending.pop()
                self._kept -= 1
        done = len(self.outcomes)
        if self.cause and not final and self.item_id == 0:
            done = self._recorded  # the slot is just finishing, and the cause decides the outcome
        if final:
            self._kept = max(done, self._recorded)
        settlement = Settlement(
            self.token,
            self.rows[self._recorded : done],
            self.outcomes[self._recorded : done],
            [row[ID] for row in self.rows[self._kept : len(self.rows) - self._returned]],
            length=now - self._began,
            final=final,
        )
        worker, outcomes = self.lane.worker, settlement.outcomes
        if self.cause and final and outcomes and outcomes[-1].verdict is not Verdict.COMMITTED:
            outcomes[-1] = worker.interrupted(settlement.rows[-1], self.cause)
        if self._recorded <= done < self._kept:
            row = self.rows[done]
            if self.cause and self._abandoned and not self._supervised:
                settlement.rows.append(row)
                outcomes.append(worker.interrupted(row, self.cause))
                self.is_unleased = True
            else:
                settlement.running, settlement.lease_time = row[ID], self._lease_time
        return settlement

    def settle(self, settlement: Settlement, asked_at: float) -> None:
        """The settlement is committed."""
        self._recorded += len(settlement.rows)
        self._returned += len(settlement.returned)
        if settlement.final:
            self._board.take_down(self._place)
        elif settlement.renewed:
            self._note_renewal(asked_at)
            if self._abandoned and not self._supervised:
                self.tend_at = 0
        else:
            self.is_unleased = True
            self.tend_at = self._board.floats[self._place + RENEW_BY] = inf
            self.cut()

    def cut(self) -> None:
        """Break the worker's transaction, which can no longer commit, to free its locks."""
        if lent := self.lent:
            threading.Thread(target=lent.cut, daemon=True).start()

    def _note_renewal(self, asked_at: float) -> None:
        lease_time = self._lease_time
        self.tend_at = asked_at + lease_time / 4
        self.lapses_at = asked_at + lease_time
        self._board.floats[self._place + RENEW_BY] = asked_at + lease_time * 0.4
