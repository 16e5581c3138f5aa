"""One database: runs work in transactions, retries what is safe to, and explains the rest."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from time import monotonic, sleep
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from queue_service.backends.sql import joining, schema, urls
from queue_service.backends.sql.dialects.base import ABANDONED_AFTER
from queue_service.backends.sql.errors import ErrorKind
from queue_service.backends.sql.lender import Lender
from queue_service.backends.sql.links import Link, Links
from queue_service.backends.sql.transaction import JoinedTransaction, OwnTransaction, Transaction
from queue_service.backends.sql.worker.transaction import SQLWorkerTransaction
from queue_service.errors import (
    CommitUnknown,
    DatabaseBusy,
    DatabaseError,
    DatabaseUnavailable,
    SetupError,
)

T = TypeVar("T")
Work = Callable[[Transaction], T]

#: Seconds that a call waits for a lock, or for a server to answer one statement.
CALL_TIMEOUT = 30.0
#: The same for a runner, which has leases to keep and can try again.
RUNNER_TIMEOUT = 4.0
_LONGEST_UPGRADE = 3600.0


class _Mode(Enum):
    READ = auto()
    STATEMENT = auto()
    TRANSACTION = auto()


class Database:
    def __init__(
        self, target: urls.Target, *, auto_migrate: bool = True, session_factory: Any = None
    ) -> None:
        self.engine, self.dialect = urls.resolve(target)
        self.links = Links(self.engine, self.dialect)
        # Whatever the user's code sets on a server's connection must not reach our own queries.
        shared = self.dialect.single_writer
        self._links_to_lend = self.links if shared else Links(self.engine, self.dialect)
        self.lender = Lender(self)
        self.lender.session_factory = session_factory
        #: Microseconds added to the database's clock. Only tests move it.
        self.clock_offset = 0
        self._auto_migrate = auto_migrate
        self.ready = False
        self._driver_error: type[Exception] = self.engine.dialect.loaded_dbapi.Error
        #: Callers' engines that are known to reach this database.
        self.known_engines: WeakSet[Engine] = WeakSet([self.engine])
        self._sameness: WeakKeyDictionary[Engine, bool] = WeakKeyDictionary()
        #: Equal only for two that are sure to be one database. Equal URLs are not enough, because
        #: an app's engine may lead elsewhere through its `connect_args`, `creator` or listeners.
        self.key = self.engine.url if self.dialect.own_engine else self.engine.pool

    def __str__(self) -> str:
        return urls.display(self.engine.url)

    def close(self) -> None:
        self.links.close()
        self._links_to_lend.close()

    def is_same(self, other: "Database") -> bool:
        """Whether both have one URL, and it leads to the same tables."""
        if other is self or other.key == self.key:
            return True
        if other.engine.url != self.engine.url:
            return False
        if other.engine not in self._sameness:
            ours, theirs = (
                each._run(
                    lambda tx: tx.send(self.dialect.identity).rows[0], _Mode.READ, CALL_TIMEOUT
                )
                for each in (self, other)
            )
            self._sameness[other.engine] = ours == theirs
        return self._sameness[other.engine]

    def yield_to_app(self, expected: float = 0) -> None:
        self.dialect.make_way(expected)

    def terminate(self, label: int) -> None:
        """Try to end the lent transaction with this label, and its query, in any process."""
        if not self.dialect.single_writer:
            with suppress(DatabaseError):
                self._run(lambda tx: self.dialect.terminate(tx, label), _Mode.READ, RUNNER_TIMEOUT)

    def retarget(self, target: urls.Target) -> Callable[[], None]:
        """For tests: become another database in place, until the returned function is called."""
        before, other = dict(vars(self)), Database(target)
        vars(self).update(vars(other), lender=Lender(self))
        self.lender.session_factory = before["lender"].session_factory

        def restore() -> None:
            self.close()
            vars(self).update(before)

        return restore

    def read(self, work: Work[T], *, timeout: float = CALL_TIMEOUT) -> T:
        """Run queries, each of which sees what is committed at that moment."""
        lent = self.lender.current()
        if lent and lent.begun:
            return lent.run(work)
        self.prepare(timeout)
        return self._run(work, _Mode.READ, timeout)

    def read_uncommitted(self, work: Work[T]) -> T:
        """Run one query that also sees what open transactions have written."""

        def dirty(tx: Transaction) -> T:
            tx.send("SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
            return work(tx)

        return self._run(dirty, _Mode.READ, CALL_TIMEOUT)

    def write(
        self,
        work: Work[T],
        *,
        connection: Any = None,
        one_statement: bool = False,
        several_writes: bool = False,
        timeout: float = CALL_TIMEOUT,
    ) -> T:
        """Run `work` in the caller's transaction, the running worker's, or a new one.

        In a new one it may be called again after a deadlock, so it must change nothing else.
        `one_statement` saves the BEGIN and COMMIT; `several_writes` asks for a savepoint in the
        caller's transaction, so that they are not left with half of the work.
        """
        lent = self.lender.current()
        if connection is not None:
            connection = joining.connection_of(connection)
            if not (lent and lent.owns(connection)):
                return joining.join(self, connection, work, several_writes)
        if lent:
            return lent.run(work)
        self.prepare(timeout)
        return self._run(work, _Mode.STATEMENT if one_statement else _Mode.TRANSACTION, timeout)

    def prepare(self, timeout: float = CALL_TIMEOUT) -> None:
        """Make sure of the schema, once."""
        if self.dialect.has_moved():
            self.ready = False
        if not self.ready:
            if not self._run(schema.is_current, _Mode.READ, timeout):
                self.require_auto_migrate()
                self.migrate()
            self.ready = True

    def migrate(self) -> None:
        with self.altering_schema() as connection:
            if not schema.is_current(JoinedTransaction(self, connection)):
                joining.require_untranslated(connection)
                schema.upgrade(connection)

    @contextmanager
    def altering_schema(self) -> Iterator[Connection]:
        """A connection in a transaction that no other upgrade runs beside."""
        self._run(lambda tx: None, _Mode.READ, CALL_TIMEOUT)
        try:
            with SQLWorkerTransaction(self, _LONGEST_UPGRADE) as lent:
                with self.dialect.schema_lock(lent.connection):
                    yield lent.connection
                lent.commit(lambda tx: None)
        except DBAPIError as error:
            raise self.explain(error) from None

    def require_auto_migrate(self) -> None:
        if not self._auto_migrate:
            raise SetupError(
                f"The schema in {self} is missing or out of date. Run: queue-service migrate"
            )

    def error_kind(self, error: BaseException) -> ErrorKind:
        """What kind of database error this is, raw or wrapped by SQLAlchemy."""
        cause = error.orig if isinstance(error, DBAPIError) else error
        if isinstance(cause, self._driver_error):
            return self.dialect.classify(cause)
        return ErrorKind.OTHER

    def explain(self, error: Exception, *, committing: bool = False) -> DatabaseError:
        """Our own error for a driver's."""
        said = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        match self.error_kind(error):
            case ErrorKind.CONTENDED:
                return DatabaseBusy(
                    f"{self} stayed locked ({said}). If your own transaction holds the lock,"
                    " pass it as connection=."
                )
            case ErrorKind.FULL:
                return DatabaseUnavailable(
                    f"{self} cannot be written ({said}). Its disk may be full: make room."
                )
            case ErrorKind.READ_ONLY:
                return DatabaseUnavailable(
                    f"{self} is read-only ({said}). Wait for its failover to end, or name the"
                    " primary in the URL."
                )
            case ErrorKind.LOST if committing:
                return CommitUnknown(
                    f"Lost {self} during a commit ({said}), which may have happened. Check before"
                    " you repeat it, or enqueue with a key."
                )
            case ErrorKind.LOST:
                return self._unreachable(said)
        self.ready = False  # in case the tables were dropped
        return DatabaseError(f"{self} refused a statement: {said}")

    def connect(self, timeout: float, *, to_lend: bool = False) -> Link:
        try:
            return (self._links_to_lend if to_lend else self.links).take(timeout)
        except TimeoutError:
            raise self._unreachable(f"no answer in {timeout:g} s") from None
        except TypeError as error:
            raise self._bad_option(error) from None
        except (self._driver_error, DBAPIError) as error:
            if self.error_kind(error) in (ErrorKind.CONTENDED, ErrorKind.FULL):
                raise self.explain(error) from None
            if "invalid connection option" in str(error):
                raise self._bad_option(error) from None
            raise self._unreachable(str(error).strip().partition("\n")[0]) from None

    def begin_lent(self, longest: float, expected: float, label: int) -> Link:
        """A link in a new transaction, with the turn to write. The borrower ends both."""
        return self._retry(lambda: self._begin_lent(longest, expected, label), CALL_TIMEOUT)

    def _begin_lent(self, longest: float, expected: float, label: int) -> Link:
        link = self.connect(RUNNER_TIMEOUT, to_lend=True)
        link.label, link.may_have_moved = label, False
        try:
            self.dialect.make_way(expected)
            self.dialect.take_turn(link, longest + ABANDONED_AFTER)
        except BaseException:
            link.home.give_back(link)
            raise
        try:
            self.dialect.begin_lent(link, longest)
        except BaseException as error:
            self.abandon(link, error)
            if isinstance(error, self._driver_error):
                raise self.explain(error) from None
            raise
        link.timeout = CALL_TIMEOUT
        return link

    def abandon(
        self, link: Link, error: BaseException | None, *, has_turn: bool = True, lent: bool = False
    ) -> None:
        """Roll back, and keep the link only if it is known to be sound."""
        is_sound = False
        try:
            if error and self.error_kind(error) in (ErrorKind.LOST, ErrorKind.READ_ONLY):
                self.close()  # the idle links lead to the same server
            elif error is None or isinstance(error, Exception):
                if not lent and self.dialect.is_intact(link):
                    link.execute("ROLLBACK")
                is_sound = not lent or self.dialect.end_lent(link, commit=False)
        except self._driver_error:
            pass
        finally:
            self.release(link, has_turn=has_turn, reuse=is_sound)

    def release(self, link: Link, *, has_turn: bool = True, reuse: bool = True) -> None:
        if not reuse:
            link.close()  # which rolls back, before the next writer gets its turn
        if has_turn:
            self.dialect.end_turn(link)
        (link.home.give_back if reuse else link.home.discard)(link)

    def _run(self, work: Work[T], mode: _Mode, timeout: float) -> T:
        return self._retry(lambda: self._try(work, mode, timeout), timeout)

    @staticmethod
    def _retry(attempt: Callable[[], T], timeout: float) -> T:
        """Wait out locks and reconnect once, but never repeat what may have been committed."""
        began = monotonic()
        reconnected = False
        while True:
            try:
                return attempt()
            except DatabaseUnavailable as error:
                waited = monotonic() - began
                if isinstance(error, DatabaseBusy) and waited < timeout:
                    sleep(random.uniform(0, min(0.005 + waited, 0.1)))
                elif type(error) is DatabaseUnavailable and not reconnected and waited < 1:
                    reconnected = True
                else:
                    raise

    def _try(self, work: Work[T], mode: _Mode, timeout: float) -> T:
        link = self.connect(timeout)
        has_turn = committing = False
        try:
            if mode is not _Mode.READ:
                self.dialect.take_turn(link, timeout)
                has_turn = True
            if mode is _Mode.STATEMENT and not self.dialect.can_autocommit(link):
                mode = _Mode.TRANSACTION
            if mode is _Mode.TRANSACTION:
                self.dialect.begin(link)
            else:
                self.dialect.stand_alone(link)
            committing = mode is _Mode.STATEMENT
            result = work(OwnTransaction(self, link, autocommit=committing))
            if mode is _Mode.TRANSACTION:
                committing = True
                self.dialect.commit(link)
            if committing:
                self.dialect.after_commit(link)
        except BaseException as error:
            self.abandon(link, error, has_turn=has_turn)
            if isinstance(error, self._driver_error):
                raise self.explain(error, committing=committing) from None
            raise
        self.release(link, has_turn=has_turn)
        return result

    def _bad_option(self, error: Exception) -> SetupError:
        return SetupError(
            f"The URL of {self} has an option that its driver, {self.engine.driver}, does not take"
            f" ({str(error).strip()}). Remove it, or spell it as that driver does."
        )

    def _unreachable(self, said: str) -> DatabaseUnavailable:
        return DatabaseUnavailable(
            f"Cannot reach {self} ({said}). Check the URL, and that the database is there."
        )
