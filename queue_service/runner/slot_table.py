"""Shared memory in which a runner shows what each of its slots is running.

The supervisor can read it even when the runner is dead, or stuck in C code that holds the GIL.
"""

import ctypes
import hashlib
import mmap
from ctypes import c_bool, c_double, c_int64
from enum import IntEnum


class Cause(IntEnum):
    """Why a running item gets no outcome from its worker."""

    TIMED_OUT = 1
    BLOCKED = 2  # It timed out, and kept everything else in its process from running.
    SUSPECT = 3  # Either it or another item kept the process from running.
    CRASHED = 4  # Its process died by itself.
    BYSTANDER = 5  # We killed its process because of another item, or to stop in time.


class SlotStatus(ctypes.Structure):
    """One claim. Its times are on the monotonic clock, which a host's processes share."""

    _fields_ = (
        ("token", c_int64),  # It is 0 while this entry is unused.
        ("queue_hash", c_int64),
        ("item_id", c_int64),  # It is 0 between items.
        ("started", c_double),
        ("timeout", c_double),
        ("lease_time", c_double),
        ("renew_by", c_double),  # After this, the runner has failed to renew the lease in time.
        ("isolated", c_bool),
        ("cause", c_int64),  # It is set once the runner has stopped waiting for the item.
    )


class _Header(ctypes.Structure):
    _fields_ = (
        ("closed", c_bool),
        ("draining", c_bool),
        ("stopping", c_bool),
        ("signalled", c_bool),
        ("renewer", c_int64),
        ("used", c_int64),
    )


def queue_hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())


class SlotTable:
    def __init__(self, slots: int, *, supervised: bool) -> None:
        self.supervised = supervised
        # A claim stays in the table until it is recorded, when its slot may have the next one.
        self._free = list(reversed(range(2 * slots)))
        start, size = ctypes.sizeof(_Header), ctypes.sizeof(SlotStatus)
        memory = mmap.mmap(-1, start + 2 * slots * size)
        self._header = _Header.from_buffer(memory)
        self._entries = (SlotStatus * (2 * slots)).from_buffer(memory, start)

    @property
    def closed(self) -> bool:
        """Whether the runner is to start no more items."""
        return bool(self._header.closed)

    @property
    def draining(self) -> bool:
        """Whether it is closed because of a fault, so that a successor should take new items."""
        return bool(self._header.draining)

    @property
    def stopping(self) -> bool:
        """Whether it is closed because the whole run was told to stop."""
        return bool(self._header.stopping)

    @property
    def signalled(self) -> bool:
        """Whether the runner's own process got a signal, perhaps from one of its items."""
        return bool(self._header.signalled)

    @property
    def renewer(self) -> int:
        """The id of the process that renews leases when the runner cannot, or 0."""
        return int(self._header.renewer)

    @property
    def room(self) -> int:
        return len(self._free)

    def close(
        self, *, draining: bool = False, stopping: bool = False, signalled: bool = False
    ) -> None:
        """Any of the processes may call this, and so may a signal handler."""
        if draining:
            self._header.draining = True
        if stopping:
            self._header.stopping = True
        if signalled:
            self._header.signalled = True
        self._header.closed = True

    def set_renewer(self, pid: int) -> None:
        self._header.renewer = pid

    def add(self, status: SlotStatus) -> tuple[int, SlotStatus]:
        """Return its index, and the entry itself, through which the claim keeps it up to date."""
        index = self._free.pop()
        self._entries[index] = status
        self._header.used = max(self._header.used, index + 1)
        return index, self._entries[index]

    def remove(self, index: int) -> None:
        self._entries[index] = SlotStatus()
        self._free.append(index)

    def statuses(self) -> list[SlotStatus]:
        """A copy of each entry that is in use."""
        copies = map(SlotStatus.from_buffer_copy, self._entries[: self._header.used])
        return [status for status in copies if status.token]
