"""Our connections to SQLite."""

import os
import re
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic, sleep
from typing import Any
from weakref import WeakSet

from sqlalchemy import Engine

from queue_service.backends.sql.dialects.base import ABANDONED_AFTER
from queue_service.backends.sql.dialects.connection import Mode, OwnConnection, Row
from queue_service.backends.sql.dialects.sqlite import forks
from queue_service.backends.sql.dialects.sqlite.file import Journal
from queue_service.backends.sql.dialects.sqlite.location import IN_MEMORY, Location, keep_if_wal
from queue_service.backends.sql.errors import NO_TRANSACTION_CONTROL
from queue_service.errors import CommitUnknown, DatabaseUnavailable, SetupError, UsageError

_LISTEN_INTERVAL = 0.01
#: We interrupt a call for so many seconds. Only one that is stuck in a Python callback goes on.
_INTERRUPT_FOR = 1.0

# The driver runs one statement in each call, so its first word tells what it does.
_BLANK = r"(?:[\s;\ufeff]|--[^\n]*|/\*.*?\*/)*+"
ENDS_TRANSACTION = re.compile(
    rf"{_BLANK}(commit|end|rollback(?!(\s+transaction)?\s+to\b))\b", re.IGNORECASE | re.DOTALL
)
_COMMITS = re.compile(rf"{_BLANK}(commit|end)\b", re.IGNORECASE | re.DOTALL)
_ALTERS_CONNECTION = re.compile(
    rf"{_BLANK}(attach|detach|explain|create\b.*\btemp(orary)?\b"
    r"|pragma\b(?! (\w+\.)?(table_x?info|index_list|index_x?info|foreign_key_list)\())",
    re.IGNORECASE | re.DOTALL,
)
_ORDINARY = ("SELECT", "INSERT", "UPDATE", "DELETE")
_HARMLESS_METHODS = ("cursor", "execute", "fetch", "getlimit")


class SQLiteConnection(OwnConnection):
    def __init__(self, engine: Engine, location: Location) -> None:
        if sqlite3.dbapi2.sqlite_version_info < (3, 32):  # It allows only 999 parameters.
            raise SetupError(
                f"queue-service needs SQLite 3.32 or later, and this Python has"
                f" {sqlite3.sqlite_version}. Use a newer Python build, PostgreSQL or MySQL."
            )
        self._location, self._file = location, location.open()
        forks.mark_busy(self)
        try:
            super().__init__(engine)
        except BaseException:
            forks.mark_idle(self)
            raise
        self.cursor.row_factory = None  # The app's connect listener may have set one.
        self._has_write_lock = False
        self._worker_cursors: WeakSet[Any] = WeakSet()
        #: The counts of changes when the worker's transaction began.
        self._changes: object = None

    def prepare(self) -> None:
        location = self._location
        if not (opened := self.execute("PRAGMA database_list")[0][2]):
            raise SetupError(IN_MEMORY)
        if os.path.realpath(opened) != self._file.path and self._file.is_at(location.path):
            self._file = location.open(opened)  # The engine has a creator that ignores its URL.
        if not self._file.is_at(location.path):
            raise DatabaseUnavailable(f"{location.path} was replaced while it was being opened.")
        self._file.add(self)
        if hasattr(self.raw, "autocommit"):  # Python 3.12 can hold a transaction open for good.
            self.raw.autocommit = True
        self.execute("PRAGMA busy_timeout = 4000")
        self.execute(f"PRAGMA synchronous = {'EXTRA' if location.is_durable else 'OFF'}")
        self.execute("PRAGMA fullfsync = ON")  # On macOS, fsync stops at the drive's cache.
        location.review(self, self._file, is_new=True)
        if not location.is_shared:
            # A short log is soon overwritten in place, which syncs faster than a growing file.
            self.execute("PRAGMA wal_autocheckpoint = 250")
            # Debian's build would otherwise write zeros over every payload that is deleted.
            self.execute("PRAGMA secure_delete = FAST")
            self.execute("PRAGMA journal_size_limit = 16777216")

    def execute(self, sql: str, parameters: Any = None) -> list[Row]:
        rows: list[Row] = self.cursor.execute(sql, parameters or ()).fetchall()
        return rows

    def check_out(self) -> bool:
        forks.mark_busy(self)
        if self.is_closed or self._file is not self._location.file:
            return False
        self._location.review(self, self._file)
        return True

    def check_in(self) -> None:
        self._unlock()
        forks.mark_idle(self)
        # SQLite leaves WAL only when no other connection is open, so we then keep none.
        if self._file is not self._location.file or self._file.journal is Journal.LEAVING:
            self._file.close_idle()

    def close(self) -> None:
        if not (self.is_closed or self._file.is_inherited):
            self.is_closed = True
            with suppress(Exception):
                self._close_worker_cursors()
                self._file.close(self)

    def abort(self) -> None:
        # If this fails, the worker's thread frees the lock when it closes the connection.
        deadline = monotonic() + _INTERRUPT_FOR
        with suppress(sqlite3.Error):
            while not self.call_lock.acquire(timeout=0.01):
                self.raw.interrupt()
                if monotonic() > deadline:
                    return
            try:
                self.end_worker(commit=False)
                self._unlock()
                forks.mark_waiting(self)
            finally:
                self.call_lock.release()

    def listen(self) -> Iterator[list[str] | None]:
        seen = None
        while self.check_out():
            version = self.execute("PRAGMA data_version")
            yield None if version == seen else []
            seen = version
            self.check_in()
            sleep(_LISTEN_INTERVAL)

    def begin(self, mode: Mode) -> bool:
        if mode is Mode.READ:
            return False
        file = self._file
        forks.mark_waiting(self)
        file.write_lock.acquire(self.timeout)
        self._has_write_lock = True
        forks.mark_busy(self)
        # Only another thread could drop SQLite's lock in the middle of one statement.
        is_alone = mode in (Mode.ONE_WRITE, Mode.ONE_CLAIM) and threading.active_count() == 1
        if is_alone and file.journal is Journal.OURS and file.wal_id:
            return False
        self.execute("BEGIN IMMEDIATE")
        file.write_lock.note_wait()
        try:
            keep_if_wal(self, file)
            file.keep_write_lock()
        except DatabaseUnavailable:
            self._location.follow()  # Otherwise every retry would get this same connection.
            raise
        return True

    def commit(self, in_transaction: bool = True) -> None:
        if in_transaction:
            self.execute("COMMIT")
        file, path = self._file, self._location.path
        if not file.is_at(path):
            raise CommitUnknown(
                f"{path} or its -wal file was deleted or replaced during a commit, which may"
                " have gone to the old file. Check before you repeat it, or enqueue with a key."
            )
        if file.wal_id and file.journal is Journal.LEAVING:
            file.allow_checkpoints()
            with suppress(sqlite3.Error):  # The commit stands, even on a full disk.
                self.execute("PRAGMA wal_checkpoint")

    def in_transaction(self) -> bool:
        return not (self.is_closed or self._file.is_inherited) and bool(self.raw.in_transaction)

    def begin_worker(self, timeout: float, label: int) -> None:
        self.timeout = timeout + ABANDONED_AFTER
        self.begin(Mode.TRANSACTION)
        if self._changes is None and not self._file.wal_id:
            # Pages that are written early are hidden only by a lock that the worker could drop.
            self.execute("PRAGMA cache_spill = 16000")
        self._changes = self._count_changes()

    def check_call(self, method: str, sql: str, may_commit_early: bool) -> None:
        # A ROLLBACK needs no refusal, because the next call finds that the transaction is gone.
        if method == "executescript":
            raise UsageError("executescript would commit. Send one statement at a time.")
        self.is_tainted |= not method.startswith(_HARMLESS_METHODS)
        if sql and not sql.startswith(_ORDINARY):
            if _COMMITS.match(sql):
                raise UsageError(NO_TRANSACTION_CONTROL)
            self.is_tainted |= bool(_ALTERS_CONNECTION.match(sql))

    def adopt_cursor(self, cursor: Any) -> None:
        self._worker_cursors.add(cursor)

    def may_have_written(self) -> bool:
        return self.is_tainted or self._changes != self._count_changes()

    def end_worker(self, *, commit: bool, chain: bool = False) -> bool:
        self._close_worker_cursors()
        self.commit() if commit else self.rollback()
        return not self.is_tainted

    def _close_worker_cursors(self) -> None:
        """One with unread rows would keep its lock on the file, even after the transaction."""
        if self._worker_cursors:
            with self.call_lock:
                while self._worker_cursors:
                    self._worker_cursors.pop().close()

    def _count_changes(self) -> object:
        return self.raw.total_changes, self.execute("PRAGMA schema_version")

    def _unlock(self) -> None:
        had_lock, self._has_write_lock = self._has_write_lock, False
        if had_lock and not self._file.is_inherited:
            self._file.release_write_lock()
