"""Keeps or undoes one row's writes within a batch step's transaction.

In a worker's transaction, `commit()` sets a savepoint and `rollback()` returns to it. Neither sends
anything, or takes a lock, while the transaction is unused.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from queue_service.backends.sql.worker.transaction import SQLWorkerTransaction
from queue_service.errors import DatabaseError

if TYPE_CHECKING:
    from sqlalchemy.orm import SessionTransaction


class Savepoints:
    def __init__(self, transaction: SQLWorkerTransaction) -> None:
        self.transaction = transaction

    @property
    def in_use(self) -> bool:
        """Whether anything was sent, or may wait in the session to be."""
        session = self.transaction.used_session
        return self.transaction.begun or bool(session and session.in_transaction())

    def watch(self) -> None:
        connection = self.transaction.connection
        self._outer = connection.get_transaction() or connection.begin()
        self._inner: SessionTransaction | None = None

    def were_moved(self) -> bool:
        """Whether the user has committed or rolled back since `watch`. Ask after each row."""
        if self._inner is None and (session := self.transaction.used_session):
            self._inner = session.get_transaction()
        return not (self._outer.is_active and (self._inner is None or self._inner.is_active))

    def keep(self) -> None:
        if not self.in_use:
            return
        if session := self.transaction.used_session:
            # Expiring every object after every row would load each of them again.
            expire, session.expire_on_commit = session.expire_on_commit, False
            try:
                session.commit()
            finally:
                session.expire_on_commit = expire
        self.transaction.connection.commit()
        self.watch()

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """An error undoes all that was written within, even what the user has committed."""
        send = self.transaction.connection.exec_driver_sql
        self.keep()
        send("SAVEPOINT qs_rows")
        send("SAVEPOINT qs_worker")  # The user's commit releases this one, and not the one above.
        try:
            yield
        except Exception:
            self.undo()
            send("ROLLBACK TO SAVEPOINT qs_rows")
            raise

    def undo(self) -> None:
        if session := self.transaction.used_session:
            session.rollback()
        self.transaction.connection.rollback()
        self.transaction.rollback()  # SQLAlchemy sends none after a commit that failed.
        self.watch()

    def deferred_check(self) -> Callable[[], None]:
        """Return a function that raises for a deferred constraint that was broken since this call.

        On PostgreSQL it defers every constraint that it can, so roll back afterwards.
        """
        connection = self.transaction.connection

        def check_postgresql() -> None:
            connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")
            connection.exec_driver_sql("SET CONSTRAINTS ALL DEFERRED")

        def orphans() -> Counter[tuple[str, int, str, int]]:
            return Counter(map(tuple, connection.exec_driver_sql("PRAGMA foreign_key_check")))

        def check_sqlite() -> None:
            for table, rowid, parent, _ in orphans() - earlier:
                raise DatabaseError(
                    f"FOREIGN KEY constraint failed: rowid {rowid} of {table} refers to a row that"
                    f" {parent} does not have."
                )

        if connection.dialect.name == "sqlite":
            earlier = orphans()
            return check_sqlite
        if connection.dialect.name == "postgresql":
            check_postgresql()
            return check_postgresql
        return lambda: None  # MySQL has no deferred constraints.
