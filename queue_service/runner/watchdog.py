"""Enforces timeouts from inside a runner.

An item can keep the others from running, by blocking the event loop or by holding the GIL. That
time is not counted against any of them. If it does not end and we cannot tell which item is at
fault, each becomes a suspect and next runs alone.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from queue_service.runner.board import Cause
from queue_service.runner.claim import CANCEL_TIME, Claim
from queue_service.runner.slots import Slots

_INTERVAL = 0.1
#: A thread or an event loop that answers this many seconds late has been kept from running.
_LATE = 0.05


class Watchdog:
    def __init__(
        self, claims: Callable[[], list[Claim]], slots: Slots, each_time: Callable[[], None]
    ) -> None:
        self._claims = claims
        self._slots = slots
        self._each_time = each_time
        #: When the event loop was asked to check its items, until it has done so.
        self._asked_at: float | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        stopped = threading.Event()
        name = "queue-service-timeouts"
        threading.Thread(target=self._watch, args=[stopped], name=name, daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def _watch(self, stopped: threading.Event) -> None:
        due_at = monotonic() + _INTERVAL
        while not stopped.wait(_INTERVAL):
            claims = self._claims()
            _excuse(claims, monotonic() - due_at, 0)
            claims = [claim for claim in claims if not claim.finished]
            for claim in claims:
                if not claim.is_async and claim.overdue_by() > 0:
                    claim.abandon(Cause.TIMED_OUT)
            if tasks := [claim for claim in claims if claim.is_async]:
                self._watch_event_loop(tasks)
            self._each_time()
            due_at = monotonic() + _INTERVAL

    def _watch_event_loop(self, claims: list[Claim]) -> None:
        asked_at = self._asked_at
        if asked_at is None:
            self._asked_at = monotonic()
            self._slots.call_on_event_loop(lambda: self._check_tasks(claims))
        elif monotonic() - asked_at > CANCEL_TIME:
            _judge_blocked_loop(claims)

    def _check_tasks(self, claims: list[Claim]) -> None:
        """This runs on the event loop, so no item is blocking it now."""
        _excuse(claims, monotonic() - (self._asked_at or 0), _INTERVAL)
        self._asked_at = None
        for claim in claims:
            if claim.cause and claim.overdue_by() > CANCEL_TIME:
                claim.abandon(claim.cause)
            elif claim.overdue_by() > 0:
                claim.interrupt(Cause.TIMED_OUT)


def _judge_blocked_loop(claims: list[Claim]) -> None:
    blocker = next((c for c in claims if c.holds_event_loop or len(claims) == 1), None)
    if blocker is None:  # it is in a task that one of the items has started
        if any(claim.overdue_by() > 0 for claim in claims):
            for claim in claims:
                claim.abandon(Cause.SUSPECT)
    elif blocker.overdue_by() > 0:
        for claim in claims:
            claim.abandon(Cause.BLOCKED if claim is blocker else Cause.BYSTANDER)
    else:
        for claim in set(claims) - {blocker}:
            claim.postpone(CANCEL_TIME)


def _excuse(claims: list[Claim], lateness: float, unnoticed: float) -> None:
    if lateness > _LATE and len(claims) > 1:
        for claim in claims:
            claim.excuse(lateness + unnoticed)
