"""A transaction that we lend to the user's code, and that only we can commit.

SQLAlchemy gets a stand-in for the driver's connection. Whatever calls `commit()` or `rollback()`,
be it a Session, a Connection or raw driver code, therefore reaches only a savepoint. If the
transaction ends in any other way, every later use raises, so that half of it is never committed.
"""

from __future__ import annotations

import os
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from time import monotonic
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from sqlalchemy import Connection

from queue_service.backends.sql import joining
from queue_service.backends.sql.dialects.base import NO_TRANSACTION_CONTROL
from queue_service.backends.sql.errors import ErrorKind
from queue_service.backends.sql.lender import CURRENT, NOT_YOURS
from queue_service.backends.sql.transaction import OwnTransaction, Transaction
from queue_service.errors import DatabaseBusy, DatabaseError, DatabaseUnavailable, UsageError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from queue_service.backends.sql.database import Database
    from queue_service.backends.sql.links import Link

T = TypeVar("T")

_ENDED_EARLY = "The worker's transaction ended early, so nothing more is written."
_WRITES = ("INSERT", "UPDATE", "DELETE", "insert", "update", "delete")
_SENDS_SQL = ("execute", "query", "cmd_query", "stream", "run")
#: Seconds for which `cut` waits for the server to end the session, which goes on in a thread.
_TERMINATE_WAIT = 1.0


class SQLWorkerTransaction:
    """Begins at first use, and rolls back on leaving unless `commit` was called.

    No query in it runs for more than `longest` seconds. `Database.terminate` finds it by `label`.
    """

    def __init__(self, database: Database, longest: float, label: int = 0) -> None:
        self.database = database
        self._label = label or secrets.randbits(63)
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
        #: Set if we saw a write, which saves asking the database.
        self._has_written = False
        #: Set once the transaction is over before its time. Every later use raises a copy.
        self._death: DatabaseError | None = None
        #: The latest deadlock or lock timeout that the user's code was told of.
        self._conflict: Exception | None = None
        #: An error amid our own statements, of which some may have run. A rollback mends that.
        self._half_written: Exception | None = None
        self._is_cut = False
        self._cut_lock = threading.Lock()  # keeps `cut` off a link that is being given back
        self._driver_error: type[Exception] = database.engine.dialect.loaded_dbapi.Error
        self._finish: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        self._reset = CURRENT.set(self)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.ended = True
        CURRENT.reset(self._reset)
        if os.getpid() != self._process:
            return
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
        from queue_service.backends.sql.sessions import open_session

        check = partial(joining.require_same_engine, self.database)
        return open_session(self.database.lender.session_factory, lambda: self.connection, check)

    def expect_duration(self, seconds: float) -> None:
        self.expected_length = seconds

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
            self._require_alive()
            if not only_if_written or self._may_have_written():
                self._run(fence)
                committed = True
            self._really_commit()
            self.ended = True

        # The session's commit sets off the real one, so that its events come before and after.
        self._finish = finish
        if "session" in self.__dict__:
            from queue_service.backends.sql.sessions import commit_session

            commit_session(self.session)
        if not self.ended:
            finish()
        return committed

    def abort(self) -> None:
        """From any thread, stop the query and free the locks. Nothing more can be written."""
        with self._cut_lock:
            self._is_cut = True
            if link := self._link:
                self.database.dialect.cut(link)
        if link:  # a server that is busy with a query does not notice that its client has gone
            ender = threading.Thread(
                target=self.database.terminate, args=[self._label], daemon=True
            )
            ender.start()
            ender.join(_TERMINATE_WAIT)

    def link(self) -> Link:
        if not self.is_open:
            raise UsageError(NOT_YOURS)
        self._require_alive()
        if self._link is None:
            asked_at = monotonic()
            link = self._begin()
            with self._cut_lock:
                self._link, self.began_at = link, monotonic()
            self.waited += self.began_at - asked_at
            if self._is_cut:
                self._abandon(None)
        elif not self.database.dialect.is_intact(self._link):
            self._die(f"Let database errors leave the worker. {NO_TRANSACTION_CONTROL}")
        self._require_alive()
        assert self._link
        return self._link

    def is_using(self, link: Link) -> bool:
        return link is self._link and not self._is_cut and os.getpid() == self._process

    def call(self, link: Link, target: Any, method: str, /, *arguments: Any, **options: Any) -> Any:
        """Make one of the user's calls on the driver's connection or on a cursor of it."""
        if link is not self.link():
            raise UsageError("This cursor was made before a rollback. Make a new one.")
        with link.call_lock:
            self._require_alive()
            sql = _text(arguments, link) if method.startswith(_SENDS_SQL) else ""
            try:
                self.database.dialect.check_call(link, method, sql)
            except UsageError as error:
                self._die(str(error))
                raise
            result = self._watch(getattr(target, method), *arguments, **options)
            if sql.startswith(_WRITES) and getattr(target, "rowcount", 0) > 0:
                self._has_written = True
            return result

    def save(self) -> None:
        if self.ended:
            return
        if self._finish:
            self._finish()
        elif self._link:
            if self._saved and not self.database.dialect.replaces_savepoints:
                self._watch(self.link().execute, "RELEASE SAVEPOINT qs_worker")
            self._watch(self.link().execute, "SAVEPOINT qs_worker")
            self._saved = True

    def rollback(self) -> None:
        if self._link is None or not self.is_open:
            return
        self._half_written = None
        if not self._saved:
            self._abandon(None)
            if isinstance(self._death, DatabaseBusy):  # the user has given up the same writes
                self._death = self._conflict = None
            self._require_alive()
            return
        try:
            self.link().execute("ROLLBACK TO SAVEPOINT qs_worker")
        except self._driver_error as error:
            self._die(error)
            raise
        self._conflict = None

    def _watch(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
        """Call the driver, and note an error that ends the transaction: the user may catch it."""
        try:
            return function(*arguments, **options)
        except self._driver_error as error:
            self._note(error)
            raise

    def _note(self, error: Exception) -> None:
        kind, earlier = self.database.error_kind(error), self._conflict
        if kind is ErrorKind.LOST or self.database.dialect.ends_transaction(error):
            self._die(error)
        elif earlier and self.database.dialect.awaits_rollback(error):
            self._die(earlier)
            self._require_alive()
        elif kind is ErrorKind.CONTENDED:
            self._conflict = error
        elif kind is ErrorKind.READ_ONLY and self._link:
            self._link.is_spoiled = True

    def _die(self, cause: Exception | str) -> None:
        self._death = self._death or self._ended_by(cause)

    def _ended_by(self, cause: Exception | str) -> DatabaseError:
        """After a deadlock or an outage, the error's class says that another try is worthwhile."""
        if isinstance(cause, str):
            return DatabaseError(f"{_ENDED_EARLY} {cause}")
        kinds = {ErrorKind.OTHER: DatabaseError, ErrorKind.CONTENDED: DatabaseBusy}
        said = str(cause).strip().partition("\n")[0]
        return kinds.get(self.database.error_kind(cause), DatabaseUnavailable)(
            f"{_ENDED_EARLY} The database said: {said}. Let such errors leave the worker."
        )

    def _require_alive(self) -> None:
        if self._is_cut:
            raise DatabaseUnavailable(f"{_ENDED_EARLY} It timed out or lost its lease.")
        if self._death:
            raise type(self._death)(*self._death.args)
        if self._half_written:
            raise self._ended_by(self._half_written)

    def _may_have_written(self) -> bool:
        return self.begun and (
            self._has_written or self._explain(self.database.dialect.may_have_written)
        )

    def _really_commit(self) -> None:
        if not self.begun:
            return
        link = self.link()
        try:
            with link.call_lock:
                self._require_alive()
                is_clean = self.database.dialect.end_lent(link, commit=True)
                self.database.dialect.after_commit(link)
        except self._driver_error as error:
            raise self.database.explain(error, committing=True) from None
        self._let_go()
        self.database.release(link, reuse=is_clean and not self._is_cut)

    def _run(self, work: Callable[[Transaction], T]) -> T:
        def run(link: Link) -> T:
            tx = OwnTransaction(self.database, link)
            if not link.may_have_moved:
                return work(tx)
            move_back = self.database.dialect.move_home(link)
            try:
                result = work(tx)
            except Exception:
                with suppress(self._driver_error):
                    move_back()
                raise
            move_back()
            return result

        return self._explain(run)

    def _explain(self, work: Callable[[Link], T]) -> T:
        link = self.link()
        try:
            with link.call_lock:
                self._require_alive()
                return self._watch(work, link)
        except self._driver_error as error:
            self._half_written = error
            raise self.database.explain(error) from None

    def _begin(self) -> Link:
        try:
            if self.database.dialect.has_moved():
                self.database.ready = False
            return self.database.begin_lent(self._longest, self.expected_length, self._label)
        except DatabaseUnavailable as error:
            self.refusal = error
            raise

    def _let_go(self) -> Link | None:
        with self._cut_lock:
            link, self._link = self._link, None
        return link

    def _abandon(self, error: BaseException | None) -> None:
        if link := self._let_go():
            if self._is_cut:
                self.database.release(link, reuse=False)
            else:
                self.database.abandon(link, error, lent=True)


def _text(arguments: tuple[Any, ...], link: Link) -> str:
    sql = arguments[0] if arguments else ""
    if hasattr(sql, "as_string"):  # composed with psycopg's `sql` module
        sql = sql.as_string(link.raw)
    if isinstance(sql, bytes | bytearray):
        return sql.decode("latin-1")
    return sql if isinstance(sql, str) else ""
