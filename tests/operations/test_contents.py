import pytest

from queue_service import NotFoundError, QueueService, UsageError, operations
from tests.support.operating import failed_item, one_in_each_state


def test_each_state_lists_shows_and_deletes_its_own_items(service, queue):
    ids = one_in_each_state(queue)
    one_in_each_state(service.queue("other"))
    for state, item_id in ids.items():
        [listed] = operations.items(service, "q", state)
        assert listed == operations.show(service, item_id)
        assert (listed.item_id, listed.state, listed.data) == (item_id, state, state)
    assert operations.delete(service, *ids.values(), ids["failed"]) == 4
    assert (queue.number_of_items(), queue.stats().failed) == (0, 0)
    assert service.queue("other").number_of_items() == 3


def test_pages_follow_the_order_of_claims_and_failures_are_newest_first(service, queue):
    failures = [failed_item(queue) for _ in range(3)]
    queue.create_items(range(7))
    queue.create_item(-1, priority=1)
    pages = [operations.items(service, "q", limit=3, offset=offset) for offset in (0, 3, 6, 9)]
    assert [[item.data for item in page] for page in pages] == [[-1, 0, 1], [2, 3, 4], [5, 6], []]
    assert [item.item_id for item in operations.items(service, "q", "failed")] == failures[::-1]


def test_a_preview_cuts_a_long_payload_and_show_does_not(service, queue):
    item_id = queue.create_item("é" * 5000)
    [preview] = operations.items(service, "q", preview=True)
    assert preview.json.endswith("…")
    assert len(preview.json) < 200
    assert operations.show(service, item_id).data == "é" * 5000


def test_one_wrong_id_changes_nothing(service, queue):
    ids = one_in_each_state(queue)
    with pytest.raises(UsageError, match="is waiting"):
        operations.retry(service, ids["failed"], ids["waiting"])
    for change in (operations.retry, operations.delete):
        with pytest.raises(NotFoundError, match="no item 999"):
            change(service, ids["failed"], 999)
        with pytest.raises(NotFoundError, match="in 'other'"):
            change(service, ids["failed"], queue="other")
        assert change(service) == 0
    assert queue.stats().failed == 1
    assert operations.retry(service, ids["failed"]) == 1
    assert operations.show(service, ids["failed"]).state == "waiting"


@pytest.mark.only("sqlite")
def test_the_items_behind_hooks_and_batches_are_out_of_reach(service):
    service.cron(name="hook")(lambda: None)
    service.crontab.force(service.crontab.named(()))
    service.batch("B").add_operation(service.operation(name="op")(lambda context: None)).start()
    hidden = service.backend.get_items(list(range(10)))
    assert len(hidden) == 2
    for item_id, name, *_ in hidden:
        for function in (operations.show, operations.retry, operations.delete):
            with pytest.raises(NotFoundError):
                function(service, item_id)
        with pytest.raises(UsageError, match="reserved"):
            operations.items(service, name)


@pytest.mark.only("sqlite")
def test_an_id_that_two_databases_share_needs_its_queue(url, new_url):
    with QueueService(url, backends={"far": new_url()}) as service:
        assert service.queue("near").create_item("a") == service.queue("far").create_item("b") == 1
        with pytest.raises(UsageError, match="Name the queue"):
            operations.delete(service, 1)
        assert operations.delete(service, 1, queue="near") == 1
        assert operations.show(service, 1).data == "b"


@pytest.mark.only("sqlite")
def test_the_holder_of_a_deleted_item_can_no_longer_change_it(service, queue):
    queue.create_item(1)
    item = queue.claim_item()
    operations.delete(service, item.item_id)
    assert not queue.release_item(item)


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("wrong", [{"state": "finished"}, {"limit": -1}, {"offset": 2**63}])
def test_a_wrong_page_is_refused(service, wrong):
    with pytest.raises(UsageError, match=next(iter(wrong))):
        operations.items(service, "q", **wrong)
