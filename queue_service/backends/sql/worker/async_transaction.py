"""The transaction of an async function: the sync one, with each wait moved off the event loop.

An `AsyncSession` calls its sync session within a greenlet. Where that reaches the driver, we await
psycopg's socket, or a thread that calls any other driver. So every check in `guard.py` still holds.
"""

import asyncio
import sqlite3
import threading
from collections import deque
from collections.abc import Callable
from contextlib import closing
from contextvars import copy_context
from copy import copy
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from greenlet import getcurrent
from sqlalchemy import Engine
from sqlalchemy.dialects.sqlite.base import SQLiteExecutionContext
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession

from queue_service.backends import greenlets
from queue_service.backends.permits import Permits
from queue_service.backends.sql.connector import Connector
from queue_service.backends.sql.dialects.connection import OwnConnection
from queue_service.backends.sql.worker.guard import GuardedTransaction
from queue_service.backends.sql.worker.proxies import ConnectionProxy
from queue_service.backends.sql.worker.transaction import SQLWorkerTransaction, engine_for_workers
from queue_service.backends.threads import in_thread
from queue_service.errors import UsageError

T = TypeVar("T")


class _StreamingOnSQLite(SQLiteExecutionContext):
    def create_server_side_cursor(self) -> Any:
        return self._dbapi_connection.cursor(sqlite3.Cursor)


def engine_for_async_workers(theirs: Engine) -> Engine:
    """Call it after the first connection, from which the dialect learns about its server."""
    dialect = copy(theirs.dialect)
    dialect.is_async = True
    if dialect.name == "sqlite":
        dialect.supports_server_side_cursors = True
        dialect.execution_ctx_cls = _StreamingOnSQLite
    return engine_for_workers(theirs, dialect)


class AsyncWorkerTransaction(SQLWorkerTransaction):
    def __init__(self, connector: Connector, *arguments: Any) -> None:
        super().__init__(connector, *arguments)
        self._limit, self._is_waiting = connector.async_limit, False
        #: Tasks and threads that share the transaction take turns, and this is whose turn it is.
        self._turn = Permits(1)
        self._caller: object = None
        #: A batch step is begun and committed by a slot's thread, which is free to wait.
        self._sync_caller = None if greenlets.can_await() else threading.get_ident()

    @property
    def is_waiting(self) -> bool:
        return self._is_waiting

    @property
    def would_block(self) -> bool:
        if greenlets.can_await() or threading.get_ident() == self._sync_caller:
            return False
        return greenlets.running_loop() is not None

    def argument(self, name: str) -> Any:
        sync = getattr(self, name)
        if name in self._given:
            return self._given[name]
        if name == "connection":
            return self._given.setdefault(name, AsyncConnection(AsyncEngine(self._engine), sync))
        if not self._session_factory:  # An expired attribute could not be loaded without an await.
            sync.expire_on_commit = False
        same: Any = lambda **_: sync  # noqa: E731
        return self._given.setdefault(name, AsyncSession(sync_session_class=same))

    def wait_for(self, call: Callable[[], T]) -> T:
        if self._caller is getcurrent() or not self._may_wait():
            return call()
        if self.would_block:
            raise UsageError(
                "This call would block the event loop within an async transaction. Await its async"
                " form, such as aenqueue, acreate_item, context.aeach or session.refresh."
            )
        try:
            self._wait_for_turn()
            if self.connector.dialect.can_await(self.connector.engine) or not greenlets.can_await():
                return self._take_turn(call)
            future = self._limit.threads.submit(copy_context().run, self._take_turn, call)
            return greenlets.result(future)
        except asyncio.CancelledError:
            # Nobody will learn whether the statement ran, so none of the work may be committed.
            self._is_aborted = True
            in_thread(self.abort)
            raise

    def abort(self) -> None:
        super().abort()
        # The function may go on for long, or be cancelled again while it tries to clean up.
        self._return_permit()
        self._release(None)

    def use(self) -> OwnConnection:
        return self.wait_for(super().use)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self.wait_for(partial(super().call, *args, **kwargs))

    def rollback(self) -> None:
        self._if_in_use(super().rollback)

    def _send(self, work: Callable[[OwnConnection], T]) -> T:
        return self.wait_for(partial(super()._send, work))

    def _commit(self) -> None:
        self._if_in_use(super()._commit)

    def _commit_if_only_read(self) -> bool:
        return self.begun and self.wait_for(super()._commit_if_only_read)

    def _on_commit(self) -> None:
        self._if_in_use(super()._on_commit)

    def _release(self, error: BaseException | None) -> None:
        self._if_in_use(partial(super()._release, error))

    def _if_in_use(self, call: Callable[[], None]) -> None:
        """A transaction that has not begun needs no permit to end."""
        if self.begun or self in self._limit.loops:
            self.wait_for(call)
        else:
            call()

    def _may_wait(self) -> bool:
        """Otherwise a call raises, or has nothing to do."""
        if self.is_inherited:
            return False
        is_beginning = self in self._limit.loops
        return self.begun or not (self._is_aborted or (self.ended and not is_beginning))

    def _wait_for_turn(self) -> None:
        self._turn.acquire()
        if self.begun or self._is_aborted or self.ended:
            return
        self._is_waiting, asked_at = True, monotonic()
        try:
            self._limit.permits.acquire()
        except BaseException:
            self._turn.release()
            raise
        finally:
            self._is_waiting = False
        self._limit.loops[self] = greenlets.running_loop()
        self.waited += monotonic() - asked_at

    def _take_turn(self, call: Callable[[], T]) -> T:
        self._caller = getcurrent()
        try:
            return call()
        finally:
            self._caller = None
            if not self.begun:
                self._return_permit()
            self._turn.release()

    def _return_permit(self) -> None:
        if self._limit.loops.pop(self, self) is not self:
            self._limit.permits.release()

    def _new_proxy(self) -> ConnectionProxy:
        return _BufferingProxy(self, self._on_commit)


class _BufferingProxy(ConnectionProxy):
    def cursor(self, *arguments: Any, **options: Any) -> Any:
        """SQLAlchemy gives a cursor a name or a class only if its rows are to be streamed."""
        if arguments:
            return self._guard.wait_for(partial(super().cursor, *arguments, **options))
        return _BufferedCursor(self, self._guard, options)


class _BufferedCursor:
    """It holds all of its rows, because the user reads those of `execute` without an await."""

    description, rowcount, lastrowid, arraysize = None, -1, None, 1

    def __init__(self, proxy: ConnectionProxy, guard: GuardedTransaction, options: Any) -> None:
        self.connection, self._guard, self._options = proxy, guard, options
        self._rows: deque[Any] = deque()

    def execute(self, *arguments: Any) -> None:
        self._guard.wait_for(partial(self._send, "execute", arguments))

    def executemany(self, *arguments: Any) -> None:
        self._guard.wait_for(partial(self._send, "executemany", arguments))

    def fetchone(self) -> Any:
        return self._rows.popleft() if self._rows else None

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return [self._rows.popleft() for _ in range(min(size or self.arraysize, len(self._rows)))]

    def fetchall(self) -> list[Any]:
        return self.fetchmany(len(self._rows))

    def close(self) -> None:
        self._rows.clear()

    async def _async_soft_close(self) -> None:
        """SQLAlchemy expects this of an async driver's cursor."""

    def _send(self, method: str, arguments: tuple[Any, ...]) -> None:
        guard = self._guard
        own = guard.use()
        with own.call_lock, closing(guard.call(own, own.raw, "cursor", **self._options)) as cursor:
            guard.call(own, cursor, method, *arguments)
            self.description = cursor.description
            self._rows = deque(guard.call(own, cursor, "fetchall") if self.description else ())
            self.rowcount, self.lastrowid = cursor.rowcount, getattr(cursor, "lastrowid", None)
