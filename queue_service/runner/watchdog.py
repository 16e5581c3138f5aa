"""Enforces timeouts from inside a runner.

An item can keep the others from running, by blocking the event loop, by holding the GIL or by using
the last async transaction. That time is not counted against them. If it does not end and we cannot
tell which item is at fault, each becomes a suspect and next runs alone.
"""

from time import monotonic
from weakref import WeakKeyDictionary

from queue_service.runner import event_loop
from queue_service.runner.slot_claim import CANCEL_TIME, SlotClaim
from queue_service.runner.slot_table import Cause

INTERVAL = 0.1
#: A thread or an event loop that answers this many seconds late has been kept from running.
_LATE = 0.05


class Watchdog:
    def __init__(self) -> None:
        self._due_at = monotonic() + INTERVAL
        #: When the event loop was asked to check its items, until it has done so.
        self._asked_at: float | None = None
        self._stalls: WeakKeyDictionary[SlotClaim, list[float]] = WeakKeyDictionary()

    def check(self, claims: list[SlotClaim], busy_slots: int) -> None:
        """Call it every `INTERVAL`, on a thread that does nothing slow."""
        if busy_slots > 1:
            self._extend_timeouts(claims, monotonic() - self._due_at, 0)
        for claim in claims:
            if (transaction := claim.transaction) and transaction.is_waiting:
                claim.postpone_timeout(INTERVAL + monotonic() - self._due_at)
            if not claim.queue.is_async and claim.overdue_by() > 0:
                claim.abandon(Cause.TIMED_OUT)
        tasks = [claim for claim in claims if claim.queue.is_async and not claim.finished]
        asked_at = self._asked_at
        if tasks and asked_at is None:
            self._asked_at = monotonic()
            event_loop.get().call_soon_threadsafe(self._check_tasks, tasks)
        elif asked_at is not None and monotonic() - asked_at > CANCEL_TIME:
            _check_blocked_loop(tasks)
        self._due_at = monotonic() + INTERVAL

    def _check_tasks(self, claims: list[SlotClaim]) -> None:
        """This runs on the event loop, so no item is blocking it now."""
        if len(claims) > 1:
            self._extend_timeouts(claims, monotonic() - (self._asked_at or 0), INTERVAL)
        self._asked_at = None
        for claim in claims:
            if claim.cause and claim.overdue_by() > CANCEL_TIME:
                claim.abandon(claim.cause)
            elif claim.overdue_by() > 0:
                claim.interrupt(Cause.TIMED_OUT)

    def _extend_timeouts(self, claims: list[SlotClaim], lateness: float, unnoticed: float) -> None:
        """Postpone the timeouts of items that another may have kept from running.

        The delay may have begun up to `unnoticed` seconds before it was measured.
        """
        if lateness <= _LATE:
            return
        for claim in (claim for claim in claims if claim.item_id and not claim.cause):
            stalls = self._stalls.setdefault(claim, [])
            stalls.append(lateness + unnoticed)
            claim.postpone_timeout(stalls[-1])
            # An item that blocks the loop again and again must not be excused for ever.
            if claim.queue.is_async and sum(stalls) - max(stalls) > claim.queue.options.timeout:
                claim.interrupt(Cause.SUSPECT)


def _check_blocked_loop(claims: list[SlotClaim]) -> None:
    blocker = next((c for c in claims if c.holds_event_loop or len(claims) == 1), None)
    if blocker is None:  # The loop is blocked in a task that one of the items has started.
        if any(claim.overdue_by() > 0 for claim in claims):
            for claim in claims:
                claim.abandon(Cause.SUSPECT)
    elif blocker.overdue_by() > 0:
        for claim in claims:
            claim.abandon(Cause.BLOCKED if claim is blocker else Cause.NOT_AT_FAULT)
    else:
        for claim in set(claims) - {blocker}:
            claim.postpone_timeout(CANCEL_TIME)
