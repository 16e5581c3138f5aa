"""Shared memory in which a runner shows what each of its slots is running.

The supervisor can read it even when the runner is dead, or stuck in C code that holds the GIL.
"""

import ctypes
import hashlib
import mmap
from ctypes import c_bool, c_double, c_int64
from enum import IntEnum
from functools import cache
from typing import Self


class Cause(IntEnum):
    """Why a running item gets no outcome from its worker."""

    TIMED_OUT = 1
    BLOCKED = 2  # It timed out, and kept everything else in its process from running.
    SUSPECT = 3  # Either it or another item kept the process from running.
    CRASHED = 4  # Its process died by itself.
    NOT_AT_FAULT = 5  # We killed its process because of another item, or to stop in time.


class SlotStatus(ctypes.Structure):
    """One claim. Its times are on the monotonic clock, which a host's processes share."""

    _fields_ = (
        ("token", c_int64),  # It is 0 while this entry is unused.
        ("queue_hash", c_int64),
        ("item_id", c_int64),  # It is 0 between items.
        ("label", c_int64),  # The server knows the item's transaction by it, if there is one.
        ("started", c_double),
        ("timeout", c_double),
        ("lease_time", c_double),
        ("renew_by", c_double),  # After this, the runner has failed to renew the lease in time.
        ("isolated", c_bool),
        ("cause", c_int64),  # It is set once the runner has stopped waiting for the item.
    )


@cache
def queue_hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())


class SlotTable(ctypes.Structure):
    """Its fields are in shared memory, as its entries are."""

    _fields_ = (
        ("closed", c_bool),  # The runner is to start no more items.
        ("draining", c_bool),  # It is closed because of a fault, so a successor takes new items.
        ("stopping", c_bool),  # It is closed because the whole run was told to stop.
        ("signalled", c_bool),  # The runner's own process got a signal, perhaps from an item.
        ("renewer", c_int64),  # The process that renews leases when the runner cannot, or 0.
        ("_used", c_int64),
        ("_requested", c_int64),
    )
    closed: bool

    def __new__(cls, slots: int, *, supervised: bool) -> Self:
        return cls.from_buffer(mmap.mmap(-1, ctypes.sizeof(cls)))

    def __init__(self, slots: int, *, supervised: bool) -> None:
        self.supervised = supervised
        # A claim stays in the table until it is recorded, when its slot may have the next one.
        self._free = list(reversed(range(2 * slots)))
        entries = SlotStatus * (2 * slots)
        self._entries = entries.from_buffer(mmap.mmap(-1, ctypes.sizeof(entries)))
        self._requests = entries.from_buffer(mmap.mmap(-1, ctypes.sizeof(entries)))

    @property
    def room(self) -> int:
        return len(self._free)

    def close(
        self, *, draining: bool = False, stopping: bool = False, signalled: bool = False
    ) -> None:
        """Any of the processes may call this, and so may a signal handler."""
        if draining:
            self.draining = True
        if stopping:
            self.stopping = True
        if signalled:
            self.signalled = True
        self.closed = True

    def add(self, status: SlotStatus) -> tuple[int, SlotStatus]:
        """Return its index, and the entry itself, through which the claim keeps it up to date."""
        index = self._free.pop()
        self._entries[index] = status
        self._used: int = max(self._used, index + 1)
        return index, self._entries[index]

    def remove(self, index: int) -> None:
        self._entries[index] = SlotStatus()
        self._free.append(index)

    def note_requests(self, requests: list[SlotStatus]) -> None:
        """Show the claims that are being made, which may commit before they have entries."""
        self._requested = 0
        self._requests[: len(requests)] = requests
        self._requested = len(requests)

    def requests(self) -> list[SlotStatus]:
        return list(map(SlotStatus.from_buffer_copy, self._requests[: self._requested]))

    def statuses(self) -> list[SlotStatus]:
        """A copy of each entry that is in use."""
        copies = map(SlotStatus.from_buffer_copy, self._entries[: self._used])
        return [status for status in copies if status.token]
