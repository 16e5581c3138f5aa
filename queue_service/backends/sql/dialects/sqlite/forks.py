"""Makes a fork wait until no other thread is using a SQLite connection."""

import os
import threading
from time import monotonic, sleep

#: A fork waits for another thread's transaction until that is so many seconds old.
_FORK_WAIT = 5.0

#: The connections in use, each with its thread and the time since when. One that only waits for
#: the write lock has None.
busy: dict[object, tuple[int, float] | None] = {}
#: `_gate` stops connections from becoming busy. `mutex` guards the state of every `DatabaseFile`.
_gate, mutex = threading.RLock(), threading.RLock()


def mark_busy(connection: object) -> None:
    with _gate, mutex:
        busy[connection] = threading.get_ident(), monotonic()


def mark_waiting(connection: object) -> None:
    busy[connection] = None


def mark_idle(connection: object) -> None:
    busy.pop(connection, None)


def _before() -> None:
    _gate.acquire()
    while any(
        thread != threading.get_ident() and monotonic() < since + _FORK_WAIT
        for thread, since in filter(None, busy.copy().values())
    ):
        sleep(0.001)
    mutex.acquire()


def _in_parent() -> None:
    mutex.release()
    _gate.release()


def _in_child() -> None:
    global _gate, mutex
    _gate, mutex = threading.RLock(), threading.RLock()


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
