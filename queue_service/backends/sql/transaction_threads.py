"""The threads on which async transactions use their connections. Their number is the limit."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

from queue_service.backends.greenlets import running_loop
from queue_service.errors import UsageError

ASYNC_TRANSACTIONS = 10

Job = Callable[[], None]


class TransactionThreads:
    """Those of one database. None starts before it is needed."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._reset()
        _ALL.add(self)

    def _reset(self) -> None:
        self.executor = ThreadPoolExecutor(self._limit, "queue-service-transaction")
        #: The transactions that have a thread, or wait for one.
        self.users: set[TransactionThread] = set()

    def refuse_to_block(self) -> None:
        """On SQLite, the write lock would never come free while we wait for it on its loop."""
        loop = running_loop()
        if loop and any(user.loop is loop for user in self.users.copy()):
            raise UsageError(
                "This call would block the event loop, while an async transaction on that loop has"
                " SQLite's write lock. Await its async form, such as aenqueue or acreate_item."
            )


class TransactionThread:
    """Runs one transaction's jobs in order, and keeps its thread for as long as it `is_open`."""

    def __init__(self, threads: TransactionThreads, is_open: Callable[[], bool]) -> None:
        self._threads, self._is_open = threads, is_open
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._lock = threading.Lock()
        self._serving: Future[None] | None = None
        self._ident: int | None = None
        #: The event loop from which the transaction is used.
        self.loop: asyncio.AbstractEventLoop | None = None

    @property
    def is_wanted(self) -> bool:
        return self._serving is not None

    @property
    def is_waiting(self) -> bool:
        return self._serving is not None and self._ident is None

    @property
    def is_current(self) -> bool:
        return self._ident == threading.get_ident()

    def submit(self, job: Job) -> None:
        with self._lock:
            self._jobs.put(job)
            if self._serving is None:
                self._threads.users.add(self)
                self._serving = self._threads.executor.submit(self._serve)

    def stop_waiting(self) -> None:
        """If it has no thread yet, run its jobs here. They must be sure to fail at once."""
        with self._lock:
            was_waiting = self.is_waiting and self._serving and self._serving.cancel()
        if was_waiting:
            self._serve()

    def _serve(self) -> None:
        self._ident = threading.get_ident()
        while True:
            with suppress(Exception):  # Its event loop has closed, and nobody waits for the job.
                self._jobs.get()()
            with self._lock:
                if self._jobs.empty() and not self._is_open():
                    self._serving = self._ident = None
                    self._threads.users.discard(self)
                    return


def _after_fork_in_child() -> None:
    for threads in list(_ALL):
        threads._reset()


_ALL: weakref.WeakSet[TransactionThreads] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork_in_child)
