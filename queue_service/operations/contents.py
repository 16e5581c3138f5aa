"""Finding items, and retrying or deleting them by id. Hooks and batches are out of its reach."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from queue_service.backends.base import Backend, Feature
from queue_service.backends.records import QUEUED_STATES, RESERVED, STATES, State, StoredItem
from queue_service.backends.subclass import backend_for_operations
from queue_service.errors import NotFoundError, UsageError
from queue_service.queues.item import ItemInfo
from queue_service.queues.item_options import checked_filter
from queue_service.queues.names import check_integer
from queue_service.queues.queue import Queue, pages_of
from queue_service.service import QueueService

PAGE = 50
#: Bytes of a payload that are enough for a line in a list.
PREVIEW = 200


def listable_states(service: QueueService, queue: str) -> tuple[State, ...]:
    """The states in which the queue's backend can list items."""
    return STATES if Feature.LISTING in backend_of(service.queue(queue)).features else ("failed",)


def items(
    service: QueueService,
    queue: str,
    state: State = "waiting",
    *,
    limit: int = PAGE,
    offset: int = 0,
    preview: bool = False,
    key: str | None = None,
    group: str | None = None,
    search: str | None = None,
) -> list[ItemInfo]:
    """A page of items in about the order in which they will run or, if ended, newest first.

    With `preview`, long payloads are cut. The last three options are those of `find_items`.
    """
    wanted = checked_filter(key, group, search, state)
    check_integer(limit, "limit", 0)
    check_integer(offset, "offset", 0)
    source = service.queue(queue)
    backend = backend_of(source)
    if (key, group, search) == (None, None, None):
        ids = backend.list_ids(source.name, state, limit, offset)
    else:
        backend.require(Feature.FIND, source.name)
        matches = backend.find([source.name], wanted, min(offset + limit, 2**62))
        ids = [match.id for match in matches[offset:]]
    found = backend.get_items(ids, PREVIEW if preview else None)
    return [source.describe(stored) for stored in found if stored.state == state]


def show(service: QueueService, item_id: int, *, queue: str | None = None) -> ItemInfo:
    """One item in any state. `queue` is needed only if two databases both have the id."""
    owner, stored = stored_item(service, item_id, queue)
    return owner.describe(stored)


def stored_item(
    service: QueueService, item_id: int, queue: str | None
) -> tuple[Queue[Any], StoredItem]:
    (owner,) = _locate(service, [item_id], queue)
    for stored in backend_of(owner).get_items([item_id]):
        return owner, stored
    raise _not_found([item_id], queue, [backend_of(owner)])


def retry(service: QueueService, *ids: int, queue: str | None = None) -> int:
    """Queue failed items again. If any id is not a failed item's, none is retried."""
    by_queue = _locate(service, ids, queue)
    for states in by_queue.values():
        for item_id, state in states.items():
            if state != "failed":
                raise UsageError(f"Item {item_id} is {state}, and only a failed item is retried.")
    return sum(owner.retry_failed(*states) for owner, states in by_queue.items())


def cancel(service: QueueService, *ids: int, queue: str | None = None) -> int:
    """Cancel items that have not ended. If any id is not such an item's, none is cancelled."""
    by_queue = _locate(service, ids, queue)
    for states in by_queue.values():
        for item_id, state in states.items():
            if state not in QUEUED_STATES:
                raise UsageError(f"Item {item_id} is {state} already, so it cannot be cancelled.")
    return sum(owner.cancel_item(item_id) for owner, held in by_queue.items() for item_id in held)


def delete(service: QueueService, *ids: int, queue: str | None = None) -> int:
    """Delete items in any state. If any id is unknown, none is deleted."""
    return sum(
        backend_of(owner).delete(owner.name, some)
        for owner, states in _locate(service, ids, queue).items()
        for some in pages_of(list(states))
    )


def _locate(
    service: QueueService, ids: Sequence[int], queue: str | None
) -> dict[Queue[Any], dict[int, State]]:
    """The queues that hold these items, with the state of each item."""
    wanted = list(dict.fromkeys(check_integer(item_id, "The item id", 0) for item_id in ids))
    names = service.registry.workers if queue is None else [queue]
    known = {name: backend_of(service.queue(name)) for name in names}
    backends = list(dict.fromkeys(service.registry.backends * (queue is None) + [*known.values()]))
    owners: dict[int, str] = {}
    by_queue = {}
    for backend in backends:
        states: dict[str, dict[int, State]] = defaultdict(dict)
        for some in pages_of(wanted):
            for item in backend.get_items(some, cut=0):
                item_id, name = item.id, item.queue
                if name.startswith(RESERVED) or queue not in (None, name):
                    continue
                if owners.setdefault(item_id, name) != name:
                    raise UsageError(
                        f"Both {owners[item_id]!r} and {name!r} have an item {item_id}, in"
                        " different databases. Name the queue as well."
                    )
                states[name][item_id] = item.state
        for name in states:
            owner = service.queue(name)
            if known.get(name, owner.backend) is backend:
                by_queue[owner] = states[name]
    found = {item_id for held in by_queue.values() for item_id in held}
    if missing := [item_id for item_id in wanted if item_id not in found]:
        raise _not_found(missing, queue, backends)
    return by_queue


def backend_of(queue: Queue[Any]) -> Backend:
    return backend_for_operations(queue, Queue)


def _not_found(ids: list[int], queue: str | None, backends: list[Backend]) -> NotFoundError:
    named = ", ".join(map(str, ids[:10])) + ", ..." * (len(ids) > 10)
    place = "" if queue is None else f" in {queue!r}"
    message = f"There is no item {named}{place}. A done item is kept only for its worker's keep."
    for backend in (each for each in backends if Feature.LISTING not in each.features):
        message += f" In {backend}, only a failed item is sure to be found by its id."
    return NotFoundError(message)
