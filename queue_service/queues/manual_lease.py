"""Gives an item that was claimed by hand its `report` and `cancelled`, as a runner does."""

import threading
from contextlib import suppress
from time import monotonic

from queue_service.backends.base import Backend, Feature
from queue_service.backends.records import Action, Change, Outcome, Progress
from queue_service.errors import DatabaseError
from queue_service.queues.item import CHECK_INTERVAL
from queue_service.tracebacks import storable


class ManualLease:
    def __init__(self, backend: Backend, queue: str, token: int) -> None:
        self._backend, self._queue, self._token = backend, queue, token
        self._unwritten: dict[int, Progress] = {}
        self._checked_at: dict[int, float] = {}
        self._cancelled: set[int] = set()

    def report(self, item_id: int, progress: Progress) -> None:
        """A thread writes the latest report a moment later, so calling this often is cheap."""
        is_first, self._unwritten[item_id] = item_id not in self._unwritten, progress
        if is_first:
            self._backend.require(Feature.REPORT, self._queue)
            threading.Timer(CHECK_INTERVAL / 4, self._write, [item_id]).start()

    def is_cancelled(self, item_id: int) -> bool:
        if monotonic() >= self._checked_at.get(item_id, 0) + CHECK_INTERVAL:
            self._checked_at[item_id] = monotonic()
            self._cancelled.update(self._backend.unwanted(self._token, [item_id]))
        return item_id in self._cancelled

    def _write(self, item_id: int) -> None:
        if progress := self._unwritten.pop(item_id, None):
            outcome = Outcome(Action.REPORT, progress=(progress[0], storable(progress[1])))
            change = Change(self._queue, self._token, [item_id], outcome, by_hand=True)
            with suppress(DatabaseError):  # The holder finds out at its next call.
                self._backend.record([change])
