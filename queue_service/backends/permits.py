"""A semaphore for threads and for event loops alike."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future, InvalidStateError

from queue_service.backends import greenlets


class Permits:
    """They go to those who wait in order. Any thread may give one back."""

    def __init__(self, count: int) -> None:
        self._free, self._lock = count, threading.Lock()
        self._waiters: deque[asyncio.Future[None] | Future[None]] = deque()

    def acquire(self) -> None:
        """Within `greenlets.run_sync`, the event loop goes on meanwhile."""
        with self._lock:
            if self._free:
                self._free -= 1
                return
            waiter = asyncio.Future[None]() if greenlets.can_await() else Future[None]()
            self._waiters.append(waiter)
        try:
            waiter.result() if isinstance(waiter, Future) else greenlets.wait(waiter)
        except BaseException:
            if not (waiter.cancel() or waiter.cancelled()):  # It was granted a moment before.
                self.release()
            raise

    def release(self) -> None:
        with self._lock:
            if not self._waiters:
                self._free += 1
                return
            waiter = self._waiters.popleft()
        if isinstance(waiter, Future) or waiter.get_loop() is greenlets.running_loop():
            self._grant(waiter)
            return
        try:
            waiter.get_loop().call_soon_threadsafe(self._grant, waiter)
        except RuntimeError:  # Its loop has closed.
            self.release()

    def _grant(self, waiter: asyncio.Future[None] | Future[None]) -> None:
        try:
            waiter.set_result(None)
        except (asyncio.InvalidStateError, InvalidStateError):  # It has stopped waiting.
            self.release()
