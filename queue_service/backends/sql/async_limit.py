"""What the async transactions of one database share in this process."""

import asyncio
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

from queue_service.backends.greenlets import running_loop
from queue_service.backends.permits import Permits
from queue_service.errors import UsageError

ASYNC_TRANSACTIONS = 10


class AsyncLimit:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._reset()
        _ALL.add(self)

    def _reset(self) -> None:
        #: An open transaction holds one.
        self.permits = Permits(self._limit)
        #: For calls of a driver that cannot await. An aborted one may keep its thread for a while.
        self.threads = ThreadPoolExecutor(self._limit + 100, "queue-service-transaction")
        #: The event loop of each transaction that has a permit.
        self.loops: dict[object, asyncio.AbstractEventLoop | None] = {}

    def refuse_to_block(self) -> None:
        """On SQLite, the write lock would never come free while we wait for it on its loop."""
        if (loop := running_loop()) and loop in self.loops.copy().values():
            raise UsageError(
                "This call would block the event loop, while an async transaction on that loop has"
                " SQLite's write lock. Await its async form, such as aenqueue or acreate_item."
            )


def _after_fork_in_child() -> None:
    for limit in list(_ALL):
        limit._reset()


_ALL: weakref.WeakSet[AsyncLimit] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork_in_child)
