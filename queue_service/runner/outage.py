"""How long a backend has been failing, and when to try it again."""

import logging
from time import monotonic

from queue_service.errors import DatabaseBusy, DatabaseError

log = logging.getLogger("queue_service")

#: A run with an end keeps trying for this many seconds, if it has outcomes to record.
_WAIT_FOR_SERVER = 3.0
#: It waits longer for a lock, which another run's transactional item may hold for a good reason.
WAIT_FOR_LOCK = 60.0
_LONGEST_PAUSE = 1.0
_LOG_INTERVAL = 60.0


class Outage:
    def __init__(self) -> None:
        self.retry_at = 0.0
        #: Whether the backend is failing now, and the cause is a lock.
        self.is_lock = False
        self._since: float | None = None
        self._logged_at = 0.0
        self._writes_fail = False

    def extend(self, error: DatabaseError, began: float, *, writing: bool, shared: bool) -> None:
        """`shared` says that other backends had to wait for the failed call, sent at `began`."""
        now, is_lock = monotonic(), isinstance(error, DatabaseBusy)
        if self._since is None or now - self._logged_at > _LOG_INTERVAL:
            log.warning("%s", error)
            self._logged_at = now
        if self._since is None or is_lock != self.is_lock:
            self._since, self._writes_fail = began, False
        self.is_lock, self._writes_fail = is_lock, self._writes_fail or writing
        pause = min(0.05 + (now - self._since) / 4, _LONGEST_PAUSE)
        self.retry_at = now if is_lock else now + max(pause, 4 * (now - began) * shared)

    def end(self, *, writing: bool) -> None:
        """A call has worked. A read proves nothing about writes: the disk may still be full."""
        if self._since is not None and (writing or not self._writes_fail):
            log.info("The backend answers again.")
            self._since, self.is_lock = None, False

    def is_too_long(self, *, has_outcomes: bool) -> bool:
        timeout = WAIT_FOR_LOCK if self.is_lock else _WAIT_FOR_SERVER * has_outcomes
        return self._since is not None and monotonic() - self._since >= timeout
