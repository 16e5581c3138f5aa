"""Puts a SQLite file in WAL mode while it is ours alone, and takes it out when the app joins.

Before SQLite 3.51.3, a checkpoint that races another connection's write can lose commits. Our
own writers cannot race, because they hold the write lock. The app's can.
"""

import sqlite3
from contextlib import suppress
from enum import Enum

from queue_service.backends.sql.dialects import byte_locks
from queue_service.backends.sql.dialects.sqlite_file import DatabaseFile
from queue_service.backends.sql.dialects.write_lock import JOURNAL
from queue_service.backends.sql.links import Link
from queue_service.errors import DatabaseUnavailable

_WHOSE_TABLES = (
    "SELECT name GLOB 'qs_*' FROM sqlite_master"
    " WHERE type = 'table' AND name NOT GLOB 'sqlite_*' ORDER BY rowid"
)


class Journal(Enum):
    """Who chooses the journal mode. The lock file keeps this."""

    UNKNOWN = 0
    OURS = 1
    LEAVING = 2  # still in WAL by our choice, although the app shares the file
    THEIRS = 3


_STATES = list(Journal)


def state(file: DatabaseFile) -> Journal:
    return _STATES[int(file.write_lock.notes[JOURNAL])]


def review(link: Link, file: DatabaseFile, shared: bool, *, durable: bool) -> bool:
    """Change the journal mode if that is due. Return whether the app shares the file."""
    file.watch_locks()
    ours = _whose_tables(link)
    shared = shared or not all(ours)
    # Without locks that survive a copy of the file, WAL could lose commits in another way.
    wants_wal = not durable or (byte_locks.AVAILABLE and not shared)
    wanted = _next_state(state(file), ours, _is_wal(link), wants_wal)
    if wanted is Journal.LEAVING:
        file.write_lock.notes[JOURNAL] = wanted.value  # every process now lets go of the file
    if wanted not in (state(file), Journal.LEAVING) or _is_switch_due(link, file, wanted):
        # If the file is locked or read-only, a later review tries again.
        with suppress(DatabaseUnavailable, sqlite3.OperationalError), file.write_lock.held(0):
            wanted = _next_state(state(file), _whose_tables(link), _is_wal(link), wants_wal)
            file.write_lock.notes[JOURNAL] = wanted.value
            if _is_switch_due(link, file, wanted):
                mode = "WAL" if wanted is Journal.OURS else "DELETE"
                link.execute(f"PRAGMA journal_mode = {mode}").fetchall()
                file.watch_locks()
            if wanted is Journal.LEAVING and not _is_wal(link):
                file.write_lock.notes[JOURNAL] = Journal.THEIRS.value
        _whose_tables(link)  # a read opens the new log
    keep_if_wal(link, file, watched=True)
    return shared


def keep_if_wal(link: Link, file: DatabaseFile, *, watched: bool = False) -> None:
    if not file.wal_id and _is_wal(link):
        file.keep_wal(watched=watched)


def _is_wal(link: Link) -> bool:
    return bool(link.execute("PRAGMA journal_mode").fetchall() == [("wal",)])


def _whose_tables(link: Link) -> list[bool]:
    """For each table, from the oldest on, whether it is ours."""
    return [is_ours for (is_ours,) in link.execute(_WHOSE_TABLES).fetchall()]


def _next_state(now: Journal, ours: list[bool], wal: bool, wants_wal: bool) -> Journal:
    if now is Journal.UNKNOWN or not (ours or wal):  # an empty file may be a new one
        # If nothing was noted, we chose WAL if our tables came first.
        now = Journal.OURS if (any(ours[:1]) if wal else wants_wal) else Journal.THEIRS
    if now is Journal.OURS and not wants_wal:
        now = Journal.LEAVING
    return Journal.THEIRS if now is Journal.LEAVING and not wal else now


def _is_switch_due(link: Link, file: DatabaseFile, wanted: Journal) -> bool:
    if wanted is Journal.OURS:
        return not _is_wal(link)
    return wanted is Journal.LEAVING and not file.wal_id
