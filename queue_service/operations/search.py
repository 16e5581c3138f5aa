"""Searching every queue, in whichever backend it is kept."""

import re
from collections.abc import Iterator
from contextlib import suppress
from heapq import merge
from itertools import groupby, islice
from typing import Literal, NamedTuple

import msgspec

from queue_service.backends.base import Backend, Feature
from queue_service.backends.records import RESERVED, STATES, Filter, Found, State, StoredItem
from queue_service.backends.searching import Excerpt, TextSearch
from queue_service.errors import DatabaseUnavailable, UsageError
from queue_service.operations.causes import cause_of, fixed_part
from queue_service.operations.contents import PAGE, PREVIEW, backend_of
from queue_service.operations.overview import QueueStatus, held_groups
from queue_service.queues.item import ItemInfo
from queue_service.queues.item_options import checked_filter
from queue_service.queues.names import check_key
from queue_service.queues.queue import IDS_AT_ONCE, pages_of
from queue_service.service import QueueService

#: "whole" stands for the id, the key and the group together.
Field = Literal["any", "whole", "id", "key", "group"]

LONGEST_TEXT = 500
#: A search asks for one page at first, and then for ten times as many, up to this number.
_MOST_AT_ONCE = 50_000
#: So many whole payloads are in memory together.
_WHOLE_AT_ONCE = 10
_ID = re.compile(r"#?([0-9]{1,18})")


class Query(msgspec.Struct, frozen=True, omit_defaults=True):
    """Which items are wanted. What is left out does not narrow them down."""

    queue: str | None = None
    states: tuple[State, ...] = STATES
    #: A whole id, key or group or, with the field "any", also a part of any text in any case.
    text: str = ""
    field: Field = "any"
    #: What `cause_of` gives for the item.
    cause: str | None = None
    repeating: bool = False

    @property
    def item_id(self) -> int | None:
        number = _ID.fullmatch(self.text) if self.field in ("any", "whole", "id") else None
        return int(number[1]) if number else None

    def filters(self) -> list[Filter]:
        """What to ask a backend for. An id needs no filter, because its item is fetched."""
        text, field = self.text, self.field
        part = (field == "any" and text) or (self.cause and fixed_part(self.cause))
        base = checked_filter(None, None, part, None)._replace(
            states=self.states, search_groups=True, repeating=self.repeating
        )
        if field == "any" or not text:
            return [base]
        filters = []
        if field in ("key", "whole"):
            filters.append(base._replace(key=check_key(text)))
        if field in ("group", "whole"):
            filters.append(base._replace(group=check_key(text, "The group")))
        return filters


class Row(NamedTuple):
    """One line of a list: the item with its payload cut short, and the text that matched."""

    item: ItemInfo
    found: Found
    excerpt: Excerpt | None = None

    @classmethod
    def of(cls, service: QueueService, stored: StoredItem, excerpt: Excerpt | None = None) -> "Row":
        result = stored.result and stored.result[:PREVIEW]
        preview = stored._replace(payload=stored.payload[:PREVIEW], result=result)
        return cls(service.queue(stored.queue).describe(preview), Found.of(stored), excerpt)


class Search:
    def __init__(self, service: QueueService, query: Query) -> None:
        if len(query.text) > LONGEST_TEXT:
            raise UsageError(f"A search has at most {LONGEST_TEXT} characters. Give a part of it.")
        self._service, self._query = service, query
        self._filters, self._text = query.filters(), TextSearch(query.text)
        #: A sentence for each place that could not be searched, or not wholly.
        self.gaps: list[str] = []

    def matches(self) -> Iterator[Found]:
        """An item whose id was asked for comes first. The others follow by descending id."""
        places = _places(self._service, self._query.queue)
        each = (self._matches_in(backend, queues) for backend, queues in places.items())
        return merge(*each, key=lambda found: (found.id != self._query.item_id, -found.id))

    def page(self, offset: int = 0, limit: int = PAGE) -> tuple[list[Row], bool]:
        """Return some of the matches, and whether more follow."""
        found = list(islice(self.matches(), offset, offset + limit + 1))
        is_text = bool(self._query.text) and self._query.field == "any"
        cut, step = (None, _WHOLE_AT_ONCE) if is_text else (PREVIEW, limit)
        rows = [
            Row.of(self._service, stored, self._excerpt(stored))
            for start in range(0, limit, step)
            for stored in fetch(self._service, found[:limit][start : start + step], cut)
            if stored.state in self._query.states
        ]
        return rows, len(found) > limit

    def _matches_in(self, backend: Backend, queues: list[str] | None) -> Iterator[Found]:
        try:
            if Feature.FIND in backend.features:
                yield from self._ask(backend, queues)
            elif not self._query.repeating:
                self.gaps.append(f"In {backend}, only failed items can be searched.")
                yield from self._read_failures(backend, queues or list(backend.counts()))
        except DatabaseUnavailable as error:
            if backend is self._service.backend:
                raise
            self.gaps.append(f"Some queues were not searched. {error}")

    def _ask(self, backend: Backend, queues: list[str] | None) -> Iterator[Found]:
        item_id = self._query.item_id
        by_id = backend.get_items([item_id], cut=0) if item_id else []
        yield from map(Found.of, filter(self._is_wanted, by_id))
        each = (self._find(backend, queues, wanted) for wanted in self._filters)
        # An item's key may equal its group, and then both find it.
        for _, twins in groupby(merge(*each, reverse=True), key=lambda found: found.id):
            yield next(twins)

    def _find(self, backend: Backend, queues: list[str] | None, wanted: Filter) -> Iterator[Found]:
        query, size = self._query, PAGE + 1
        while True:
            page = backend.find(queues, wanted, size)
            kept_here = {name for name in {f.queue for f in page} if self._has(backend, name)}
            found = [f for f in page if f.queue in kept_here and f.id != query.item_id]
            if query.cause is not None:
                stored = fetch(self._service, found, cut=0)
                found = [Found.of(each) for each in stored if cause_of(each) == query.cause]
            yield from found
            if len(page) < size:
                return
            wanted, size = wanted._replace(before=page[-1].id), min(10 * size, _MOST_AT_ONCE)

    def _read_failures(self, backend: Backend, queues: list[str]) -> Iterator[Found]:
        found: list[Found] = []
        for queue in queues if "failed" in self._query.states else ():
            for ids in pages_of(backend.list_ids(queue, "failed", 2**62, 0)):
                found += map(Found.of, filter(self._is_wanted, backend.get_items(ids)))
        return iter(sorted(found, reverse=True))

    def _is_wanted(self, stored: StoredItem) -> bool:
        query = self._query
        return (
            query.queue in (None, stored.queue)
            and not stored.queue.startswith(RESERVED)
            and stored.state in query.states
            and query.cause in (None, cause_of(stored))
            and (not query.text or self._excerpt(stored) is not None)
        )

    def _has(self, backend: Backend, queue: str) -> bool:
        """Items may be left behind in a database where their queue is no longer kept."""
        return backend_of(self._service.queue(queue)) is backend

    def _excerpt(self, stored: StoredItem) -> Excerpt | None:
        field, text = self._query.field, self._query.text
        if stored.id == self._query.item_id:
            return Excerpt("id", "", str(stored.id), "")
        if field == "any" and text:
            return self._text.excerpt(stored.key, stored.group, stored.payload, stored.errors)
        for name, value in {"key": stored.key, "group": stored.group}.items():
            if field in (name, "whole") and value == text:
                return Excerpt(name, "", text, "")
        return None


def has_more_than(service: QueueService, count: int, query: Query) -> bool:
    """Whether the service's own database has more items in the query's queue and states."""
    queues = None if query.queue is None else [query.queue]
    return len(service.backend.find(queues, Filter(states=query.states), count + 1)) > count


def listed_ids(
    service: QueueService, queue: str, state: State, limit: int, offset: int = 0
) -> list[int]:
    """A page of one queue, in the order of `items`."""
    return backend_of(service.queue(queue)).list_ids(queue, state, limit, offset)


def rows_of(service: QueueService, queue: str, state: State, ids: list[int]) -> list[Row]:
    """The rows of those of these items that are still in this state."""
    found = backend_of(service.queue(queue)).get_items(ids, PREVIEW)
    return [Row.of(service, stored) for stored in found if stored.state == state]


def holding(service: QueueService, queue: QueueStatus) -> list[Row]:
    """The oldest of the failed items that hold the queue's ordered groups."""
    held = held_groups(service, queue.name, PAGE) if queue.held_groups else []
    return rows_of(service, queue.name, "failed", [group.item_id for group in held])


def fetch(service: QueueService, found: list[Found], cut: int | None) -> Iterator[StoredItem]:
    """Those of these items that still exist, as they are now, in the same order."""
    for start in range(0, len(found), IDS_AT_ONCE):
        some = [(each.queue, each.id) for each in found[start : start + IDS_AT_ONCE]]
        stored: dict[tuple[str, int], StoredItem] = {}
        for queue in {queue for queue, _ in some}:
            ids = [item_id for name, item_id in some if name == queue]
            items = backend_of(service.queue(queue)).get_items(ids, cut)
            stored |= {(queue, item.id): item for item in items if item.queue == queue}
        yield from (stored[each] for each in some if each in stored)


def clocks(service: QueueService, queue: str | None) -> dict[str, int]:
    """The time on each backend that can be reached, under the backend's name."""
    now = {}
    for backend in _places(service, queue):
        with suppress(DatabaseUnavailable):
            now[str(backend)] = backend.now()
    return now


def _places(service: QueueService, queue: str | None) -> dict[Backend, list[str] | None]:
    """The backends to look in, each with its queues or with None for all of them."""
    names = service.registry.workers if queue is None else [queue]
    places: dict[Backend, list[str] | None] = {backend_of(service.queue(n)): [n] for n in names}
    return places | dict.fromkeys(service.registry.backends if queue is None else ())
