"""What holds for a queue wherever it is kept. Every test runs on every kind of backend."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from queue_service import (
    Fail,
    PayloadError,
    QueueService,
    Requeue,
    SetupError,
    SuspendQueue,
    operations,
)
from queue_service.operations.search import Query, Search
from queue_service.operations.selection import Selection, change
from queue_service.times import micros
from tests.backends.own_storage import OwnStorage

DATABASES = ("sqlite", "postgresql", "mysql", "memory")
GROCERIES = ["bread", "tofu", "provolone", "sprouts"]


@pytest.fixture(params=[*DATABASES, "beanstalkd", "subclass"])
def kind(request):
    return request.param


@pytest.fixture
def service(kind, request, servers, tmp_path):
    url, backends = "memory://", {}
    if kind == "sqlite":
        url = f"sqlite:///{tmp_path}/site.db"
    elif kind in ("postgresql", "mysql"):
        url = servers(kind).create_database()
    elif kind == "beanstalkd":
        backends["*"] = request.getfixturevalue("beanstalkd").url
    elif kind == "subclass":
        backends["*"] = OwnStorage
    with QueueService(url, backends=backends) as service:
        yield service
    if kind in ("postgresql", "mysql"):
        servers(kind).drop_database(url)


@pytest.fixture
def advance(kind, service):
    """Lets so many seconds pass for the queue "q". Only beanstalkd's clock cannot be moved."""

    def advance(seconds):
        if kind == "beanstalkd":
            time.sleep(seconds)
        elif kind == "subclass":
            service.queue("q").offset += seconds
        else:
            service.database.clock_offset += micros(seconds)

    return advance


@pytest.fixture(params=["sync", "async"])
def work(request, service):
    """Registers a function as the worker of "q", and returns the payloads that it is given."""

    def register(function, **options):
        seen = []

        def call(data, item):
            seen.append(data)
            function(item)

        async def call_async(data, item):
            call(data, item)

        service.worker("q", **options)(call if request.param == "sync" else call_async)
        return seen

    return register


def run(service, **options):
    report = service.run_queues(tasks=1, **options)
    return report.processed, report.retried, report.failed


def claim_data(queue):
    return [item.data for item in queue.claim_items(1000)]


def counts(queue):
    stats = queue.stats()
    return stats.waiting, stats.delayed, stats.leased, stats.failed


def throw(error):
    raise error


# The Queue API


def test_items_come_in_order_and_keep_their_places_when_released(queue):
    ids = [queue.create_item(name) for name in GROCERIES]
    for attempt in (1, 2):
        items = [queue.claim_item(lease_time=100 * attempt) for _ in GROCERIES]
        assert [(i.item_id, i.data) for i in items] == list(zip(ids, GROCERIES, strict=True))
        assert {(item.attempts, item.queue) for item in items} == {(attempt, "q")}
        assert queue.claim_item() is None
        assert all(queue.release_item(item) for item in reversed(items))


def test_the_count_includes_leased_items_and_no_other_queues(service, queue):
    queue.create_items([1, 2])
    first, _ = queue.claim_items(2)
    queue.create_items([3, 4])
    assert (queue.number_of_items(), service.queue("other").number_of_items()) == (4, 0)
    assert queue.delete_item(first)
    assert queue.release_item(first) is False
    assert queue.number_of_items() == 3


def test_an_item_says_when_it_was_made_and_when_its_lease_ends(queue):
    queue.create_item({"text": "naïve\r\n\0", "list": [1.5, None]})
    item, now = queue.claim_item(lease_time=500), datetime.now(UTC)
    assert item.data == {"text": "naïve\r\n\0", "list": [1.5, None]}
    assert abs(item.created - now) < timedelta(seconds=60)
    assert abs(item.expire - now - timedelta(seconds=500)) < timedelta(seconds=60)


def test_higher_priority_goes_first(queue):
    priorities = [0, -(2**31), 5, 2**31 - 1, -1, 5]
    for place, priority in enumerate(priorities):
        queue.create_item(place, priority=priority)
    assert claim_data(queue) == [3, 2, 5, 0, 4, 1]


def test_a_delayed_item_waits_for_its_time(queue, advance):
    now = datetime.now(UTC)
    queue.create_item("released")
    assert queue.release_item(queue.claim_item(), delay=1)
    queue.create_item("delayed", delay=1)
    queue.create_item("next year", at=now + timedelta(days=365))
    queue.create_item("overdue", at=now - timedelta(days=1))
    assert claim_data(queue) == ["overdue"]
    advance(1.1)
    assert {i.data: i.attempts for i in queue.claim_items(9)} == {"released": 2, "delayed": 1}


def test_one_bad_item_adds_none(queue):
    with pytest.raises(PayloadError):
        queue.create_items([1, 2, {3}])
    assert queue.create_items([]) == queue.number_of_items() == 0


def test_items_can_be_added_from_async_code(queue):
    assert asyncio.run(queue.acreate_item(0))
    assert asyncio.run(queue.acreate_items([1, 2], priority=1)) == 2
    assert claim_data(queue) == [1, 2, 0]


def test_each_lease_has_its_own_length_and_a_stale_holder_changes_nothing(queue, advance):
    queue.create_items(["short", "long", "extended"])
    stale, _, extended = (queue.claim_item(length) for length in (0.5, 100, 0.5))
    assert queue.extend_lease(extended, 100)
    advance(0.6)
    [item] = queue.claim_items(9)
    assert (item.item_id, item.attempts) == (stale.item_id, 2)
    for is_released in (False, True):
        assert not is_released or queue.release_item(item)
        assert not queue.delete_item(stale)
        assert not queue.release_item(stale)
        assert not queue.extend_lease(stale, 5)
        assert not queue.fail_item(stale, "late")
    assert counts(queue) == (1, 0, 2, 0)


def test_a_lapsed_lease_that_nobody_took_is_still_its_holders(queue, advance):
    queue.create_items(["deleted", "released"])
    deleted, released = queue.claim_items(2, lease_time=0.05)
    advance(0.3)
    assert queue.delete_item(deleted)
    assert queue.release_item(released)
    assert [(item.data, item.attempts) for item in queue.claim_items(9)] == [("released", 2)]


def test_racing_claimers_never_share_an_item(queue):
    queue.create_items(range(120))
    with ThreadPoolExecutor(4) as pool:
        shares = pool.map(lambda _: [i.data for i in iter(queue.claim_item, None)], range(4))
        assert sorted(data for share in shares for data in share) == list(range(120))


def test_stats_and_status_count_each_state(service, queue):
    service.worker("q")(lambda data: None)
    assert queue.stats().oldest_wait is None
    queue.create_items(range(8))
    queue.create_items(range(2), delay=1000)
    queue.fail_item(queue.claim_items(4)[0], "no")
    assert counts(queue) == (4, 2, 3, 1)
    assert timedelta() <= queue.stats().oldest_wait < timedelta(seconds=60)
    [status] = operations.status(service).queues
    assert (status.name, status.waiting, status.delayed, status.failed) == ("q", 4, 2, 1)


def test_a_pause_stops_claims_and_runners_but_not_enqueueing(service, queue, advance):
    service.worker("q")(lambda data: None)
    queue.pause()
    queue.create_items([1, 2])
    assert (queue.stats().paused, queue.stats().paused_until) == (True, None)
    assert (queue.claim_item(), run(service)) == (None, (0, 0, 0))
    queue.resume()
    assert queue.claim_item().data == 1
    queue.pause(0.5)
    assert queue.stats().paused_until
    assert queue.claim_item() is None
    advance(0.6)
    assert queue.claim_item().data == 2


def test_failed_items_keep_their_ids_and_can_be_retried_or_discarded(service, queue):
    ids = [queue.create_item(name) for name in GROCERIES]
    for item in reversed(queue.claim_items(4)):
        assert queue.fail_item(item, f"no {item.data}")
    found = [(i.item_id, i.data, i.attempts, i.error) for i in queue.failed_items()]
    assert found == [(n, name, 1, f"no {name}") for n, name in zip(ids, GROCERIES, strict=True)]
    assert len(queue.failed_items(limit=3)) == 3
    assert service.queue("other").retry_failed(*ids) == queue.discard_failed() == 0
    assert queue.retry_failed(ids[1]) == queue.discard_failed(ids[0], ids[1]) == 1
    item = queue.claim_item()
    assert (item.item_id, item.attempts) == (ids[1], 1)
    assert queue.retry_failed() == 2
    assert counts(queue) == (2, 0, 1, 0)


def test_deleting_a_queue_removes_all_of_its_items_and_nobody_elses(service, queue):
    service.queue("other").create_item(0)
    queue.create_items(range(3))
    queue.create_item(3, delay=1000)
    failed, leased = queue.claim_items(2)
    queue.fail_item(failed, "no")
    assert queue.purge() == 4
    assert not queue.release_item(leased)
    queue.create_item(4)
    queue.pause()
    queue.delete_queue()
    assert (counts(queue), queue.stats().paused) == ((0, 0, 0, 0), False)
    assert service.queue("other").number_of_items() == 1


# Workers


def test_items_run_once_each_in_order(service, queue, work):
    seen = work(lambda item: None)
    queue.create_items(range(250))
    assert run(service) == (250, 0, 0)
    assert (seen, queue.number_of_items()) == (list(range(250)), 0)


def test_a_requeued_item_goes_behind_the_others_and_uses_no_attempt(service, queue, work):
    seen = work(lambda item: len(seen) == 1 and throw(Requeue()), max_attempts=1)
    queue.create_item("again", priority=9)
    queue.create_item("other")
    assert run(service) == (2, 0, 0)
    assert seen == ["again", "other", "again"]


@pytest.mark.parametrize(("error", "attempt"), [(ValueError(), 2), (Requeue(delay=1), 1)])
def test_an_item_comes_back_after_its_delay(service, queue, work, advance, error, attempt):
    attempts = []
    seen = work(lambda i: attempts.append(i.attempts) or len(seen) > 1 or throw(error), backoff=1)
    queue.create_item(1)
    assert run(service) == (0, attempt - 1, 0)
    assert counts(queue) == (0, 1, 0, 0)
    advance(1.1)
    assert run(service) == (1, 0, 0)
    assert attempts == [1, attempt]


def test_an_item_keeps_its_id_through_retries_and_fails_with_its_errors(service, queue, work, kind):
    ids = []
    work(lambda i: ids.append(i.item_id) or throw(KeyError(i.attempts)), max_attempts=3, backoff=0)
    item_id = queue.create_item("bad")
    assert run(service) == (0, 2, 1)
    [failed] = queue.failed_items()
    assert (ids, failed.item_id, failed.attempts) == ([item_id] * 3, item_id, 3)
    # A subclass is told only the last error, because `release_item` takes none.
    kept = [3] if kind == "subclass" else [1, 2, 3]
    assert [(e.attempt, e.text.split()[-1]) for e in failed.errors] == [(n, str(n)) for n in kept]


def test_fail_keeps_the_item_at_once_and_the_report_names_it(service, queue, work):
    work(lambda item: throw(Fail("not an address")))
    item_id = queue.create_item("nonsense")
    [problem] = service.run_queues().problems
    assert f"item {item_id} failed" in problem
    assert "not an address" in queue.failed_items()[0].error


def test_of_three_items_the_second_suspends_the_queue(service, queue, work):
    seen = work(lambda item: item.data == 2 and throw(SuspendQueue()))
    queue.create_items([1, 2, 3])
    service.worker("other")(lambda data: None).queue.create_items(range(5))
    assert run(service) == (6, 0, 0)
    assert (seen, claim_data(queue)) == ([1, 2], [2, 3])


def test_a_briefly_suspended_queue_is_revisited_after_the_others(service, queue, work):
    seen = work(lambda item: seen.count("q") == 1 and throw(SuspendQueue(delay=0.5)))
    queue.create_item("q")
    service.worker("other")(seen.append).queue.create_item("other")
    assert run(service) == (2, 0, 0)
    assert (sorted(seen[:2]), seen[2:]) == (["other", "q"], ["q"])


def test_a_long_suspension_ends_the_run_and_holds_for_everyone(service, queue, work):
    work(lambda item: throw(SuspendQueue(delay=1000)))
    queue.create_item(1)
    assert run(service) == (0, 0, 0)
    assert (queue.stats().paused, queue.claim_item(), counts(queue)) == (True, None, (1, 0, 0, 0))


def test_an_item_that_times_out_uses_an_attempt(service, queue):
    @service.worker("q", timeout=0.05, max_attempts=2, backoff=0)
    async def hang(data):
        await asyncio.Event().wait()

    queue.create_item(1)
    assert run(service) == (0, 1, 1)
    assert "Timed out" in queue.failed_items()[0].error


def test_a_runner_renews_the_lease_of_a_slow_item(service, queue):
    taken = []

    @service.worker("q", lease_time=0.6)
    def slow(data):
        time.sleep(1)
        taken.append(queue.claim_item())

    queue.create_item(1)
    assert (run(service), taken) == ((1, 0, 0), [None])


# What a backend may lack

FEATURES = {
    "key": lambda service: service.queue("q").create_item(1, key="k"),
    "session": lambda service: service.worker("q")(lambda data, session: None),
    "connection": lambda service: service.worker("q")(lambda data, connection: None),
    "concurrency": lambda service: service.worker("q", concurrency=1)(lambda data: None),
    "rate_limit": lambda service: service.worker("q", rate_limit="1/s")(lambda data: None),
    "keep": lambda service: service.worker("q", keep=60)(lambda data: None),
    "cancel_item": lambda service: service.queue("q").cancel_item(1) == 0,
    "find_items": lambda service: service.queue("q").find_items() == [],
}


@pytest.mark.parametrize("feature", FEATURES)
def test_a_feature_is_either_accepted_or_refused_by_name(service, queue, kind, feature):
    if kind in DATABASES:
        assert FEATURES[feature](service)
    else:
        with pytest.raises(SetupError, match=f"does not support {feature}"):
            FEATURES[feature](service)
        assert queue.number_of_items() == 0


def test_a_task_runs_and_its_result_is_either_kept_or_refused_by_name(service, kind):
    task = service.task(name="q")(lambda a, b=0: a + b)
    item_id = task.enqueue(1, b=2)
    assert run(service) == (1, 0, 0)
    if kind in DATABASES:
        assert task.queue.get_result(item_id) == 3
    else:
        with pytest.raises(SetupError, match="does not support get_result"):
            task.queue.get_result(item_id)


@pytest.mark.parametrize("kind", ["beanstalkd"])
@pytest.mark.parametrize("option", ["deadline", "group", "repeat", "replace"])
def test_an_option_that_a_backend_lacks_is_refused_by_name(queue, option):
    with pytest.raises(SetupError, match=f"does not support {option}"):
        queue.create_item(1, **{option: 1})


@pytest.mark.parametrize("kind", ["beanstalkd", "subclass"])
def test_enqueueing_in_a_transaction_is_refused_outside_a_database(queue):
    with pytest.raises(SetupError, match="does not support connection"):
        queue.create_items([1], connection=object())
    assert queue.number_of_items() == 0


def test_operators_can_list_show_retry_and_delete_failed_items(service, queue):
    service.worker("q")(lambda data: throw(Fail(data)))
    ids = [queue.create_item(name) for name in GROCERIES]
    assert run(service) == (0, 0, 4)
    page = operations.items(service, "q", "failed", limit=2, offset=1)
    assert [item.data for item in page] == ["provolone", "tofu"]
    assert "bread" in operations.show(service, ids[0]).error
    assert operations.retry(service, ids[0]) == operations.delete(service, ids[1]) == 1
    assert counts(queue) == (1, 0, 0, 2)


def test_operators_can_search_failed_items_and_change_the_matches(service, queue):
    service.worker("q")(lambda data: throw(Fail(data)))
    queue.create_items(GROCERIES)
    assert run(service) == (0, 0, 4)
    rows, _ = Search(service, Query(text="PRO")).page()
    assert [(row.item.data, row.excerpt.text) for row in rows] == [
        ("sprouts", "pro"),
        ("provolone", "pro"),
    ]
    assert change(service, "retry", Selection.of_rows([rows[0].found])).done == 1
    matches = Selection.of_query(service, Query(states=("failed",), text="pro"), None)
    assert change(service, "delete", matches).done == 1
    assert counts(queue) == (1, 0, 0, 2)


@pytest.mark.parametrize("state", ["waiting", "delayed", "leased"])
def test_a_listing_is_either_right_or_refused_by_name(service, queue, kind, state):
    queue.create_items(["leased", "waiting"])
    queue.create_item("delayed", delay=1000)
    queue.claim_item()
    if kind in DATABASES:
        assert [item.data for item in operations.items(service, "q", state)] == [state]
    else:
        with pytest.raises(SetupError, match="does not support listing"):
            operations.items(service, "q", state)
