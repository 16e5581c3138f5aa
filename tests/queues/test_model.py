"""Random operations on a real queue and on a small model of one, which must agree throughout."""

import itertools
from collections import Counter
from math import inf

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from queue_service import UsageError
from queue_service.backends.records import STATES
from queue_service.times import SECOND
from tests.queues.model import HOUR, KEEP, Entry, Model

# Lengths end between the clock's stops, so the real time that passes decides nothing.
LENGTHS = st.sampled_from([0.5 * HOUR, 1.5 * HOUR, 2.5 * HOUR])
DELAYS = st.just(0) | LENGTHS
KEYS = st.sampled_from([None, "a", "b", "A"])
PRIORITIES = st.sampled_from([0, 0, 1, -1])
DEADLINES = st.sampled_from([None, None, 0.25 * HOUR, 1.25 * HOUR])


class Machine(RuleBasedStateMachine):
    def __init__(self, queue, advance):
        super().__init__()
        self.queue, self.advance = queue, advance
        self.model, self.numbers, self.items = Model(), itertools.count(), []

    def pick(self, choice):
        item = self.items[choice % len(self.items)]
        return item, self.model.held(item)

    def enqueue(self, entry, replace, **options):
        options |= {"priority": entry.priority, "key": entry.key, "deadline": entry.within}
        if not (replace and entry.key):
            entry.item_id = self.queue.create_item(entry.data, **options)
            assert (entry.item_id is not None) == self.model.add(entry)
        elif self.model.twins(entry.key, repeats=True) and not entry.repeats:
            with pytest.raises(UsageError, match="repeats"):
                self.queue.create_item(entry.data, replace=True, **options)
        else:
            item_id = self.queue.create_item(entry.data, replace=True, **options)
            entry = self.model.replace(entry)
            assert item_id == (entry.item_id or item_id) is not None
            entry.item_id = item_id

    @rule(delay=DELAYS, priority=PRIORITIES, key=KEYS, deadline=DEADLINES, replace=st.booleans())
    def create(self, delay, priority, key, deadline, replace):
        entry = Entry(next(self.numbers), priority, key, self.model.now + delay, deadline)
        self.enqueue(entry, replace, delay=delay)

    @rule(key=st.sampled_from("ac"), deadline=DEADLINES, replace=st.booleans())
    def repeat(self, key, deadline, replace):
        # Each key has a priority of its own, because successors that are added together tie.
        entry = Entry(next(self.numbers), ord(key), key, self.model.next_tick, deadline, True)
        self.enqueue(entry, replace, repeat="@hourly")

    @rule(key=st.sampled_from("abc"))
    def cancel_by_key(self, key):
        assert self.queue.cancel_item(key=key) == self.model.cancel(lambda e: e.key == key)

    @precondition(lambda self: self.items)
    @rule(choice=st.integers(0, 5))
    def cancel_by_id(self, choice):
        item_id = self.pick(choice)[0].item_id
        assert self.queue.cancel_item(item_id) == self.model.cancel(lambda e: e.item_id == item_id)

    @rule(delay=DELAYS, priority=PRIORITIES, keys=st.lists(KEYS, max_size=4))
    def create_many(self, delay, priority, keys):
        keyed = {next(self.numbers): key for key in keys}
        until = self.model.now + delay
        added = sum(self.model.add(Entry(n, priority, key, until)) for n, key in keyed.items())
        assert (
            self.queue.create_items(list(keyed), delay=delay, priority=priority, key=keyed.get)
            == added
        )

    @rule(limit=st.integers(1, 3), length=LENGTHS)
    def claim(self, limit, length):
        expected = self.model.claim(limit)
        items = self.queue.claim_items(limit, length)
        assert [(item.data, item.key) for item in items] == [(e.data, e.key) for e in expected]
        for entry, item in zip(expected, items, strict=True):
            entry.holder, entry.item_id, entry.until = item, item.item_id, self.model.now + length
        self.items = items + self.items

    @precondition(lambda self: self.items)
    @rule(choice=st.integers(0, 5), fail=st.booleans())
    def finish(self, choice, fail):
        item, entry = self.pick(choice)
        done = self.queue.fail_item(item, "no") if fail else self.queue.delete_item(item)
        assert done == bool(entry and self.model.finish(entry, "failed" if fail else "done"))

    @precondition(lambda self: self.items)
    @rule(choice=st.integers(0, 5), delay=DELAYS)
    def release(self, choice, delay):
        item, entry = self.pick(choice)
        expected = bool(entry and self.model.release(entry, delay))
        assert self.queue.release_item(item, delay) == expected

    @precondition(lambda self: self.items)
    @rule(choice=st.integers(0, 5), length=LENGTHS)
    def extend(self, choice, length):
        item, entry = self.pick(choice)
        assert self.queue.extend_lease(item, length) == bool(entry)
        if entry:
            entry.until = self.model.now + length

    @precondition(lambda self: self.model.failed)
    @rule()
    def retry(self):
        old = self.model.failed.pop()
        same = {"item_id": old.item_id, "serial": old.serial}
        self.model.add(Entry(old.data, old.priority, old.key, self.model.now, **same))
        assert self.queue.retry_failed(old.item_id) == 1

    @rule(length=st.none() | DELAYS)
    def pause(self, length):
        self.model.paused_until = self.model.now + (inf if length is None else length)
        self.queue.resume() if length == 0 else self.queue.pause(length)

    @rule(hours=st.sampled_from([1, 1, 2, 23]))
    def move_the_clock(self, hours):
        self.model.now += hours * HOUR
        self.advance(hours * HOUR)

    @invariant()
    def the_items_and_their_counts_agree(self):
        self.advance(0.01)  # SQLite's clock ticks in milliseconds, and a tie goes to the lower id.
        expected, found = self.model.items(), self.queue.find_items(limit=1000)
        assert sorted((item.data, item.state) for item in found) == sorted(expected)
        while self.queue.backend.prune():
            pass
        stats, counts = self.queue.stats(), Counter(state for _, state in expected)
        assert [getattr(stats, state) for state in STATES] == [counts[state] for state in STATES]
        assert self.queue.number_of_items() == len(self.model.entries)

    def teardown(self):
        self.queue.delete_queue()


def test_a_queue_behaves_like_its_model(service, advance):
    queue = service.worker("q", keep=KEEP)(lambda data: None).queue
    advance(HOUR / 2 - service.backend.now() / SECOND % HOUR)  # The clock stops at half past.
    run_state_machine_as_test(
        lambda: Machine(queue, advance), settings=settings(max_examples=40, stateful_step_count=50)
    )
