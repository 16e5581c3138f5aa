"""A pool of our own connections, apart from the app's.

It is a plain stack, because a checkout from SQLAlchemy's `QueuePool` slows a single enqueue: see
`python -m benchmarks plumbing`. Timeouts and forks need this code with either.
"""

import os
import threading
import weakref
from contextlib import suppress
from time import monotonic, sleep

from sqlalchemy import Engine

from queue_service.backends import greenlets
from queue_service.backends.sql.dialects.base import Dialect
from queue_service.backends.sql.dialects.connection import MAX_IDLE_TIME, OwnConnection
from queue_service.backends.threads import in_thread

_MOST_IDLE = 32
#: While more than `_FEW` are idle, they last only so many seconds, so that the app can connect.
_SURPLUS_IDLE_TIME, _FEW = 3.0, 2
_MONITOR_INTERVAL = 0.5


class Pool:
    def __init__(self, engine: Engine, dialect: Dialect) -> None:
        self._engine, self._dialect = engine, dialect
        self._idle: list[OwnConnection] = []
        self._open: set[OwnConnection] = set()
        self._has_monitor = threading.Lock()
        weakref.finalize(self, _close_idle, self._idle, self._open)
        _POOLS.add(self)

    def take(self, timeout: float) -> OwnConnection:
        while True:
            try:
                own, is_new = self._idle.pop(), False
            except IndexError:
                own, is_new = None, True
            own = own or self._connect(timeout)
            own.timeout = timeout
            try:
                if is_new:
                    self._start_monitoring(own)
                    own.prepare()
                if is_new or own.check_out():
                    return own
            except BaseException:
                self.release(own, reuse=False)
                raise
            self.release(own, reuse=False)

    def release(self, own: OwnConnection, *, reuse: bool = True) -> None:
        if reuse and len(self._idle) < _MOST_IDLE:
            own.check_in()
            self._idle.append(own)
        else:
            own.close()  # This rolls back, before SQLite's next writer is let in.
            own.check_in()
            self._open.discard(own)

    def close_idle(self) -> None:
        _close_idle(self._idle, self._open)

    def _connect(self, timeout: float) -> OwnConnection:
        if self._dialect.single_writer or (self._dialect.own_engine and not greenlets.can_await()):
            return self._dialect.connect(self._engine)
        # An event loop must not wait here. The app's engine may have no timeout, and gets none.
        future = in_thread(self._dialect.connect, self._engine)

        def close_late(_: object) -> None:
            if not future.exception():
                future.result().close()

        try:
            return greenlets.result(future, timeout)
        except BaseException:
            future.add_done_callback(close_late)
            raise

    def _start_monitoring(self, own: OwnConnection) -> None:
        self._open.add(own)
        if not self._dialect.single_writer and self._has_monitor.acquire(blocking=False):
            threading.Thread(target=self._monitor, name="queue-service-pool", daemon=True).start()

    def _monitor(self) -> None:
        while True:
            sleep(_MONITOR_INTERVAL)
            now, connections = monotonic(), self._open.copy()
            for own in connections:
                if own.is_overdue():  # Keepalives miss a server that goes silent beyond a proxy.
                    own.abort()
                if own.is_chained and now - (own.idle_since or now) > _MONITOR_INTERVAL:
                    with suppress(ValueError):  # A worker has just taken it.
                        self._idle.remove(own)
                        self.release(own, reuse=False)
            idle = [now - since for own in self._open.copy() if (since := own.idle_since)]
            if max(idle, default=0) > (_SURPLUS_IDLE_TIME if len(idle) > _FEW else MAX_IDLE_TIME):
                self.close_idle()
            if not connections:
                self._has_monitor.release()
                # A connection that was opened just now may have found this thread still running.
                if not self._open or not self._has_monitor.acquire(blocking=False):
                    return

    def _leave_to_parent(self) -> None:
        _INHERITED.extend(self._open)
        for own in self._open:
            if (fileno := own.fileno()) is not None:
                # The child can no longer write to this socket, or keep it open after the parent.
                with open(os.devnull) as nothing:
                    os.dup2(nothing.fileno(), fileno, inheritable=False)
        self._idle.clear()
        self._open.clear()
        self._has_monitor = threading.Lock()


def _close_idle(idle: list[OwnConnection], every: set[OwnConnection]) -> None:
    with suppress(IndexError):
        while own := idle.pop():
            own.close()
            every.discard(own)


def _after_fork_in_child() -> None:
    for pool in list(_POOLS):
        pool._leave_to_parent()


_POOLS: weakref.WeakSet[Pool] = weakref.WeakSet()
#: A fork keeps its parent's connections here, so that their drivers never close them.
_INHERITED: list[OwnConnection] = []
os.register_at_fork(after_in_child=_after_fork_in_child)
