"""The process that a command starts as. It takes the signals, and watches over its children."""

import select
import signal
from collections.abc import Sequence
from math import inf
from time import monotonic

from queue_service.errors import DatabaseUnavailable
from queue_service.runner.recovery import Milestone
from queue_service.runner.report import Report
from queue_service.runner.signals import handling, stop_signals
from queue_service.runner.supervisor.processes import adopt_orphans, reap, signal_group
from queue_service.runner.supervisor.restarter import Restarter

#: The seconds that a running item gets after SIGTERM, unless `grace` says otherwise.
DEFAULT_GRACE = 8.0
#: The seconds that a last child gets to put back the items of one that was killed.
_RECOVERY_TIME = 10.0
_INTERVAL = 0.1


class Supervisor:
    def __init__(self, restarters: Sequence[Restarter], grace: float | None) -> None:
        """`grace`, if given, also bounds how long an item may run past the run's deadline."""
        self._restarters = restarters
        self._grace = DEFAULT_GRACE if grace is None else grace
        self._kill_at = inf if grace is None else restarters[0].options.deadline + grace
        self._signals = 0
        self.report = Report()

    def run(self) -> None:
        adopt_orphans()
        try:
            with handling(stop_signals(), self._on_stop), handling([signal.SIGCONT], self._resume):
                while not all(restarter.is_over for restarter in self._restarters):
                    self._step()
                    self._wait()
        finally:
            for restarter in self._restarters:
                restarter.close()
                self.report.add(restarter.report)
        for restarter in self._restarters:
            if restarter.error:
                raise restarter.error

    def _step(self) -> None:
        now, first = monotonic(), self._restarters[0]
        is_stopping = self._signals or any(restarter.error for restarter in self._restarters)
        if is_stopping:
            self._kill_at = min(self._kill_at, now + self._grace * (self._signals < 2))
        if now >= self._kill_at + _RECOVERY_TIME:
            raise DatabaseUnavailable("Gave up on putting items back. Their leases will lapse.")
        endings = reap()
        for restarter in self._restarters:
            if is_stopping or now >= self._kill_at:
                restarter.stop()
            # The first child migrates, reports a broken app once, and runs the hooks that go first.
            may_start = Milestone.QUEUES_OPEN in first.milestones or first.is_over
            if restarter is first or (may_start and not first.error) or restarter.children:
                restarter.step(now, endings, has_imported=Milestone.IMPORTED in first.milestones)
            if now >= self._kill_at:
                restarter.end_grace()

    def _wait(self) -> None:
        now, live = monotonic(), [each for each in self._restarters if not each.is_over]
        processes = [child.process for restarter in live for child in restarter.children]
        waits = [each.start_at - now for each in live if each.start_at > now]
        waits += [0.001 for process in processes if process.has_hung_up]  # It is about to end.
        if live:
            talking = [process for process in processes if not process.has_hung_up]
            select.select(talking, [], [], min([_INTERVAL, *waits]))

    def _on_stop(self, *_: object) -> None:
        self._signals += 1
        for restarter in self._restarters:
            restarter.stop()

    def _resume(self, *_: object) -> None:
        for restarter in self._restarters:
            for child in restarter.children:
                signal_group(child.process.pid, signal.SIGCONT)
