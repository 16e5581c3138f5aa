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


@pytest.mark.parametrize(
    ("few", "many"), [(0, 0), (0, 99), (99, 99)], ids=["table", "both", "index"]
)
def test_any_text_is_found_in_each_field_and_nothing_else_is(
    service, queue, monkeypatch, few, many
):
    monkeypatch.setattr(finding, "_FEW", few)
    monkeypatch.setattr(finding, "_MANY", many)
    monkeypatch.setattr(finding, "_PAGE", 2)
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


@pytest.mark.only("sqlite")
def test_a_larger_queue_is_searched_through_its_index_but_not_page_after_page(queue, monkeypatch):
    indexes, query = [], finding._query
    monkeypatch.setattr(finding, "_query", lambda s: indexes.append(s.index_name) or query(s))
    monkeypatch.setattr(finding, "_FEW", 3)
    monkeypatch.setattr(finding, "_PAGE", 2)
    queue.create_items(["rare", *["common"] * 5])
    assert len(queue.find_items(search="rare", state="waiting")) == 1
    assert indexes == ["qs_items_claim"]
    assert len(queue.find_items(search="common", state="waiting")) == 5
    assert indexes[1:] == ["qs_items_claim", None, None]


@pytest.mark.parametrize("few", [2, 99], ids=["table", "index"])
def test_a_large_group_is_found_as_a_small_one_is(service, queue, monkeypatch, few):
    indexes, query = [], finding._query
    monkeypatch.setattr(finding, "_query", lambda s: indexes.append(s.index_name) or query(s))
    monkeypatch.setattr(finding, "_FEW", few)
    ids = [queue.create_item(0, group="a", delay=delay) for delay in (None, None, None, 60)]
    queue.fail_item(queue.claim_item(), "broken")
    for name, group in [("q", "A"), ("q", "a "), ("q", None), ("other", "a")]:
        service.queue(name).create_item(0, group=group)
    ids += [queue.create_item(0, group="a") for _ in range(2)]
    assert [item.item_id for item in queue.find_items(group="a")] == ids[::-1]
    assert (None in indexes) == (few == 2)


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
