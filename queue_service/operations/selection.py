"""Changing exactly the items that someone was shown, although the queues have moved on since."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from time import monotonic
from typing import Any, Literal

import msgspec

from queue_service.backends.records import QUEUED_STATES, STATES, Found, Retried, State
from queue_service.operations.contents import backend_of
from queue_service.operations.search import Query, Search, clocks, fetch
from queue_service.queues.queue import IDS_AT_ONCE, Queue
from queue_service.service import QueueService

Verb = Literal["retry", "cancel", "delete"]

#: The states in which each change can be made.
APPLIES_TO: dict[Verb, tuple[State, ...]] = {
    "retry": ("failed",),
    "cancel": QUEUED_STATES,
    "delete": STATES,
}
#: One request changes at most so many items, and starts on no more after so many seconds.
MOST_ITEMS, TIME_LIMIT = 100_000, 20.0


class Selection(msgspec.Struct, frozen=True, omit_defaults=True):
    """Either some rows, or all that matched a query at one moment."""

    rows: list[Found] = []
    query: Query | None = None
    #: That moment, on the clock of each backend.
    until: dict[str, int] = {}
    #: How many items that was, if they were counted.
    count: int | None = None

    @classmethod
    def of_rows(cls, rows: list[Found]) -> "Selection":
        distinct = list(dict.fromkeys(rows))
        return cls(distinct, count=len(distinct))

    @classmethod
    def of_query(cls, service: QueueService, query: Query, count: int | None) -> "Selection":
        """Call it after counting, so that no counted item is later than its moment."""
        return cls(query=query, until=clocks(service, query.queue), count=count)


@dataclass
class Changed:
    done: int = 0
    #: Of those, the retried items that merged with a queued one by their key.
    merged: int = 0
    #: The items that were left alone, because they were no longer as they were shown.
    skipped: int = 0
    #: The items that were left for another request.
    remaining: int = 0


def recount(service: QueueService, verb: Verb, selection: Selection) -> Selection:
    """The same, without the items that the change would now leave alone."""
    if selection.query is None:
        return Selection.of_rows(list(_unchanged(service, verb, selection.rows)))
    count = sum(1 for _ in islice(_candidates(service, selection), selection.count))
    return msgspec.structs.replace(selection, count=count)


def change(service: QueueService, verb: Verb, selection: Selection) -> Changed:
    found = list(islice(_candidates(service, selection), MOST_ITEMS))
    total = len(found) if selection.count is None else selection.count
    changed = Changed(remaining=max(0, total - MOST_ITEMS) if len(found) == MOST_ITEMS else 0)
    # An item may have come between the count and the look at the clock. It is then the latest.
    found = sorted(sorted(found, key=lambda each: (each.since, each.id))[:total])
    # Each cancel is a transaction of its own, so the time is checked more often.
    step, end = IDS_AT_ONCE // 10 if verb == "cancel" else IDS_AT_ONCE, monotonic() + TIME_LIMIT
    for start in range(0, len(found), step):
        if start and monotonic() > end:
            changed.remaining += len(found) - start
            break
        ids: dict[tuple[str, bool], list[int]] = defaultdict(list)
        for each in _unchanged(service, verb, found[start : start + step]):
            ids[each.queue, each.state == "failed"].append(each.id)
        for (queue, have_failed), some in ids.items():
            done, merged = _apply(service.queue(queue), verb, some, have_failed)
            changed.done, changed.merged = changed.done + done, changed.merged + merged
    changed.skipped = total - changed.done - changed.remaining
    return changed


def _candidates(service: QueueService, selection: Selection) -> Iterator[Found]:
    @cache
    def until(queue: str) -> int:
        return selection.until.get(str(backend_of(service.queue(queue))), 0)

    if selection.query is None:
        return iter(selection.rows)
    matches = Search(service, selection.query).matches()
    return (found for found in matches if found.since <= until(found.queue))


def _unchanged(service: QueueService, verb: Verb, shown: list[Found]) -> Iterator[Found]:
    """A queued item may have become due. Only a cancel may go on if it has started meanwhile."""
    alike = QUEUED_STATES if verb == "cancel" else ("waiting", "delayed")

    def essence(found: Found) -> Found:
        return found._replace(state="waiting") if found.state in alike else found

    expected = set(map(essence, shown))
    for found in map(Found.of, fetch(service, shown, cut=0)):
        if found.state in APPLIES_TO[verb] and essence(found) in expected:
            yield found


def _apply(queue: Queue[Any], verb: Verb, ids: list[int], have_failed: bool) -> tuple[int, int]:
    """Return how many items were changed, and how many of those merged."""
    if verb == "cancel":
        return sum(map(queue.cancel_item, ids)), 0
    if verb == "delete":
        return backend_of(queue).delete(queue.name, ids, only_failed=have_failed), 0
    if type(queue).retry_failed is not Queue.retry_failed:
        return Retried(queue.retry_failed(*ids))
    return queue.backend.retry_failed(queue.name, ids)
