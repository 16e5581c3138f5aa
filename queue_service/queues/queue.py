"""The Queue API."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from math import inf
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from queue_service.backends.base import Backend, Feature
from queue_service.backends.records import (
    DONE,
    Action,
    Change,
    ClaimRequest,
    Limits,
    Outcome,
    Placement,
    QueueCounts,
)
from queue_service.errors import PayloadError, UsageError
from queue_service.queues.item import Item, ItemInfo, Stats
from queue_service.queues.names import check_integer, check_key
from queue_service.queues.payloads import Codec
from queue_service.queues.spool import Spool
from queue_service.times import Duration, aware, from_stamp, micros, seconds, to_stamp
from queue_service.tracebacks import storable

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession
    from sqlalchemy.orm import Session

T = TypeVar("T")

DEFAULT_LEASE_TIME = 30
#: A backend is asked about this many items at a time, so that none of its calls takes long.
IDS_AT_ONCE = 1000
_AT_ONCE = Placement()


class Settings(Protocol):
    """What a queue looks up at each use, because its worker may be registered later."""

    def backend_of(self, name: str) -> Backend: ...

    def limits_of(self, name: str) -> Limits: ...


class Queue(Generic[T]):
    """One named queue. Get it from `QueueService.queue`, or as a worker's `.queue`."""

    def __init__(self, name: str, settings: Settings, codec: Codec) -> None:
        self.name = name
        self.codec = codec
        self._settings = settings

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} in {self.backend}>"

    @property
    def backend(self) -> Backend:
        return self._settings.backend_of(self.name)

    def create_queue(self) -> None:
        """Make the queue show up in `status` before it has items. Nothing else needs this."""
        self.backend.create_queue(self.name)

    def delete_queue(self) -> None:
        """Remove every item of this queue, failed ones too, and lift its pause."""
        self.purge()
        self.backend.reset_queue(self.name)

    # Enqueueing

    def create_item(
        self,
        data: T,
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        priority: int = 0,
        key: str | None = None,
        connection: Connection | Session | None = None,
    ) -> int | None:
        """Add an item and return its id, or None if an unstarted item has the same `key`."""
        payload, placement = self.codec.encode(data), _placement(delay, at, priority)
        key = None if key is None else check_key(key)
        return self._backend_for(key, connection).add_one(
            self.name, payload, key, placement, connection
        )

    def create_items(
        self,
        items: Iterable[T],
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        priority: int = 0,
        key: Callable[[T], str | None] | None = None,
        connection: Connection | Session | None = None,
    ) -> int:
        """Add all of `items` or none, and return how many were not merged by their key."""
        placement = _placement(delay, at, priority)
        backend = self._backend_for(key, connection)
        with Spool(items, self.codec, key) as new:
            return backend.add(self.name, new, placement, connection).number if new else 0

    async def acreate_item(
        self, data: T, *, connection: AsyncConnection | AsyncSession | None = None, **options: Any
    ) -> int | None:
        """`create_item`, without blocking the event loop."""
        return await self.backend.call_from_async(
            partial(self.create_item, data, **options), connection
        )

    async def acreate_items(
        self,
        items: Iterable[T],
        *,
        connection: AsyncConnection | AsyncSession | None = None,
        **options: Any,
    ) -> int:
        """`create_items`, without blocking the event loop."""
        return await self.backend.call_from_async(
            partial(self.create_items, items, **options), connection
        )

    # Claiming by hand

    def claim_item(self, lease_time: Duration = DEFAULT_LEASE_TIME) -> Item[T] | None:
        """Lease the next item: highest priority first, then oldest."""
        return next(iter(self.claim_items(1, lease_time)), None)

    def claim_items(self, limit: int, lease_time: Duration = DEFAULT_LEASE_TIME) -> list[Item[T]]:
        """Lease up to `limit` items. One that cannot be decoded is kept as failed instead."""
        check_integer(limit, "limit", 0)
        length = seconds(lease_time, "lease_time", positive=True)
        backend, limits = self.backend, self._settings.limits_of(self.name)
        claimed: list[Item[T]] = []
        while wanted := min(limit - len(claimed), IDS_AT_ONCE):
            result = backend.claim(ClaimRequest(self.name, wanted, lambda _: length, limits, True))
            for item in result.items:
                try:
                    data = self.codec.decode(item.payload)
                except PayloadError as error:
                    failure = Outcome(Action.FAIL, None, storable(str(error)), item.attempts + 1)
                    backend.record([Change(self.name, result.token, [item.id], failure)])
                else:
                    claimed.append(Item.of(item, data, self.name, result.token, result.expire))
            if not result.more:
                break
        return claimed

    def delete_item(self, item: Item[T]) -> bool:
        """Finish the item. Like the three below, it returns False if the item is not ours."""
        return self._record(item, DONE)

    def release_item(self, item: Item[T], delay: Duration = 0) -> bool:
        """Give the item back. It keeps its place."""
        return self._record(item, Outcome(Action.RELEASE, seconds(delay, "delay")))

    def extend_lease(self, item: Item[T], lease_time: Duration) -> bool:
        """Make the lease end `lease_time` from now."""
        length, now = seconds(lease_time, "lease_time", positive=True), self.backend.now()
        if extended := self._record(item, Outcome(Action.RENEW, length)):
            item.expire = from_stamp(now + micros(length))
        return extended

    def fail_item(self, item: Item[T], reason: str) -> bool:
        """Keep the item as failed."""
        attempt = _claimed(item).attempts
        return self._record(item, Outcome(Action.FAIL, None, storable(str(reason)), attempt))

    # Looking and repairing

    def number_of_items(self) -> int:
        """Count the waiting, delayed and leased items, exactly."""
        return self.backend.number_of_items(self.name)

    def stats(self) -> Stats:
        counts = self.backend.counts(self.name).get(self.name, QueueCounts())
        return Stats.of(counts, self.backend.now())

    def failed_items(self, limit: int | None = None) -> list[ItemInfo]:
        """List the failed items, oldest first, with each attempt's error."""
        most = None if limit is None else check_integer(limit, "limit", 0)
        pages = map(self.backend.get_items, self._failed_ids((), most))
        return [ItemInfo.of(stored, self.codec) for page in pages for stored in page]

    def retry_failed(self, *ids: int) -> int:
        """Queue these failed items again, or all of them, with fresh attempts. Returns how many."""
        return sum(self.backend.retry_failed(self.name, page) for page in self._failed_ids(ids))

    def discard_failed(self, *ids: int, everything: bool = False) -> int:
        """Delete these failed items. No ids means none, so that an empty selection is harmless."""
        pages = self._failed_ids(ids) if ids or everything else ()
        return sum(self.backend.delete(self.name, page, only_failed=True) for page in pages)

    def purge(self) -> int:
        """Delete every item, in any state, and return how many there were."""
        return self.backend.purge(self.name) + self.discard_failed(everything=True)

    def pause(self, duration: Duration | None = None) -> None:
        """Stop all claims, for `duration` or until `resume`. Items can still be added."""
        self.backend.pause(self.name, inf if duration is None else seconds(duration, "duration"))

    def resume(self) -> None:
        self.backend.pause(self.name, 0)

    def _backend_for(self, key: object, connection: object) -> Backend:
        backend = self._settings.backend_of(self.name)
        if key is not None:
            backend.require(Feature.KEY, self.name)
        if connection is not None:
            backend.require(Feature.CONNECTION, self.name)
        return backend

    def _record(self, item: Item[T], outcome: Outcome) -> bool:
        change = Change(self.name, _claimed(item).token, [item.item_id], outcome)
        return all(self.backend.record([change]))

    def _failed_ids(self, given: Sequence[int], most: int | None = None) -> Iterator[list[int]]:
        """Yield the given ids, or else those of the queue's failed items, a page at a time."""
        yield from pages_of([check_integer(item_id, "The item id", 0) for item_id in given])
        after, left = 0, 2**62 if most is None else most
        while not given and left:
            if not (ids := self.backend.failed_ids(self.name, after, min(left, IDS_AT_ONCE))):
                return
            yield ids
            after, left = ids[-1], left - len(ids)


def pages_of(ids: list[int]) -> list[list[int]]:
    return [ids[start : start + IDS_AT_ONCE] for start in range(0, len(ids), IDS_AT_ONCE)]


def _claimed(item: Any) -> Item[Any]:
    if not isinstance(item, Item):
        raise UsageError(f"item is {item!r:.80}: give an Item that claim_item returned.")
    return item


def _placement(delay: Duration | None, at: datetime | None, priority: int) -> Placement:
    if delay is None and at is None and type(priority) is int and priority == 0:
        return _AT_ONCE
    if delay is not None and at is not None:
        raise UsageError("Both delay and at are given. Give one of them.")
    return Placement(
        check_integer(priority, "priority", -(2**31), 2**31 - 1),
        0 if delay is None else micros(seconds(delay, "delay")),
        0 if at is None else to_stamp(aware(at, "at")),
    )
