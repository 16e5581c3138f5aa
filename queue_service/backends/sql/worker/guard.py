"""Watches every call that the user's code makes on the driver during its transaction.

If the transaction ends early, every later use raises, so that half of it is never committed.
"""

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

from queue_service.backends import fork_count
from queue_service.backends.sql.connector import Connector, Work
from queue_service.backends.sql.dialects.connection import OwnConnection
from queue_service.backends.sql.errors import NO_TRANSACTION_CONTROL, ErrorKind, first_line
from queue_service.backends.sql.transaction import OwnTransaction
from queue_service.errors import DatabaseBusy, DatabaseError, DatabaseUnavailable, UsageError
from queue_service.outcomes import Fail

T = TypeVar("T")

NOT_YOURS = "This connection was given to a worker that has finished, or is in another process."
_ENDED_EARLY = "The worker's transaction ended early, so nothing more is written."
_WRITES = ("INSERT", "UPDATE", "DELETE", "insert", "update", "delete")
_SENDS_SQL = ("execute", "query", "cmd_query", "stream", "run")
#: `abort` waits so many seconds for the server to end the session, which goes on in a thread.
_TERMINATE_WAIT = 1.0


class GuardedTransaction:
    """It begins at first use. No query runs over `timeout` seconds, and `label` identifies it."""

    def __init__(self, connector: Connector, timeout: float, label: int) -> None:
        self.connector = connector
        self._timeout, self.label = timeout, label or secrets.randbits(63)
        #: The server knows it by this label, which the other items of its claim may share.
        self._session_label, self._is_followed = self.label, False
        self._fork_depth = fork_count.depth
        self._own: OwnConnection | None = None
        self.ended = False
        #: It is set if the database could not even begin, which is no fault of the user's code.
        self.begin_error: DatabaseUnavailable | None = None
        #: When it began, and the seconds that beginning took.
        self.began_at = self.waited = 0.0
        self._expected_duration, self._may_commit_early = 0.0, False
        self._has_savepoint = self._has_written = self._has_run_ours = self._is_aborted = False
        #: It is set once the transaction has ended early. Every later use raises a copy.
        self._failure: DatabaseError | None = None
        #: The latest deadlock or lock timeout that the user's code was told of.
        self._conflict: Exception | None = None
        #: An error amid our own statements, of which some may have run. A rollback clears it.
        self._half_written: Exception | None = None
        #: It keeps `abort` away from a connection that is being released.
        self._abort_lock = threading.Lock()

    @property
    def is_inherited(self) -> bool:
        """A worker's fork inherits this object, but must not write on its connection."""
        return self._fork_depth != fork_count.depth

    @property
    def is_open(self) -> bool:
        return not (self.ended or self.is_inherited)

    @property
    def begun(self) -> bool:
        return self._own is not None

    @property
    def raw(self) -> Any:
        return self._own and self._own.raw

    @property
    def is_waiting(self) -> bool:
        return False

    @property
    def would_block(self) -> bool:
        """Whether it cannot be used from here, because that would block its event loop."""
        return False

    def wait_for(self, call: Callable[[], T]) -> T:
        """Make a call that may wait for the database."""
        return call()

    def expect_duration(self, seconds: float) -> None:
        """Say for how long it will write, so that SQLite's pause for the app comes in time."""
        self._expected_duration = seconds

    def share_session(self, label: int, *, is_followed: bool) -> None:
        self._session_label, self._is_followed = label, is_followed

    def allow_schema_changes(self) -> None:
        """Let DDL follow writes, although MySQL then commits those."""
        self._may_commit_early = True

    def abort(self) -> None:
        """From any thread, stop the query and free the locks. Nothing more can be written."""
        with self._abort_lock:
            self._is_aborted = True
            if own := self._own:
                own.abort()
        if own:  # A server that is busy with a query does not notice that its client has gone.
            thread = threading.Thread(
                target=self.connector.terminate, args=[self._session_label], daemon=True
            )
            thread.start()
            thread.join(_TERMINATE_WAIT)

    def use(self) -> OwnConnection:
        """Begin if need be, and return the connection if the transaction is still sound."""
        if not self.is_open:
            raise UsageError(NOT_YOURS)
        self._raise_if_failed()
        if (own := self._own) is None:
            own = self._begin()
        elif not own.in_transaction():
            self._fail(f"Let database errors leave the worker. {NO_TRANSACTION_CONTROL}")
            self._raise_if_failed()
        return own

    def is_using(self, own: OwnConnection) -> bool:
        return own is self._own and not (self._is_aborted or self.is_inherited)

    def call(self, own: OwnConnection, target: Any, method: str, /, *args: Any, **kw: Any) -> Any:
        """Make one of the user's calls on the driver's connection or on a cursor of it."""
        if own is not self.use():
            raise UsageError("This cursor was made before a rollback. Make a new one.")
        with own.call_lock:
            self._raise_if_failed()
            sql = _text(args[0], own.raw) if args and method.startswith(_SENDS_SQL) else ""
            try:
                own.check_call(method, sql, self._may_commit_early)
            except UsageError as error:
                self._fail(str(error))
                raise
            except self.connector.driver_error as error:
                self._note(own, error)
                raise
            try:
                result = getattr(target, method)(*args, **kw)
            except self.connector.driver_error as error:
                if own.leave_read_only(error):
                    return self.call(own, target, method, *args, **kw)
                self._note(own, error)
                raise
            if not self._has_written and sql.startswith(_WRITES):
                self._has_written = getattr(target, "rowcount", 0) > 0
            return result

    def rollback(self) -> None:
        """Undo what was written since the user's last commit."""
        if self._own is None or not self.is_open:
            return
        self._half_written = None
        if not self._has_savepoint:
            self._release(None)
            if isinstance(
                self._failure, DatabaseBusy
            ):  # The user has rolled back, so may start again.
                self._failure = self._conflict = None
            self._raise_if_failed()
            return
        try:
            self.use().execute("ROLLBACK TO SAVEPOINT qs_worker")
        except self.connector.driver_error as error:
            self._fail(error)
            raise
        self._conflict = None

    def _set_savepoint(self) -> None:
        own = self.use()
        try:
            if self._has_savepoint and not own.replaces_savepoints:
                own.execute("RELEASE SAVEPOINT qs_worker")
            own.execute("SAVEPOINT qs_worker")
        except self.connector.driver_error as error:
            self._note(own, error)
            raise
        self._has_savepoint = True

    def _run(self, work: Work[T]) -> T:
        """Run our own statements, in our own role and schema."""

        def run(own: OwnConnection) -> T:
            tx = OwnTransaction(self.connector.dialect, self.connector.clock_offset, own)
            if not own.may_have_switched:
                return work(tx)
            theirs = own.switch_schema()
            try:
                result = work(tx)
            except Exception:
                with suppress(self.connector.driver_error):
                    own.switch_schema(theirs)
                raise
            own.switch_schema(theirs)
            return result

        self._has_run_ours = True
        return self._send(run)

    def _send(self, work: Callable[[OwnConnection], T]) -> T:
        own = self.use()
        try:
            with own.call_lock:
                self._raise_if_failed()
                return work(own)
        except self.connector.driver_error as error:
            self._note(own, error)
            self._half_written = error
            raise self.connector.explain(error) from None

    def _may_have_written(self) -> bool:
        return self.begun and (self._has_written or self._send(lambda own: own.may_have_written()))

    def _commit_if_only_read(self) -> bool:
        """A quicker end for a worker that only read. If it returns False, nothing has changed."""
        if self._has_written or self._has_run_ours or not self.begun:
            return False
        if is_committed := self._send(lambda own: own.commit_if_only_read(chain=self._is_followed)):
            if own := self._detach():
                self.connector.worker_pool.release(
                    own, reuse=not (own.is_tainted or self._is_aborted)
                )
            self.ended = True
        return is_committed

    def _commit(self) -> None:
        if self.begun:
            own = self.use()
            try:
                with own.call_lock:
                    self._raise_if_failed()
                    is_clean = own.end_worker(commit=True, chain=self._is_followed)
            except self.connector.driver_error as error:
                raise self.connector.explain(error, committing=True) from None
            self._detach()
            self.connector.worker_pool.release(own, reuse=is_clean and not self._is_aborted)
        self.ended = True

    def _note(self, own: OwnConnection, error: Exception) -> None:
        """Remember a driver's error that ends the transaction, because the user may catch it."""
        kind = self.connector.error_kind(error)
        if kind is ErrorKind.LOST or own.ends_transaction(error):
            self._fail(error)
        elif self._conflict and own.awaits_rollback(error):
            self._fail(self._conflict)
            self._raise_if_failed()
        elif kind is ErrorKind.CONTENDED:
            self._conflict = error
        elif kind is ErrorKind.READ_ONLY:
            own.is_tainted = True

    def _fail(self, cause: Exception | str) -> None:
        self._failure = self._failure or self._ended_by(cause)

    def _ended_by(self, cause: Exception | str) -> DatabaseError:
        """After a deadlock or an outage, the error's class says that another try is worthwhile."""
        if isinstance(cause, str):
            return DatabaseError(f"{_ENDED_EARLY} {cause}")
        kinds = {ErrorKind.OTHER: DatabaseError, ErrorKind.CONTENDED: DatabaseBusy}
        said = first_line(cause)
        return kinds.get(self.connector.error_kind(cause), DatabaseUnavailable)(
            f"{_ENDED_EARLY} The database said: {said}. Let such errors leave the worker."
        )

    def _raise_if_failed(self) -> None:
        if self._is_aborted:
            raise DatabaseUnavailable(
                f"{_ENDED_EARLY} It timed out or lost its lease, or a query was cancelled."
            )
        if self._failure:
            raise type(self._failure)(*self._failure.args)
        if self._half_written:
            raise self._ended_by(self._half_written)

    def _begin(self) -> OwnConnection:
        asked_at = monotonic()
        try:
            own = self.connector.begin_worker(
                self._timeout, self._expected_duration, self._session_label
            )
        except DatabaseUnavailable as error:
            self.begin_error = error
            raise
        with self._abort_lock:
            self._own, self.began_at = own, monotonic()
        self.waited += self.began_at - asked_at
        if self._is_aborted:
            self._release(None)
            self._raise_if_failed()
        return own

    def _detach(self) -> OwnConnection | None:
        with self._abort_lock:
            own, self._own = self._own, None
        return own

    def _release(self, error: BaseException | None) -> None:
        if own := self._detach():
            if self._is_aborted:
                self.connector.worker_pool.release(own, reuse=False)
            else:
                self.connector.roll_back(own, error, is_worker=True)
            if own.has_committed_early and not self._may_commit_early:
                raise Fail("A stored procedure committed part of the work, so it is not repeated.")


def _text(sql: Any, raw: Any) -> str:
    if type(sql) is str:
        return sql
    if hasattr(sql, "as_string"):  # It was composed with psycopg's `sql` module.
        sql = sql.as_string(raw)
    if isinstance(sql, bytes | bytearray):
        return sql.decode("latin-1")
    return sql if isinstance(sql, str) else ""
