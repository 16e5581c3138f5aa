"""The shortcut claims what the full path would, and otherwise takes nothing."""

import pytest
from msgspec.structs import replace

from queue_service.backends.records import ClaimRequest
from queue_service.backends.sql import claim, plain_claim

REQUEST = ClaimRequest("q", 3, 30)


def attempt(service, request=REQUEST):
    return service.database.write(lambda tx: plain_claim.attempt(tx, request))


@pytest.mark.parametrize("by_hand", [False, True])
def test_it_gives_the_items_and_leaves_the_rows_that_the_full_path_does(service, by_hand):
    def claimed(way, name):
        queue = service.queue(name)
        for number, priority in enumerate([0, 5, -1, 5, 0]):
            queue.create_item(number, priority=priority, key=f"k{number}" if number % 2 else None)
        request = replace(REQUEST, queue=name, by_hand=by_hand)
        result = service.database.write(lambda tx: way(tx, request))
        stored = [queue.get_item(item.id) for item in result.items]
        assert {round(each.moment.timestamp() * 1e6) for each in stored} == {result.expire}
        assert queue.create_item(9, key="k1")  # A leased item is no twin.
        items = [replace(item, id=0, created=0) for item in result.items]
        return items, result.more, [(each.data, each.state, each.attempts) for each in stored]

    plain = claimed(plain_claim.attempt, "a")
    assert plain == claimed(claim.claim, "b")
    assert [item.payload for item in plain[0]] == [b"1", b"3", b"0"]


def lapse(queue, advance):
    queue.claim_item(lease_time=1)
    advance(2)


def lapse_and_make_ready(queue, advance):
    lapse(queue, advance)
    queue.create_item("first", priority=1)
    assert queue.claim_item().data == "first"


NOT_PLAIN = {
    "paused": lambda queue, _: queue.pause(),
    "something due": lambda queue, advance: (queue.create_item(2, delay=1), advance(2)),
    "a lapsed lease": lapse,
    "a suspect": lapse_and_make_ready,
    "a group": lambda queue, _: queue.create_item(2, group="g"),
    "a deadline": lambda queue, _: queue.create_item(2, deadline=60),
    "a large payload": lambda queue, _: queue.create_item("x" * claim.INLINE_BYTES),
}


@pytest.mark.parametrize("state", NOT_PLAIN)
def test_it_takes_nothing_if_there_is_something_to_decide(service, queue, advance, state):
    queue.create_items([0, 1])
    NOT_PLAIN[state](queue, advance)
    before = queue.stats().leased
    assert attempt(service) is None
    assert queue.stats().leased == before
