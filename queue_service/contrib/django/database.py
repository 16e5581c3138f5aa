"""Chooses between Django's connection and ours.

Enqueueing always uses Django's, and so does everything within an `atomic` block. Runners and the
dashboard otherwise use ours, which have timeouts and retries.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn, TypeVar

from asgiref.sync import sync_to_async
from django.db import DEFAULT_DB_ALIAS, OperationalError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils.connection import ConnectionProxy

from queue_service.backends.sql import queues, urls
from queue_service.backends.sql.connector import CALL_TIMEOUT, Work
from queue_service.backends.sql.database import Database
from queue_service.backends.sql.dialects.connection import Mode
from queue_service.backends.sql.transaction import CallersTransaction, Result
from queue_service.contrib.django import engine
from queue_service.contrib.django.atomic import NOT_ASYNC, AtomicTransaction
from queue_service.contrib.django.connections import FreshConnections
from queue_service.contrib.django.harness import shared_with_async_code, simulated_autocommit
from queue_service.contrib.django.wrappers import real_connection
from queue_service.errors import SetupError, UsageError
from queue_service.runner.around import AroundCall

T = TypeVar("T")


class DjangoDatabase(Database):
    covers_orm = True
    _migrate_command = "manage.py migrate"
    _transaction_class = AtomicTransaction

    def __init__(self, target: urls.Target, **_: Any) -> None:
        super().__init__(target, auto_migrate=False)
        self._name = self._configured_name = _name()
        self._around_call: AroundCall = FreshConnections

    def around_call(self) -> AbstractContextManager[Any]:
        """What is held around each call of the user's code."""
        return self._around_call()

    def read(self, work: Work[T], *, timeout: float = CALL_TIMEOUT) -> T:
        self._follow_settings()
        if not self._running_worker() and self._must_join(wrapper := connections[DEFAULT_DB_ALIAS]):
            return self._run_on(wrapper, work, Mode.READ)
        return super().read(work, timeout=timeout)

    def write(self, work: Work[T], **options: Any) -> T:
        self._follow_settings()
        is_enqueueing = "connection" in options  # Only those writes can be given a connection.
        connection = options["connection"] = _unless_djangos(options.get("connection"))
        if connection is None and not self._running_worker():
            wrapper = connections[DEFAULT_DB_ALIAS]
            if is_enqueueing or self._must_join(wrapper):
                mode = Mode.ONE_WRITE if options.get("mode") is Mode.ONE_WRITE else Mode.TRANSACTION
                return self._run_on(wrapper, work, mode, options.get("several_writes", False))
        return super().write(work, **options)

    def running_label(self, connection: Any) -> int | None:
        return super().running_label(_unless_djangos(connection))

    async def in_thread(self, call: Callable[[], T]) -> T:
        """It is the thread that has the caller's connection."""
        return await sync_to_async(call)()

    async def call_from_async(self, call: Callable[..., T], connection: Any) -> T:
        return await self.in_thread(partial(call, connection=connection))

    def async_worker_transaction(self, timeout: float, label: int) -> NoReturn:
        raise SetupError(f"This function needs a transaction. {NOT_ASYNC}")

    def needs_one_thread(self) -> bool:
        self._follow_settings()
        if self._must_join(connections[DEFAULT_DB_ALIAS]):
            raise SetupError(
                "Items and batches cannot run inside atomic(), or on an in-memory database. In a"
                " test, use queue_service.testing.Harness. In a view, use @non_atomic_requests."
            )
        return self.is_borrowed

    def migrate(self) -> None:
        self._follow_settings()
        wrapper = connections[DEFAULT_DB_ALIAS]
        is_alone = _is_in_memory(wrapper) and not self.is_borrowed
        with self._borrowing_from(wrapper) if is_alone else nullcontext():
            super().migrate()

    @contextmanager
    def under_test(self, target: Any) -> Iterator[None]:
        self._follow_settings()
        wrapper = connections[DEFAULT_DB_ALIAS]
        if _unless_djangos(target) is not None:
            raise UsageError("In Django, the harness uses the test's database. Give it no other.")
        is_rolled_back = _in_transaction(wrapper)
        if not (is_rolled_back or self._is_for_tests(wrapper)):
            raise SetupError(
                f"The harness would work on the real database, {self}. Use it in a TestCase or a"
                " TransactionTestCase, or with pytest-django's db fixture."
            )
        with ExitStack() as stack:
            stack.callback(setattr, self, "clock_offset", self.clock_offset)
            stack.enter_context(self._borrowing_from(wrapper))
            stack.enter_context(shared_with_async_code())
            self.prepare()
            stack.callback(setattr, self, "_around_call", self._around_call)
            if is_rolled_back:
                self._around_call = partial(simulated_autocommit, wrapper, self.worker_pool)
            else:
                self._around_call = nullcontext
                # With `available_apps` or `serialized_rollback`, Django tells nobody of its flush.
                stack.callback(self.write, queues.clear_all_tables)
            yield

    def flush_test_database(self) -> None:
        """After a `TransactionTestCase`, Django empties only the tables that have models."""
        self._follow_settings()
        if self._is_for_tests(connections[DEFAULT_DB_ALIAS]):
            with transaction.atomic():  # This keeps us on Django's connection.
                self.write(queues.clear_all_tables)

    def _is_for_tests(self, wrapper: BaseDatabaseWrapper) -> bool:
        return _is_in_memory(wrapper) or self._name != self._configured_name

    def _follow_settings(self) -> None:
        """Django's test runner switches to its own database by changing the name."""
        if (name := _name()) != self._name:
            self.close()
            Database.__init__(self, engine.of_default_database(), auto_migrate=False)
            self._name = name

    def _borrowing_from(self, wrapper: BaseDatabaseWrapper) -> AbstractContextManager[None]:
        wrapper.ensure_connection()
        if self.engine.dialect.server_version_info is None:
            self.engine.raw_connection().close()  # The engine learns about its server.
        return self.borrowing(partial(real_connection, wrapper))

    def _must_join(self, wrapper: BaseDatabaseWrapper) -> bool:
        return not self.is_borrowed and (_in_transaction(wrapper) or _is_in_memory(wrapper))

    def _run_on(self, wrapper: Any, work: Work[T], mode: Mode, savepoint: bool = False) -> T:
        self._prepare_to_join()
        wrapper.ensure_connection()
        sees_latest = (
            self.is_borrowed or getattr(wrapper, "isolation_level", "") == "read committed"
        )
        read = None if sees_latest else self._run
        tx = _DjangoTransaction(self.dialect, self.clock_offset, self.engine, read, self._schema)
        tx.use(wrapper)
        needs_block = savepoint or (mode is Mode.TRANSACTION and not _in_transaction(wrapper))
        with transaction.atomic() if needs_block else nullcontext():
            if self.dialect.single_writer:
                self._prepare_sqlite(tx, wrapper, mode)
            return work(tx)

    def _prepare_sqlite(self, tx: "_DjangoTransaction", wrapper: Any, mode: Mode) -> None:
        """Django begins without the write lock, and one who has read cannot wait for it."""
        will_read_first = mode is Mode.TRANSACTION or (mode is Mode.ONE_WRITE and not self.ready)
        if will_read_first:
            try:
                with wrapper.cursor() as cursor:
                    cursor.execute("DELETE FROM qs_items WHERE 0")
            except OperationalError as error:
                if "no such table" not in str(error):
                    raise
                self.ready = False
        if not (self.ready or self._is_current(tx)):
            self._require_auto_migrate()
        self.ready = True


class _DjangoTransaction(CallersTransaction):
    def use(self, wrapper: BaseDatabaseWrapper) -> None:
        self._wrapper, self._raw = wrapper, wrapper.connection

    def _execute(self, sql: str, parameters: Any) -> Result:
        if parameters is not None and self.dialect.single_writer:  # Django has one style of mark.
            sql = sql.replace("%", "%%").replace("?", "%s")
        with transaction.mark_for_rollback_on_error(), self._wrapper.cursor() as wrapped:
            wrapped.execute(sql, parameters)
            cursor = wrapped.cursor
            is_psycopg = self._engine.driver == "psycopg"  # Its description is slow to make.
            has_rows = cursor.rownumber is not None if is_psycopg else cursor.description
            rows = list(wrapped.fetchall()) if has_rows else []
            last_id = cursor.lastrowid if self.dialect.has_last_id else None
            return Result(rows, cursor.rowcount, last_id)


def _name() -> Any:
    return connections.settings[DEFAULT_DB_ALIAS]["NAME"]


def _in_transaction(wrapper: BaseDatabaseWrapper) -> bool:
    return wrapper.in_atomic_block or not (wrapper.connection is None or wrapper.autocommit)


def _is_in_memory(wrapper: Any) -> bool:
    return wrapper.vendor == "sqlite" and bool(wrapper.is_in_memory_db())


def _unless_djangos(connection: Any) -> Any:
    """Giving Django's default connection is the same as giving none."""
    if not isinstance(connection, BaseDatabaseWrapper | ConnectionProxy):
        return connection
    if connection.alias != DEFAULT_DB_ALIAS:
        raise UsageError(
            f"This connection is to the database {connection.alias!r}, but the queue is in"
            " 'default'. One transaction cannot span both: enqueue with transaction.on_commit."
        )
    return None
