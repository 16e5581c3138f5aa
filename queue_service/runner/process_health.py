"""Notices when a process can no longer run any item, so that its items are not blamed."""

import errno
import logging
import os
import select
import sys
from contextlib import suppress

from queue_service.runner.slot_table import SlotTable

log = logging.getLogger("queue_service")

#: A process that cannot open this many more files has run out. As many are held in reserve, so
#: that it can still record its results.
_SPARE_DESCRIPTORS = 8


class ProcessHealth:
    def __init__(self, table: SlotTable) -> None:
        #: What is wrong with the process, as in "has run out of memory", once something is.
        self.problem: str | None = None
        self._table = table
        self._reserve = _open_spares()
        self._streams = _stream_states()

    def check(self, error: BaseException | None = None) -> str | None:
        """Look at the process, and at the error that an item has just raised, if there is one.

        A process that has a problem starts no more items.
        """
        if not self.problem:
            self.problem = self._diagnose(error)
            if self.problem:
                self._table.close(draining=True)
                self.close()
        return self.problem

    def close(self) -> None:
        reserve, self._reserve = self._reserve, []
        _close(reserve)

    def _diagnose(self, error: BaseException | None) -> str | None:
        spares = _open_spares()
        _close(spares)
        if len(spares) < _SPARE_DESCRIPTORS:
            return "has run out of file descriptors"
        if error is None or not self._table.supervised:
            return None
        if type(error) is OSError and error.errno == errno.EMFILE:
            return "has run out of file descriptors"
        if self._table.signalled:
            return "got a signal, which may have killed its items' programs"
        if issubclass(type(error), MemoryError):
            return "has run out of memory"
        return "has lost its stdout or stderr" if _stream_states() != self._streams else None


def repair_streams() -> None:
    """Point each standard stream that is closed, or has lost its reader, at the null device."""
    for descriptor in (0, 1, 2):
        if _file_behind(descriptor) is None or (descriptor and _has_hung_up(descriptor)):
            null = os.open(os.devnull, os.O_RDWR)
            if null != descriptor:
                os.dup2(null, descriptor)
                os.close(null)
            os.set_inheritable(descriptor, True)
            if descriptor == 1:
                log.warning("Standard output is closed, so what workers print is discarded.")


def _stream_states() -> list[object]:
    closed = [getattr(stream, "closed", False) for stream in (sys.stdout, sys.stderr)]
    return [*closed, *map(_file_behind, (1, 2)), *map(_has_hung_up, (1, 2))]


def _file_behind(descriptor: int) -> int | None:
    with suppress(OSError):
        return os.fstat(descriptor).st_ino
    return None


def _has_hung_up(descriptor: int) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))


def _open_spares() -> list[int]:
    spares: list[int] = []
    with suppress(OSError):
        while len(spares) < _SPARE_DESCRIPTORS:
            spares.append(os.dup(spares[0]) if spares else os.open(os.devnull, os.O_RDONLY))
    return spares


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        with suppress(OSError):
            os.close(descriptor)
