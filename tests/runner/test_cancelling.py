"""Reports from running items, and cancels and replacements that race with runners."""

import asyncio
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from queue_service import QueueService, Requeue, UsageError
from tests.support.waiting import wait_until

HOUR = 3600
SERVERS = ("postgresql", "mysql")


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def write(session, n):
    session.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": n})


def together(pool, *calls):
    barrier = threading.Barrier(len(calls))
    futures = [pool.submit(lambda call=call: (barrier.wait(30), call())[1]) for call in calls]
    return [future.result() for future in futures]


@pytest.mark.parametrize("then", [None, ValueError, Requeue])
def test_a_running_item_reports_and_ends_as_cancelled_whatever_it_does(service, pool, then):
    @service.task
    def work(item):
        wait_until(lambda: item.report(0.25, "a quarter \0") or item.cancelled)
        assert work.queue.get_item(item.item_id).state == "leased"
        if then:
            raise then
        return "ignored"

    item_id = work.enqueue()
    run = pool.submit(service.run_queues)
    wait_until(lambda: work.queue.get_item(item_id).progress == 0.25)
    assert [work.queue.cancel_item(item_id) for _ in range(2)] == [1, 0]
    report, item = run.result(), work.queue.get_item(item_id)
    assert (report.processed, report.retried, report.failed) == (0, 0, 0)
    assert (item.state, item.result, item.message[:9]) == ("cancelled", None, "a quarter")
    assert "AssertionError" not in (item.error or "")


def test_an_async_worker_is_cancelled_and_the_next_item_runs(service, pool):
    started = threading.Event()

    @service.task
    async def work(seconds: int):
        started.set()
        await asyncio.sleep(seconds)
        return seconds

    slow, quick = work.enqueue(600), work.enqueue(0)
    run = pool.submit(service.run_queues, tasks=1)
    assert started.wait(30)
    work.queue.cancel_item(slow)
    assert run.result(30).ok
    assert (work.queue.get_item(slow).state, work.queue.get_result(quick)) == ("cancelled", 0)


@pytest.mark.only(*SERVERS)
def test_a_report_shows_from_inside_a_transaction_which_a_cancel_rolls_back(service, ledger, pool):
    @service.worker("q")
    def work(n, session, item):
        write(session, n)
        other.create_item(n)
        item.report(0.5)
        wait_until(lambda: item.cancelled)

    other, item_id = service.queue("other"), work.queue.create_item(1)
    run = pool.submit(service.run_queues)
    wait_until(lambda: work.queue.get_item(item_id).progress == 0.5)
    work.queue.cancel_item(item_id)
    assert run.result().processed == other.number_of_items() == 0
    assert (work.queue.get_item(item_id).state, ledger()) == ("cancelled", [])


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("progress", [-0.1, 50, float("nan"), "half", None])
def test_a_report_must_be_a_share(queue, progress):
    queue.create_item(1)
    with pytest.raises(UsageError, match="from 0 to 1"):
        queue.claim_item().report(progress)


def test_a_cancel_that_races_with_claims_and_commits_wins_or_loses_whole(service, ledger, pool):
    @service.task
    def work(session, n: int):
        write(session, n)

    ids = [work.enqueue(n) for n in range(150)]
    cancelled = {}

    def cancel_ahead_of_the_runner():
        while waiting := sorted(set(range(len(ids))) - cancelled.keys() - set(ledger())):
            cancelled[waiting[0]] = work.queue.cancel_item(ids[waiting[0]])

    together(pool, cancel_ahead_of_the_runner, lambda: service.run_queues(threads=2))
    service.run_queues()
    assert ledger() == [n for n in range(len(ids)) if not cancelled.get(n)]
    for n, item_id in enumerate(ids):
        assert work.queue.get_item(item_id).state == ("cancelled" if cancelled.get(n) else "done")


def test_a_cancel_that_races_with_a_claim_by_hand_always_wins(queue, pool):
    for n in range(30):
        item_id = queue.create_item(n)
        count, item = together(pool, lambda at=item_id: queue.cancel_item(at), queue.claim_item)
        assert count == 1
        assert item is None or not queue.delete_item(item)
        assert queue.get_item(item_id).state == "cancelled"


@pytest.mark.parametrize("repeat", [None, "@daily"])
def test_replacers_who_race_with_a_new_key_leave_one_item(queue, pool, repeat):
    queue.create_queue()
    for key in map(str, range(20)):
        options = {"key": key, "replace": True, "repeat": repeat}
        ids = together(pool, *[lambda given=options: queue.create_item(1, **given)] * 3)
        assert [item.item_id for item in queue.find_items(key=key)] * 3 == ids


def test_an_edit_that_races_with_the_end_of_a_run_leaves_one_successor(queue, pool, advance):
    def edit():
        return queue.create_item(n, key="k", repeat="@hourly", replace=True)

    queue.create_item(-1, key="k", repeat="@hourly")
    for n in range(30):
        advance(HOUR)
        item = queue.claim_item()
        assert together(pool, edit, lambda held=item: queue.delete_item(held))[1]
        assert [(each.data, each.state) for each in queue.find_items()] == [(n, "delayed")]
    advance(HOUR)
    item = queue.claim_item()
    count, _ = together(pool, lambda: queue.cancel_item(key="k"), lambda: queue.delete_item(item))
    assert (count, queue.number_of_items()) == (1, 0)


@pytest.mark.parametrize("then", [None, ValueError])
def test_an_edit_while_a_repeating_item_runs_leaves_one_successor(service, url, advance, then):
    @service.worker("q")
    def work(data):
        with QueueService(url) as other:
            for edited in ("first edit", "last edit"):
                other.queue("q").create_item(edited, key="k", repeat="@yearly", replace=True)
        assert work.queue.number_of_items() == 1
        if then:
            raise then

    work.queue.create_item("old", key="k", repeat="@hourly")
    advance(HOUR)
    assert service.run_queues().started == work.queue.number_of_items() == 1
    [item] = work.queue.find_items(state="delayed")
    assert (item.data, item.repeat, item.attempts) == ("last edit", "@yearly", 0)


@pytest.mark.only(*SERVERS)
@pytest.mark.parametrize("commits", [True, False])
@pytest.mark.parametrize("keep", [0, HOUR])
def test_an_open_cancel_holds_up_no_other_lease(service, engine, pool, commits, keep):
    started, finish = [], {"locked": threading.Event(), "other": threading.Event()}

    @service.worker("q", lease_time=2, keep=keep)
    def work(name):
        started.append(name)
        assert finish[name].wait(30)

    def lease_end():
        return work.queue.get_item(other).moment

    locked, other = map(work.queue.create_item, finish)
    run = pool.submit(service.run_queues, threads=2)
    wait_until(lambda: len(started) == 2)
    with engine.connect() as connection:
        work.queue.cancel_item(locked, connection=connection)
        for _ in range(2):  # The locked item is first running, and then waiting to be recorded.
            before = lease_end()
            wait_until(lambda before=before: lease_end() > before, timeout=10)
            finish["locked"].set()
        if commits:
            connection.commit()
    finish["other"].set()
    assert (run.result().processed, work.queue.stats().cancelled) == (2 - commits, commits)
    assert (len(started), work.queue.number_of_items()) == (2, 0)


@pytest.mark.only(*SERVERS)
@pytest.mark.parametrize("keep", [0, HOUR])
@pytest.mark.parametrize("count", [6, 300])
def test_an_open_cancel_holds_up_none_of_the_items_of_its_claim(service, engine, pool, keep, count):
    connection = engine.connect()

    @service.worker("q", keep=keep)
    def work(n, item):
        if n == count // 2:
            work.queue.cancel_item(item.item_id, connection=connection)

    work.queue.create_items(range(count))
    run = pool.submit(service.run_queues)
    with connection:
        wait_until(lambda: work.queue.number_of_items() == 1)
        connection.commit()
    assert (run.result().processed, work.queue.stats().cancelled) == (count - 1, 1)


def test_a_batch_step_reports_and_sees_its_cancel(service, pool):
    @service.operation
    def first(context):
        context.report(0.9, "nearly")
        context.results.extend("ab")

    @service.operation
    def second(context):
        wait_until(lambda: context.report(0.5, "half") or context.cancelled)
        context.results.append("c")

    batch_id = service.batch("b").add_operation(first).add_operation(second).start()
    run = pool.submit(service.process_batch, batch_id, None)
    wait_until(lambda: service.batch_progress(batch_id).message == "half")
    assert service.batch_progress(batch_id).percentage == 75
    service.cancel_batch(batch_id)
    assert run.result().state == "cancelled"
    assert service.batch_results(batch_id) == ["a", "b"]
    assert service.batch_results(batch_id, limit=5, offset=1) == ["b"]


def test_a_cancelled_async_item_keeps_its_lease_until_its_thread_ends(service, pool):
    seen = []

    def in_thread(item):
        wait_until(lambda: seen and item.cancelled)
        seen.append(work.queue.get_item(item.item_id).state)

    @service.task
    async def work(item):
        try:
            await asyncio.to_thread(in_thread, item)
        finally:
            asyncio.get_running_loop().call_later(0.3, seen.append, "cancelled")

    item_id = work.enqueue()
    run = pool.submit(service.run_queues)
    wait_until(lambda: work.queue.stats().leased)
    work.queue.cancel_item(item_id)
    assert run.result().ok
    assert seen == ["cancelled", "leased"]


@pytest.mark.only(*SERVERS)
def test_a_worker_that_replaces_its_own_key_can_still_report(service):
    @service.task
    def work(session, item):
        work.using(key="k", replace=True, delay=HOUR, connection=session).enqueue()
        item.report(0.5)
        wait_until(lambda: work.queue.get_item(item.item_id).progress == 0.5, timeout=10)

    work.using(key="k").enqueue()
    assert service.run_queues().processed == work.queue.stats().delayed == 1


@pytest.mark.only(*SERVERS)
def test_a_stopping_daemon_waits_to_record_an_item_that_a_caller_has_locked(site, queue, engine):
    site.write("""
        @service.worker("q", keep=60)
        def work(data):
            note("started")
            wait_for("finish")
            note("finished")
    """)
    item_id = queue.create_item(1)
    daemon = site.start("queue-service", "run", "--grace", 60)
    site.wait_for_notes(1)
    with engine.connect() as connection:
        queue.cancel_item(item_id, connection=connection)
        daemon.terminate()
        site.raise_flag("finish")
        site.wait_for_notes(2)
        with pytest.raises(subprocess.TimeoutExpired):
            daemon.wait(1)
    assert (site.finish(daemon).returncode, queue.get_item(item_id).state) == (0, "done")


@pytest.mark.only(*SERVERS)
@pytest.mark.parametrize("keep", [0, HOUR])
def test_a_worker_yields_to_a_caller_who_needs_its_rows(service, engine, ledger, pool, keep):
    has_row, has_item = threading.Event(), threading.Event()
    add = text("UPDATE ledger SET n = n + :n")

    @service.worker("q", max_attempts=1, keep=keep)
    def work(n, session):
        session.execute(add, {"n": n})
        has_row.set()
        assert has_item.wait(30)

    with engine.begin() as connection:
        write(connection, 0)
    work.queue.create_item(1, key="k")
    run = pool.submit(service.run_queues)
    assert has_row.wait(30)
    with engine.begin() as connection:
        work.queue.create_item(2, key="k", replace=True, delay=HOUR, connection=connection)
        has_item.set()
        connection.execute(add, {"n": 10})
    assert (run.result().ok, ledger()) == (True, [10])
    assert [item.state for item in work.queue.find_items()] == ["delayed", "cancelled"]
