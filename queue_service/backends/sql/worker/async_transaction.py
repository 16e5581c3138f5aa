"""The transaction of an async function: the sync one, with each wait moved off the event loop.

An `AsyncSession` calls its sync session within a greenlet. Where that reaches the driver, we hand
the call to the transaction's thread and await it. So every check in `guard.py` holds unchanged.
"""

import asyncio
import sqlite3
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from copy import copy
from functools import cached_property, partial
from time import monotonic
from typing import Any, TypeVar

from sqlalchemy import Engine
from sqlalchemy.dialects.sqlite.base import SQLiteExecutionContext
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, AsyncSession
from sqlalchemy.orm import Session

from queue_service.backends import greenlets
from queue_service.backends.sql.connector import Connector
from queue_service.backends.sql.dialects.connection import OwnConnection
from queue_service.backends.sql.transaction_threads import TransactionThread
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
        self._thread = TransactionThread(connector.transaction_threads, lambda: self.begun)
        #: A batch step is begun and committed by a slot's thread, which is free to wait.
        self._sync_caller = None if greenlets.can_await() else threading.get_ident()

    @property
    def is_waiting(self) -> bool:
        return self._thread.is_waiting

    @property
    def would_block(self) -> bool:
        if threading.get_ident() == self._sync_caller:
            return False
        return greenlets.running_loop() is not None and not greenlets.can_await()

    def argument(self, name: str) -> Any:
        return self._async_session if name == "session" else self._async_connection

    def wait_for(self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        if self._thread.is_current or not self._needs_thread():
            return call(*args, **kwargs)
        if self.would_block:
            raise UsageError(
                "This call would block the event loop within an async transaction. Await its async"
                " form, such as aenqueue, acreate_item, context.aeach or session.refresh."
            )
        job = partial(
            self._run_job, partial(copy_context().run, call, *args, **kwargs), monotonic()
        )
        result: T
        if greenlets.can_await():
            result, error = greenlets.wait(self._await_job(job))
        else:
            self._thread.submit(partial(job, (answer := Future[Any]()).set_result))
            result, error = answer.result()
        if error:
            raise error
        return result

    def abort(self) -> None:
        super().abort()
        self._thread.stop_waiting()
        if self.begun:  # The function may go on for long, and others need the thread.
            self._thread.submit(partial(super()._release, None))

    def use(self) -> OwnConnection:
        return self.wait_for(super().use)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return self.wait_for(super().call, *args, **kwargs)

    def rollback(self) -> None:
        self._if_in_use(super().rollback)

    def _send(self, work: Callable[[OwnConnection], T]) -> T:
        return self.wait_for(partial(super()._send, work))

    def _commit(self) -> None:
        self._if_in_use(super()._commit)

    def _on_commit(self) -> None:
        self._if_in_use(super()._on_commit)

    def _release(self, error: BaseException | None) -> None:
        self._if_in_use(super()._release, error)

    def _if_in_use(self, call: Callable[..., None], *args: Any) -> None:
        """A transaction that has not begun needs no thread to end."""
        if self.begun or self._thread.is_wanted:
            self.wait_for(call, *args)
        else:
            call(*args)

    def _needs_thread(self) -> bool:
        """Otherwise the call raises, or has nothing to do."""
        if self.is_inherited:
            return False
        return self.begun or (not self._is_aborted and (self._thread.is_wanted or not self.ended))

    def _run_job(self, call: Callable[[], Any], asked_at: float, answer: Any) -> None:
        if not self.begun:
            self.waited += monotonic() - asked_at
        try:
            outcome: tuple[Any, BaseException | None] = call(), None
        except BaseException as error:
            outcome = None, error
        answer(outcome)

    async def _await_job(self, job: Callable[[Any], None]) -> Any:
        loop = self._thread.loop = asyncio.get_running_loop()
        waiter = loop.create_future()

        def answer(outcome: object) -> None:
            if not waiter.done():
                waiter.set_result(outcome)

        self._thread.submit(lambda: job(lambda outcome: loop.call_soon_threadsafe(answer, outcome)))
        try:
            return await waiter
        except asyncio.CancelledError:
            # Nobody will learn whether the statement ran, so none of the work may be committed.
            self._is_aborted = True
            in_thread(self.abort)
            raise

    def _new_proxy(self) -> ConnectionProxy:
        return _BufferingProxy(self, self._on_commit)

    @cached_property
    def _async_connection(self) -> AsyncConnection:
        return AsyncConnection(AsyncEngine(self._engine), self.connection)

    @cached_property
    def _async_session(self) -> AsyncSession:
        session = self.session
        if isinstance(self._their_session, AsyncSession):
            return self._their_session
        if not self._session_factory:  # An expired attribute could not be loaded without an await.
            session.expire_on_commit = False
        same: Callable[..., Session] = lambda **_: session  # noqa: E731
        return AsyncSession(sync_session_class=same)  # type: ignore[arg-type]


class _BufferingProxy(ConnectionProxy):
    def cursor(self, *arguments: Any, **options: Any) -> Any:
        """SQLAlchemy gives a cursor a name or a class only if its rows are to be streamed."""
        open_cursor = partial(super().cursor, *arguments, **options)
        if arguments:
            return self._guard.wait_for(open_cursor)
        return _BufferedCursor(self, self._guard.wait_for, open_cursor)


class _BufferedCursor:
    """It holds all of its rows, because the user reads those of `execute` without an await."""

    description, rowcount, lastrowid, arraysize = None, -1, None, 1

    def __init__(
        self, proxy: ConnectionProxy, wait_for: Callable[..., Any], open_cursor: Callable[[], Any]
    ) -> None:
        self.connection, self._wait_for, self._open_cursor = proxy, wait_for, open_cursor
        self._rows: deque[Any] = deque()

    def execute(self, *arguments: Any) -> None:
        self._wait_for(self._send, "execute", arguments)

    def executemany(self, *arguments: Any) -> None:
        self._wait_for(self._send, "executemany", arguments)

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
        with self._open_cursor() as cursor:
            getattr(cursor, method)(*arguments)
            self.description = cursor.description
            self._rows = deque(cursor.fetchall() if self.description else ())
            self.rowcount, self.lastrowid = cursor.rowcount, getattr(cursor, "lastrowid", None)
