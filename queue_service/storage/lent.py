"""A transaction that we lend to the user's code, and that only we can commit.

SQLAlchemy gets a stand-in for the driver's connection. Whatever calls `commit()` or `rollback()`,
be it a Session, a Connection or raw driver code, therefore reaches only a savepoint.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property, partial
from time import monotonic
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from sqlalchemy import Connection, Engine, NullPool

from queue_service.errors import DatabaseError, DatabaseUnavailable, UsageError
from queue_service.storage import joining
from queue_service.storage.dialects.base import ABANDONED_AFTER
from queue_service.storage.transaction import OwnTransaction, Transaction

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from queue_service.storage.database import Database
    from queue_service.storage.links import Link

T = TypeVar("T")

_NOT_YOURS = "This connection was lent to a worker that has finished, or is in another process."
_current: ContextVar[LentTransaction | None] = ContextVar("lent_transaction", default=None)


class Lender:
    """What the lent transactions of one database share."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.session_factory: Callable[..., Session] | None = None

    @cached_property
    def engine(self) -> Engine:
        theirs = self._database.engine
        options = dict(theirs.get_execution_options())
        options.pop("isolation_level", None)
        pool = NullPool(self._stand_in, reset_on_return=None)
        return Engine(pool, theirs.dialect, theirs.url, echo=theirs.echo, execution_options=options)

    def current(self) -> LentTransaction | None:
        """The transaction on this database that the running code was lent, if any."""
        lent = _current.get()
        if lent and lent.is_open and lent.database.engine.url == self._database.engine.url:
            return lent
        return None

    def _stand_in(self) -> Any:
        lent = self.current()
        if lent is None:
            raise UsageError(_NOT_YOURS)
        if lent.has_stand_in:  # closing a second connection would roll back the first one's work
            raise UsageError(
                "A worker has one connection. Use the session or connection that it was given,"
                " as in inspect(connection), rather than their engine."
            )
        lent.has_stand_in = True
        return _StandIn(lent)


class LentTransaction:
    """Begins at first use, and rolls back on leaving unless `commit` was called."""

    def __init__(self, database: Database, longest: float) -> None:
        self.database = database
        self.ended = self.has_stand_in = False
        self._process = os.getpid()
        #: Set if the database could not even begin, which is no fault of the user's code.
        self.refusal: DatabaseUnavailable | None = None
        #: For how many seconds the borrower means to write, if it knows, and when it got to begin.
        self.expected_length = self.began_at = 0.0
        #: The seconds that beginning took.
        self.waited = 0.0
        self._longest = longest
        self._link: Link | None = None
        self._saved = False
        self._broken = False
        self._finish: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        self._reset = _current.set(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.ended = True
        _current.reset(self._reset)
        try:
            for name in ("session", "connection"):
                if name in self.__dict__:
                    self.__dict__[name].close()
        finally:
            self._abandon(error)

    @property
    def is_open(self) -> bool:
        """A worker's fork inherits this object, but must not write on its connection."""
        return not self.ended and os.getpid() == self._process

    @property
    def begun(self) -> bool:
        return self._link is not None

    @property
    def raw(self) -> Any:
        return self._link and self._link.raw

    @cached_property
    def connection(self) -> Connection:
        return self.database.lender.engine.connect()

    @cached_property
    def session(self) -> Session:
        from queue_service.storage.sessions import open_session

        check = partial(joining.require_same_engine, self.database)
        return open_session(self.database.lender.session_factory, lambda: self.connection, check)

    def owns(self, connection: Connection) -> bool:
        return connection.engine is self.database.lender.engine

    def run(self, work: Callable[[Transaction], T]) -> T:
        """Run our own statements in this transaction."""
        if not self.connection.in_transaction():
            self.connection.begin()  # so that the user's rollback() covers them
        if "session" in self.__dict__:
            self.session.connection()
        return self._run(work)

    def commit(
        self, fence: Callable[[Transaction], object], *, only_if_written: bool = False
    ) -> bool:
        """Flush, then commit together with `fence`, which raises if we have lost the right to.

        Return False if `only_if_written` spared us that.
        """
        committed = False

        def finish() -> None:
            nonlocal committed
            if not only_if_written or self._may_have_written():
                self._run(fence)
                committed = True
            self._really_commit()
            self.ended = True

        # The session's commit sets off the real one, so that its events come before and after.
        self._finish = finish
        if "session" in self.__dict__:
            from queue_service.storage.sessions import commit_session

            commit_session(self.session)
        if not self.ended:
            finish()
        return committed

    def cut(self) -> None:
        """From another thread, break the connection: the server rolls back and frees its locks."""
        if link := self._link:
            self.database.dialect.cut(link)

    def link(self) -> Link:
        if not self.is_open:
            raise UsageError(_NOT_YOURS)
        if self._link is None and not self._broken:
            asked_at = monotonic()
            self._link, self.began_at = self._begin(), monotonic()
            self.waited += self.began_at - asked_at
        if self._link is None or self._broken or not self.database.dialect.is_intact(self._link):
            raise DatabaseError(
                "The worker's transaction ended early, so nothing more is written. Let database"
                " errors leave the worker, and do not send COMMIT or ROLLBACK as SQL."
            )
        return self._link

    def save(self) -> None:
        if self.ended:
            return
        if self._finish:
            self._finish()
        elif self._link:
            if self._saved:
                self.link().execute("RELEASE SAVEPOINT qs_worker")
            self.link().execute("SAVEPOINT qs_worker")
            self._saved = True

    def restore(self) -> None:
        if self._link is None or self.ended:
            return
        if not self._saved:
            self._abandon(None)
            return
        self._broken = True
        self._link.execute("ROLLBACK TO SAVEPOINT qs_worker")
        self._broken = False

    def _may_have_written(self) -> bool:
        return self.begun and self._run(
            lambda _: self.database.dialect.may_have_written(self.link())
        )

    def _really_commit(self) -> None:
        if not self.begun:
            return
        link = self.link()
        try:
            is_clean = self.database.dialect.end_lent(link, commit=True)
            self.database.dialect.after_commit(link)
        except self.database.engine.dialect.loaded_dbapi.Error as error:
            raise self.database.explain(error, committing=True) from None
        self._link = None
        self.database.release(link, reuse=is_clean)

    def _run(self, work: Callable[[Transaction], T]) -> T:
        try:
            return work(OwnTransaction(self.database, self.link()))
        except self.database.engine.dialect.loaded_dbapi.Error as error:
            self._broken = True  # part of the work may have been written
            raise self.database.explain(error) from None

    def _begin(self) -> Link:
        try:
            if self.database.dialect.has_moved():
                self.database.ready = False
            return self.database.begin_lent(self._longest + ABANDONED_AFTER, self.expected_length)
        except DatabaseUnavailable as error:
            self.refusal = error
            raise

    def _abandon(self, error: BaseException | None) -> None:
        if link := self._link:
            self._link = None
            self.database.abandon(link, error, lent=True)


class _StandIn:
    """What SQLAlchemy takes for the driver's connection."""

    def __init__(self, lent: LentTransaction) -> None:
        self.commit = lent.save
        self.rollback = lent.restore
        self._lent = lent

    def close(self) -> None:
        """Only we close the real one."""

    def __getattr__(self, name: str) -> Any:
        if name in ("closed", "broken"):  # asked after an error, when `link` would raise another
            return getattr(self._lent.raw, name, False)
        return getattr(self._lent.link().raw, name)
