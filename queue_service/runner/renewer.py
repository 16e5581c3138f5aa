"""A small process beside each supervised runner, for what the runner cannot do for itself.

C code that holds the GIL stops the runner's own threads, so this process renews their leases. It
also suspends the runner while the supervisor is suspended, and kills it if the supervisor is gone.
"""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic, sleep
from typing import TYPE_CHECKING

from queue_service.errors import QueueServiceError
from queue_service.runner import recovery
from queue_service.runner.board import Board
from queue_service.runner.processes import signal_group
from queue_service.runner.signals import stop_signals
from queue_service.runner.worker import Worker

if TYPE_CHECKING:
    import psutil

_INTERVAL = 0.1


def start_renewer(workers: Sequence[Worker], board: Board) -> None:
    """Fork it from a runner that has imported the app and has started no threads of its own.

    It is forked twice, so that a worker which waits for all of its children does not wait for it.
    """
    runner, supervisor = os.getpid(), os.getppid()
    if middle := os.fork():
        with suppress(ChildProcessError):  # the app ignores SIGCHLD
            os.waitpid(middle, 0)
        return
    try:
        os.setpgid(0, 0)
        for number in stop_signals():
            signal.signal(number, signal.SIG_IGN)
        if pid := os.fork():
            board.set_renewer(pid)
        else:
            _serve(workers, board, runner, supervisor)
    finally:
        os._exit(0)


def _serve(workers: Sequence[Worker], board: Board, runner_pid: int, supervisor_pid: int) -> None:
    sleep(_INTERVAL)  # a run with nothing to do is over before psutil is imported
    import psutil

    suspended, renew_at = False, 0.0
    with suppress(psutil.Error):
        runner, supervisor = psutil.Process(runner_pid), psutil.Process(supervisor_pid)
        while (status := supervisor.status()) != psutil.STATUS_ZOMBIE:
            if suspended != (status == psutil.STATUS_STOPPED):
                suspended = not suspended
                signal_group(runner_pid, signal.SIGSTOP if suspended else signal.SIGCONT)
            now = monotonic()
            late = any(beacon.item_id and now > beacon.renew_by for beacon in board.beacons())
            if late and now >= renew_at and _is_running(runner):
                with suppress(QueueServiceError):
                    renew_at = now + (recovery.renew_overdue(workers, board) or 0)
            sleep(_INTERVAL)
    signal_group(runner_pid, signal.SIGKILL)


def _is_running(process: "psutil.Process") -> bool:
    import psutil

    halted = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
    return process.status() not in halted
