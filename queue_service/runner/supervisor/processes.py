"""A forked child that reports over a pipe and never outlives its parent.

Each child leads a session of its own. So Ctrl-C does not reach the programs that its workers start,
and one signal to its process group ends them all.
"""

import atexit
import ctypes
import fcntl
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

from queue_service.runner.calls import flush_output
from queue_service.runner.process_health import repair_streams
from queue_service.runner.signals import handling, stop_signals

Send = Callable[[Any], None]

_PR_SET_CHILD_SUBREAPER = 36
#: Pipe ends that no fork may keep, because their closing tells the other end that we are gone.
_private_ends: list[Connection] = []


class Process:
    def __init__(self, main: Callable[[Send], None], on_signal: Callable[[], None]) -> None:
        repair_streams()
        self._reader, writer = Pipe(duplex=False)
        # Nothing is sent on this second pipe. The child is killed when our end of it closes.
        parent_watch, self._alive = Pipe(duplex=False)
        _private_ends.extend((self._reader, self._alive))
        flush_output()
        parent = os.getpid()
        # Until the child has its own handlers, a signal would kill it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
        self.pid = os.fork()
        if not self.pid:
            with handling(stop_signals(), lambda *_: on_signal()):
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                _run_child(main, writer, parent_watch, parent)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        writer.close()
        parent_watch.close()
        self.has_hung_up = False

    def fileno(self) -> int:
        return self._reader.fileno()

    def messages(self) -> Iterator[Any]:
        try:
            while not self.has_hung_up and self._reader.poll():
                yield self._reader.recv()
        except (EOFError, OSError):
            self.has_hung_up = True

    def memory(self) -> int:
        import psutil

        with suppress(psutil.Error):
            return psutil.Process(self.pid).memory_info().rss
        return 0

    def kill(self) -> None:
        """Kill it, and whatever programs it has started, even those that left its group."""
        import psutil

        descendants = []
        with suppress(psutil.Error):
            descendants = psutil.Process(self.pid).children(recursive=True)
        os.kill(self.pid, signal.SIGKILL)
        signal_group(self.pid, signal.SIGKILL)
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.kill()

    def close(self) -> None:
        for end in (self._reader, self._alive):
            _private_ends.remove(end)
            end.close()


def signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def become_subreaper() -> None:
    """Become the parent of descendants whose own parent ends, as a container's init may not."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap() -> dict[int, str]:
    """Collect every child that has ended, and say how each did, as in "was killed by SIGKILL"."""
    endings = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            endings[ended[0]] = _ending(os.waitstatus_to_exitcode(ended[1]))
    return endings


def _run_child(
    main: Callable[[Send], None], writer: Connection, parent_watch: Connection, parent: int
) -> NoReturn:
    code = 1
    try:
        os.setsid()
        _private_ends.extend((writer, parent_watch))
        _die_when_closed(parent_watch.fileno())
        if os.getppid() == parent:
            main(writer.send)
            # The app's error reporter may have something to flush. The only public way to run
            # these handlers is a normal exit, which would wait for every thread left running.
            atexit._run_exitfuncs()
            flush_output()
            fcntl.fcntl(parent_watch, fcntl.F_SETFL, 0)
            code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _die_when_closed(pipe: int) -> None:
    """The kernel sends the signal, so on Linux it works even if C code holds the GIL."""
    if sys.platform == "linux":
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        signal.signal(signal.SIGIO, lambda *_: os._exit(1))
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}"


def _close_private_ends() -> None:
    while _private_ends:
        with suppress(OSError):
            _private_ends.pop().close()


os.register_at_fork(after_in_child=_close_private_ends)
