"""Replacing, deadlines, repeats and finding, where the model test does not reach."""

from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import text

from queue_service import Fail, QueueService, Schedule, UsageError
from queue_service.times import to_stamp

HOUR = 3600


@pytest.fixture
def noon(service):
    """Sets the clock to half past twelve on a day in summer, and returns noon."""
    noon = datetime(2031, 7, 1, 12, tzinfo=UTC)
    service.database.clock_offset += to_stamp(noon + timedelta(minutes=30)) - service.backend.now()
    return noon


def states(queue):
    return [(item.data, item.state) for item in reversed(queue.find_items())]


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"replace": True}, "needs a key"),
        ({"repeat": "@daily"}, "needs a key"),
        ({"repeat": "0 0 30 2 *", "key": "k", "replace": True}, "never"),
        ({"repeat": "often", "key": "k"}, "often"),
        ({"repeat": 60, "key": "k"}, "give a Schedule"),
        ({"repeat": "@daily", "key": "k", "deadline": datetime.now(UTC)}, "duration"),
        ({"deadline": datetime(2031, 1, 1)}, "zone"),
        ({"deadline": -1}, "deadline"),
        ({"group": 7}, "group"),
        ({"replace": True, "key": "series"}, "repeats"),
    ],
)
def test_bad_options_are_refused_and_change_nothing(queue, options, cause):
    queue.create_item("one-off", key="k")
    queue.create_item("series", key="series", repeat="@daily")
    with pytest.raises(UsageError, match=cause):
        queue.create_item("new", **options)
    assert states(queue) == [("one-off", "waiting"), ("series", "delayed")]


def test_a_replace_and_a_cancel_are_undone_with_the_callers_transaction(queue, engine):
    first, second = queue.create_item(1, key="a", delay=HOUR), queue.create_item(2, key="b")
    for commits in (False, True):
        with engine.connect() as connection:
            assert queue.create_item(3, key="a", replace=True, connection=connection) == first
            assert queue.cancel_item(second, connection=connection) == 1
            if commits:
                connection.commit()
        before, after = [(1, "delayed"), (2, "waiting")], [(3, "waiting"), (2, "cancelled")]
        assert states(queue) == (after if commits else before)


def test_many_items_are_replaced_at_once_and_the_last_of_a_key_wins(queue):
    def key(number):
        return str(number % 3)

    queue.create_items([0, 1], key=key, delay=HOUR)
    assert queue.create_items([3, 6, 2], key=key, group=str, replace=True) == 2
    assert states(queue) == [(6, "waiting"), (1, "delayed"), (2, "waiting")]
    assert [item.data for item in queue.find_items(group="6")] == [6]


def test_a_deadline_stops_retries_but_no_running_attempt(service, advance):
    @service.worker("q", backoff=600, keep=HOUR)
    def work(how):
        if how == "fails":
            raise ValueError("for now")
        advance(20)

    work.queue.create_item("fails", deadline=300)
    work.queue.create_item("slow", deadline=10)
    work.queue.create_item("late", deadline=service.now() - timedelta(seconds=1))
    work.queue.create_item("later", delay=HOUR, deadline=60)
    service.run_queues()
    assert [state for _, state in states(work.queue)] == ["expired", "done", "expired", "delayed"]
    assert work.queue.find_items(search="for now")[0].attempts == 1
    advance(HOUR)
    assert service.run_queues().processed == 1


def test_a_series_goes_on_after_success_failure_and_expiry(service, noon, advance):
    ran = []

    @service.worker("q", max_attempts=1)
    def work(data):
        ran.append(service.now().hour)
        if len(ran) == 2:
            raise Fail("once")

    for _ in range(2):
        work.queue.create_item("report", key="k", repeat="@hourly", deadline=2700, priority=3)
    for hours in (0, 1, 1, 5, 1):
        advance(hours * HOUR)
        service.run_queues()
    assert ran == [13, 14, 20]
    [item] = work.queue.find_items(state="delayed")
    assert (item.due, item.repeat, item.priority) == (noon.replace(hour=21), "@hourly", 3)
    assert work.queue.retry_failed() == 1
    service.run_queues()
    assert work.queue.number_of_items() == 1


def test_a_series_keeps_its_own_zone_or_the_services(url, service, noon):
    with QueueService(url, timezone="Asia/Tokyo") as tokyo:
        tokyo.database.clock_offset = service.database.clock_offset
        tokyo.queue("q").create_item(1, key="a", repeat="0 9 * * *")
    queue = service.queue("q")
    queue.create_item(2, key="b", repeat=Schedule("0 9 * * *", "America/New_York"))
    service.database.clock_offset += 24 * HOUR * 10**6
    for item in queue.claim_items(2):
        queue.delete_item(item)
    assert {item.data: item.due.hour for item in queue.find_items()} == {1: 0, 2: 13}


def test_a_series_can_end_itself_and_keep_its_last_writes(service, ledger, advance):
    @service.worker("q")
    def work(n, session, item):
        session.execute(text("INSERT INTO ledger VALUES (1)"))
        work.queue.cancel_item(key=item.key)

    work.queue.create_item(1, key="k", repeat="@hourly")
    advance(HOUR)
    assert service.run_queues().processed == 1
    assert (ledger(), work.queue.number_of_items()) == ([1], 0)


@pytest.mark.parametrize("stored", [b"\xff{", b'{"repeat":["@daily","Mars/Olympus"]}', b"{}"])
def test_a_schedule_that_cannot_be_read_fails_alone(service, engine, advance, stored):
    work = service.worker("q")(lambda n: None)
    broken, _ = (work.queue.create_item(n, key=str(n), repeat="@hourly") for n in (1, 2))
    with engine.begin() as connection:
        damage = text("UPDATE qs_items SET series = :stored WHERE id = :id")
        connection.execute(damage, {"stored": stored, "id": broken})
    advance(HOUR)
    service.run_queues()
    assert sorted(states(work.queue)) == [(1, "failed"), (2, "delayed")]
    assert "schedule" in work.queue.failed_items()[0].error


def test_a_search_finds_text_in_any_place_state_and_case(service):
    @service.worker("q", keep=HOUR)
    def work(data):
        if data == "fails":
            raise Fail("Müller's card")

    queue = work.queue
    done = queue.create_item({"name": "MÜLLER"}, group="g")
    failed = queue.create_item("fails", group="g")
    queue.create_item("fails", group=None, delay=0, priority=-1)
    service.run_queues()
    queue.discard_failed(failed + 1)
    keyed, odd = queue.create_item(1, key="müller:1"), queue.create_item('100% "a_b" \\')
    service.queue("other").create_item("müller", key="müller:1", group="g")

    def found(**wanted):
        return [item.item_id for item in queue.find_items(**wanted)]

    assert found(search="Müller") == [keyed, failed, done]
    assert found(search="müller", limit=2) == [keyed, failed]
    assert found(search="müller", state="done") == [done]
    assert found(search="%") == found(search='"A_B" \\') == [odd]
    assert found(search="a_l") == found(key="MÜLLER:1") == []
    assert found(key="müller:1") == [keyed]
    assert found(group="g") == [failed, done]


def test_failed_items_keep_their_groups_when_they_are_retried(queue):
    queue.create_items([1, 2, 3], group={1: "a", 3: "c"}.get)
    for item in queue.claim_items(3):
        queue.fail_item(item, "no")
    assert queue.retry_failed() == 3
    assert [item.group for item in queue.find_items(state="waiting")] == ["c", None, "a"]


def test_an_item_never_merges_with_one_that_is_past_its_deadline(queue, advance):
    queue.create_item("stale", key="k", deadline=60)
    assert queue.create_item("merged", key="k") is None
    advance(61)
    assert [queue.create_item(data, key="k") is None for data in ("new", "merged")] == [False, True]
    assert [item.data for item in queue.claim_items(9)] == ["new"]


def test_declaring_a_series_again_touches_neither_its_run_nor_its_attempts(queue, advance):
    def declare():
        return queue.create_item(1, key="k", repeat="@hourly", replace=True, group="g")

    item_id = declare()
    advance(HOUR)
    for attempt in (1, 2):
        item = queue.claim_item()
        assert (declare(), item.attempts, queue.release_item(item)) == (item_id, attempt, True)
        assert declare() == item_id


def test_an_edit_of_a_running_series_can_put_its_next_run_off(queue, noon, advance):
    queue.create_item(1, key="k", repeat="@hourly")
    advance(HOUR)
    item, later = queue.claim_item(), noon + timedelta(days=30)
    queue.create_item(1, key="k", repeat="@hourly", replace=True, at=later)
    queue.delete_item(item)
    assert [each.due for each in queue.find_items()] == [later + timedelta(hours=1)]
