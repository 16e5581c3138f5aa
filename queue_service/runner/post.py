"""One place under the supervisor, filled by one child process after another."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from math import inf

from queue_service.errors import DatabaseError, QueueServiceError, SetupError
from queue_service.runner.child import Child, Role
from queue_service.runner.report import Report
from queue_service.runner.shift import Casualty, Shift

log = logging.getLogger("queue_service")

#: Deaths in a row with no item running and nothing done, after which a run with an end gives up.
_FRUITLESS_DEATHS = 5
_LONGEST_PAUSE = 10.0
#: A child with a timed-out item lives until its other items end. This many can be waiting so.
_MOST_CHILDREN = 4


class Post:
    def __init__(self, role: Role, shift: Shift, max_memory: int | None) -> None:
        self._role = role
        self._max_memory = max_memory
        self.shift = replace(shift, supervised=True, report=Report())
        self.children: list[Child] = []
        self.start_at = inf
        self.queues_open = self.has_loaded = False
        self.error: QueueServiceError | None = None
        self._casualties: list[Casualty] = []
        self._stopping = self._finished = False
        self._fruitless = 0

    @property
    def over(self) -> bool:
        idle = (self._finished or self._stopping) and not self._casualties
        return not self.children and (idle or bool(self.error))

    def stop(self) -> None:
        self._stopping = True
        for child in self.children:
            child.board.stop()

    def cut_short(self) -> None:
        """The grace period is over. A successor puts the running items back."""
        for child in self.children:
            if not (child.only_recovers or child.is_clean):
                child.kill()

    def tend(self, now: float, endings: Mapping[int, str], *, app_has_loaded: bool) -> None:
        for child in self.children.copy():
            child.listen()
            self.queues_open = self.queues_open or child.queues_open
            self.has_loaded = self.has_loaded or child.loaded
            if child.board.renewer in endings:
                child.board.set_renewer(0)
                child.board.retire()
            if ending := endings.get(child.process.pid):
                self._bury(child, ending, now, app_has_loaded)
            else:
                child.watch(now, self._max_memory)
        if now >= self.start_at and not self.error:
            self._fill(now)

    def close(self) -> None:
        while self.children:
            child = self.children.pop()
            child.kill()
            child.close()

    def _fill(self, now: float) -> None:
        wanted = not (self._stopping or self._finished) and len(self.children) < _MOST_CHILDREN
        wanted = wanted and not any(child.takes_items(now) for child in self.children)
        if not (wanted or self._casualties):
            return
        limit = self.shift.items_limit
        if limit is not None:
            limit = max(0, limit - sum(len(child.board.beacons()) for child in self.children))
        shift = replace(
            self.shift, items_limit=limit, relief=self.has_loaded, casualties=self._casualties
        )
        self.children.append(Child(self._role, shift, only_recovers=not wanted))
        self._casualties = []

    def _bury(self, child: Child, ending: str, now: float, app_has_loaded: bool) -> None:
        self.children.remove(child)
        child.close()
        casualties = child.casualties(ending, now)
        self._casualties += casualties
        error = child.error
        if not (child.is_clean or child.killed):
            log.warning("A runner process %s.", ending)
            if not child.loaded and not ending.endswith("SIGKILL"):
                error = SetupError(f"The process {ending} while it imported the app.")
        explained = child.fruitful or any(beacon.item_id for beacon in child.board.beacons())
        self._fruitless = 0 if explained or (child.is_clean and not error) else self._fruitless + 1
        self.start_at = now + min(0.1 * (2 ** min(self._fruitless, 10) - 1), _LONGEST_PAUSE)

        stays_up = self.shift.forever and not self._stopping
        if error and not self._can_outlive(error, child, stays_up and app_has_loaded):
            self.error = error
        elif error:
            log.error("%s Another process will try again.", error)
        if self._fruitless >= _FRUITLESS_DEATHS and not stays_up:
            self.error = error or SetupError(
                f"The runner process keeps ending between items: it {ending}."
            )
        if not child.only_recovers:
            unfinished = not child.is_clean or child.board.stopping or bool(error)
            self._finished = not unfinished or now >= self.shift.deadline

    def _can_outlive(self, error: QueueServiceError, child: Child, is_daemon: bool) -> bool:
        """A daemon waits for a broken deploy to be mended, and a sick child blames the database."""
        if not child.loaded:
            return is_daemon
        retired = child.board.stopping and not (self._stopping or child.only_recovers)
        return isinstance(error, DatabaseError) and (is_daemon or retired)
