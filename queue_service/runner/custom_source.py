"""Where items come from and outcomes go, for a subclass of `Queue` that does its own claiming."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from queue_service.queues.item import Item
from queue_service.queues.queue import Queue
from queue_service.runner.source import Haul, Request
from queue_service.storage import leases
from queue_service.storage.failures import Charge
from queue_service.storage.leases import ID
from queue_service.storage.transaction import Row
from queue_service.times import SECOND

if TYPE_CHECKING:
    from queue_service.runner.claim import Claim
    from queue_service.runner.worker import Worker


def claims_by_itself(queue: Queue[Any]) -> bool:
    """Whether a subclass has replaced how items are claimed or finished."""
    names = ("claim_item", "claim_items", "delete_item", "release_item", "extend_lease")
    return any(getattr(type(queue), name) is not getattr(Queue, name) for name in names)


class CustomSource:
    """Goes through the queue's public methods, outside any transaction of ours."""

    def __init__(self, worker: Worker) -> None:
        self._queue = worker.queue
        self._lease_time = worker.policy.lease_time
        self._held: dict[int, Item[Any]] = {}
        self._numbers = itertools.count(1)
        self.decode: Callable[[Any], Any] = lambda data: data

    def item(self, claim: Claim, row: Row, data: Any) -> Item[Any]:
        return self._held[row[ID]]

    def claim(self, tx: object, request: Request) -> Haul:
        haul = Haul(token=leases.new_token(), lease_time=self._lease_time)
        if type(self._queue).claim_items is Queue.claim_items:
            singles = (self._queue.claim_item(self._lease_time) for _ in range(request.limit))
            items = list(itertools.takewhile(lambda item: item is not None, singles))
        else:
            items = [*self._queue.claim_items(request.limit, self._lease_time)]
        for item in filter(None, items):
            number = next(self._numbers)
            self._held[number] = item
            haul.rows.append((number, item.data, item.attempts - 1, 0, 0, item.key, 0))
        haul.more = len(items) == request.limit
        return haul

    def delete(self, tx: object, token: int, ids: list[int]) -> int:
        return sum(self._queue.delete_item(item) is not False for item in self._let_go(ids))

    def release(self, tx: object, token: int, ids: list[int]) -> None:
        for item in self._let_go(ids):
            self._queue.release_item(item)

    def requeue(self, tx: object, token: int, item_id: int, to: str, delay: float) -> None:
        for item in self._let_go([item_id]):
            self._queue.create_item(item.data, delay=delay or None, key=item.key)
            self._queue.delete_item(item)

    def extend(self, tx: object, token: int, item_id: int, length: float) -> bool:
        return self._queue.extend_lease(self._held[item_id], length) is not False

    def charge(self, tx: object, token: int, charges: list[Charge]) -> list[Charge]:
        for charge in charges:
            for item in self._let_go([charge.item_id]):
                if charge.delay is None:
                    self._queue.fail_item(item, charge.error)
                else:
                    self._queue.release_item(item, charge.delay / SECOND)
        return charges

    def suspend(self, tx: object, delay: float) -> None:
        if not self._queue.stats().paused:
            self._queue.pause(delay)

    def _let_go(self, ids: list[int]) -> Iterator[Item[Any]]:
        """An item is forgotten only after its change, so that a failed change is tried again."""
        for number in ids:
            if number in self._held:
                yield self._held[number]
                del self._held[number]
