"""One database. It keeps the schema current, and chooses whose transaction a query runs in."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError, UnboundExecutionError

from queue_service.backends import greenlets
from queue_service.backends.sql import schema, urls
from queue_service.backends.sql.async_limit import ASYNC_TRANSACTIONS
from queue_service.backends.sql.borrowed import HIDDEN_TABLES, BorrowedPool, Lender
from queue_service.backends.sql.connector import CALL_TIMEOUT, RUNNER_TIMEOUT, Connector, Work
from queue_service.backends.sql.dialects.base import Dialect
from queue_service.backends.sql.dialects.connection import Mode
from queue_service.backends.sql.transaction import JoinedTransaction, Transaction
from queue_service.backends.sql.worker.proxies import ConnectionProxy
from queue_service.backends.sql.worker.transaction import (
    CURRENT,
    SQLWorkerTransaction,
    engine_for_workers,
)
from queue_service.errors import SetupError, UsageError

__all__ = ["CALL_TIMEOUT", "RUNNER_TIMEOUT", "Database"]

T = TypeVar("T")

_LONGEST_UPGRADE = 3600.0


class Database(Connector):
    #: Whether a worker's transaction covers Django's ORM.
    covers_orm = False
    _migrate_command = "queue-service migrate"
    _transaction_class = SQLWorkerTransaction

    def __init__(
        self,
        target: urls.Target,
        *,
        auto_migrate: bool = True,
        session_factory: Any = None,
        async_transactions: int = ASYNC_TRANSACTIONS,
    ) -> None:
        super().__init__(target, async_transactions)
        self._auto_migrate, self._session_factory = auto_migrate, session_factory
        self._worker_engine: Engine | None = None
        self._async_limit = async_transactions
        self._async_worker_engine: Engine | None = None
        self._schema: str | None = None
        #: While the harness works inside a test's transaction, this returns its connection.
        self.test_connection: Callable[[], Connection] | None = None

    def move_to(self, target: urls.Target, session_factory: Any) -> None:
        """Become that database in place, for a service that is made before its app."""
        options: Any = {"auto_migrate": self._auto_migrate, "async_transactions": self._async_limit}
        vars(self).update(vars(Database(target, session_factory=session_factory, **options)))

    def retarget(self, target: urls.Target) -> Callable[[], None]:
        """For tests, become another database in place until the returned function is called."""
        before = dict(vars(self))
        vars(self).update(vars(Database(target, session_factory=self._session_factory)))

        def restore() -> None:
            self.close()
            vars(self).update(before)

        return restore

    @contextmanager
    def under_test(self, target: Any) -> Iterator[None]:
        """Use a test's database or connection. Without one, use a temporary database."""
        is_connection = isinstance(target, Connection) or hasattr(target, "get_bind")
        if hasattr(target, "run_sync"):
            raise UsageError("The harness cannot work in an async transaction. Give it the engine.")
        current = _following(target) if is_connection else None
        connection = current() if current else None
        restore = self.retarget(
            urls.of_engine(connection.engine) if connection else target or "memory://"
        )
        self.test_connection = current
        try:
            if connection and self.dialect.ddl_commits:
                with closing(self):  # Making tables commits there, so another connection does it.
                    self.prepare()
            with (
                self.borrowing(lambda: _lend(current(), self.dialect)) if current else nullcontext()
            ):
                self.prepare()
                yield
        finally:
            restore()

    @contextmanager
    def borrowing(self, lender: Lender) -> Iterator[None]:
        """Do everything on the one connection that `lender` gives."""
        pools = self._pool, self.worker_pool
        self._pool = self.worker_pool = BorrowedPool(self.engine, self.dialect, lender)
        try:
            yield
        finally:
            self._pool, self.worker_pool = pools

    @property
    def is_borrowed(self) -> bool:
        return isinstance(self._pool, BorrowedPool)

    def needs_one_thread(self) -> bool:
        return self.is_borrowed

    def worker_transaction(self, timeout: float, label: int = 0) -> SQLWorkerTransaction:
        engine = self._worker_engine = self._worker_engine or engine_for_workers(self.engine)
        return self._transaction_class(self, engine, self._session_factory, timeout, label)

    def async_worker_transaction(self, timeout: float, label: int) -> SQLWorkerTransaction:
        from queue_service.backends.sql.worker import async_transaction as module

        engine = self._async_worker_engine or module.engine_for_async_workers(self.engine)
        self._async_worker_engine = engine
        return module.AsyncWorkerTransaction(self, engine, self._session_factory, timeout, label)

    async def in_thread(self, call: Callable[[], T]) -> T:
        return await asyncio.to_thread(call)

    async def call_from_async(self, call: Callable[..., T], connection: Any) -> T:
        """Make a blocking call, which takes `connection`, without blocking the event loop."""
        if connection is None:
            worker = CURRENT.get()
            joins_async = worker and worker.would_block and self._running_worker()
            return await (greenlets.run_sync if joins_async else asyncio.to_thread)(call)
        if hasattr(connection, "registry"):  # It is an async_scoped_session.
            connection = connection()
        if not hasattr(connection, "run_sync"):
            raise UsageError(
                f"connection is a {type(connection).__name__}: give an AsyncConnection or an"
                " AsyncSession, or call the sync form, such as create_item or batch.start."
            )
        if not (self.ready or self.dialect.single_writer):
            await asyncio.to_thread(self.prepare)
        result: T = await connection.run_sync(lambda sync: call(connection=sync))
        return result

    def read(self, work: Work[T], *, timeout: float = CALL_TIMEOUT) -> T:
        """Run queries, each of which sees what is committed at that moment."""
        worker = self._running_worker()
        if worker and worker.begun and not worker.would_block:
            return worker.run(work)
        self.prepare(timeout)
        return self._run(work, Mode.READ, timeout)

    def write(
        self,
        work: Work[T],
        *,
        connection: Any = None,
        mode: Mode = Mode.TRANSACTION,
        several_writes: bool = False,
        timeout: float = CALL_TIMEOUT,
    ) -> T:
        """Run `work` in the caller's transaction, the running worker's, or a new one.

        In a new one it may be called again after a deadlock, so it must change nothing else.
        `mode` is for that one. `several_writes` asks for a savepoint in the caller's transaction,
        so that they are not left with half of the work.
        """
        worker = self._running_worker()
        if connection is not None:
            connection = _connection_of(connection)
            if not (worker and worker.owns(connection)):
                return self._join(connection, work, several_writes)
        if worker:
            return worker.run(work)
        self.prepare(timeout)
        return self._run(work, mode, timeout)

    def running_label(self, connection: Any) -> int | None:
        """The label of the worker's transaction that a write with this `connection` would join."""
        if connection is not None:
            return _worker_label(_connection_of(connection))
        return worker.label if (worker := self._running_worker()) else None

    def prepare(self, timeout: float = CALL_TIMEOUT) -> None:
        """Make sure of the schema: once, or each time if a test may have rolled it back."""
        if self.dialect.has_moved() or not self.ready or self.is_borrowed:
            self.ready = False
            if not self._run(self._is_current, Mode.READ, timeout):
                self._require_auto_migrate()
                if self.is_borrowed and self.dialect.ddl_commits:  # Another connection made them.
                    raise SetupError(HIDDEN_TABLES)
                self.migrate()
            self.ready = True

    def migrate(self) -> None:
        with self.altering_schema() as connection:
            if not self._is_current(self._joined(connection)):
                schema.upgrade(connection)

    @contextmanager
    def altering_schema(self) -> Iterator[Connection]:
        """Give a connection in a transaction that no other upgrade runs beside."""
        self._run(lambda tx: None)  # This lets the engine learn the server's version.
        try:
            with self.worker_transaction(_LONGEST_UPGRADE) as transaction:
                transaction.allow_schema_changes()
                self.dialect.lock_schema(transaction.connection)
                yield transaction.connection
                transaction.commit(lambda tx: None)
        except DBAPIError as error:
            raise self.explain(error) from None

    def _running_worker(self) -> SQLWorkerTransaction | None:
        worker = CURRENT.get()
        return worker if worker and worker.is_open and self.is_same(worker.connector) else None

    def _join(self, connection: Connection, work: Work[T], savepoint: bool) -> T:
        self._prepare_to_join()
        if not connection.in_transaction():
            connection.begin()
        self.require_same(connection)
        # A worker's driver may be in autocommit mode, although we have begun a transaction in SQL.
        if not (_worker_label(connection) or self.dialect.can_join(connection)):
            return self.write(work)  # Under autocommit this is the same, and is all or nothing.
        sees_only_committed = self.dialect.join(connection)
        tx = self._joined(connection, self._schema)
        if not self.ready:
            # The caller holds SQLite's only write lock, and may yet roll the schema back.
            if self._is_current(tx):
                self.ready = sees_only_committed
            else:
                self._require_auto_migrate()
                schema.upgrade(connection)
        with connection.begin_nested() if savepoint else nullcontext():
            return work(tx)

    def _prepare_to_join(self) -> None:
        """On SQLite, the caller's lock could keep another connection from even reading."""
        if self.is_borrowed or not self.dialect.single_writer:
            self.prepare()
        if not (self._schema or self.dialect.single_writer):
            self._schema = self._identity()[0]

    def _joined(self, connection: Connection, schema: str | None = None) -> Transaction:
        read = None if self.is_borrowed else self._run
        return JoinedTransaction(self.dialect, self.clock_offset, connection, read, schema)

    def _is_current(self, tx: Transaction) -> bool:
        return schema.is_current(tx, str(self))

    def _require_auto_migrate(self) -> None:
        if not self._auto_migrate:
            raise SetupError(
                f"The schema in {self} is missing or out of date. Run: {self._migrate_command}"
            )


def _following(given: Any) -> Callable[[], Connection]:
    """A session that commits or rolls back gives up its connection, and later takes another."""
    own = given() if callable(given) else given  # A scoped session is another one within a call.
    connection = _connection_of(own)

    def current() -> Connection:
        nonlocal connection
        if connection.closed:
            connection = _connection_of(own)
        return connection

    return current


def _lend(connection: Connection, dialect: Dialect) -> tuple[Any, bool]:
    if not connection.in_transaction():
        connection.begin()
    if not dialect.can_join(connection):
        raise UsageError("The test's connection is in autocommit mode. Give one that is not.")
    raw: Any = connection.connection.dbapi_connection
    # SQLite's driver begins only before a plain write. Until then, RELEASE would commit.
    if connection.dialect.name == "sqlite" and not raw.in_transaction:
        raw.execute("BEGIN")
    return raw, True


def _worker_label(connection: Connection) -> int | None:
    """If it was given to a worker, the label of that worker's transaction."""
    raw: Any = connection.connection.dbapi_connection
    return raw.worker_label if isinstance(raw, ConnectionProxy) else None


def _connection_of(given: Any) -> Connection:
    if isinstance(given, Connection):
        return given
    if hasattr(given, "run_sync"):
        raise UsageError(
            "This connection is async, so await the async form instead: acreate_item,"
            " acreate_items, acancel_item, a task's aenqueue or a batch's astart."
        )
    if not hasattr(given, "get_bind"):
        raise UsageError(
            f"connection is a {type(given).__name__}: give a SQLAlchemy Connection or Session."
        )
    try:
        connection: Connection = given.connection()
    except UnboundExecutionError:
        raise UsageError(
            "This session has no single engine. Give session.connection(bind_arguments=...)."
        ) from None
    return connection
