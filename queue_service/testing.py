"""For an app's own tests: its service on a test database, with a clock that they move."""

import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime
from logging.handlers import BufferingHandler
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from queue_service import operations
from queue_service.backends.records import State
from queue_service.backends.sql.backend import SQLBackend
from queue_service.backends.sql.database import Database
from queue_service.backends.sql.urls import Target
from queue_service.errors import UsageError
from queue_service.queues.item import ItemInfo
from queue_service.runner.options import RunOptions
from queue_service.runner.report import Report
from queue_service.runs import Plan
from queue_service.service import QueueService, deadline_after
from queue_service.times import Duration, aware, micros, seconds, to_stamp

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.orm import Session

__all__ = ["Harness"]

#: A run waits out only the pauses that fit in it, so short runs keep a test from sleeping.
_TURN = 1.0
_ERRORS_SHOWN = 3


class Harness:
    """Within `with`, the service and every queue that the app holds use `database`.

    Given a connection or a session, they work inside its transaction, and never commit that. By
    default they get a temporary database or, in Django, the test's own connection.
    Queues that `backends` keeps elsewhere get temporary databases of their own.
    """

    def __init__(
        self, service: QueueService, database: "Target | Connection | Session | None" = None
    ) -> None:
        self._service = service
        self._target = database
        self._undo: ExitStack | None = None
        self._temporary: list[SQLBackend] = []

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            undo.enter_context(self._service.database.under_test(self._target))
            _, *others = self._service.registry.backends
            replacements = {other: SQLBackend(Database("memory://")) for other in others}
            undo.enter_context(self._service.registry.redirected(replacements))
            self._temporary = list(replacements.values())
            for backend in self._temporary:
                undo.callback(backend.close)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        undo, self._undo = self._undo, None
        if undo:
            undo.close()

    @property
    def service(self) -> QueueService:
        if self._undo is None:
            raise UsageError(
                "Outside `with Harness(service):` the service is on its real database. Enter it."
            )
        return self._service

    def clear(self) -> None:
        """Forget every item, pause, tick and batch. The app's own tables are left alone."""
        for backend in (self.service.backend, *self._temporary):
            backend.clear()

    # The clock

    def now(self) -> datetime:
        return self.service.now()

    def advance(self, duration: Duration) -> None:
        """Move the clock of delays, retries, leases and schedules on. It keeps running."""
        self._shift_clock(micros(seconds(duration, "duration")))

    def move_to(self, moment: datetime) -> None:
        self._shift_clock(to_stamp(aware(moment, "moment")) - to_stamp(self.now()))

    # Running

    def drain(self, *names: str, allow_errors: bool = False, time_limit: Duration = 30) -> Report:
        """Run these queues, or all and the batches, until nothing is due."""
        __tracebackhide__ = True
        deadline = deadline_after(time_limit)
        workers = self.service.registry.workers.values()
        least_budget = min((worker.options.budget or inf for worker in workers), default=inf)

        def run() -> Report:
            total = Report()
            while (began := monotonic()) < deadline:
                total.add(report := self.service.run_queues(*names, time_limit=_TURN))
                # Only a run that ends well before its limits has run out of items.
                if monotonic() - began < min(_TURN, least_budget if report.started else inf) / 2:
                    return total
            raise AssertionError(
                f"Items were still due after {total.started:,} had run. A worker may be requeueing"
                " for ever. If there is just a lot to do, raise time_limit."
            )

        return _checked(run, allow_errors)

    def run_hooks(self, *names: str, force: bool = False, allow_errors: bool = False) -> Report:
        """Run those of these hooks, or of all, that are due. What they enqueue is left waiting."""
        __tracebackhide__ = True
        plan = Plan("cron", None, names, force)
        return _checked(lambda: self.service.runs.run(plan, RunOptions()), allow_errors)

    # Looking

    def items(self, queue: str, *states: State) -> list[ItemInfo]:
        """The items in these states, or all that have not ended, in the order of their ids."""
        found = [
            item
            for state in states or ("waiting", "delayed", "leased")
            for item in operations.items(self.service, queue, state, limit=sys.maxsize)
        ]
        return sorted(found, key=lambda item: item.item_id)

    def enqueued(self, queue: str) -> list[Any]:
        """The payloads of the items that are still to run, as their worker will get them."""
        return [item.data for item in self.items(queue)]

    def assert_enqueued(self, queue: str, data: Any, *, times: int = 1) -> None:
        __tracebackhide__ = True
        found, codec = self.enqueued(queue), self.service.queue(queue).codec
        if (seen := found.count(codec.decode(codec.encode(data)))) != times:
            raise AssertionError(
                f"{queue!r} holds {data!r} {seen} times, not {times}. It holds {found!r:.2000}"
            )

    def _shift_clock(self, length: int) -> None:
        for backend in (self.service.backend, *self._temporary):
            backend.database.clock_offset += length


def _checked(run: Callable[[], Report], allow_errors: bool) -> Report:
    """A runner catches what workers raise, and a test must not pass over it."""
    __tracebackhide__ = True
    if allow_errors:
        return run()
    logger, heard = logging.getLogger("queue_service"), BufferingHandler(sys.maxsize)
    heard.setLevel(logging.WARNING)
    logger.addHandler(heard)
    try:
        report = run()
    finally:
        logger.removeHandler(heard)
    if report.retried or not report.ok:
        errors = [record.getMessage() for record in heard.buffer] or report.problems
        advice = "A worker, hook or batch failed. If that is expected, pass allow_errors=True."
        raise AssertionError("\n\n".join([advice, *errors[:_ERRORS_SHOWN]]))
    return report
