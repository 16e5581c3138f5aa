"""A test's own connection in place of our pool, so that its rollback undoes all that we do.

Each of our transactions becomes a savepoint within the test's. Savepoints nest and cannot overlap,
so a runner then does everything in turn, on one thread.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from sqlalchemy import Engine

from queue_service.backends.sql.dialects.base import Dialect
from queue_service.backends.sql.dialects.connection import Mode, OwnConnection, Row
from queue_service.backends.sql.pool import Pool
from queue_service.errors import SetupError, UsageError

#: Returns the driver's connection, and whether it is in a transaction that we must not end.
Lender = Callable[[], tuple[Any, bool]]

HIDDEN_TABLES = (
    "MySQL hides our new tables from a transaction that has read before they were made."
    " Call QueueService(engine).migrate() where your tests make their own tables."
)
_TABLE_NEWER_THAN_SNAPSHOT = 1412
_numbers = itertools.count()


class BorrowedPool(Pool):
    def __init__(self, engine: Engine, dialect: Dialect, lender: Lender) -> None:
        super().__init__(engine, dialect)
        self._lender = lender
        #: An async worker may call from several threads at once.
        self._lock = threading.RLock()

    def take(self, timeout: float) -> OwnConnection:
        return _BorrowedConnection(self._engine, self._dialect, self._lock, *self._lender())

    def release(self, own: OwnConnection, *, reuse: bool = True) -> None:
        own.close()


class _BorrowedConnection(OwnConnection):
    def __init__(
        self, engine: Engine, dialect: Dialect, lock: Any, raw: Any, is_nested: bool
    ) -> None:
        self.engine, self.raw, self.call_lock = engine, raw, lock
        self._dialect, self._is_nested = dialect, is_nested
        self._savepoint = f"SAVEPOINT qs_test_{next(_numbers)}"
        self._is_open = self._has_lock = False
        self._fileno = None
        self.cursor = raw.cursor()

    def execute(self, sql: str, parameters: Any = None) -> list[Row]:
        try:
            return super().execute(sql, parameters)
        except Exception as error:
            if error.args[:1] != (_TABLE_NEWER_THAN_SNAPSHOT,):
                raise
            raise SetupError(HIDDEN_TABLES) from None

    def begin(self, mode: Mode) -> bool:
        """Even a read gets a savepoint, or its error would end the transaction on PostgreSQL."""
        self._has_lock = self.call_lock.acquire()
        self._open()
        return True

    def commit(self, in_transaction: bool = True) -> None:
        self.execute(f"RELEASE {self._savepoint}" if self._is_nested else "COMMIT")
        self._is_open = False

    def rollback(self) -> None:
        if self._is_open:
            self._is_open = False
            self.execute(f"ROLLBACK TO {self._savepoint}" if self._is_nested else "ROLLBACK")
            if self._is_nested:
                self.commit()

    def close(self) -> None:
        try:
            self.rollback()
            self.cursor.close()
        finally:
            if self._has_lock:
                self.call_lock.release()

    def begin_worker(self, timeout: float, label: int) -> None:
        self._orphans = self._find_orphans()
        self._open()

    def check_call(self, method: str, sql: str, may_commit_early: bool) -> None:
        would_commit = method == "executescript" or self._dialect.ends_transaction(sql)
        if would_commit and (self._is_nested or not may_commit_early):
            raise UsageError(
                f"{sql!r:.80} would end the transaction. If it is an update that changes tables,"
                " test it with a harness that is given an engine, or in a TransactionTestCase."
            )

    def end_worker(self, *, commit: bool, chain: bool = False) -> bool:
        if commit:
            self._check_deferred_constraints()
        self.commit() if commit else self.rollback()
        return True

    def _open(self) -> None:
        self.execute(self._savepoint if self._is_nested else "BEGIN")
        self._is_open = True

    def _check_deferred_constraints(self) -> None:
        """A real commit would check them, and releasing a savepoint does not."""
        if self.engine.dialect.name == "postgresql":
            self.execute("SAVEPOINT qs_check")
            self.execute("SET CONSTRAINTS ALL IMMEDIATE")
            self.execute("ROLLBACK TO SAVEPOINT qs_check")
        elif self._find_orphans() - self._orphans:
            raise self.raw.IntegrityError("FOREIGN KEY constraint failed")

    def _find_orphans(self) -> Counter[Row]:
        is_sqlite = self.engine.dialect.name == "sqlite"
        is_checked = is_sqlite and self.execute("PRAGMA foreign_keys")[0][0]
        return Counter(map(tuple, self.execute("PRAGMA foreign_key_check") if is_checked else ()))
