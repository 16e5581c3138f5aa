"""Locks on the bytes that SQLite locks, of a kind that the app's code cannot drop by accident.

SQLite uses POSIX locks. A process loses all of those on a file when it closes any descriptor of
that file, as it does when it makes a copy. Linux's open file description (OFD) locks conflict
with POSIX locks, but belong to one descriptor.
"""

import fcntl
import os
import struct
from contextlib import suppress

AVAILABLE = hasattr(fcntl, "F_OFD_SETLK")

#: A file's device and inode.
FileId = tuple[int, int]

_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length and pid
_CANARIES = 2**40
_POSIX_READ = fcntl.LOCK_SH | fcntl.LOCK_NB
#: Descriptors that we no longer need. Closing one could drop the locks of the app's connections.
_spare: list[int] = []


def file_id(file: str | int) -> FileId | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def open_descriptor(path: str) -> int:
    wanted = file_id(path)
    for fd in _spare:
        if file_id(fd) == wanted:
            _spare.remove(fd)
            return fd
    if _spare:
        in_use = open_files(apart_from=_spare)
        for fd in [fd for fd in _spare if file_id(fd) not in in_use]:
            _spare.remove(fd)
            os.close(fd)
    return os.open(path, os.O_RDONLY)


def release_descriptor(fd: int) -> None:
    unlock(fd)
    _spare.append(fd)


def close_spare_descriptors() -> None:
    """For a new fork, which has no POSIX locks to lose."""
    while _spare:
        with suppress(OSError):
            os.close(_spare.pop())


def open_files(apart_from: list[int]) -> set[FileId | None]:
    return {file_id(fd) for fd in map(int, os.listdir("/proc/self/fd")) if fd not in apart_from}


def lock(fd: int, start: int, length: int = 1) -> None:
    """Take a read lock, or raise BlockingIOError."""
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, start, length, 0))


def unlock(fd: int, start: int = 0, length: int = 0) -> None:
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, start, length, 0))


def holder(fd: int, start: int) -> int | None:
    """The pid of a process that locks this byte, -1 for another OFD lock, or None."""
    answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, start, 1, 0))
    kind, _, _, _, pid = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else int(pid)


def set_canary(fd: int) -> None:
    """Take a POSIX lock on an unused byte, which is lost whenever SQLite's own locks are."""
    fcntl.lockf(fd, _POSIX_READ, 1, _CANARIES + os.getpid())


def check_canary(fd: int) -> None:
    if holder(fd, _CANARIES + os.getpid()) is None:
        raise BlockingIOError


def take_over(fd: int, start: int, length: int) -> None:
    """Put an OFD lock in the place of this process's POSIX lock at `start`, with no gap.

    Raise BlockingIOError if that lock was lost, which another thread can cause at any moment.
    """
    set_canary(fd)
    if holder(fd, start) != os.getpid():
        raise BlockingIOError
    fcntl.lockf(fd, _POSIX_READ, 1, start)  # a write lock would conflict with our new one
    lock(fd, start, length)
    check_canary(fd)
