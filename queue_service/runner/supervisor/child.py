"""One runner process as its supervisor sees it. This is the state machine of crash recovery.

IMPORTING ──▶ WORKING ──▶ DRAINING        The process may also die in any state. Whichever
                 │           │            state it was in then decides what becomes of the
                 ▼           ▼            items that it held: see `_CAUSES`.
        FINISHED, KILLED or UNRESPONSIVE
"""

import gc
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from time import monotonic
from typing import Protocol

from queue_service.errors import QueueServiceError
from queue_service.runner.executor import Executor
from queue_service.runner.options import RunOptions
from queue_service.runner.recovery import Milestone, OrphanedClaim, Supervision
from queue_service.runner.report import Report
from queue_service.runner.slot_table import Cause, SlotStatus, SlotTable
from queue_service.runner.supervisor.processes import Process, Send, signal_group
from queue_service.runner.supervisor.renewer import start_renewer

#: The seconds that a finished child gets to run the app's exit handlers.
_EXIT_TIME = 5.0
#: A child that has not noticed a timeout after this many seconds is stuck in C code.
_ANSWER_TIME = 1.0
#: A child that has been draining for this many seconds gets a successor beside it.
_HANDOVER_TIME = 1.0


class App(Protocol):
    """It is called only in children. The supervisor never imports the user's app, so a child
    inherits none of its connections or threads, and a replacement starts as clean as the first."""

    def load(self) -> Sequence[Executor]: ...

    def run(self, options: RunOptions, supervision: Supervision) -> None: ...


class State(Enum):
    IMPORTING = auto()
    WORKING = auto()
    DRAINING = auto()  # An item has timed out, or the process is unhealthy. Its items may finish.
    FINISHED = auto()  # Its run has returned or raised.
    KILLED = auto()  # Only timed-out items were left in it, or we could wait for it no longer.
    UNRESPONSIVE = auto()  # We killed it because it did not notice a timeout.


#: Why an item did not finish, by the state in which its process ended. An item that the runner
#: had already given up on keeps the cause that the runner gave it.
_CAUSES = {
    State.IMPORTING: Cause.CRASHED,
    State.WORKING: Cause.CRASHED,
    State.DRAINING: Cause.CRASHED,
    State.FINISHED: Cause.NOT_AT_FAULT,
    State.KILLED: Cause.NOT_AT_FAULT,
    State.UNRESPONSIVE: Cause.SUSPECT,  # If only one item was running, it is BLOCKED instead.
}


class ChildProcess:
    def __init__(
        self,
        app: App,
        options: RunOptions,
        orphans: Sequence[OrphanedClaim],
        earlier: Report | None,
        *,
        only_recovers: bool,
    ) -> None:
        self.table = SlotTable(options.slots, supervised=True)
        self.only_recovers = only_recovers
        self.started_at = self._since = monotonic()
        self.state = State.IMPORTING
        self.milestones: set[Milestone] = set()
        self.error: QueueServiceError | None = None
        self.has_recorded = False
        self._inherited = orphans
        if only_recovers:
            self.table.close()

        def main(send: Send) -> None:
            try:
                gc.disable()  # Importing makes little garbage, and looking for it takes long.
                executors = app.load()
                gc.freeze()
                gc.enable()
                start_renewer(executors, self.table)
                send(Milestone.IMPORTED)
                app.run(options, Supervision(self.table, send, orphans, earlier))
            except QueueServiceError as error:
                send(error)
            send(Milestone.FINISHED)

        self.process = Process(main, on_signal=lambda: self.table.close(signalled=True))

    @property
    def crashed(self) -> bool:
        """Whether its process ended before its run had finished, without our killing it."""
        return _CAUSES[self.state] is Cause.CRASHED

    def takes_items(self, now: float) -> bool:
        handed_over = self.state is State.DRAINING and now > self._since + _HANDOVER_TIME
        return not (self.only_recovers or handed_over)

    def receive(self, report: Report) -> None:
        """Read the child's messages, and add what it has done to the report."""
        for message in self.process.messages():
            if isinstance(message, Report):
                report.add(message)
                self.has_recorded = True
            elif isinstance(message, QueueServiceError):
                self.error = message
            else:
                self.milestones.add(message)
                if message is Milestone.IMPORTED and self.state is State.IMPORTING:
                    self._enter(State.WORKING)
                elif message is Milestone.FINISHED:
                    self._enter(State.FINISHED)

    def watch(self, now: float, max_memory: int | None) -> None:
        if self.state is State.FINISHED and now > self._since + _EXIT_TIME:
            self.process.kill()
        if self.state not in (State.WORKING, State.DRAINING):
            return
        statuses = self.table.statuses()
        if statuses and all(status.cause for status in statuses):
            self.kill()
        elif any(_is_unanswered(status, now) for status in statuses):
            self.kill(State.UNRESPONSIVE)
        elif self.state is State.WORKING and (self.table.draining or self.table.signalled):
            self._enter(State.DRAINING)
        elif max_memory and self.has_recorded and self.process.memory() > max_memory:
            self.table.close()

    def kill(self, state: State = State.KILLED) -> None:
        if self.state in (State.IMPORTING, State.WORKING, State.DRAINING):
            self._enter(state)
            self.process.kill()

    def close(self) -> None:
        """Unless its run finished, the programs that its items started end with it."""
        if self.state is not State.FINISHED:
            signal_group(self.process.pid, signal.SIGKILL)
        if pid := self.table.renewer:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        self.process.close()

    def orphans(self, ending: str, now: float) -> list[OrphanedClaim]:
        """The claims that its ended process left, with those that it did not get to recover."""
        statuses, cause = self.table.statuses(), _CAUSES[self.state]
        running = sum(bool(status.item_id and not status.cause) for status in statuses)
        if self.state is State.UNRESPONSIVE and running == 1:
            cause = Cause.BLOCKED
        own = [
            OrphanedClaim(s, Cause(s.cause or cause), ending, now - s.started if s.item_id else 0)
            for s in [*self.table.requests(), *statuses]
        ]
        return own if Milestone.RECOVERED in self.milestones else [*self._inherited, *own]

    def _enter(self, state: State) -> None:
        self.state, self._since = state, monotonic()


def _is_unanswered(status: SlotStatus, now: float) -> bool:
    answer_by = status.started + status.timeout + _ANSWER_TIME
    return bool(status.item_id and not status.cause and now > answer_by)
