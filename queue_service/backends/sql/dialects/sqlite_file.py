"""A SQLite file as this process has it open, kept safe through copies, replacements and forks."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from time import monotonic, sleep
from weakref import WeakSet

from queue_service.backends.sql.dialects import byte_locks
from queue_service.backends.sql.dialects.byte_locks import FileId, file_id
from queue_service.backends.sql.dialects.write_lock import (
    DATABASE_INODE,
    JOURNAL,
    SHM_INODE,
    WAL_INODE,
    WriteLock,
)
from queue_service.backends.sql.links import Link
from queue_service.errors import DatabaseBusy, DatabaseUnavailable, SetupError, UsageError

# The bytes that SQLite locks in the database: its writer's, and the range of its readers.
_RESERVED, _SHARED, _SHARED_SIZE = 0x40000001, 0x40000002, 510
# The byte after them is ours. It says that one of our processes has the -wal and -shm open.
_USES_WAL = _SHARED + _SHARED_SIZE
# Those in the -shm file: the writer's, the checkpoint's, and the one that every connection locks.
_WAL_WRITE, _WAL_CHECKPOINT, _WAL_OPEN = 120, 121, 128
#: The longest that a fork waits for another thread's transaction, in seconds from its start.
_FORK_WAIT = 5.0
_LOCK_WAIT = 4.0
_MISSING = -1


class DatabaseFile:
    """All of this process's connections to one file share one of these."""

    def __init__(self, path: str) -> None:
        self.path, self._wal_path, self._shm_path = path, f"{path}-wal", f"{path}-shm"
        self.write_lock = WriteLock(path)
        self.is_stale = self.is_inherited = False
        #: Set while this process has the file open in WAL mode.
        self.wal_id: FileId | None = None
        self._id = file_id(path)
        self._shm_id: FileId | None = None
        self._links: set[Link] = set()
        self._descriptors: dict[str, int] = {}
        self._write_byte: tuple[int, int] | None = None

    @staticmethod
    def at(path: str) -> DatabaseFile:
        """The file that this real path names now, made ready for a new connection."""
        with _mutex:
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

    def is_at(self, name: str) -> bool:
        """Whether what we write still reaches the file of this name."""
        if self.is_stale or (self._id and file_id(name) != self._id):
            return False
        # After a stat of the log, Linux gives its next write a fresh mtime, which slows the sync.
        wal_id = self.wal_id  # another thread may close the last connection meanwhile
        return not wal_id or os.access(self._wal_path, os.F_OK) or wal_id is not self.wal_id

    def check_side_files(self) -> None:
        """Become stale if a file beside the database is not the one that we have open."""
        with _mutex:
            ids = self.wal_id, self._shm_id
            if self.write_lock.is_deleted() or (
                self.wal_id and ids != (file_id(self._wal_path), file_id(self._shm_path))
            ):
                self.is_stale = True

    def add(self, link: Link) -> None:
        with _mutex:
            self._links.add(link)
            self._id = self._id or file_id(self.path)
        with suppress(DatabaseUnavailable):  # a user who may only read does without the lock
            self.write_lock.open()
        notes = self.write_lock.notes
        if self._id and notes[DATABASE_INODE] != float(self._id[1]):
            notes[JOURNAL] = notes[WAL_INODE] = 0
            notes[DATABASE_INODE] = self._id[1]

    def close(self, link: Link, *, keep_log: bool) -> None:
        with _mutex:
            was_last = self._links == {link}
            self._links.discard(link)
            with suppress(Exception):
                if link.raw.in_transaction:
                    link.raw.execute("ROLLBACK")
                self.check_side_files()
                if self.wal_id and was_last and not self.is_at(self.path):
                    # SQLite would leave the latest commits in a log that has lost its name or file.
                    link.raw.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            if keep_log:
                link.raw.close()
            if not self._links:
                self._unlock()  # so that SQLite can empty and delete the log
            link.raw.close()

    def close_idle(self) -> None:
        with _mutex:
            for link in self._links.difference(_busy.copy()):
                link.close()

    def watch_locks(self) -> None:
        """Call this before the read that may open the log, and then `keep_wal(watched=True)`."""
        if byte_locks.AVAILABLE and not self.wal_id:
            try:
                byte_locks.set_canary(self._descriptor(self.path))
            except OSError as error:
                raise self._explain(error) from None

    def keep_wal(self, *, watched: bool = False) -> None:
        """Stop other processes from deleting or resetting the log while we have it open."""
        with _mutex:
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
        notes[WAL_INODE], notes[SHM_INODE] = _inode(self._wal_path), _inode(self._shm_path)
        for path in (self._wal_path, self._shm_path):
            with suppress(OSError):  # SQLite gives them the database's mode, but not its group
                os.chown(path, -1, os.stat(self.path).st_gid, follow_symlinks=False)

    def keep_write_lock(self, *, stop_checkpoints: bool) -> None:
        """Keep the app's writers out of the transaction that has just begun, whatever it opens."""
        if byte_locks.AVAILABLE:
            wal = self.wal_id is not None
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
            with _mutex:
                if self._write_byte:
                    fd, start = self._write_byte
                    byte_locks.unlock(fd, start, 2 if start == _WAL_WRITE else 1)
                self._write_byte = None
        self.write_lock.release()

    def _prepare_to_open(self) -> None:
        """SQLite would use whatever log or journal it finds, even those of another file."""
        for path in (self._wal_path, self._shm_path):
            if os.path.exists(path) and _is_writable(self.path) and not _is_writable(path):
                sleep(0.1)  # if one of our processes has just made it, it is about to change that
                raise DatabaseUnavailable(
                    f"This user may write to {self.path} but not to {path}. Give that file and"
                    " its folder the database's group, and run chmod g+s on the folder."
                )
        if self._is_locked(self.path, _USES_WAL) and not self._has_wal():
            sleep(0.1)  # a process that is merely closing has let go of its lock by then
            if self._is_locked(self.path, _USES_WAL) and not self._has_wal():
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

    def _has_wal(self) -> bool:
        return os.path.exists(self._wal_path) and os.path.exists(self._shm_path)

    def _is_replacement(self) -> bool:
        return self.write_lock.notes[DATABASE_INODE] not in (0, _inode(self.path))

    def _has_foreign_wal(self) -> bool:
        notes = self.write_lock.notes
        return bool(
            notes[WAL_INODE] == _inode(self._wal_path)
            and _inode(self._shm_path) in (notes[SHM_INODE], _MISSING)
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
        self.write_lock.notes[WAL_INODE] = 0

    def _is_locked(self, path: str, start: int) -> bool:
        with _mutex, suppress(OSError):
            if byte_locks.AVAILABLE:
                fd = byte_locks.open_descriptor(path)
                try:
                    return byte_locks.holder(fd, start) is not None
                finally:
                    byte_locks.release_descriptor(fd)
        return False

    def _descriptor(self, path: str) -> int:
        if path not in self._descriptors:
            with _mutex:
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
        links, self._links, shm_id = self._links, set(), self._shm_id
        self.wal_id = self._shm_id = self._write_byte = None
        for link in links:
            link.is_closed = True
        if any(map(_busy.get, links)):
            import ctypes

            for link in links:  # closing it, even at exit, would undo the parent's transaction
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(link.raw))
            _unusable.add(self._id)
            return
        if shm_id and file_id(self._shm_path) == shm_id:
            with suppress(DatabaseUnavailable):
                self.keep_wal()
        for link in links:
            link.raw.close()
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
#: The connections in use, each with its thread and the time since when. A fork waits for them.
#: One that only waits for the write lock has None.
_busy: dict[object, tuple[int, float] | None] = {}
#: `_gate` stops connections from becoming busy. `_mutex` guards each file's links and descriptors.
_gate, _mutex = threading.RLock(), threading.RLock()


def mark_busy(link: object) -> None:
    with _gate, _mutex:
        _busy[link] = threading.get_ident(), monotonic()


def mark_waiting(link: object) -> None:
    _busy[link] = None


def mark_idle(link: object) -> None:
    _busy.pop(link, None)


def _before_fork() -> None:
    _gate.acquire()
    while any(
        thread != threading.get_ident() and monotonic() < since + _FORK_WAIT
        for thread, since in filter(None, _busy.copy().values())
    ):
        sleep(0.001)
    _mutex.acquire()


def _after_fork_in_parent() -> None:
    _mutex.release()
    _gate.release()


def _after_fork_in_child() -> None:
    global _gate, _mutex
    _gate, _mutex = threading.RLock(), threading.RLock()
    byte_locks.close_spare_descriptors()
    for file in list(_files):
        file._leave_to_parent()
    _files.clear()
    _busy.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
