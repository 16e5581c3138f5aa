"""The process that a command starts as. It takes the signals, and watches over its children."""

import logging
import select
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf
from time import monotonic

from queue_service.errors import DatabaseError, DatabaseUnavailable, QueueServiceError, SetupError
from queue_service.runner.options import RunOptions
from queue_service.runner.recovery import Milestone, OrphanedClaim
from queue_service.runner.report import Report
from queue_service.runner.signals import handling, stop_signals
from queue_service.runner.supervisor.child import App, ChildProcess, State
from queue_service.runner.supervisor.processes import become_subreaper, reap, signal_group

log = logging.getLogger("queue_service")

#: The seconds that a running item gets after SIGTERM, unless `grace` says otherwise.
DEFAULT_GRACE = 8.0
#: The seconds that a last child gets to put back the items of one that was killed.
_RECOVERY_TIME = 10.0
_INTERVAL = 0.1
#: A run with an end gives up after so many children in a row that ended before doing anything.
_MOST_FAILED_STARTS = 5
_LONGEST_PAUSE = 10.0
#: A draining child lives until its other items end. Past this many, the oldest is killed.
_MOST_DRAINING = 8


class Restarter:
    """Keeps one runner going: it starts a child, and another each time that one ends early."""

    def __init__(self, app: App, options: RunOptions, max_memory: int | None) -> None:
        self._app, self.options, self._max_memory = app, options, max_memory
        self.children: list[ChildProcess] = []
        #: What all of its children have done, and the milestones that any of them has reached.
        self.report = Report()
        self.milestones: set[Milestone] = set()
        #: The error that ends the whole run.
        self.error: QueueServiceError | None = None
        self.start_at = 0.0
        self._orphans: list[OrphanedClaim] = []
        self._is_stopping = self._has_finished = False
        self._failed_starts = 0
        #: When a child that only recovers last ended. An older child may have missed its items.
        self._recovered_at = -inf

    @property
    def is_over(self) -> bool:
        has_work = self._orphans or not (self._has_finished or self._is_stopping)
        return not self.children and (self.error is not None or not has_work)

    def stop(self) -> None:
        self._is_stopping = True
        for child in self.children:
            child.table.close(stopping=True)

    def end_grace(self) -> None:
        """Kill the children that still run items. A successor puts those items back."""
        for child in self.children:
            if not child.only_recovers:
                child.kill()

    def step(self, now: float, endings: Mapping[int, str], *, has_imported: bool) -> None:
        """`endings` has the ended processes. `has_imported` says that the app has loaded before."""
        for child in self.children.copy():
            child.receive(self.report)
            self.milestones |= child.milestones
            if child.table.renewer in endings:
                child.table.renewer = 0
                child.table.close(draining=True)
            if ending := endings.get(child.process.pid):
                self._on_exit(child, ending, now, has_imported)
            else:
                child.watch(now, self._max_memory)
        if now >= self.start_at and not self.error:
            self._start_if_needed(now)

    def close(self) -> None:
        while self.children:
            self.children.pop().close()

    def _start_if_needed(self, now: float) -> None:
        needed = not (self._is_stopping or self._has_finished)
        needed = needed and not any(child.takes_items(now) for child in self.children)
        draining = [child for child in self.children if child.state is State.DRAINING]
        if needed and len(draining) > _MOST_DRAINING:
            log.warning("Too many runners wait for long items, so the oldest one's are restarted.")
            draining[0].kill()
        if not (needed or self._orphans):
            return
        options = self.options
        if options.items_limit is not None:
            running = sum(len(child.table.statuses()) for child in self.children)
            options = replace(options, items_limit=max(0, options.items_limit - running))
        earlier = self.report if Milestone.IMPORTED in self.milestones else None
        orphans, self._orphans = self._orphans, []
        child = ChildProcess(self._app, options, orphans, earlier, only_recovers=not needed)
        self.children.append(child)

    def _on_exit(self, child: ChildProcess, ending: str, now: float, has_imported: bool) -> None:
        self.children.remove(child)
        child.close()
        self._orphans += child.orphans(ending, now)
        error, imported = child.error, Milestone.IMPORTED in child.milestones
        if child.crashed:
            log.warning("A runner process %s.", ending)
            if not imported and not ending.endswith("SIGKILL"):
                error = SetupError(f"The process {ending} while it imported the app.")
        ended_well = child.state is State.FINISHED and not error
        did_work = child.has_recorded or any(status.item_id for status in child.table.statuses())
        self._failed_starts = 0 if ended_well or did_work else self._failed_starts + 1
        self.start_at = now + min(0.1 * (2 ** min(self._failed_starts, 10) - 1), _LONGEST_PAUSE)
        if child.only_recovers:
            self._recovered_at = now
        is_complete = ended_well and not child.table.closed
        has_seen_all = is_complete and child.started_at >= self._recovered_at
        self._has_finished = has_seen_all or now >= self.options.deadline

        stays_up = self.options.forever and not self._is_stopping
        if not imported:  # A daemon waits for a broken deploy to be repaired.
            can_go_on = stays_up and has_imported
        else:  # A child that is out of file descriptors cannot connect, but its successor can.
            replaced = child.table.closed and not (self._is_stopping or child.only_recovers)
            can_go_on = isinstance(error, DatabaseError) and (stays_up or replaced)
        if self._failed_starts >= _MOST_FAILED_STARTS and not stays_up:
            self.error = error or SetupError(f"The runner keeps ending between items: it {ending}.")
        elif error and can_go_on:
            log.error("%s Another process will try again.", error)
        elif error:
            self.error = error


class Supervisor:
    def __init__(self, restarters: Sequence[Restarter], grace: float | None) -> None:
        """`grace`, if given, also bounds how long an item may run past the run's deadline."""
        self._restarters = restarters
        self._grace = DEFAULT_GRACE if grace is None else grace
        self._kill_at = inf if grace is None else restarters[0].options.deadline + grace
        self._signals = 0
        self.report = Report()

    def run(self) -> None:
        become_subreaper()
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
