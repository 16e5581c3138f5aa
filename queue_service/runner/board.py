"""Shared memory in which a runner shows what it is running.

Its supervisor can read this when the runner is dead, or stuck in C code that holds the GIL.
"""

import hashlib
import mmap
import struct
from enum import IntEnum
from typing import NamedTuple

#: The first words of a beacon. All but the token change while it is up.
ITEM_ID, STARTED, RENEW_BY, CAUSE, _TOKEN = range(5)
_WORDS = 9
_BEACON = struct.Struct("qddqqqqdd")
#: The words of the header.
_CLOSED, _SIGNALLED, _RENEWER = range(3)


class Cause(IntEnum):
    """Why a running item will get no outcome from its worker."""

    TIMED_OUT = 1
    BLOCKED = 2  # it timed out, and kept everything else in its process from running
    SUSPECT = 3  # it, or another item, kept the process from running
    CRASHED = 4
    BYSTANDER = 5  # we killed the process for a reason that is not this item's


class Beacon(NamedTuple):
    """One claim. Its moments are on the monotonic clock, which a host's processes share."""

    item_id: int  # of the running item, or 0
    started: float
    renew_by: float
    cause: int  # set once the runner has given up on the item
    token: int
    queue: int  # see `fingerprint`
    alone: int
    timeout: float
    lease_time: float


def fingerprint(queue: str) -> int:
    return int.from_bytes(hashlib.blake2b(queue.encode(), digest_size=7).digest())


class Board:
    """One place for each slot, after a header that holds the order to stop."""

    def __init__(self, slots: int) -> None:
        self._memory = mmap.mmap(-1, (slots + 1) * _BEACON.size)
        self.integers = memoryview(self._memory).cast("q")
        self.floats = memoryview(self._memory).cast("d")
        self._free = list(range(slots * _WORDS, 0, -_WORDS))

    @property
    def stopping(self) -> bool:
        """Whether this process is to start no more items."""
        return bool(self.integers[_CLOSED])

    @property
    def signalled(self) -> bool:
        """Whether that is because the whole run was told to stop."""
        return bool(self.integers[_SIGNALLED])

    @property
    def renewer(self) -> int:
        """The id of the process that renews leases when the runner cannot, or 0."""
        return self.integers[_RENEWER]

    @property
    def room(self) -> int:
        return len(self._free)

    def retire(self) -> None:
        self.integers[_CLOSED] = 1

    def stop(self) -> None:
        self.integers[_SIGNALLED] = self.integers[_CLOSED] = 1

    def set_renewer(self, pid: int) -> None:
        self.integers[_RENEWER] = pid

    def put_up(self, beacon: Beacon) -> int:
        """Return the index of the beacon's first word."""
        place = self._free.pop()
        _BEACON.pack_into(self._memory, place * 8, *beacon)
        return place

    def take_down(self, place: int) -> None:
        self._memory[place * 8 : place * 8 + _BEACON.size] = bytes(_BEACON.size)
        self._free.append(place)

    def beacons(self) -> list[Beacon]:
        tokens = self.integers[_WORDS + _TOKEN :: _WORDS].tolist()
        places = [place for place, token in enumerate(tokens, 1) if token] if any(tokens) else []
        found = [Beacon(*_BEACON.unpack_from(self._memory, p * _BEACON.size)) for p in places]
        return [beacon for beacon in found if beacon.token]
