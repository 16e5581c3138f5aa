"""Finds out which queues of one backend have items, with one question for all of them."""

from time import monotonic

from queue_service.backends.base import Backend

#: After anything happens we poll this soon, and then less and less often while nothing does.
SHORTEST_INTERVAL = 0.004
#: While every slot is busy, polls only keep other queues from starving. They come this often, or
#: less often if they would take over a fiftieth of the time, as with many queues or a far server.
_BUSY_INTERVAL, _LONGEST_BUSY_INTERVAL, _SHARE_OF_TIME = 0.02, 0.25, 0.02
#: The queues are opened again this often, in case the database has been restored from a backup.
_REOPEN_INTERVAL = 2.0


class Poller:
    def __init__(self, backend: Backend, names: list[str], longest_interval: float) -> None:
        self._backend = backend
        self._names = names
        self._longest_interval = longest_interval
        self._interval = SHORTEST_INTERVAL
        self._busy_interval = _BUSY_INTERVAL
        self._reopen_at = 0.0
        self.due_at = 0.0
        #: Whether something has happened since the last poll, so that a run must not end yet.
        self.is_stale = True
        #: When each queue was last served, in this run or an earlier one.
        self.last_served: dict[str, int] = {}

    def poll_soon(self, *, busy: bool = False, wait: float = 0) -> None:
        self.is_stale, self._interval = True, SHORTEST_INTERVAL
        if busy:
            wait = self._interval = self._busy_interval
        self.due_at = min(self.due_at, monotonic() + wait)

    def poll(self, names: list[str]) -> list[str]:
        """Return those of these queues that may have an item to claim now."""
        now, waits = monotonic(), {}
        if names:
            reopen_at, self._reopen_at = self._reopen_at, 0  # An error leaves it at 0.
            if now >= reopen_at:
                self.last_served = self._backend.open_queues(self._names)
                reopen_at = now + _REOPEN_INTERVAL
            began = monotonic()
            waits, self._reopen_at = self._backend.poll(names), reopen_at
            fitting = (monotonic() - began) / _SHARE_OF_TIME
            self._busy_interval = min(max(_BUSY_INTERVAL, fitting), _LONGEST_BUSY_INTERVAL)
        moments = [monotonic() + wait for wait in waits.values() if wait]
        self.is_stale, self.due_at = False, min([now + self._interval, *moments])
        self._interval = min(2 * self._interval, self._longest_interval)
        return [name for name, wait in waits.items() if not wait]
