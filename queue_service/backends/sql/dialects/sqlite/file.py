"""A SQLite file as this process has it open, kept safe through copies, replacements and forks."""

from __future__ import annotations

import os
from contextlib import suppress
from enum import Enum
from time import sleep
from weakref import WeakSet

from queue_service.backends.sql.dialects.connection import OwnConnection
from queue_service.backends.sql.dialects.sqlite import byte_locks, forks
from queue_service.backends.sql.dialects.sqlite.byte_locks import FileId, file_id
from queue_service.backends.sql.dialects.sqlite.write_lock import WriteLock
from queue_service.errors import DatabaseBusy, DatabaseUnavailable, SetupError, UsageError

# In the database, SQLite locks one byte for its writer and a range for its readers.
_RESERVED, _SHARED, _SHARED_SIZE = 0x40000001, 0x40000002, 510
# The byte after them is ours. It says that one of our processes has the -wal and -shm open.
_USES_WAL = _SHARED + _SHARED_SIZE
# In the -shm file, it has a byte for the writer, one for checkpoints, and one for all connections.
_WAL_WRITE, _WAL_CHECKPOINT, _WAL_OPEN = 120, 121, 128
# The lock file notes who chose the journal mode, and the files that were last opened together.
_JOURNAL, _DATABASE_INODE, _WAL_INODE, _SHM_INODE = range(5, 9)
_LOCK_WAIT = 4.0
_MISSING = -1


class Journal(Enum):
    """Who chooses the journal mode."""

    UNKNOWN = 0
    OURS = 1
    LEAVING = 2  # It is still in WAL by our choice, although the app shares the file.
    THEIRS = 3


_JOURNALS = list(Journal)


class DatabaseFile:
    """All of this process's connections to one file share one of these."""

    def __init__(self, path: str) -> None:
        self.path, self._wal_path, self._shm_path = path, f"{path}-wal", f"{path}-shm"
        self.write_lock = WriteLock(path)
        self.is_stale = self.is_inherited = False
        #: It is set while this process has the file open in WAL mode.
        self.wal_id: FileId | None = None
        self._id = file_id(path)
        self._shm_id: FileId | None = None
        self._connections: set[OwnConnection] = set()
        self._descriptors: dict[str, int] = {}
        self._write_byte: tuple[int, int] | None = None

    @staticmethod
    def at(path: str) -> DatabaseFile:
        """Return the file that this real path names now, ready for a new connection."""
        with forks.mutex:
            files = [file for file in _files if file.path == path and not file.is_stale]
            file = next((file for file in files if file.is_at(path)), None) or DatabaseFile(path)
            _files.add(file)
        if file._id in _unusable:
            raise UsageError(
                f"This process was forked during a transaction on {path}, so SQLite cannot use that"
                " file here. Fork before the transaction's first query, or start the process with"
                " subprocess or multiprocessing's spawn method."
            )
        if not file.wal_id:
            file._prepare_to_open()
        return file

    @property
    def journal(self) -> Journal:
        return _JOURNALS[int(self.write_lock.notes[_JOURNAL])]

    def note_journal(self, journal: Journal) -> None:
        self.write_lock.notes[_JOURNAL] = journal.value

    def is_at(self, name: str) -> bool:
        """Whether what we write still reaches the file of this name."""
        if self.is_stale or (self._id and file_id(name) != self._id):
            return False
        # After a stat of the log, Linux gives its next write a fresh mtime, which slows the sync.
        wal_id = self.wal_id  # Another thread may close the last connection meanwhile.
        return not wal_id or os.access(self._wal_path, os.F_OK) or wal_id is not self.wal_id

    def check_side_files(self) -> None:
        """Become stale if a file beside the database is not the one that we have open."""
        with forks.mutex:
            ids = self.wal_id, self._shm_id
            if self.write_lock.is_deleted() or (
                self.wal_id and ids != (file_id(self._wal_path), file_id(self._shm_path))
            ):
                self.is_stale = True

    def add(self, own: OwnConnection) -> None:
        with forks.mutex:
            self._connections.add(own)
            self._id = self._id or file_id(self.path)
        with suppress(DatabaseUnavailable):  # A user who may only read does without the lock.
            self.write_lock.open()
        notes = self.write_lock.notes
        if self._id and notes[_DATABASE_INODE] != float(self._id[1]):
            notes[_JOURNAL] = notes[_WAL_INODE] = 0
            notes[_DATABASE_INODE] = self._id[1]

    def close(self, own: OwnConnection) -> None:
        with forks.mutex:
            was_last = self._connections == {own}
            self._connections.discard(own)
            with suppress(Exception):
                if own.raw.in_transaction:
                    own.raw.execute("ROLLBACK")
                self.check_side_files()
                if self.wal_id and was_last and not self.is_at(self.path):
                    # SQLite would leave the latest commits in a log that has lost its name or file.
                    own.raw.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            if self.journal is Journal.LEAVING:
                # Deleting the log is safe only under a POSIX lock, so we keep it in this state,
                # in which every call closes its connection.
                own.raw.close()
            if not self._connections:
                self._unlock()  # This lets SQLite empty and delete the log.
            own.raw.close()

    def close_idle(self) -> None:
        with forks.mutex:
            for own in self._connections.difference(forks.busy.copy()):
                own.close()

    def watch_locks(self) -> None:
        """Call this before the read that may open the log, and then `keep_wal(watched=True)`."""
        if byte_locks.AVAILABLE and not self.wal_id:
            try:
                byte_locks.set_canary(self._descriptor(self.path))
            except OSError as error:
                raise self._explain(error) from None

    def keep_wal(self, *, watched: bool = False) -> None:
        """Stop other processes from deleting or resetting the log while we have it open."""
        with forks.mutex:
            if byte_locks.AVAILABLE:
                try:
                    byte_locks.lock(self._descriptor(self.path), _SHARED, _SHARED_SIZE + 1)
                    if watched and not self.wal_id:
                        byte_locks.check_canary(self._descriptor(self.path))
                    byte_locks.lock(self._descriptor(self._shm_path), _WAL_OPEN)
                except OSError as error:
                    raise self._explain(error) from None
            self.wal_id, self._shm_id = file_id(self._wal_path), file_id(self._shm_path)
        notes = self.write_lock.notes
        notes[_WAL_INODE], notes[_SHM_INODE] = _inode(self._wal_path), _inode(self._shm_path)
        for path in (self._wal_path, self._shm_path):
            with suppress(OSError):  # SQLite gives them the database's mode, but not its group.
                os.chown(path, -1, os.stat(self.path).st_gid, follow_symlinks=False)

    def keep_write_lock(self) -> None:
        """Keep the app's writers out of the transaction that has just begun, whatever it opens."""
        if byte_locks.AVAILABLE:
            wal = self.wal_id is not None
            stop_checkpoints = self.journal is Journal.LEAVING
            path, start = (self._shm_path, _WAL_WRITE) if wal else (self.path, _RESERVED)
            try:
                self._write_byte = self._descriptor(path), start
                byte_locks.take_over(*self._write_byte, 2 if wal and stop_checkpoints else 1)
            except OSError as error:
                raise self._explain(error) from None

    def allow_checkpoints(self) -> None:
        if self._write_byte and self._write_byte[1] == _WAL_WRITE:
            byte_locks.unlock(self._write_byte[0], _WAL_CHECKPOINT, 1)

    def release_write_lock(self) -> None:
        if self._write_byte:
            with forks.mutex:
                if self._write_byte:
                    fd, start = self._write_byte
                    byte_locks.unlock(fd, start, 2 if start == _WAL_WRITE else 1)
                self._write_byte = None
        self.write_lock.release()

    def _prepare_to_open(self) -> None:
        """SQLite would use whatever log or journal it finds, even those of another file."""
        for path in (self._wal_path, self._shm_path):
            if os.path.exists(path) and _is_writable(self.path) and not _is_writable(path):
                sleep(0.1)  # If one of our processes has just made it, it is about to change that.
                raise DatabaseUnavailable(
                    f"This user may write to {self.path} but not to {path}. Give that file and"
                    " its folder the database's group, and run chmod g+s on the folder."
                )
        if self._has_lost_wal():
            sleep(0.1)  # A process that is merely closing has let go of its lock by then.
            if self._has_lost_wal():
                raise DatabaseUnavailable(
                    f"The -wal or -shm file of {self.path} was deleted while in use. The processes"
                    " that have it open save their work at their next query or when they stop."
                )
        if any(map(os.path.exists, (self._wal_path, self._shm_path, f"{self.path}-journal"))):
            with suppress(DatabaseUnavailable):
                self.write_lock.open()
            if self._is_replacement():
                # Whoever is writing to the old file must finish first, and delete its journal.
                with self.write_lock.held(_LOCK_WAIT):
                    if self._is_replacement() and self._has_foreign_wal():
                        self._remove_wal()

    def _has_lost_wal(self) -> bool:
        paths = self._wal_path, self._shm_path
        return self._is_locked(self.path, _USES_WAL) and not all(map(os.path.exists, paths))

    def _is_replacement(self) -> bool:
        return self.write_lock.notes[_DATABASE_INODE] not in (0, _inode(self.path))

    def _has_foreign_wal(self) -> bool:
        notes = self.write_lock.notes
        return bool(
            notes[_WAL_INODE] == _inode(self._wal_path)
            and _inode(self._shm_path) in (notes[_SHM_INODE], _MISSING)
            and not self._is_locked(self.path, _SHARED)
        )

    def _remove_wal(self) -> None:
        # Inode numbers are proof only while a process has the files open: later they are reused.
        is_proven = self._is_locked(self._shm_path, _WAL_OPEN)
        if not is_proven and os.path.exists(self.path) and os.path.getsize(self._wal_path):
            raise SetupError(
                f"{self._wal_path} was written for another file than {self.path}, and would corrupt"
                " it. If you have restored the database, delete that -wal file. If the two do"
                f" belong together, delete {self.path}-qs-lock."
            )
        for path in (self._shm_path, self._wal_path):
            with suppress(FileNotFoundError):
                os.unlink(path)
        self.write_lock.notes[_WAL_INODE] = 0

    def _is_locked(self, path: str, start: int) -> bool:
        with forks.mutex, suppress(OSError):
            if byte_locks.AVAILABLE:
                fd = byte_locks.open_descriptor(path)
                try:
                    return byte_locks.holder(fd, start) is not None
                finally:
                    byte_locks.release_descriptor(fd)
        return False

    def _descriptor(self, path: str) -> int:
        if path not in self._descriptors:
            with forks.mutex:
                fd = byte_locks.open_descriptor(path)
                if file_id(self.path) != self._id:
                    byte_locks.release_descriptor(fd)
                    raise DatabaseBusy(f"{self.path} was replaced while it was being opened.")
                self._descriptors[path] = fd
        return self._descriptors[path]

    def _unlock(self) -> None:
        self.wal_id = self._shm_id = self._write_byte = None
        while self._descriptors:
            byte_locks.release_descriptor(self._descriptors.popitem()[1])

    def _explain(self, error: OSError) -> DatabaseUnavailable:
        if isinstance(error, BlockingIOError):
            return DatabaseBusy(f"{self.path} stayed locked by another connection.")
        return DatabaseUnavailable(f"Cannot lock {self.path}: {error}.")

    def _leave_to_parent(self) -> None:
        """SQLite tracks locks for each process. While a fork has an inherited connection open,
        even its new connections believe that they hold the parent's locks."""
        self.is_stale = self.is_inherited = True
        self.write_lock.close()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
        connections, self._connections, shm_id = self._connections, set(), self._shm_id
        self.wal_id = self._shm_id = self._write_byte = None
        if any(map(forks.busy.get, connections)):
            import ctypes

            for own in connections:  # Closing it, even at exit, would undo the parent's writes.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(own.raw))
            _unusable.add(self._id)
            return
        if shm_id and file_id(self._shm_path) == shm_id:
            with suppress(DatabaseUnavailable):
                self.keep_wal()
        for own in connections:
            own.raw.close()
        ours = list(self._descriptors.values())
        if not (shm_id and byte_locks.AVAILABLE and shm_id in byte_locks.open_files(ours)):
            self._unlock()
        elif self._shm_id != shm_id:
            _unusable.add(self._id)
        # Otherwise the app's own connections are open too, and our locks stay for their sake.


def _inode(path: str) -> float:
    return float((file_id(path) or (0, _MISSING))[1])


def _is_writable(path: str) -> bool:
    return os.access(path, os.W_OK, effective_ids=True)


_files: WeakSet[DatabaseFile] = WeakSet()
_unusable: set[FileId | None] = set()


def _after_fork_in_child() -> None:
    byte_locks.close_spare_descriptors()
    for file in list(_files):
        file._leave_to_parent()
    _files.clear()
    forks.busy.clear()


os.register_at_fork(after_in_child=_after_fork_in_child)
