"""The Queue API."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import tzinfo
from functools import partial
from math import inf
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, Unpack

from queue_service.backends.base import Backend, Feature
from queue_service.backends.records import (
    DONE,
    QUEUED_STATES,
    Action,
    Change,
    ClaimRequest,
    Limits,
    NewItems,
    Outcome,
    Placement,
    QueueCounts,
    State,
    StoredItem,
)
from queue_service.backends.subclass import backend_for_operations
from queue_service.errors import NotFoundError, PayloadError, UsageError
from queue_service.queues.item import Item, ItemInfo, Stats
from queue_service.queues.item_options import (
    ItemOptions,
    ItemsOptions,
    checked_filter,
    placement_of,
)
from queue_service.queues.manual_lease import ManualLease
from queue_service.queues.names import check_integer, check_key
from queue_service.queues.payloads import Codec
from queue_service.queues.results import pauses, result_of
from queue_service.queues.spool import Spool, in_pieces
from queue_service.times import Duration, from_stamp, micros, seconds
from queue_service.tracebacks import storable

T = TypeVar("T")
R = TypeVar("R")

DEFAULT_LEASE_TIME = 30
#: A backend is asked about this many items at a time, so that none of its calls takes long.
IDS_AT_ONCE = 1000
_FEATURES = {feature.value: feature for feature in Feature}


class WorkerSettings(NamedTuple):
    """What a queue needs to know of its worker, if it has one."""

    limits: Limits = Limits()
    #: The seconds for which done items are kept.
    keep: float = 0
    results: Codec = Codec()


class Settings(Protocol):
    """What a queue looks up at each use, because its worker may be registered later."""

    zone: tzinfo

    def backend_of(self, name: str) -> Backend: ...

    def worker_settings(self, name: str) -> WorkerSettings: ...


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

    @property
    def is_ordered(self) -> bool:
        return self._settings.worker_settings(self.name).limits.ordered

    def create_queue(self) -> None:
        """Make the queue show up in `status` before it has items. Nothing else needs this."""
        self.backend.create_queue(self.name)

    def delete_queue(self) -> None:
        """Remove every item of this queue, failed ones too, and lift its pause."""
        self.purge()
        self.backend.reset_queue(self.name)

    # Enqueueing

    def create_item(self, data: T, **options: Unpack[ItemOptions]) -> int | None:
        """Add an item and return its id, or None if it was merged with one that has its `key`."""
        payload, connection = self.codec.encode(data), options.get("connection")
        if options.get("group") is None and self.is_ordered:
            raise self._needs_group()
        if not options:
            return self._settings.backend_of(self.name).add_ready(self.name, payload, 0, None)
        backend, placement = self._check(options)
        key, group = options.get("key"), options.get("group")
        if key is None and group is None and placement.is_default:
            return backend.add_ready(self.name, payload, placement.priority, connection)
        keys = None if key is None else [check_key(key)]
        new = NewItems([payload], keys, None if group is None else [check_key(group, "The group")])
        return backend.add(self.name, [new], placement, connection).item_id

    def create_items(self, items: Iterable[T], **options: Unpack[ItemsOptions[T]]) -> int:
        """Add all of `items` or none, and return how many were not merged by their key."""
        (backend, placement), connection = self._check(options), options.get("connection")
        pieces = in_pieces(items, self.codec, options.get("key"), options.get("group"), placement)
        with Spool(pieces) as new:
            if new.has_ungrouped and self.is_ordered:
                raise self._needs_group()
            return backend.add(self.name, new, placement, connection).number if new else 0

    def cancel_item(
        self, item_id: int | None = None, *, key: str | None = None, connection: Any = None
    ) -> int:
        """Cancel the item with this id, or those with this key. Return how many there were."""
        if (item_id is None) == (key is None):
            raise UsageError("cancel_item needs an item's id or a key. Give one of them.")
        target = check_key(key) if item_id is None else check_integer(item_id, "The item id", 0)
        return self._with(Feature.CANCEL).cancel(self.name, target, self._worker.keep, connection)

    # One item

    def get_item(self, item_id: int) -> ItemInfo:
        """Look at an item in any state, for as long as it is kept."""
        ids = [check_integer(item_id, "The item id", 0)]
        for stored in backend_for_operations(self, Queue).get_items(ids):
            if stored.queue == self.name:
                return self.describe(stored)
        raise NotFoundError(
            f"{self.name!r} has no item {item_id}. A done item is kept only for its worker's keep."
        )

    def find_items(
        self,
        *,
        key: str | None = None,
        group: str | None = None,
        search: str | None = None,
        state: State | None = None,
        limit: int = 50,
    ) -> list[ItemInfo]:
        """List the newest items that match. `search` is text in the payload, key or errors."""
        wanted = checked_filter(key, group, search, state)
        seen = self._with(Feature.FIND).find([self.name], wanted, check_integer(limit, "limit", 0))
        ids = [each.id for each in seen]
        found = (stored for page in pages_of(ids) for stored in self.backend.get_items(page))
        return [self.describe(stored) for stored in found if state in (None, stored.state)]

    def get_result(self, item_id: int, timeout: Duration | None = 0) -> Any:
        """Return what the item's worker returned, after waiting up to `timeout` for its end."""
        for pause in pauses(timeout):
            time.sleep(pause)
            if item := self._ended(item_id):
                return result_of(item)
        raise self._unfinished(item_id)

    # The async forms. With a `connection`, they run on it. Without one, they use a thread.

    async def acreate_item(self, data: T, **options: Unpack[ItemOptions]) -> int | None:
        return await self._async(partial(self.create_item, data), **options)

    async def acreate_items(self, items: Iterable[T], **options: Unpack[ItemsOptions[T]]) -> int:
        return await self._async(partial(self.create_items, items), **options)

    async def acancel_item(
        self, item_id: int | None = None, *, key: str | None = None, connection: Any = None
    ) -> int:
        return await self._async(partial(self.cancel_item, item_id), connection, key=key)

    async def aget_item(self, item_id: int) -> ItemInfo:
        return await self.backend.in_thread(partial(self.get_item, item_id))

    async def afind_items(self, **options: Any) -> list[ItemInfo]:
        return await self.backend.in_thread(partial(self.find_items, **options))

    async def aget_result(self, item_id: int, timeout: Duration | None = 0) -> Any:
        for pause in pauses(timeout):
            await asyncio.sleep(pause)
            if item := await self.backend.in_thread(partial(self._ended, item_id)):
                return result_of(item)
        raise self._unfinished(item_id)

    # Claiming by hand

    def claim_item(self, lease_time: Duration = DEFAULT_LEASE_TIME) -> Item[T] | None:
        """Lease the next item: highest priority first, then oldest."""
        return next(iter(self.claim_items(1, lease_time)), None)

    def claim_items(self, limit: int, lease_time: Duration = DEFAULT_LEASE_TIME) -> list[Item[T]]:
        """Lease up to `limit` items. One that cannot be decoded is kept as failed instead."""
        check_integer(limit, "limit", 0)
        length = seconds(lease_time, "lease_time", positive=True)
        backend, (limits, keep, _) = self.backend, self._worker
        claimed: list[Item[T]] = []
        while wanted := min(limit - len(claimed), IDS_AT_ONCE):
            request = ClaimRequest(self.name, wanted, length, limits, by_hand=True, keep=keep)
            result = backend.claim(request)
            token, lease = result.token, ManualLease(backend, self.name, result.token)
            for item in result.items:
                try:
                    data = self.codec.decode(item.payload)
                except PayloadError as error:
                    failure = Outcome(Action.FAIL, None, storable(str(error)), item.attempts + 1)
                    self._record_by_hand(token, item.id, failure)
                else:
                    claimed.append(Item.of(item, data, self.name, token, result.expire, lease))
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
        return [self.describe(stored) for page in pages for stored in page]

    def retry_failed(self, *ids: int) -> int:
        """Queue these failed items again, or all of them, with fresh attempts. Returns how many."""
        pages = self._failed_ids(ids)
        return sum(self.backend.retry_failed(self.name, page).number for page in pages)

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

    def describe(self, stored: StoredItem) -> ItemInfo:
        return ItemInfo.of(stored, self.codec, self._worker.results)

    @property
    def _worker(self) -> WorkerSettings:
        return self._settings.worker_settings(self.name)

    def _with(self, feature: Feature) -> Backend:
        backend_for_operations(self, Queue).require(feature, self.name)
        return self.backend

    def _check(self, options: Mapping[str, Any]) -> tuple[Backend, Placement]:
        backend = self.backend
        for name, value in options.items():
            if name not in ItemOptions.__annotations__:
                known = ", ".join(ItemOptions.__annotations__)
                raise TypeError(f"An item has no option {name!r}. It has: {known}.")
            if name in _FEATURES and value is not None and value is not False:
                backend.require(_FEATURES[name], self.name)
        return backend, placement_of(self._settings.zone, self._worker.keep, **options)

    async def _async(self, call: Callable[..., R], connection: Any = None, **options: Any) -> R:
        return await self.backend.call_from_async(partial(call, **options), connection)

    def _ended(self, item_id: int) -> ItemInfo | None:
        """While it waits, its payload is not read."""
        found = self._with(Feature.RESULT).get_items([check_integer(item_id, "The item id", 0)], 0)
        if any(stored.queue == self.name and stored.state in QUEUED_STATES for stored in found):
            return None
        item = self.get_item(item_id)
        return item if item.ended else None

    def _needs_group(self) -> UsageError:
        return UsageError(
            f"The worker of {self.name!r} is ordered, so each of its items needs a group. Give"
            " group=. To keep the whole queue in order, give all items the same one."
        )

    def _unfinished(self, item_id: int) -> TimeoutError:
        return TimeoutError(f"Item {item_id} of {self.name!r} has not ended yet.")

    def _record(self, item: Item[T], outcome: Outcome) -> bool:
        return self._record_by_hand(_claimed(item).token, item.item_id, outcome)

    def _record_by_hand(self, token: int, item_id: int, outcome: Outcome) -> bool:
        limits, keep, _ = self._worker
        change = Change(
            self.name, token, [item_id], outcome, by_hand=True, keep=keep, ordered=limits.ordered
        )
        return bool(self.backend.record([change])[0].applied)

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
