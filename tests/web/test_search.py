import re

import pytest

from queue_service.web import search
from tests.support.operating import failed_item, one_in_each_state
from tests.support.pages import listed, words

sqlite = pytest.mark.only("sqlite")


def marked(page):
    return re.findall("<mark>(.*?)</mark>", page.text)


def test_a_search_shows_what_matched_in_each_field_with_failures_first(service, queue, operator):
    task = service.task(name="t")(lambda: None)
    in_error = failed_item(queue, 0, "Traceback\n  for ACME\nValueError: broken")
    in_data = queue.create_item({"notes": "x" * 5000, "customer": "Acme"})
    in_key = service.queue("other").create_item(0, key="acMe:1", delay=60)
    in_group = task.using(group="acme").enqueue()
    queue.create_item("someone else")
    service.run_queues()
    page = operator.visit("/search?q=+acme+")
    assert listed(page) == [in_error, in_key, in_data, in_group]
    assert marked(page) == ["ACME", "acMe", "Acme", "acme"]
    for query, ids in {
        "q=acme&name=q": [in_error, in_data],
        "q=acme&in=group": [in_group],
        "q=acme&in=key": [],
        "q=acMe:1&in=key": [in_key],
        f"q={in_key}&in=id": [in_key],
        f"q=%23{in_data}": [in_data],
        "q=acme&in=id": [],
        "q=": [],
    }.items():
        assert listed(operator.visit(f"/search?{query}")) == ids, query


def test_a_whole_id_key_or_group_skips_the_long_parts(service, queue, operator, monkeypatch):
    monkeypatch.setattr(search, "_SHORT_PART", 2)
    by_id = queue.create_item("x", delay=60)
    text = str(by_id)
    failure = failed_item(queue, f"order {text}")
    names = [{"key": text}, {"group": text}, {"key": text, "group": text}]
    whole = [service.queue(f"q{n}").create_item("x", **o) for n, o in enumerate(names)]
    in_data = queue.create_item(f"order {text} " + "x" * 300)
    page = operator.visit(f"/search?q={text}")
    assert listed(page) == [failure, by_id, *whole[::-1]]
    assert "errors of the queued items were not searched" in words(page)
    link = re.search(r'href="/admin/queues([^"]*)">Search them too', page.text)[1]
    assert in_data in listed(operator.visit(link.replace("&amp;", "&")))
    for part_of_a_text in ("order", "x" * 300):
        other = operator.visit(f"/search?q={part_of_a_text}")
        assert in_data in listed(other)
        assert "not searched" not in other.text
    operator.press(operator.press(page, "Cancel all 4"), "Cancel 4 items")
    assert queue.get_item(in_data).state == "waiting"


@sqlite
def test_a_key_or_group_with_spaces_around_it_can_be_found(queue, operator):
    padded, _ = (queue.create_item(0, key=name, group=name) for name in (" a ", "a"))
    for field in ("key", "group"):
        assert listed(operator.visit(f"/search?q=+a+&in={field}")) == [padded]


def test_a_search_covers_every_state_but_not_the_items_of_hooks(service, queue, operator, advance):
    service.cron(name="hook")(lambda: None)
    service.crontab.force(service.crontab.named(()))
    work = service.worker("kept", keep=3600)(lambda data: None).queue
    ids = [work.create_item("x"), work.create_item("x", deadline=1), work.create_item("x")]
    work.cancel_item(ids[-1])
    advance(2)
    service.run_queues()
    ids += one_in_each_state(queue).values()
    assert sorted(listed(operator.visit("/search?q=%22"))) == ids
    assert listed(operator.visit("/search?q=1")) == []  # The tick has this id, and in its payload.


@sqlite
def test_bulk_actions_reach_the_matches_on_every_page_and_no_others(service, queue, operator):
    other = service.queue("other")
    for n in range(60):
        failed_item((queue, other)[n % 2], "acme")
    spared = failed_item(queue, "someone else")
    page = operator.visit("/search?q=acme")
    assert len(listed(page)) == 50
    assert listed(operator.visit("/search?q=acme&part=failed&page=2")) == [*range(10, 0, -1)]
    page = operator.press(operator.press(page, "Retry all matches…"), "Retry 60 items")
    assert [item.item_id for item in queue.failed_items() + other.failed_items()] == [spared]
    queue.retry_failed()
    page = operator.press(operator.press(page, "Cancel all matches…"), "Cancel 60 items")
    assert (queue.number_of_items(), other.number_of_items()) == (1, 0)
    page = operator.press(operator.press(page, "Delete all matches…"), "Delete 60 items")
    assert "No item matches" in page.text


def test_an_outage_is_one_line_with_one_retry(queue, operator):
    for n in range(3):
        failed_item(queue, n, f"OSError: no route for member{n}@example.org after {n}.5 s")
    other = failed_item(queue, 0, "KeyError: 'total'")
    page = operator.visit("/failures")
    assert "OSError: no route for … after … s 3" in words(page)
    link = re.search(r'href="/admin/queues(/search.*?error=OSError.*?)"', page.text)[1]
    assert len(listed(operator.visit(link.replace("&amp;", "&")))) == 3
    assert listed(operator.press(page, "Retry 3")) == [other]


@sqlite
def test_past_the_limit_of_grouping_a_count_is_not_given_as_whole(queue, operator, monkeypatch):
    monkeypatch.setattr(search, "_GROUPED", 2)
    for _ in range(3):
        failed_item(queue)
    page = operator.visit("/failures")
    assert "broken 2+" in words(page)
    assert "Only the latest 2 are grouped" in words(page)
    assert "Retry 3 failed items of q?" in words(operator.press(page, "Retry…"))
    assert ">Retry 3<" in operator.visit("/failures?name=q").text


def test_the_latest_failures_are_those_that_failed_last(queue, operator, advance):
    oldest = queue.create_item(0)
    ids = [failed_item(queue) for _ in range(6)]
    advance(1)
    queue.fail_item(queue.claim_item(), "just now")
    assert listed(operator.visit("/failures")) == [oldest, *ids[:1:-1]]
