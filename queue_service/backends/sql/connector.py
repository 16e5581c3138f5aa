"""Runs transactions on our own connections, retries what is safe to, and explains the rest."""

import random
from collections.abc import Callable, Generator
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from queue_service.backends import greenlets
from queue_service.backends.sql import urls
from queue_service.backends.sql.async_limit import ASYNC_TRANSACTIONS, AsyncLimit
from queue_service.backends.sql.dialects.connection import Mode, OwnConnection, Row
from queue_service.backends.sql.errors import ErrorKind, explain, first_line
from queue_service.backends.sql.pool import Pool
from queue_service.backends.sql.transaction import OwnTransaction, Transaction
from queue_service.errors import (
    DatabaseBusy,
    DatabaseError,
    DatabaseUnavailable,
    SetupError,
    UsageError,
)

T = TypeVar("T")
Work = Callable[[Transaction], T]

#: A call waits so many seconds for a lock, or for a server to answer one statement.
CALL_TIMEOUT = 30.0
#: A runner waits less, because it has leases to renew and can try again.
RUNNER_TIMEOUT = 4.0


class Connector:
    """The part of `Database` that a worker's transaction needs too."""

    def __init__(self, target: urls.Target, async_transactions: int = ASYNC_TRANSACTIONS) -> None:
        self.engine, self.dialect = urls.resolve(target)
        self._pool = Pool(self.engine, self.dialect)
        # Whatever a worker sets on a server's connection must not reach our own queries.
        shared = self.dialect.single_writer
        self.worker_pool = self._pool if shared else Pool(self.engine, self.dialect)
        self.async_limit = AsyncLimit(1 if shared else async_transactions)
        self.driver_error: type[Exception] = self.engine.dialect.loaded_dbapi.Error
        #: It is added to the database's clock, in microseconds. Only tests move it.
        self.clock_offset = 0
        #: Whether the schema is known to be current.
        self.ready = False
        #: If set, why it cannot be used yet.
        self.refusal: str | None = None
        #: It is equal only for two that are sure to be one database. Equal URLs are not enough,
        #: because an app's engine may lead elsewhere through `connect_args` or a `creator`.
        self.key = self.engine.url if self.dialect.own_engine else self.engine.pool
        self._joinable: WeakSet[Engine] = WeakSet([self.engine])
        if original := getattr(target, "sync_engine", None):  # Our engine was made from it.
            self._joinable.add(original)
        self._sameness: WeakKeyDictionary[Engine, bool] = WeakKeyDictionary()

    def __str__(self) -> str:
        return urls.display(self.engine.url)

    def close(self) -> None:
        self._pool.close_idle()
        self.worker_pool.close_idle()

    def is_same(self, other: "Connector") -> bool:
        """Whether both have one URL, and it leads to the same tables."""
        if other is self or other.key == self.key:
            return True
        if other.engine.url != self.engine.url:
            return False
        if other.engine not in self._sameness:
            self._sameness[other.engine] = self._identity() == other._identity()
        return self._sameness[other.engine]

    def require_usable(self) -> None:
        if self.refusal:
            raise SetupError(self.refusal)

    def require_same(self, theirs: Connection | Engine) -> None:
        """URLs cannot tell, because one database has many, with other drivers, hosts and users."""
        engine = theirs.engine
        if engine in self._joinable:
            return
        self.require_usable()
        if isinstance(theirs, Engine):
            with theirs.connect() as connection:
                self.require_same(connection)
            return
        if not isinstance(self.dialect, urls.dialect_of(engine.url)) or not self.dialect.is_same(
            tuple(theirs.exec_driver_sql(self.dialect.identity).all()[0]), self._identity
        ):
            raise UsageError(
                f"This connection or session is to {urls.display(engine.url)}, but the queue is in"
                f" {self}. One transaction cannot span both: keep them in one database."
            )
        self._joinable.add(engine)

    def yield_to_app(self, expected: float = 0) -> None:
        """Before a background write of `expected` seconds, let the app's SQLite writers in."""
        self.dialect.yield_to_app(expected)

    def listen(self) -> Generator[list[str] | None, None, None]:
        own = self._connect(self._pool, RUNNER_TIMEOUT)
        try:
            yield from own.listen()
        finally:
            self._pool.release(own, reuse=False)

    def begin_worker(self, timeout: float, expected: float, label: int) -> OwnConnection:
        """Return a connection from `worker_pool`, in a new transaction."""
        if self.dialect.has_moved():
            self.ready = False
        return _retry(CALL_TIMEOUT, self._begin_worker, timeout, expected, label)

    def terminate(self, label: int) -> None:
        """Try to end the worker transaction with this label, and its query, in any process."""
        if not self.dialect.single_writer:
            with suppress(DatabaseError):
                self._run(lambda tx: tx.own.terminate(label), Mode.READ, RUNNER_TIMEOUT)

    def roll_back(
        self, own: OwnConnection, error: BaseException | None, *, is_worker: bool = False
    ) -> None:
        """The connection is used again only if it is known to be sound."""
        is_sound = False
        try:
            if error and self.error_kind(error) in (ErrorKind.LOST, ErrorKind.READ_ONLY):
                self.close()  # The idle connections lead to the same server.
            elif error is None or isinstance(error, Exception):
                if not is_worker:
                    own.rollback()
                is_sound = not is_worker or own.end_worker(commit=False)
        except self.driver_error:
            pass
        finally:
            (self.worker_pool if is_worker else self._pool).release(own, reuse=is_sound)

    def error_kind(self, error: BaseException) -> ErrorKind:
        """Classify a database error, whether it is raw or wrapped by SQLAlchemy."""
        cause = error.orig if isinstance(error, DBAPIError) else error
        if isinstance(cause, self.driver_error):
            return self.dialect.classify(cause)
        return ErrorKind.OTHER

    def explain(self, error: Exception, *, committing: bool = False) -> DatabaseError:
        kind = self.error_kind(error)
        if kind is ErrorKind.OTHER:
            self.ready = False  # The tables may have been dropped.
        return explain(kind, str(self), first_line(error), committing)

    def _identity(self) -> Row:
        return tuple(self._run(lambda tx: tx.send(self.dialect.identity).rows[0]))

    def _run(
        self,
        work: Callable[[OwnTransaction], T],
        mode: Mode = Mode.READ,
        timeout: float = CALL_TIMEOUT,
    ) -> T:
        result: T = _retry(timeout, self._attempt, work, mode, timeout)
        return result

    def _attempt(self, work: Callable[[OwnTransaction], T], mode: Mode, timeout: float) -> T:
        if self.async_limit.loops and self.dialect.single_writer and mode is not Mode.READ:
            self.async_limit.refuse_to_block()
        own = self._connect(self._pool, timeout)
        committing = False
        try:
            in_transaction, is_write = own.begin(mode), mode is not Mode.READ
            # A claim that may have committed can be repeated, because its lease will lapse.
            committing = mode is Mode.ONE_WRITE and not in_transaction
            result = work(OwnTransaction(self.dialect, self.clock_offset, own))
            if is_write:
                committing = True
                own.commit(in_transaction)
        except BaseException as error:
            self.roll_back(own, error)
            if isinstance(error, self.driver_error):
                raise self.explain(error, committing=committing) from None
            raise
        self._pool.release(own)
        return result

    def _begin_worker(self, timeout: float, expected: float, label: int) -> OwnConnection:
        own = self._connect(self.worker_pool, RUNNER_TIMEOUT)
        try:
            self.yield_to_app(expected)
            own.begin_worker(timeout, label)
        except BaseException as error:
            if self.error_kind(error) in (ErrorKind.LOST, ErrorKind.READ_ONLY):
                self.close()
            self.worker_pool.release(own, reuse=False)
            if isinstance(error, self.driver_error):
                raise self.explain(error) from None
            raise
        own.timeout = CALL_TIMEOUT
        return own

    def _connect(self, pool: Pool, timeout: float) -> OwnConnection:
        self.require_usable()
        try:
            return pool.take(timeout)
        except TimeoutError:
            raise explain(ErrorKind.LOST, str(self), f"no answer in {timeout:g} s") from None
        except (TypeError, self.driver_error, DBAPIError) as error:
            if self.error_kind(error) in (ErrorKind.CONTENDED, ErrorKind.FULL):
                raise self.explain(error) from None
            if not self.dialect.is_bad_option(getattr(error, "orig", error)):
                raise explain(ErrorKind.LOST, str(self), first_line(error)) from None
            raise SetupError(
                f"The URL of {self} has an option that its driver, {self.engine.driver}, does not"
                f" take ({first_line(error)}). Remove it, or spell it as that driver does."
            ) from None


def _retry(timeout: float, attempt: Callable[..., T], *arguments: Any) -> T:
    """Wait out locks and reconnect once, but never repeat what may have been committed."""
    began, reconnected = monotonic(), False
    while True:
        try:
            return attempt(*arguments)
        except DatabaseUnavailable as error:
            waited = monotonic() - began
            if isinstance(error, DatabaseBusy) and waited < timeout:
                greenlets.sleep(random.uniform(0, min(0.005 + waited, 0.1)))
            elif type(error) is DatabaseUnavailable and not reconnected and waited < 1:
                reconnected = True
            else:
                raise
