"""A small process beside each supervised runner, for what the runner cannot do for itself.

C code that holds the GIL stops the runner's own threads, so this process renews their leases. It
also suspends the runner while the supervisor is suspended, and kills it if the supervisor is gone.
"""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic, sleep

from queue_service.backends.records import Action, Change, Outcome
from queue_service.errors import QueueServiceError
from queue_service.runner.executor import Executor
from queue_service.runner.signals import stop_signals
from queue_service.runner.slot_table import SlotStatus, SlotTable, queue_hash
from queue_service.runner.supervisor.processes import signal_group

_INTERVAL = 0.1


def start_renewer(executors: Sequence[Executor], table: SlotTable) -> None:
    """Fork it from a runner that has imported the app and has started no threads of its own.

    It is forked twice, so that a worker which waits for all of its children does not wait for it.
    """
    runner, supervisor = os.getpid(), os.getppid()
    if middle := os.fork():
        with suppress(ChildProcessError):  # The app ignores SIGCHLD.
            os.waitpid(middle, 0)
        return
    try:
        os.setpgid(0, 0)
        for number in stop_signals():
            signal.signal(number, signal.SIG_IGN)
        if pid := os.fork():
            table.renewer = pid
        else:
            _serve(executors, table, runner, supervisor)
    finally:
        os._exit(0)


def _serve(executors: Sequence[Executor], table: SlotTable, runner: int, parent: int) -> None:
    sleep(_INTERVAL)  # A run with nothing to do is over before psutil is imported.
    import psutil

    halted = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
    is_suspended, renew_at = False, 0.0
    with suppress(psutil.Error):
        supervisor = psutil.Process(parent)
        while (state := supervisor.status()) != psutil.STATUS_ZOMBIE:
            if is_suspended != (state == psutil.STATUS_STOPPED):
                is_suspended = not is_suspended
                signal_group(runner, signal.SIGSTOP if is_suspended else signal.SIGCONT)
            now = monotonic()
            late = [status for status in table.statuses() if 0 < status.renew_by < now]
            if late and now >= renew_at and psutil.Process(runner).status() not in halted:
                renew_at = now + min(status.lease_time for status in late) / 4
                for executor in executors:
                    _renew(executor, late)
            sleep(_INTERVAL)
    signal_group(runner, signal.SIGKILL)


def _renew(executor: Executor, statuses: list[SlotStatus]) -> None:
    name, backend, _, _ = executor.queue
    for status in (each for each in statuses if each.queue_hash == queue_hash(name)):
        with suppress(QueueServiceError):
            held = backend.held_items(name, status.token, [status.item_id], status.lease_time)
            renewal = Outcome(Action.RENEW, status.lease_time)
            if held:
                backend.record([Change(name, status.token, [item.id for item in held], renewal)])
