"""Signal handlers that a fork does not inherit.

A process that the user's code forks, such as one of a multiprocessing pool, expects SIGTERM to end
it. Signals are blocked during the fork, because Python drops those that arrive just after it.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

#: Each signal that we handle, with our handler and the one that it replaced.
_handled: list[tuple[int, Any, Any]] = []
_forking = threading.local()


def stop_signals() -> list[int]:
    """The signals that ask a command to stop. Under nohup, SIGHUP stays ignored."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, *hangup]


@contextmanager
def handling(numbers: list[int], handler: Callable[[int, Any], object]) -> Iterator[None]:
    before = len(_handled)
    _handled.extend((number, handler, signal.signal(number, handler)) for number in numbers)
    try:
        yield
    finally:
        _restore_handlers(keep=before)


def _restore_handlers(keep: int) -> None:
    while len(_handled) > keep:
        number, ours, earlier = _handled.pop()
        if signal.getsignal(number) is ours:  # otherwise the app has set its own
            signal.signal(number, earlier)


def _block() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [each[0] for each in _handled])


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset_in_fork() -> None:
    _restore_handlers(keep=0)
    _unblock()


os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_reset_in_fork)
