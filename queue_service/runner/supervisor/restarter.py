"""Keeps one runner going: it starts a child process, and another each time that one ends early."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from queue_service.errors import DatabaseError, QueueServiceError, SetupError
from queue_service.runner.options import RunOptions
from queue_service.runner.recovery import Milestone, OrphanedClaim
from queue_service.runner.report import Report
from queue_service.runner.supervisor.child import App, ChildProcess, State

log = logging.getLogger("queue_service")

#: A run with an end gives up after so many children in a row that ended before doing anything.
_MOST_FAILED_STARTS = 5
_LONGEST_PAUSE = 10.0
#: A draining child lives until its other items end. Past this many, the oldest is killed.
_MOST_DRAINING = 8


class Restarter:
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
        """`endings` has the processes that have ended. `has_imported` is true of any child."""
        for child in self.children.copy():
            child.receive(self.report)
            self.milestones |= child.milestones
            if child.table.renewer in endings:
                child.table.set_renewer(0)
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
        if not child.only_recovers:
            self._has_finished = (ended_well and not child.table.closed) or (
                now >= self.options.deadline
            )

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
