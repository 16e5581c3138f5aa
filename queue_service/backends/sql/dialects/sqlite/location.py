"""Follows a SQLite path from one file to the next, and chooses that file's journal mode.

It is in WAL mode only while it is ours alone. Before SQLite 3.51.3, a checkpoint that races another
connection's write can lose commits. Our own writers hold the write lock, but the app's can race.
"""

import logging
import os
import sqlite3
from contextlib import suppress
from time import monotonic

from queue_service.backends.memory import MemoryFolder
from queue_service.backends.sql.dialects.connection import OwnConnection
from queue_service.backends.sql.dialects.sqlite import byte_locks
from queue_service.backends.sql.dialects.sqlite.file import DatabaseFile, Journal
from queue_service.errors import DatabaseUnavailable

log = logging.getLogger("queue_service")

IN_MEMORY = (
    "An in-memory SQLite database cannot be shared between threads. Name a file, as"
    " in sqlite:////srv/site/site.db, or use memory:// for a queue that does not last."
)
#: We look this often, in seconds, at whether the app has begun to share the file.
_REVIEW_INTERVAL = 0.1
_WHOSE_TABLES = (
    "SELECT name GLOB 'qs_*' FROM sqlite_master"
    " WHERE type = 'table' AND name NOT GLOB 'sqlite_*' ORDER BY rowid"
)


class Location:
    """A database's path, the file that it names now, and whether the app shares that file."""

    def __init__(self, path: str, is_shared: bool, folder: MemoryFolder | None) -> None:
        self.path, self.is_shared, self.is_durable = path, is_shared, folder is None
        self._folder = folder  # It must last for as long as any connection does.
        self._file: DatabaseFile | None = None
        self._has_moved = False
        self._review_at = 0.0

    @property
    def file(self) -> DatabaseFile | None:
        file = self._file
        return None if file is None or file.is_inherited else file

    def open(self, path: str | None = None) -> DatabaseFile:
        if path is None:
            self.follow()
        self.path = path or self.path
        file = self._file = DatabaseFile.at(os.path.realpath(self.path))
        return file

    def has_moved(self) -> bool:
        self.follow()
        has_moved, self._has_moved = self._has_moved, False
        return has_moved

    def follow(self) -> None:
        """Let go of the file if the path no longer names it."""
        if not (file := self.file):
            return
        if monotonic() >= self._review_at:
            file.check_side_files()
        if not file.is_at(self.path):
            self._file, self._has_moved, self._review_at = None, True, 0
            log.warning(
                "%s or a file beside it was deleted or replaced. Going on with the database that"
                " this path names now, or with an empty one.",
                self.path,
            )
            file.close_idle()

    def expect_app(self) -> None:
        if self.is_durable and not self.is_shared:
            self.is_shared, self._review_at = True, 0

    def review(self, own: OwnConnection, file: DatabaseFile, *, is_new: bool = False) -> None:
        """Change the journal mode if that is due."""
        if not is_new and monotonic() < self._review_at:
            return
        if not is_new and self.is_shared and file.journal is Journal.THEIRS:
            # A full review reads the file, which can take long under a rollback journal.
            keep_if_wal(own, file)
        else:
            self._review_fully(own, file)
        if file.journal is Journal.THEIRS or file.wal_id:
            self._review_at = monotonic() + _REVIEW_INTERVAL

    def _review_fully(self, own: OwnConnection, file: DatabaseFile) -> None:
        file.watch_locks()
        ours = _whose_tables(own)
        self.is_shared = self.is_shared or not all(ours)
        # Without locks that survive a copy of the file, WAL could lose commits in another way.
        wants_wal = not self.is_durable or (byte_locks.AVAILABLE and not self.is_shared)
        wanted = _next_state(file.journal, ours, _is_wal(own), wants_wal)
        if wanted is Journal.LEAVING:
            file.note_journal(wanted)  # Every process now lets go of the file.
        if wanted not in (file.journal, Journal.LEAVING) or _is_switch_due(own, file, wanted):
            # If the file is locked or read-only, a later review tries again.
            with suppress(DatabaseUnavailable, sqlite3.OperationalError), file.write_lock.held(0):
                wanted = _next_state(file.journal, _whose_tables(own), _is_wal(own), wants_wal)
                file.note_journal(wanted)
                if _is_switch_due(own, file, wanted):
                    mode = "WAL" if wanted is Journal.OURS else "DELETE"
                    own.execute(f"PRAGMA journal_mode = {mode}")
                    file.watch_locks()
                if wanted is Journal.LEAVING and not _is_wal(own):
                    file.note_journal(Journal.THEIRS)
            _whose_tables(own)  # A read opens the new log.
        keep_if_wal(own, file, watched=True)


def keep_if_wal(own: OwnConnection, file: DatabaseFile, *, watched: bool = False) -> None:
    if not file.wal_id and _is_wal(own):
        file.keep_wal(watched=watched)


def _is_wal(own: OwnConnection) -> bool:
    return own.execute("PRAGMA journal_mode") == [("wal",)]


def _whose_tables(own: OwnConnection) -> list[bool]:
    """Say for each table, from the oldest on, whether it is ours."""
    return [is_ours for (is_ours,) in own.execute(_WHOSE_TABLES)]


def _next_state(now: Journal, ours: list[bool], wal: bool, wants_wal: bool) -> Journal:
    if now is Journal.UNKNOWN or not (ours or wal):  # An empty file may be a new one.
        # If nothing was noted, we chose WAL if our tables came first.
        now = Journal.OURS if (any(ours[:1]) if wal else wants_wal) else Journal.THEIRS
    if now is Journal.OURS and not wants_wal:
        now = Journal.LEAVING
    return Journal.THEIRS if now is Journal.LEAVING and not wal else now


def _is_switch_due(own: OwnConnection, file: DatabaseFile, wanted: Journal) -> bool:
    if wanted is Journal.OURS:
        return not _is_wal(own)
    return wanted is Journal.LEAVING and not file.wal_id
