"""Our own connections, in a SQLAlchemy pool that is apart from the app's."""

from __future__ import annotations

import os
import select
import socket
import threading
import weakref
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, cast

from sqlalchemy import Engine, PoolProxiedConnection, QueuePool

if TYPE_CHECKING:
    from queue_service.backends.sql.dialects.base import Dialect

#: Seconds for which a connection to a server may sit idle. Firewalls and servers drop older ones.
IDLE_LIFE = 25.0
#: While more than `_FEW` are idle, the limit is this instead, so that the app can have them.
_SURPLUS_LIFE, _FEW = 3.0, 2
_MOST_IDLE = 32
#: Even a busy connection is replaced after so many seconds, in case its host name has moved.
_RECYCLE = 600
#: Where a driver hides its socket, a connection that was idle for so many seconds gets a ping.
_PING_AFTER = 0.05
_WATCH_INTERVAL = 0.5

_connect_timeout: ContextVar[float] = ContextVar("connect_timeout")


class Link:
    """A driver's connection in autocommit mode: transactions begin and end in SQL."""

    home: Links
    #: The pool's record of the current checkout.
    handle: PoolProxiedConnection

    def __init__(self, engine: Engine, dialect: Dialect) -> None:
        dialect.before_connect()
        # An engine learns about its server from its first connection, and only its own pool makes
        # other threads wait for that. Later, a copy of that pool connects in the same way.
        is_first = engine.dialect.server_version_info is None
        self._source = (engine.pool if is_first else engine.pool.recreate()).connect()
        self.raw = cast(Any, self._source.dbapi_connection)
        self._source.detach()
        self.engine, self.driver, self._dialect = engine, engine.dialect, dialect
        self.raw.rollback()
        self.driver.set_isolation_level(self.raw, "AUTOCOMMIT")
        self._cursor = dialect.cursor(self.raw)
        self.fileno = dialect.fileno(self.raw)
        self._socket = None if self.fileno is None else os.fstat(self.fileno)
        #: What the dialect has set on this connection, so that it need not set it again.
        self.settings: object = None
        #: How long a server may take over one statement, and when this one was sent.
        self.timeout = IDLE_LIFE
        self.sent_at: float | None = None
        self.idle_since: float | None = None
        self.is_closed = False
        #: For a link that is lent: how the connection was when new, as the dialect notes it.
        self.baseline: Any = None
        #: The number under which the server knows the current borrower's transaction.
        self.label = 0
        #: Whether the borrower may have changed its role or schema, or what we cannot undo.
        self.may_have_moved = self.is_spoiled = False
        #: The borrower's cursors, and a lock that is held during each of its calls.
        self.cursors: weakref.WeakSet[Any] = weakref.WeakSet()
        self.call_lock = threading.RLock()
        self._has_failed = False

    def execute(self, sql: str, parameters: Any = None) -> Any:
        self.sent_at, self._has_failed = monotonic(), True
        try:
            if parameters is None:
                self._cursor.execute(sql)
            else:
                self._cursor.execute(sql, parameters)
        finally:
            self.sent_at = None
        self._has_failed = False
        return self._cursor

    def is_alive(self, idle_for: float) -> bool:
        """Whether the server is still there. This rarely takes a round trip."""
        if idle_for > IDLE_LIFE:
            return False
        if self._has_failed or (self.fileno is None and idle_for > _PING_AFTER):
            try:
                self.execute("SELECT 1").fetchall()
            except Exception:
                return False
        return not self.has_news()

    def has_news(self, timeout: float = 0) -> bool:
        """Whether the server has spoken unasked, which is mostly to hang up."""
        if self.fileno is None:
            return False
        poller = select.poll()
        poller.register(self.fileno, select.POLLIN)
        return bool(poller.poll(timeout * 1000))

    def own_socket(self) -> int | None:
        """`fileno`, unless the driver has closed it: the number may be another file's by now."""
        with suppress(OSError):
            fileno, before = self.fileno, self._socket
            if fileno is not None and before and os.path.samestat(os.fstat(fileno), before):
                return fileno
        return None

    def cut(self) -> None:
        """From any thread, make the statement in flight fail as a lost connection."""
        if (fileno := self.own_socket()) is not None:
            with suppress(OSError), socket.socket(fileno=os.dup(fileno)) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if not self.is_closed:
            self.fileno, self.is_closed = None, True
            with suppress(Exception):
                self._dialect.close(self)


class Links:
    """A pool of links, with a thread that cuts the silent ones and closes the idle ones."""

    def __init__(self, engine: Engine, dialect: Dialect) -> None:
        self._dialect = dialect
        self._connect: Any = partial(_connect, engine, dialect)
        self._start_afresh()
        _EVERY.add(self)

    def _start_afresh(self) -> None:
        self._pool = QueuePool(
            self._connect,
            pool_size=_MOST_IDLE,
            max_overflow=-1,
            use_lifo=True,
            recycle=-1 if self._dialect.single_writer else _RECYCLE,
            reset_on_return=None,
        )
        self._close_at_exit = weakref.finalize(self, self._pool.dispose)
        self._open: set[Link] = set()
        self._watchdog = threading.Lock()

    def take(self, timeout: float) -> Link:
        _connect_timeout.set(timeout)
        while True:
            handle = self._pool.connect()
            link = cast(Link, handle.dbapi_connection)
            idle_since, link.idle_since = link.idle_since, None
            link.home, link.handle, link.timeout = self, handle, timeout
            try:
                if idle_since is None:
                    self._adopt(link)
                    return link
                if self._dialect.checkout(link, monotonic() - idle_since):
                    return link
            except BaseException:
                self.discard(link)
                raise
            handle.invalidate()

    def give_back(self, link: Link) -> None:
        self._dialect.checkin(link)
        link.idle_since = monotonic()
        self._let_go(link).close()

    def discard(self, link: Link) -> None:
        self._dialect.checkin(link)
        self._let_go(link).invalidate()

    def close(self) -> None:
        """Close the idle links."""
        self._pool.dispose()

    @staticmethod
    def _let_go(link: Link) -> PoolProxiedConnection:
        handle = link.handle
        del link.home, link.handle  # an idle link must not keep its pool from being collected
        return handle

    def _adopt(self, link: Link) -> None:
        self._forget_closed()
        self._open.add(link)
        if not self._dialect.single_writer and self._watchdog.acquire(blocking=False):
            threading.Thread(target=self._watch, name="queue-service-watchdog", daemon=True).start()
        self._dialect.prepare(link)

    def _forget_closed(self) -> None:
        self._open.difference_update([link for link in self._open.copy() if link.is_closed])

    def _watch(self) -> None:
        while True:
            sleep(_WATCH_INTERVAL)
            self._forget_closed()
            now, links = monotonic(), self._open.copy()
            for link in links:  # keepalives miss a link that goes silent beyond a proxy
                if (sent_at := link.sent_at) and now - sent_at > link.timeout:
                    link.cut()
            idle = [now - since for link in links if (since := link.idle_since)]
            if max(idle, default=0) > (_SURPLUS_LIFE if len(idle) > _FEW else IDLE_LIFE):
                self.close()
            if not links:
                self._watchdog.release()
                # A link that was opened just now may have found the watchdog still running.
                if not self._open or not self._watchdog.acquire(blocking=False):
                    return

    def _after_fork_in_child(self) -> None:
        self._close_at_exit.detach()
        _INHERITED.extend([self._pool, self._open])
        for link in self._open:
            if (fileno := link.own_socket()) is not None:
                # The child can no longer write to this socket, or keep it open after the parent.
                with open(os.devnull) as nothing:
                    os.dup2(nothing.fileno(), fileno, inheritable=False)
        self._start_afresh()
        self._dialect.after_fork()


def _connect(engine: Engine, dialect: Dialect) -> Link:
    if dialect.own_engine or dialect.single_writer:
        return Link(engine, dialect)
    # The app's engine may have no timeout, and we must not give it one.
    arrival: Future[Link] = Future()

    def connect() -> None:
        try:
            arrival.set_result(Link(engine, dialect))
        except BaseException as error:
            arrival.set_exception(error)

    threading.Thread(target=copy_context().run, args=[connect], daemon=True).start()
    try:
        return arrival.result(_connect_timeout.get())
    except TimeoutError:
        arrival.add_done_callback(_close_late)
        raise


def _close_late(arrival: Future[Link]) -> None:
    if not arrival.exception():
        arrival.result().close()


_EVERY: weakref.WeakSet[Links] = weakref.WeakSet()
#: The parent's pools and connections. Closing one here would hang up on the parent.
_INHERITED: list[object] = []


def _after_fork_in_child() -> None:
    for links in list(_EVERY):
        links._after_fork_in_child()


os.register_at_fork(after_in_child=_after_fork_in_child)
