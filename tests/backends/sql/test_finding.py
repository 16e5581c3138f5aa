import os
import socket
import threading

import pytest

from queue_service.backends.records import Filter, Found
from queue_service.backends.sql import finding
from tests.support.operating import failed_item, one_in_each_state
from tests.support.waiting import wait_until

#: What is stored, and what someone types to find it.
TEXTS = {
    "Eva STONE": "eva stone",
    "ИВАНОВА": "иванова",
    "Οδυσσέας": "ΈΑΣ",
    "山田太郎": "山田",
    "İsmail Öz": "öZ",
    "🙂": "🙂",
    'say "hi"\\\n': '"HI"\\\n',
    "5%": "%",
    "a_b": "A_B",
}


@pytest.mark.parametrize("few", [0, 10_000], ids=["through the table", "through the index"])
def test_any_text_is_found_in_each_field_and_nothing_else_is(service, queue, monkeypatch, few):
    monkeypatch.setattr(finding, "_FEW", few)
    monkeypatch.setattr(finding, "_PAGE", 2)
    finding._count_some.cache_clear()
    other, expected = service.queue("other"), {}
    for text, typed in TEXTS.items():
        expected[typed] = [
            failed_item(queue, 0, f"Error: {text}"),
            queue.create_item({"padding": "x" * 300, "name": text}),
            other.create_item(0, key=text),
            other.create_item(0, group=text),
        ]
        service.queue("not asked").create_item(text)
    queue.create_item("axb")
    for typed, ids in expected.items():
        found = service.backend.find(["q", "other"], Filter(search=typed, search_groups=True), 50)
        assert [each.id for each in found] == ids[::-1], typed
    finding._count_some.cache_clear()


def test_finding_and_fetching_agree_about_since_when_an_item_is_as_it_is(service, queue, advance):
    ids = one_in_each_state(queue)
    retried, cancelled = failed_item(queue), queue.create_item(0)
    advance(10)
    queue.retry_failed(retried)
    queue.cancel_item(cancelled)
    found = service.backend.find(["q"], Filter(), 50)
    assert found == [*map(Found.of, service.backend.get_items([each.id for each in found]))]
    latest = sorted(found, key=lambda each: each.since)[len(ids) :]
    assert {each.id for each in latest} == {retried, cancelled}


def test_a_slow_item_names_its_runner_for_as_long_as_that_runner_has_it(service):
    go = threading.Event()
    queue = service.worker("q", max_attempts=1)(lambda data: go.wait() / 0).queue
    item_id = queue.create_item("x" * 3000)
    runner = threading.Thread(target=service.run_queues)
    runner.start()
    try:
        name = wait_until(lambda: queue.get_item(item_id).runner)
    finally:
        go.set()
        runner.join()
    assert name == f"{socket.gethostname()}:{os.getpid()}"
    queue.retry_failed()
    queue.claim_item()
    assert queue.get_item(item_id).runner is None
