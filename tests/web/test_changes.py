"""A change touches exactly what was shown and confirmed, and says what it did."""

import pytest

from queue_service import QueueService
from queue_service.operations import selection
from tests.support.operating import failed_item, one_in_each_state
from tests.support.pages import listed, words

sqlite = pytest.mark.only("sqlite")
FAILED = "/queue?name=q&state=failed"


def failed_ids(queue):
    return [item.item_id for item in queue.failed_items()]


@sqlite
def test_a_button_means_its_row_the_ticked_rows_or_all_whatever_else_is_ticked(queue, operator):
    ids = [failed_item(queue) for _ in range(7)]
    page = operator.visit(FAILED)
    assert "No item was selected" in operator.press(page, "Retry selected").text
    page = operator.press(page, f"Retry item {ids[0]}", ticks=ids[1:3])
    assert "Queued 1 item again" in page.text
    assert "Queued" not in operator.read(FAILED)
    page = operator.press(page, "Retry selected", ticks=ids[1:3])
    assert listed(page) == ids[:2:-1]
    question = operator.press(page, "Delete all 4", ticks=ids[3:5])
    assert len(failed_ids(queue)) == 4
    assert "Deleted 4 items" in operator.press(question, "Delete 4 items").text
    assert (queue.number_of_items(), failed_ids(queue)) == (3, [])


@pytest.mark.parametrize("path", [FAILED, "/failures", "/search?q=broken"])
def test_all_leaves_out_what_failed_after_the_list_was_shown(queue, operator, advance, path):
    older = queue.create_item("fails last", delay=100)
    again, *others = (failed_item(queue) for _ in range(4))
    page = operator.visit(path)
    advance(1)
    queue.retry_failed(again)
    queue.fail_item(queue.claim_item(), "broken again")
    before_question = failed_item(queue)
    question = operator.press(page, "Delete all 4")
    assert "Not included: 1 item" in words(question)
    advance(100)
    queue.fail_item(queue.claim_item(), "broken")
    queue.retry_failed(others[0])
    assert "Deleted 2 items. Left 1 item alone" in operator.press(question, "Delete 3 items").text
    assert failed_ids(queue) == [older, again, before_question]
    assert queue.get_item(others[0]).state == "waiting"


@sqlite
def test_all_is_never_more_than_was_counted_even_if_the_clock_cannot_tell(queue, operator, advance):
    failed_item(queue), failed_item(queue)
    advance(60)
    page = operator.visit(FAILED)
    advance(-30)
    late = failed_item(queue)
    assert "Queued 2 items again" in operator.press(page, "Retry all 2").text
    assert failed_ids(queue) == [late]


def test_ticked_failures_that_were_retried_meanwhile_are_not_deleted(queue, operator, advance):
    ids = failed_again, waiting, untouched = [failed_item(queue) for _ in range(3)]
    question = operator.press(operator.visit(FAILED), "Delete selected", ticks=ids)
    advance(1)
    queue.retry_failed(failed_again, waiting)
    queue.fail_item(queue.claim_item(), "another error")
    assert "Deleted 1 item. Left 2 items alone" in operator.press(question, "Delete 3 items").text
    assert [item.item_id for item in queue.find_items()] == [waiting, failed_again]
    assert "Nothing is left to delete" in operator.get(question.request.url).text
    assert untouched not in failed_ids(queue)


@sqlite
def test_a_queued_item_that_was_replaced_or_has_started_is_not_deleted(queue, operator, advance):
    ids = [queue.create_item(n, key=str(n)) for n in range(3)]
    page = operator.visit("/queue?name=q")
    advance(1)
    queue.claim_item()
    queue.create_item("new", key="1", replace=True)
    operator.press(operator.press(page, "Delete selected", ticks=ids), "Delete 1 item")
    assert [item.item_id for item in queue.find_items()] == [ids[1], ids[0]]
    operator.press(operator.press(page, "Cancel selected", ticks=ids), "Cancel 1 item")
    assert [item.cancelling for item in queue.find_items()] == [False, True]


@sqlite
def test_cancelling_all_matches_spares_a_failure_that_was_retried_since(queue, operator, advance):
    retried = failed_item(queue, "acme")
    queue.create_items(["acme"] * 2, delay=600)
    page = operator.visit("/search?q=acme")
    advance(1)
    queue.retry_failed()
    queue.claim_item()
    operator.press(operator.press(page, "Cancel all 2"), "Cancel 2 items")
    assert (queue.stats().cancelled, queue.get_item(retried).cancelling) == (2, False)


@sqlite
def test_a_second_retry_is_no_error(queue, operator):
    item_id = failed_item(queue)
    page = operator.visit(f"/items/{item_id}")
    answers = [operator.press(page, f"Retry item {item_id}") for _ in range(2)]
    assert [answer.status_code for answer in answers] == [200, 200]
    assert "Left 1 item alone" in answers[1].text
    assert queue.number_of_items() == 1


def test_a_retry_says_how_many_merged_by_key(queue, operator):
    for key in ("twice", "twice", "queued", None):
        failed_item(queue, key=key)
    queue.create_item(0, key="queued")
    page = operator.press(operator.visit(FAILED), "Retry all 4")
    assert "Queued 2 items again. Merged 2 items" in page.text
    assert queue.number_of_items() == 3


@sqlite
@pytest.mark.parametrize("limit", [{"MOST_ITEMS": 2}, {"TIME_LIMIT": 0, "IDS_AT_ONCE": 2}])
def test_a_change_that_is_too_large_says_how_many_remain(queue, operator, monkeypatch, limit):
    for name, value in limit.items():
        monkeypatch.setattr(selection, name, value)
    for _ in range(5):
        failed_item(queue)
    page = operator.press(operator.visit(FAILED), "Retry all 5")
    assert "Queued 2 items again. Too many for one request" in page.text
    assert "remaining 3 items" in page.text
    assert len(failed_ids(queue)) == 3


@sqlite
def test_deleting_the_last_item_of_a_queue_with_no_worker_leads_to_the_overview(queue, operator):
    item_id = queue.create_item(0)
    question = operator.press(operator.visit("/queue?name=q"), f"Delete item {item_id}")
    page = operator.press(question, "Delete 1 item")
    assert (page.request.path, "Deleted 1 item" in page.text) == ("/admin/queues/", True)


@sqlite
def test_a_question_cannot_be_passed_on_to_another_operator(queue, operator, visitor):
    item_id = one_in_each_state(queue)["failed"]
    question = operator.press(operator.visit(FAILED), f"Delete item {item_id}")
    assert visitor(authorize=lambda request: True).get(question.request.url).status_code == 400


@sqlite
def test_an_id_that_two_databases_share_is_changed_in_the_one_that_was_ticked(url, new_url):
    with QueueService(url, backends={"far": new_url()}) as service:
        assert failed_item(service.queue("near")) == failed_item(service.queue("far"))
        rows, _ = selection.Search(service, selection.Query(text="1", field="id")).page()
        [far] = (row.found for row in rows if row.found.queue == "far")
        assert selection.change(service, "delete", selection.Selection.of_rows([far])).done == 1
        assert [service.queue(name).stats().failed for name in ("near", "far")] == [1, 0]
