"""Puts a SQLite file in WAL mode while it is ours alone, and takes it out when the app joins.

Before SQLite 3.51.3, a checkpoint that races another connection's write can lose commits. Our
own writers cannot race, because they hold the write lock. The app's can.
"""

import sqlite3
from contextlib import suppress

from queue_service.backends.sql.dialects.connection import OwnConnection
from queue_service.backends.sql.dialects.sqlite import byte_locks
from queue_service.backends.sql.dialects.sqlite.file import DatabaseFile, Journal
from queue_service.errors import DatabaseUnavailable

_WHOSE_TABLES = (
    "SELECT name GLOB 'qs_*' FROM sqlite_master"
    " WHERE type = 'table' AND name NOT GLOB 'sqlite_*' ORDER BY rowid"
)


def review(own: OwnConnection, file: DatabaseFile, shared: bool, *, durable: bool) -> bool:
    """Change the journal mode if that is due. Return whether the app shares the file."""
    file.watch_locks()
    ours = _whose_tables(own)
    shared = shared or not all(ours)
    # Without locks that survive a copy of the file, WAL could lose commits in another way.
    wants_wal = not durable or (byte_locks.AVAILABLE and not shared)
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
    return shared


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
