"""Emptying the table of items by hand can make the database hand out its ids again."""

import pytest

from queue_service import operations


@pytest.fixture
def truncate(engine, backend):
    statements = {
        "sqlite": ["DELETE FROM qs_items", "DELETE FROM sqlite_sequence"],
        "postgresql": ["TRUNCATE qs_items RESTART IDENTITY"],
        "mysql": ["TRUNCATE qs_items"],
    }

    def truncate():
        with engine.begin() as connection:
            for statement in statements[backend]:
                connection.exec_driver_sql(statement)

    return truncate


def fail(queue, *payloads, keyed=False):
    for data in payloads:
        queue.create_item(data, key=data if keyed else None)
        assert queue.fail_item(queue.claim_item(), "no")


def payloads(queue):
    return sorted(item.data for item in queue.claim_items(100))


def test_an_item_fails_beside_an_older_failure_of_its_id(service, queue, truncate):
    fail(queue, "old 1", "old 2", "old 3")
    truncate()
    service.worker("other", max_attempts=1)(lambda n: 1 / 0).queue.create_items([1, 2])
    assert service.run_queues(time_limit=5).failed == 2
    assert operations.show(service, 1).data == 1
    assert (queue.retry_failed(), service.queue("other").retry_failed()) == (3, 2)
    assert payloads(queue) == ["old 1", "old 2", "old 3"]
    assert payloads(service.queue("other")) == [1, 2]


@pytest.mark.parametrize("keyed", [False, True])
def test_old_failures_are_retried_beside_the_items_that_have_or_will_get_their_ids(
    queue, truncate, keyed
):
    fail(queue, "old 1", "old 2", "old 3", "old 4", keyed=keyed)
    truncate()
    queue.create_item("new 1")
    assert queue.retry_failed() == 4
    for n in (2, 3, 4):
        queue.create_item(f"new {n}")
    assert payloads(queue) == [f"{age} {n}" for age in ("new", "old") for n in (1, 2, 3, 4)]


def test_deleting_a_failure_spares_the_item_that_has_its_id(service, queue, truncate):
    fail(queue, "old")
    truncate()
    queue.create_item("new")
    assert operations.delete(service, 1) == 1
    assert payloads(queue) == ["new"]


def test_cancelling_a_batch_spares_the_item_that_has_the_id_of_its_own(service, queue, truncate):
    operation = service.operation(name="nothing")(lambda context: None)
    batch_id = service.batch("T").add_operation(operation).start()
    truncate()
    queue.create_item("new")
    assert service.cancel_batch(batch_id)
    assert payloads(queue) == ["new"]
    service.resume_batch(batch_id)
    assert service.process_batch(batch_id, None).success
