"""Sorts a driver's errors into kinds, and turns them into ours."""

from enum import Enum, auto


class ErrorKind(Enum):
    CONTENDED = auto()  # A deadlock or a lock timeout. Nothing was committed.
    LOST = auto()
    READ_ONLY = auto()  # As after a failover. Nothing was written, and another server may do.
    FULL = auto()
    OTHER = auto()
