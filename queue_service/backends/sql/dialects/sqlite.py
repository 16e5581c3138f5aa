"""SQLite: one writer at a time, on a file that the app may share."""

import logging
import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import chain
from time import monotonic, sleep
from typing import Any, cast

import msgspec
from sqlalchemy import URL, Connection, Table

from queue_service.backends.memory import MemoryFolder
from queue_service.backends.sql.dialects import sqlite_borrower, sqlite_journal
from queue_service.backends.sql.dialects.base import Dialect
from queue_service.backends.sql.dialects.byte_locks import file_id
from queue_service.backends.sql.dialects.sqlite_file import (
    DatabaseFile,
    mark_busy,
    mark_idle,
    mark_waiting,
)
from queue_service.backends.sql.dialects.sqlite_journal import Journal
from queue_service.backends.sql.errors import ErrorKind
from queue_service.backends.sql.links import Link
from queue_service.backends.sql.transaction import Result, Row, Transaction
from queue_service.errors import (
    CommitUnknown,
    DatabaseBusy,
    DatabaseUnavailable,
    SetupError,
)

log = logging.getLogger("queue_service")

_TROUBLES = {
    "BUSY": ErrorKind.CONTENDED,
    "LOCKED": ErrorKind.CONTENDED,
    "PROTOCOL": ErrorKind.CONTENDED,
    "FULL": ErrorKind.FULL,
    "IOERR": ErrorKind.FULL,
    "CANTOPEN": ErrorKind.LOST,
}
_IN_MEMORY = (
    "An in-memory SQLite database cannot be shared between threads. Name a file, as"
    " in sqlite:////srv/site/site.db, or use memory:// for a queue that does not last."
)
_ROWS_PER_INSERT = 500
_LISTEN_INTERVAL = 0.01
#: Seconds between two looks at whether the app has begun to share the file.
_REVIEW_INTERVAL = 0.1


@dataclass
class _LinkState:
    file: DatabaseFile
    has_write_lock: bool = False
    #: What shows whether a lent transaction has written.
    change_marks: object = None


class SQLite(Dialect):
    default_driver = "sqlite+pysqlite"
    single_writer = True
    poll_interval = 0.5
    identity = "PRAGMA database_list"
    has_schema = "SELECT count(*) FROM sqlite_master WHERE name = 'qs_alembic_version'"

    def __init__(self, url: URL, *, own_engine: bool, folder: MemoryFolder | None = None) -> None:
        super().__init__(url, own_engine=own_engine)
        name = (url.database or "").removeprefix("file:" if url.query.get("uri") else "")
        if name in ("", ":memory:") or url.query.get("mode") == "memory":
            raise SetupError(_IN_MEMORY)
        self.relative = not os.path.isabs(name)
        self.path = os.path.abspath(name)
        self._folder, self._durable = folder, folder is None
        self._shared = not own_engine
        self._file: DatabaseFile | None = None
        self._has_moved = False
        self._review_at = 0.0
        self._connecting = threading.local()

    def connect_args(self, driver: str) -> dict[str, Any]:
        return {}

    def cursor(self, raw: Any) -> Any:
        cursor = raw.cursor()
        cursor.row_factory = None  # the app's connect listener may have set one
        return cursor

    def fetch(self, cursor: Any) -> list[Row]:
        rows: list[Row] = cursor.fetchall()
        return rows

    def fileno(self, raw: Any) -> None:
        return None

    def has_moved(self) -> bool:
        self._follow_path()
        has_moved, self._has_moved = self._has_moved, False
        return has_moved

    def _follow_path(self) -> None:
        file = self._file
        if file and monotonic() >= self._review_at:
            file.check_side_files()
        if file and not file.is_at(self.path):
            self._file, self._has_moved, self._review_at = None, True, 0
            log.warning(
                "%s or a file beside it was deleted or replaced. Going on with the database that"
                " this path names now, or with an empty one.",
                self.path,
            )
            file.close_idle()

    def before_connect(self) -> None:
        if sqlite3.dbapi2.sqlite_version_info < (3, 32):  # it allows only 999 parameters
            raise SetupError(
                f"queue-service needs SQLite 3.32 or later, and this Python has"
                f" {sqlite3.sqlite_version}. Use a newer Python build, PostgreSQL or MySQL."
            )
        self._follow_path()
        self._file = self._connecting.file = DatabaseFile.at(os.path.realpath(self.path))
        mark_busy(threading.get_ident())

    def prepare(self, link: Link) -> None:
        state = link.settings = _LinkState(self._connecting.file)
        mark_busy(link)
        mark_idle(threading.get_ident())
        opened = link.execute(self.identity).fetchall()[0][2]
        if not opened:
            raise SetupError(_IN_MEMORY)
        if os.path.realpath(opened) != state.file.path and state.file.is_at(self.path):
            self.path = opened  # the engine has a creator that ignores its URL
            self._file = state.file = DatabaseFile.at(os.path.realpath(opened))
        file = state.file
        if not file.is_at(self.path):
            raise DatabaseUnavailable(f"{self.path} was replaced while it was being opened.")
        file.add(link)
        if hasattr(link.raw, "autocommit"):  # Python 3.12 can hold a transaction open for good
            link.raw.autocommit = True
        link.execute("PRAGMA busy_timeout = 4000").fetchall()
        link.execute(f"PRAGMA synchronous = {'EXTRA' if self._durable else 'OFF'}")
        link.execute("PRAGMA fullfsync = ON")  # macOS's fsync stops at the drive's cache
        self._review(link, file)
        if not self._shared:
            # A short log is soon overwritten in place, which syncs faster than a growing file.
            link.execute("PRAGMA wal_autocheckpoint = 250").fetchall()
            # Debian's build would otherwise write zeros over every payload that is deleted.
            link.execute("PRAGMA secure_delete = FAST").fetchall()
            link.execute("PRAGMA journal_size_limit = 16777216").fetchall()

    def _review(self, link: Link, file: DatabaseFile) -> None:
        self._shared = sqlite_journal.review(link, file, self._shared, durable=self._durable)
        if sqlite_journal.state(file) is Journal.THEIRS or file.wal_id:
            self._review_at = monotonic() + _REVIEW_INTERVAL

    def checkout(self, link: Link, idle_for: float) -> bool:
        mark_busy(link)
        file = _state(link).file
        if link.is_closed or file is not self._file:
            mark_idle(link)
            return False
        if monotonic() < self._review_at:
            return True
        if self._shared and sqlite_journal.state(file) is Journal.THEIRS:
            # A full review reads the file, which can take long under a rollback journal.
            self._review_at = monotonic() + _REVIEW_INTERVAL
            sqlite_journal.keep_if_wal(link, file)
        else:
            self._review(link, file)
        return True

    def checkin(self, link: Link) -> None:
        mark_idle(link)
        file = _state(link).file
        # SQLite leaves WAL only when no other connection is open, so we then keep none.
        if file is not self._file or sqlite_journal.state(file) is Journal.LEAVING:
            file.close_idle()

    def close(self, link: Link) -> None:
        sqlite_borrower.close_cursors(link)
        file = _state(link).file
        # Deleting the log is safe only under a POSIX lock, so we do not risk it at every call.
        file.close(link, keep_log=sqlite_journal.state(file) is Journal.LEAVING)

    def classify(self, error: Exception) -> ErrorKind:
        name = getattr(error, "sqlite_errorname", "SQLITE_ERROR")
        if name in ("SQLITE_READONLY_DBMOVED", "SQLITE_IOERR_DELETE_NOENT"):  # it was replaced
            return ErrorKind.LOST
        return _TROUBLES.get(name.split("_")[1], ErrorKind.OTHER)

    def expect_app(self) -> None:
        if self._durable and not self._shared:
            self._shared, self._review_at = True, 0

    def after_fork(self) -> None:
        self._file = None

    def take_turn(self, link: Link, timeout: float) -> None:
        state = _state(link)
        mark_waiting(link)
        state.file.write_lock.acquire(timeout)
        state.has_write_lock = True
        mark_busy(link)

    def end_turn(self, link: Link) -> None:
        state = _state(link)
        had_lock, state.has_write_lock = state.has_write_lock, False
        if had_lock and not state.file.is_inherited:
            state.file.release_write_lock()

    def make_way(self, expected: float = 0) -> None:
        if self._shared and (file := self._file):
            with suppress(DatabaseBusy):
                file.write_lock.make_way(expected)

    def just_stalled(self) -> bool:
        file = self._file
        return file is not None and file.write_lock.just_stalled()

    def can_autocommit(self, link: Link) -> bool:
        # Only another thread could drop SQLite's lock in the middle of one statement, and only
        # a writer that ignores our write lock could then get in.
        is_ours = sqlite_journal.state(_state(link).file) is Journal.OURS
        return is_ours and threading.active_count() == 1

    def begin(self, link: Link) -> None:
        file = _state(link).file
        link.execute("BEGIN IMMEDIATE")
        file.write_lock.note_wait()
        try:
            sqlite_journal.keep_if_wal(link, file)
            file.keep_write_lock(stop_checkpoints=sqlite_journal.state(file) is Journal.LEAVING)
        except DatabaseUnavailable:
            self._follow_path()  # or else every retry would get this same connection
            raise

    def after_commit(self, link: Link) -> None:
        file = _state(link).file
        if not file.is_at(self.path):
            raise CommitUnknown(
                f"{self.path} or its -wal file was deleted or replaced during a commit, which may"
                " have gone to the old file. Check before you repeat it, or enqueue with a key."
            )
        if file.wal_id and sqlite_journal.state(file) is Journal.LEAVING:
            file.allow_checkpoints()
            with suppress(sqlite3.Error):  # the commit stands, even on a full disk
                link.execute("PRAGMA wal_checkpoint").fetchall()

    def begin_lent(self, link: Link, longest: float) -> None:
        self.begin(link)
        state = _state(link)
        if state.change_marks is None and not state.file.wal_id:
            # Pages that are written early are hidden only by a lock that the worker could drop.
            link.execute("PRAGMA cache_spill = 16000").fetchall()
        state.change_marks = _change_marks(link)

    def check_call(self, link: Link, method: str, sql: str) -> None:
        sqlite_borrower.check_call(link, method, sql)

    def end_lent(self, link: Link, *, commit: bool) -> bool:
        sqlite_borrower.close_cursors(link)
        return super().end_lent(link, commit=commit) and not link.is_spoiled

    def cut(self, link: Link) -> None:
        # If this fails, the owner frees the lock when it closes the link.
        with suppress(TimeoutError, sqlite3.Error), sqlite_borrower.interrupted(link):
            self.end_lent(link, commit=False)
            self.end_turn(link)
            mark_waiting(link)

    def may_have_written(self, link: Link) -> bool:
        return link.is_spoiled or _state(link).change_marks != _change_marks(link)

    def is_intact(self, link: Link) -> bool:
        return not link.is_closed and bool(link.raw.in_transaction)

    def is_same(self, theirs: Transaction) -> bool:
        path: str = theirs.send(self.identity).rows[0][2]
        return os.path.realpath(path) == os.path.realpath(self.path)

    def can_join(self, connection: Connection) -> bool:
        raw: Any = connection.connection.driver_connection
        autocommit = getattr(raw, "autocommit", None) is True
        return bool(raw.in_transaction) or (not autocommit and super().can_join(connection))

    def join(self, connection: Connection) -> bool:
        # The driver begins only before plain writes, and a read cannot wait to become a write.
        self.expect_app()
        current = file_id(self.path)
        if connection.info.setdefault("queue_service_file", current) != current:
            connection.invalidate()
            raise DatabaseUnavailable(
                f"{self.path} was deleted or replaced, and this connection still had the old file"
                " open. It is closed now: roll back, and begin the transaction again."
            )
        raw: Any = connection.connection.driver_connection
        if raw.in_transaction:
            return False
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        return True

    def schema_lock(self, connection: Connection) -> AbstractContextManager[object]:
        return nullcontext()  # the write lock is enough

    def bind(self, sql: str, values: list[Any], given: Mapping[str, Any]) -> tuple[str, list[Any]]:
        return sql, [msgspec.json.encode(v).decode() if type(v) is list else v for v in values]

    def load(
        self,
        tx: Transaction,
        table: Table,
        shared: Mapping[str, Any],
        columns: Mapping[str, Sequence[Any]],
        merge: bool,
    ) -> Result:
        head = (
            f"INSERT INTO {table.name} ({', '.join([*shared, *columns])})"
            f" SELECT {'?, ' * len(shared)}* FROM (VALUES "
        )
        row = f"({', '.join('?' * len(columns))})"
        tail = ") WHERE true ON CONFLICT DO NOTHING" if merge else ")"
        added, last_id = 0, None
        for start in range(0, len(next(iter(columns.values()))), _ROWS_PER_INSERT):
            part = [column[start : start + _ROWS_PER_INSERT] for column in columns.values()]
            values = (*shared.values(), *chain.from_iterable(zip(*part, strict=True)))
            _, changed, last_id = tx.send(head + ",".join([row] * len(part[0])) + tail, values)
            added += changed
        return Result([], added, last_id)

    def listen(self, link: Link) -> Iterator[list[str] | None]:
        seen = None
        while True:
            version = link.execute("PRAGMA data_version").fetchall()
            yield None if version == seen else []
            seen = version
            self.checkin(link)
            sleep(_LISTEN_INTERVAL)
            if not self.checkout(link, _LISTEN_INTERVAL):
                return


def _state(link: Link) -> _LinkState:
    return cast(_LinkState, link.settings)


def _change_marks(link: Link) -> tuple[int, list[Row]]:
    return link.raw.total_changes, link.execute("PRAGMA schema_version").fetchall()
