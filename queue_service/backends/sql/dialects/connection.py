"""A connection that we have opened ourselves. Each database has a subclass."""

import os
import select
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from time import monotonic
from typing import Any, cast

from sqlalchemy import Engine

Row = tuple[Any, ...]

#: A connection may be idle for so many seconds. Firewalls and servers drop older ones.
MAX_IDLE_TIME = 25.0
#: Even a busy connection is replaced after so many seconds, in case its host name has moved.
_MAX_AGE = 600
#: Where a driver hides its socket, a connection that was idle for so many seconds gets a ping.
_PING_AFTER = 0.05


class Mode(Enum):
    READ = auto()
    ONE_WRITE = auto()  # The work is a single statement, which may commit by itself.
    ONE_CLAIM = auto()  # The same, but that statement must be planned as a transaction's are.
    TRANSACTION = auto()
    SHORT_LOCK_TIMEOUT = auto()  # It is a transaction that soon stops waiting for a row lock.


class OwnConnection:
    """The driver is in autocommit mode, so transactions begin and end in SQL.

    The defaults here are those of a server.
    """

    #: Whether a savepoint takes the place of an earlier one of the same name.
    replaces_savepoints = False
    #: Whether the current worker may have changed the role or the schema.
    may_have_switched = False
    #: Whether a worker may have changed something that we cannot undo, so no other may have it.
    is_tainted = False
    #: Whether a stored procedure has committed some of the worker's writes, on MySQL.
    has_committed_early = False
    #: The longest wait for the answer to one statement, or for SQLite's write lock.
    timeout = MAX_IDLE_TIME
    #: Whether it is in a transaction that was begun in advance, and that no worker has used yet.
    is_chained = False
    is_closed = False
    idle_since: float | None = None
    _sent_at: float | None = None
    _has_failed = False

    def __init__(self, engine: Engine) -> None:
        # An engine learns about its server from its first connection, and only its own pool makes
        # other threads wait for that. Later, a copy of that pool connects in the same way.
        is_first = engine.dialect.server_version_info is None
        self._source = (engine.pool if is_first else engine.pool.recreate()).connect()
        self.raw: Any = cast(Any, self._source.dbapi_connection)
        self._source.detach()
        self.engine = engine
        self.raw.rollback()
        engine.dialect.set_isolation_level(self.raw, "AUTOCOMMIT")
        self.cursor: Any = self.raw.cursor()
        #: It is held during each of a worker's calls.
        self.call_lock = threading.RLock()
        self._opened_at = monotonic()
        self._poller = select.poll()
        self._fileno = self._find_socket()
        if self._fileno is not None:
            self._socket = os.fstat(self._fileno)
            self._poller.register(self._fileno, select.POLLIN)

    def prepare(self) -> None:
        """Set up a new connection."""

    def execute(self, sql: str, parameters: Any = None) -> list[Row]:
        self._sent_at, self._has_failed = monotonic(), True
        try:
            rows = self._execute(sql, parameters)
        finally:
            self._sent_at = None
        self._has_failed = False
        return rows

    def execute_soon(self, sql: str, parameters: Any) -> None:
        """Execute it now, or in the same round trip as this transaction's next statement."""
        self.execute(sql, parameters)

    def _execute(self, sql: str, parameters: Any) -> list[Row]:
        cursor = self.cursor
        cursor.execute(sql) if parameters is None else cursor.execute(sql, parameters)
        return list(cursor.fetchall()) if cursor.description else []

    def check_out(self) -> bool:
        """Return whether this idle connection is still usable. That rarely takes a round trip."""
        now = monotonic()
        idle_for, self.idle_since = now - (self.idle_since or now), None
        if idle_for > MAX_IDLE_TIME or now - self._opened_at > _MAX_AGE:
            return False
        if self._has_failed or (self._fileno is None and idle_for > _PING_AFTER):
            try:
                self.execute("SELECT 1")
            except Exception:
                return False
        return not self._poller.poll(0)  # Data on an idle socket means that it is being closed.

    def check_in(self) -> None:
        self.idle_since = monotonic()

    def close(self) -> None:
        self._fileno, self.is_closed = None, True
        with suppress(Exception):
            self.raw.close()

    def _find_socket(self) -> int | None:
        return None

    def fileno(self) -> int | None:
        """The socket, unless the driver has closed it. Its number may be another file's by now."""
        with suppress(OSError):
            fileno = self._fileno
            if fileno is not None and os.path.samestat(os.fstat(fileno), self._socket):
                return fileno
        return None

    def is_overdue(self) -> bool:
        sent_at = self._sent_at
        return sent_at is not None and monotonic() - sent_at > self.timeout

    def abort(self) -> None:
        """From any thread, make the statement in flight fail."""
        if (fileno := self.fileno()) is not None:
            with suppress(OSError), socket.socket(fileno=os.dup(fileno)) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)

    def listen(self) -> Iterator[list[str] | None]:
        """Yield often: None if nothing was announced, and otherwise any queues that were named."""
        return iter(())

    # Our own transactions

    def begin(self, mode: Mode) -> bool:
        """Return whether a transaction has begun. If not, each statement commits by itself."""
        raise NotImplementedError

    def commit(self, in_transaction: bool = True) -> None:
        if in_transaction:
            self.execute("COMMIT")

    def rollback(self) -> None:
        if self.in_transaction():
            self.execute("ROLLBACK")

    def in_transaction(self) -> bool:
        """It is False only if we know that each write would now commit by itself."""
        return True

    # A worker's transaction

    def begin_worker(self, timeout: float, label: int) -> None:
        """No query may then take over `timeout` seconds, and `terminate` can find `label`."""
        raise NotImplementedError

    def check_call(self, method: str, sql: str, may_commit_early: bool) -> None:
        """Look at a worker's call before the driver gets it, and raise `UsageError` to refuse.

        `may_commit_early` allows a change of the schema that commits the writes before it.
        """

    def adopt_cursor(self, cursor: Any) -> None:
        """Set up a cursor that the worker has just made."""

    def leave_read_only(self, error: Exception) -> bool:
        """If our read-only mode caused this error, leave it and return True, to repeat the call."""
        return False

    def ends_transaction(self, error: Exception) -> bool:
        """Whether the database rolled the whole transaction back with this error."""
        return False

    def awaits_rollback(self, error: Exception) -> bool:
        """Whether this error says only that an earlier one has not been rolled back."""
        return False

    def switch_schema(self, to: Any = None) -> Any:
        """Switch to our own role and schema, or `to` what an earlier call returned."""

    def may_have_written(self) -> bool:
        return True

    def commit_if_only_read(self, *, chain: bool) -> bool:
        """Check for writes and commit in one round trip, if it can. Return whether it has."""
        return False

    def end_worker(self, *, commit: bool, chain: bool = False) -> bool:
        """Commit or roll back, and return whether another worker may have this connection.

        With `chain`, a like transaction is about to follow, and may be begun in this round trip.
        """
        raise NotImplementedError

    def terminate(self, label: int) -> None:
        """End the server's session whose worker transaction has this label."""
