"""One child process as its supervisor sees it: when to kill it, and what it left undone."""

import gc
import logging
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from math import inf
from time import monotonic
from typing import Any, Protocol

from queue_service.errors import QueueServiceError
from queue_service.runner.board import Beacon, Cause
from queue_service.runner.processes import Process, Send, signal_group
from queue_service.runner.renewer import start_renewer
from queue_service.runner.report import Report
from queue_service.runner.shift import Casualty, Milestone, Shift
from queue_service.runner.worker import Worker

log = logging.getLogger("queue_service")

#: Seconds for a child that has said its last word to run the app's exit handlers.
_EXIT_TIME = 5.0
#: Seconds after an item's timeout by which the child should have noticed it.
_ANSWER_TIME = 1.0
#: Seconds after which a child that waits only for its other items gets a successor beside it.
_HANDOVER_TIME = 1.0


class Role(Protocol):
    """Called only in children. The supervisor never imports the app, so a child inherits none of
    its connections or threads, and a replacement starts as clean as the first."""

    def load(self) -> Sequence[Worker]: ...

    def run(self, shift: Shift) -> None: ...


class _Word(Enum):
    LOADED = auto()
    DONE = auto()


class Child:
    def __init__(self, role: Role, shift: Shift, *, only_recovers: bool) -> None:
        self.shift = shift
        self.board = shift.board
        self.only_recovers = only_recovers
        self.error: QueueServiceError | None = None
        self.loaded = self.killed = self.fruitful = self.queues_open = False
        self._role = role
        self._done_at = self._timed_out_at = inf
        self._blocked = False
        if only_recovers:
            self.board.retire()
        self.process = Process(self._work, self.board.stop)

    @property
    def is_clean(self) -> bool:
        """Whether its run has returned or raised, rather than been cut off."""
        return self._done_at < inf

    def takes_items(self, now: float) -> bool:
        return not self.only_recovers and now < self._timed_out_at + _HANDOVER_TIME

    def watch(self, now: float, max_memory: int | None) -> None:
        beacons = [] if self.is_clean else self.board.beacons()
        abandoned = [beacon for beacon in beacons if beacon.cause]
        if abandoned:
            self._timed_out_at = min(self._timed_out_at, now)
        if abandoned and abandoned == beacons:
            self.kill()
        elif any(_is_unanswered(beacon, now) for beacon in beacons):
            self._blocked = True
            self.kill()
        elif now > self._done_at + _EXIT_TIME:
            self.kill()
        elif max_memory and self.fruitful and self.process.memory() > max_memory:
            self.board.retire()

    def kill(self) -> None:
        if not self.killed:
            self.killed = True
            self.process.kill()

    def listen(self) -> None:
        for message in self.process.messages():
            self._hear(message)

    def close(self) -> None:
        """It has ended. What it started ends too, unless all of its items were finished."""
        if not self.is_clean:
            signal_group(self.process.pid, signal.SIGKILL)
        if pid := self.board.renewer:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        self.process.close()

    def casualties(self, ending: str, now: float) -> list[Casualty]:
        beacons = self.board.beacons()
        running = sum(bool(beacon.item_id) and not beacon.cause for beacon in beacons)
        cause = Cause.CRASHED
        if self._blocked:
            cause = Cause.SUSPECT if running > 1 else Cause.BLOCKED
        elif self.killed or self.is_clean:
            cause = Cause.BYSTANDER
        return self.shift.casualties + [
            Casualty(b, Cause(b.cause or cause), ending, now - b.started if b.item_id else 0)
            for b in beacons
        ]

    def _work(self, send: Send) -> None:
        try:
            gc.disable()  # importing makes little garbage, and sweeping for it takes long
            workers = self._role.load()
            gc.freeze()
            gc.enable()
            start_renewer(workers, self.board)
            send(_Word.LOADED)
            self.shift.tell = send
            self._role.run(self.shift)
        except QueueServiceError as error:
            send(error)
        send(_Word.DONE)

    def _hear(self, message: Any) -> None:
        match message:
            case Report():
                self.shift.report.add(message)
                self.fruitful = True
            case QueueServiceError():
                self.error = message
            case Milestone.RECOVERED:
                self.shift = replace(self.shift, casualties=[])
            case Milestone.QUEUES_OPEN:
                self.queues_open = True
            case _Word.LOADED:
                self.loaded = True
            case _Word.DONE:
                self._done_at = monotonic()


def _is_unanswered(beacon: Beacon, now: float) -> bool:
    deadline = beacon.started + beacon.timeout + _ANSWER_TIME
    return bool(beacon.item_id) and not beacon.cause and now > deadline
