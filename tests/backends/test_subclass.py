"""A runner beside a subclass of `Queue` that is slow to answer."""

import threading

import pytest

from queue_service import QueueService
from tests.backends.own_storage import OwnStorage


@pytest.mark.parametrize("method", ["claim_items", "delete_item"])
def test_a_method_that_blocks_holds_up_no_other_queue(method):
    others_are_done, is_blocked, waits = threading.Event(), threading.Event(), []

    def block(self, *arguments):
        is_blocked.set()
        waits.append(others_are_done.wait(20))
        return getattr(OwnStorage, method)(self, *arguments)

    slow = type("Slow", (OwnStorage,), {method: block})
    with QueueService("memory://", backends={"slow": slow}) as service:

        @service.worker("plain")
        def count_down(left):
            if left:
                count_down.queue.create_item(left - is_blocked.is_set())
            else:
                others_are_done.set()

        seen = []
        service.worker("slow")(seen.append).queue.create_item("once")
        count_down.queue.create_item(3)
        service.run_queues()
        assert (seen, service.queue("slow").number_of_items()) == (["once"], 0)
    assert set(waits) == {True}
