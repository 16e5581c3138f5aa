import threading
from math import inf
from types import SimpleNamespace

import pytest
from sqlalchemy import column, select, table, text

from queue_service import CsvRows, Fail, QueryRows, QueueService, operations
from queue_service.testing import Harness
from tests.support.waiting import wait_until


@pytest.fixture
def app(service):
    """Fans out `range(count)`. The worker fails the numbers in `bad`, and `seen` has every call."""
    app = SimpleNamespace(seen=[], bad=set(), on_item=lambda n, item: None)

    @service.worker("q", max_attempts=1)
    def work(n: int, item):
        app.on_item(n, item)
        if n in app.bad:
            raise Fail(f"no {n}")
        app.seen.append(n)

    @service.operation
    def spread(context, count, max_errors):
        if context.fan_out(range(count), work, max_errors=max_errors):
            context.results.append("all ended")

    @service.operation
    def then(context):
        app.seen.append("next")

    @service.batch_finished
    def finished(outcome):
        app.seen.append((outcome.success, list(outcome.results), [e.row for e in outcome.errors]))

    def start(count, max_errors=0):
        batch = service.batch("Round", finished=finished)
        return batch.add_operation(spread, count, max_errors).add_operation(then).start()

    def enqueue(count, max_errors=0):
        """Start it, and take it as far as its wait."""
        work.queue.pause()
        batch_id = start(count, max_errors)
        service.run_queues()
        work.queue.resume()
        return batch_id

    app.queue, app.start, app.enqueue = work.queue, start, enqueue
    return app


SUCCESS = ["next", (True, ["all ended"], [])]


@pytest.mark.parametrize("count", [0, 300])
@pytest.mark.parametrize("runner", ["run_queues", "process_batch", "short calls"])
def test_what_follows_runs_once_after_every_item(service, app, count, runner):
    batch_id = app.start(count)
    if runner == "run_queues":
        service.run_queues()
    elif runner == "process_batch":
        service.process_batch(batch_id, None)
    else:
        wait_until(lambda: service.process_batch(batch_id, 0.05).done, timeout=100)
    assert app.seen == [*range(count), *SUCCESS]
    progress = service.batch_progress(batch_id)
    assert (progress.percentage, progress.success) == (100, True)


def test_a_batch_whose_wait_ended_after_the_last_poll_is_still_woken(service, app, engine):
    app.enqueue(1)
    with engine.begin() as connection:
        connection.execute(text("UPDATE qs_items SET expire = 1 WHERE expire > 0"))
    assert service.batch_manager.wake()


def test_a_call_with_no_time_still_runs_an_item(service, app):
    batch_id = app.enqueue(5)
    assert service.process_batch(batch_id, 0).current == 1


def test_the_progress_counts_ended_items_and_the_batch_holds_no_slot(service, app):
    batch_id = app.enqueue(40)
    assert (app.queue.stats().waiting, service.batch_progress(batch_id).current) == (40, 0)
    service.run_queues("q", items_limit=10)
    progress = service.batch_progress(batch_id)
    assert (progress.current, progress.total, progress.percentage) == (10, 40, 13)
    assert not any(counts.leased for counts in service.backend.counts().values())


def test_process_batch_runs_only_its_own_items_and_obeys_the_pause(service, app):
    app.queue.create_item(100)
    other, batch_id = app.enqueue(2), app.enqueue(3)
    app.queue.pause()
    assert service.process_batch(batch_id, 0.05).current == 0
    app.queue.resume()
    assert service.process_batch(batch_id, None).success
    assert app.seen == [0, 1, 2, *SUCCESS]
    assert (app.queue.number_of_items(), service.batch_progress(other).done) == (3, False)


def test_items_that_fail_or_are_cancelled_or_deleted_are_row_errors(service, app):
    batch_id = app.enqueue(6, max_errors=3)
    ids = {item.data: item.item_id for item in app.queue.find_items()}
    app.bad.add(1)
    app.queue.cancel_item(ids[2])
    operations.delete(service, ids[3])
    service.run_queues("q")
    app.queue.retry_failed()  # Its second failure is not counted again.
    service.run_queues()
    errors = {
        e.row: (e.error.rpartition(": ")[2], e.reason) for e in service.batch_errors(batch_id)
    }
    assert errors == {
        1: ("no 1", "no 1"),
        2: ("Its item was cancelled.", ""),
        3: ("Its item was deleted.", ""),
    }
    assert app.seen[:4] == [0, 4, 5, "next"]


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("cause", ["raised", "given to Fail", "met in the payload"])
def test_the_text_of_an_exception_is_never_the_reason_of_a_row(service, app, engine, cause):
    def fail(n, item):
        error = OSError("/srv/private")
        raise error if cause == "raised" else Fail(error)

    app.on_item = fail
    batch_id = app.enqueue(1, max_errors=1)
    if cause == "met in the payload":
        with engine.begin() as connection:
            change = text("UPDATE qs_items SET data = :data WHERE queue = 'q'")
            connection.execute(change, {"data": b'"no number"'})
    assert service.process_batch(batch_id, None).success
    [error] = service.batch_errors(batch_id)
    assert (error.reason, "private" in error.error) == ("", cause != "met in the payload")


def test_one_error_too_many_cancels_the_rest_and_resuming_runs_them(service, app):
    batch_id = app.enqueue(30, max_errors=1)
    app.bad |= {2, 4}
    service.run_queues("q", items_limit=10)
    app.queue.pause()
    assert not service.run_queues().ok
    progress = service.batch_progress(batch_id)
    assert (progress.state, progress.current, progress.error_count) == ("failed", 10, 2)
    assert "row 4, which is more than max_errors=1 allows" in progress.error
    assert (app.seen.pop(), app.queue.stats().cancelled) == ((False, [], [2, 4]), 20)

    app.bad.remove(4)
    app.queue.resume()
    service.resume_batch(batch_id)
    assert service.process_batch(batch_id, None).success
    assert sorted(app.seen[:-2]) == [n for n in range(30) if n != 2]
    assert app.seen[-2:] == ["next", (True, ["all ended"], [2])]
    assert [item.data for item in app.queue.failed_items()] == [2]


def test_the_callback_waits_for_an_item_that_is_running(service, app):
    batch_id = app.enqueue(3)
    running, failing = app.queue.claim_items(2)
    app.queue.fail_item(failing, "no")
    app.queue.pause()
    service.run_queues()
    assert (running.cancelled, app.seen, service.batch_progress(batch_id).done) == (True, [], False)
    app.queue.delete_item(running)
    service.run_queues()
    assert app.seen == [(False, [], [1])]


def test_cancelling_the_batch_cancels_its_items_and_resuming_runs_each_once(service, app, advance):
    batch_id = app.enqueue(4500)
    service.run_queues("q", items_limit=5)
    app.queue.create_item(-1, delay=10**7)
    assert service.cancel_batch(batch_id)
    assert (app.queue.number_of_items(), app.queue.stats().cancelled) == (1, 4495)
    advance(2 * 86400)  # The cancelled items are pruned before it is resumed.
    service.run_queues()
    service.resume_batch(batch_id)
    shown = []
    service.batch_manager.process(batch_id, inf, lambda progress: shown.append(progress.percentage))
    assert app.seen == [*range(4500), *SUCCESS]
    assert shown == sorted(shown)


def test_a_deleted_item_stays_an_error_but_does_not_stop_a_resumed_batch(service, app):
    batch_id = app.enqueue(3)
    operations.delete(service, app.queue.find_items()[0].item_id)
    app.queue.pause()
    assert service.process_batch(batch_id, None).state == "failed"
    app.queue.resume()
    service.resume_batch(batch_id)
    service.process_batch(batch_id, None)
    assert app.seen[1:] == [0, 1, "next", (True, ["all ended"], [2])]


def test_an_operation_that_raises_midway_cancels_its_items_before_the_callback(service, app):
    calls = []

    @service.operation
    def breaks(context):
        calls.append(1)
        assert len(calls) != 2
        context.fan_out(range(50), app.queue)

    app.queue.pause()
    batch_id = service.batch("Round", finished="finished").add_operation(breaks).start()
    assert service.process_batch(batch_id, None).state == "failed"
    assert (app.queue.number_of_items(), app.seen.pop()) == (0, (False, [], []))
    app.queue.resume()
    service.resume_batch(batch_id)
    assert service.process_batch(batch_id, None).success
    assert app.seen[:-1] == list(range(50))


def test_a_query_goes_to_a_chunk_worker_whose_writes_commit_once(service, engine, ledger):
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE users (id BIGINT PRIMARY KEY)"))
        connection.execute(text("INSERT INTO users VALUES (:n)"), [{"n": n} for n in range(700)])

    @service.worker("q", chunk_size=100, max_attempts=1)
    def credit(ids: list[int], connection):
        connection.execute(text("INSERT INTO ledger VALUES (:n)"), [{"n": n} for n in ids])
        assert 333 not in ids

    @service.operation
    def spread(context):
        rows = QueryRows(select(table("users", column("id"))), key="id")
        context.fan_out(rows, credit, data=lambda row: row.id // (row.id != 9), max_errors=2)

    batch_id = service.batch("Round").add_operation(spread).start()
    service.run_queues(threads=2)
    assert service.batch_progress(batch_id).success
    assert [error.row for error in service.batch_errors(batch_id)] == [9, 333]
    assert ledger() == [n for n in range(700) if n not in (9, 333)]


@pytest.mark.only("sqlite")
def test_the_failed_row_of_a_file_keeps_its_number_and_cells(service, tmp_path):
    (path := tmp_path / "mail.csv").write_text("email,name\na@example.org,A\nnonsense,B\n")

    @service.task
    def send(email: str, name: str):
        if "@" not in email:
            raise Fail("That is not an address.")

    @service.operation
    def spread(context):
        context.fan_out(CsvRows(path), send, max_errors=None)

    batch_id = service.batch("Mail").add_operation(spread).start()
    assert service.process_batch(batch_id, None).success
    [error] = service.batch_errors(batch_id)
    assert (error.row, error.cells, error.reason) == (
        3,
        ("nonsense", "B"),
        "That is not an address.",
    )


@pytest.mark.only("sqlite")
def test_the_harness_drains_a_whole_round(service, app):
    with Harness(service) as harness:
        app.start(3)
        harness.drain()
    assert app.seen == [0, 1, 2, *SUCCESS]


def test_another_runner_may_run_the_items_while_process_batch_waits(service, url, app):
    batch_id, release = app.enqueue(1), threading.Event()
    with QueueService(url) as other:
        other.worker("q")(lambda n: release.wait(30) and app.seen.append("elsewhere"))
        (thread := threading.Thread(target=other.run_queues)).start()
        wait_until(lambda: app.queue.stats().leased)
        assert not service.process_batch(batch_id, 0.05).done
        release.set()
        assert service.process_batch(batch_id, None).success
        thread.join()
    assert app.seen == ["elsewhere", *SUCCESS]


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("queue", "cause"),
    [("ordered", "is ordered"), ("apart", "apart from the batch"), (None, "give a worker")],
)
def test_a_queue_that_cannot_take_a_fan_out_is_refused(url, queue, cause):
    with QueueService(url, backends={"apart": "memory://"}) as service:
        service.worker("ordered", ordered=True)(print)

        @service.operation
        def spread(context):
            context.fan_out([1], service.queue(queue) if queue else print)

        progress = service.process_batch(service.batch("Round").add_operation(spread).start(), None)
    assert cause in progress.error
