"""A forked child that reports over a pipe and never outlives its parent.

Each child leads a session of its own. So Ctrl-C does not reach the programs that its workers start,
and one signal to its process group ends them all.
"""

import atexit
import fcntl
import os
import pickle
import signal
import struct
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from queue_service.runner.calls import flush_output
from queue_service.runner.process_health import repair_streams
from queue_service.runner.signals import handling, stop_signals

Send = Callable[[Any], None]

_LENGTH = struct.Struct("I")
_PR_SET_CHILD_SUBREAPER = 36
#: Pipe ends that no fork may keep, because their closing tells the other end that we are gone.
_private_ends: set[int] = set()


class Process:
    def __init__(self, main: Callable[[Send], None], on_signal: Callable[[], None]) -> None:
        repair_streams()
        self._reader, writer = os.pipe()
        lifeline, self._lifeline = os.pipe()
        _private_ends.update((self._reader, self._lifeline))
        flush_output()
        parent = os.getpid()
        # Until the child has its own handlers, a signal would kill it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
        self.pid = os.fork()
        if not self.pid:
            with handling(stop_signals(), lambda *_: on_signal()):
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                _live(main, writer, lifeline, parent)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(writer)
        os.close(lifeline)
        os.set_blocking(self._reader, False)
        self._unread = b""
        self.silent = False

    def fileno(self) -> int:
        return self._reader

    def messages(self) -> list[Any]:
        with suppress(BlockingIOError):
            while not self.silent:
                self._unread += (data := os.read(self._reader, 2**16))
                self.silent = not data
        found, start = [], 0
        while len(self._unread) >= (body := start + _LENGTH.size):
            end = body + _LENGTH.unpack_from(self._unread, start)[0]
            if end > len(self._unread):
                break
            found.append(pickle.loads(self._unread[body:end]))
            start = end
        self._unread = self._unread[start:]
        return found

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
        for end in (self._reader, self._lifeline):
            _private_ends.discard(end)
            os.close(end)


def signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parent ends, as a container's init may not."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap() -> dict[int, str]:
    """Collect every child that has ended, and say how each did, as in "was killed by SIGKILL"."""
    endings = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            code = os.waitstatus_to_exitcode(ended[1])
            endings[ended[0]] = (
                f"exited with code {code}" if code >= 0 else f"was killed by {_name(-code)}"
            )
    return endings


def _live(main: Callable[[Send], None], writer: int, lifeline: int, parent: int) -> NoReturn:
    code, sending = 1, threading.Lock()

    def send(message: Any) -> None:
        data = pickle.dumps(message)
        with sending:
            os.write(writer, _LENGTH.pack(len(data)) + data)

    try:
        os.setsid()
        _private_ends.update((writer, lifeline))
        _die_when_closed(lifeline)
        if os.getppid() == parent:
            main(send)
            atexit._run_exitfuncs()  # the app's error reporter may have something to flush
            flush_output()
            fcntl.fcntl(lifeline, fcntl.F_SETFL, 0)
            code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _die_when_closed(lifeline: int) -> None:
    """The kernel sends the signal, so on Linux it works even if C code holds the GIL."""
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    else:
        signal.signal(signal.SIGIO, lambda *_: os._exit(1))
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _close_private_ends() -> None:
    while _private_ends:
        with suppress(OSError):
            os.close(_private_ends.pop())


os.register_at_fork(after_in_child=_close_private_ends)
