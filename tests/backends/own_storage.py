"""What a user might write: a subclass of `Queue` that keeps its items in a dictionary."""

import itertools
import json
import threading
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import wraps

from queue_service import Item, ItemInfo, Queue, SetupError, Stats
from queue_service.queues.item import AttemptError

NEVER = datetime.max.replace(tzinfo=UTC)


@dataclass
class Entry:
    text: str
    priority: int
    created: datetime
    due: datetime
    attempts: int = 0
    token: int = 0
    errors: list = field(default_factory=list)


def locked(method):
    @wraps(method)
    def call(self, *arguments, **options):
        with self.lock:
            return method(self, *arguments, **options)

    return call


class OwnStorage(Queue):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.entries, self.failed = {}, {}
        self.numbers, self.lock = itertools.count(100), threading.RLock()
        self.offset, self.paused_until = 0, self.later(0, 0)

    def later(self, seconds=0, offset=None):
        offset = self.offset if offset is None else offset
        return datetime.now(UTC) + timedelta(seconds=seconds + offset)

    @locked
    def create_item(self, data, *, delay=None, at=None, priority=0, **others):
        for name in (name for name, value in others.items() if value is not None):
            raise SetupError(f"This queue does not support {name}.")
        text, item_id = self.codec.encode(data).decode(), next(self.numbers)
        self.entries[item_id] = Entry(text, priority, self.later(), at or self.later(delay or 0))
        return item_id

    def create_items(self, items, **options):
        checked = [data for data in items if self.codec.encode(data)]
        return len([self.create_item(data, **options) for data in checked])

    @locked
    def claim_items(self, limit, lease_time=30):
        due = [pair for pair in self.entries.items() if pair[1].due <= self.later()]
        due.sort(key=lambda pair: (-pair[1].priority, pair[0]))
        return [self.lease(*pair, lease_time) for pair in due[: limit * (not self.stats().paused)]]

    def lease(self, item_id, entry, lease_time):
        entry.token, entry.due = next(self.numbers), self.later(lease_time)
        entry.attempts += 1
        facts = (entry.created, entry.due, entry.attempts, None, self.name, entry.token)
        return Item(item_id, self.codec.decode(entry.text.encode()), *facts)

    def holds(self, item):
        return item.item_id in self.entries and self.entries[item.item_id].token == item.token

    @locked
    def delete_item(self, item):
        return self.holds(item) and bool(self.entries.pop(item.item_id))

    @locked
    def extend_lease(self, item, lease_time):
        if held := self.holds(item):
            self.entries[item.item_id].due = self.later(lease_time)
        return held

    @locked
    def release_item(self, item, delay=0):
        if held := self.extend_lease(item, delay):
            self.entries[item.item_id].token = 0
        return held

    @locked
    def fail_item(self, item, reason):
        if held := self.release_item(item):
            entry = self.failed[item.item_id] = self.entries.pop(item.item_id)
            entry.errors.append(AttemptError(item.attempts, self.later(), reason))
        return held

    def number_of_items(self):
        return len(self.entries)

    @locked
    def stats(self):
        now = self.later()
        waits = [now - entry.due for entry in self.entries.values() if entry.due <= now]
        leased = sum(bool(entry.token) and entry.due > now for entry in self.entries.values())
        counts = (len(waits), len(self.entries) - len(waits) - leased, leased, len(self.failed))
        until = self.paused_until if now < self.paused_until < NEVER else None
        return Stats(*counts, max(waits, default=None), now < self.paused_until, until)

    def failed_items(self, limit=None):
        return [
            ItemInfo(
                *(item_id, self.name, "failed", json.loads(e.text), e.text, e.priority),
                *(e.attempts, None, e.created, e.due, e.errors),
            )
            for item_id, e in sorted(self.failed.items())[:limit]
        ]

    @locked
    def retry_failed(self, *ids):
        chosen = self.failed.keys() & (ids or self.failed)
        for item_id in chosen:
            self.entries[item_id] = self.failed.pop(item_id)
            self.entries[item_id].attempts = 0
        return len(chosen)

    @locked
    def discard_failed(self, *ids, everything=False):
        chosen = self.failed.keys() & (self.failed if everything else ids)
        return len([self.failed.pop(item_id) for item_id in chosen])

    @locked
    def purge(self):
        number, self.entries = len(self.entries), {}
        return number + self.discard_failed(everything=True)

    def delete_queue(self):
        self.purge()
        self.resume()

    def pause(self, duration=None):
        self.paused_until = NEVER if duration is None else self.later(duration)

    def resume(self):
        self.pause(0)
