"""Lets one of our writers at a time use a SQLite file, under an OS lock on a file beside it.

That file also holds a few numbers, the notes, which every process maps into its memory.
"""

import fcntl
import mmap
import os
import threading
import weakref
from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic, sleep
from typing import Any

from queue_service.errors import DatabaseBusy, DatabaseUnavailable

# These notes are on the monotonic clock, which a host's processes share.
_ASKED, _STREAK_BEGAN, _ENDED, _LAST_LENGTH, _STALLED = range(5)
_SIZE = 9 * 8

_POLL = 0.0005
#: An app's blocked writer tries again every 25 ms at most until it has waited for 128 ms, then
#: every 50 ms until 228 ms, and then every 100 ms. A pause must be long enough for it to notice.
#: `python -m benchmarks beside-the-app` measures that writer's waits.
_STREAKS, _PAUSES = (0.126, 0.226), (0.027, 0.052, 0.102)
#: We aim to pause before the first of these, with less margin if the next write knows its length.
_STREAK, _PLANNED_STREAK = 0.1, 0.118
#: A write or a wait of this many seconds may have kept someone from renewing a lease.
_STALL = 0.5
#: After such a stall, the writers that were waiting need so many seconds to get the lock.
_RECOVERY = 0.25


class WriteLock:
    def __init__(self, database_path: str) -> None:
        self._database_path = database_path
        self._gate = threading.Lock()  # It stops a thread from locking twice while another waits.
        self._thread_lock = threading.Lock()
        self._opening = threading.Lock()
        self._fd = -1
        self.notes: Any = [0.0] * (_SIZE // 8)
        self._began = self._ended = 0.0

    def acquire(self, timeout: float) -> None:
        deadline = monotonic() + timeout
        if self._gate.locked() or not self._thread_lock.acquire(False):
            self._wait_for_threads(deadline)
        try:
            self._lock_file(deadline)
        except BaseException:
            self._thread_lock.release()
            raise
        self._began = monotonic()
        if not _recent(self.notes[_ENDED], self._pause()):
            self.notes[_STREAK_BEGAN] = self._began

    def release(self) -> None:
        now = self._ended = self.notes[_ENDED] = monotonic()
        length = self.notes[_LAST_LENGTH] = now - self._began
        if length > _STALL:
            self.notes[_STALLED] = now
        fcntl.flock(self._fd, fcntl.LOCK_UN)
        self._thread_lock.release()

    @contextmanager
    def held(self, timeout: float) -> Iterator[None]:
        self.acquire(timeout)
        try:
            yield
        finally:
            self.release()

    def pause_if_due(self, expected: float = 0) -> None:
        """Keep all our writers out for a while, if the app has been locked out for too long.

        A streak is a run of our writes with no gap that the app's writers are sure to notice.
        """
        if self._is_streak_long(expected):
            with self.held(_STREAK):
                if self._is_streak_long(expected):
                    sleep(max(0, self.notes[_ENDED] + self._pause() - monotonic()))
                    self._began = self.notes[_STREAK_BEGAN] = monotonic()

    def note_wait(self) -> None:
        if monotonic() - self._began > _STALL:
            self.notes[_STALLED] = monotonic()

    def just_stalled(self) -> bool:
        return _recent(self.notes[_STALLED], _RECOVERY)

    def is_deleted(self) -> bool:
        return self._fd >= 0 and not os.fstat(self._fd).st_nlink

    def open(self) -> None:
        with self._opening:
            if self._fd < 0:
                self._open()

    def close(self) -> None:
        if self._fd >= 0:
            self._close_file()

    def _pause(self) -> float:
        streak = self.notes[_ENDED] - self.notes[_STREAK_BEGAN]
        return _PAUSES[bisect(_STREAKS, streak)]

    def _is_streak_long(self, expected: float) -> bool:
        notes = self.notes
        streak: float = monotonic() - notes[_STREAK_BEGAN]
        room = _PLANNED_STREAK - expected if expected else _STREAK - notes[_LAST_LENGTH]
        return streak > room and _recent(notes[_ENDED], self._pause())

    def _wait_for_threads(self, deadline: float) -> None:
        if not self._gate.acquire(timeout=max(0, deadline - monotonic())):
            raise self._busy()
        try:
            if not self._thread_lock.acquire(timeout=max(0, deadline - monotonic())):
                raise self._busy()
        finally:
            self._gate.release()

    def _lock_file(self, deadline: float) -> None:
        if self._fd < 0:
            self.open()
        if self._ended == self.notes[_ENDED] and _recent(self.notes[_ASKED], 4 * _POLL):
            sleep(2 * _POLL)  # We wrote last, and another process is waiting.
        while True:
            try:
                return fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if monotonic() > deadline:
                    raise self._busy() from None
                self.notes[_ASKED] = monotonic()
                sleep(_POLL)

    def _open(self) -> None:
        path = f"{self._database_path}-qs-lock"
        fd = -1
        try:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
            # Whoever may write the database may lock it, even if root's crontab came first.
            with suppress(PermissionError, FileNotFoundError):
                database = os.stat(self._database_path)
                os.fchmod(fd, database.st_mode & 0o666)
                os.fchown(fd, database.st_uid if os.geteuid() == 0 else -1, database.st_gid)
            if os.fstat(fd).st_size < _SIZE:
                os.write(fd, bytes(_SIZE))
            # A map of `fd` itself would keep it open in a fork, and with it any lock.
            with open(path, "r+b") as notes:
                self.notes = memoryview(mmap.mmap(notes.fileno(), _SIZE)).cast("d")
        except OSError as error:
            if fd >= 0:
                os.close(fd)
            raise DatabaseUnavailable(
                f"Cannot use {path}: {error.strerror}. Let this user write to it and its folder."
            ) from None
        self._fd = fd
        self._close_file = weakref.finalize(self, os.close, fd)
        self._close_file.atexit = False

    def _busy(self) -> DatabaseBusy:
        return DatabaseBusy(
            f"{self._database_path} stayed locked by another writer. SQLite has one write lock:"
            " keep transactional workers short, or move to PostgreSQL or MySQL."
        )


def _recent(moment: float, span: float) -> bool:
    return 0 <= monotonic() - moment < span  # A note from before a reboot may lie ahead.
