import threading
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from uuid import UUID

import pytest
from sqlalchemy import text

from queue_service import (
    Fail,
    NotFoundError,
    PayloadError,
    QueueService,
    Requeue,
    SetupError,
    UsageError,
)
from queue_service.batch.record import IDLE_CALLS, IDLE_DATABASE_CALLS
from tests.support.batches import enter

sqlite = pytest.mark.only("sqlite")


@dataclass
class Point:
    x: int


@pytest.fixture
def note(service):
    @service.operation
    def note(context, word):
        context.results.append(word)

    return note


@pytest.fixture
def count(service):
    @service.operation
    def count(context, stop):
        n = context.sandbox["n"] = context.sandbox.get("n", 0) + 1
        context.results.append(n)
        context.finished = n / stop

    return count


def test_with_no_operations_the_callback_still_runs(service, outcomes):
    batch_id = service.batch("Empty", finished="report").start()
    assert service.process_batch(batch_id, None).success
    assert [(o.success, o.results, o.errors, o.remaining) for o in outcomes] == [(True, [], [], [])]
    assert service.batch_progress(service.batch("Emptier").start()).percentage == 100


def test_a_finished_above_one_completes_the_operation(run):
    calls = []

    def overshoot(context):
        calls.append(context.finished)
        context.finished = 3.14

    assert run(overshoot).percentage == 100
    assert calls == [1]


def test_operations_run_in_order_and_share_results_but_no_sandbox(service, note, count, outcomes):
    @service.operation
    def look_back(context):
        results = context.results
        results += [[len(results), results[0], results[-1], results[1:3], list(results)]]

    batch = service.batch("Order", finished="report").add_operation(note, "a")
    batch.add_operation(count, 3).add_operation(count, stop=2).add_operation(look_back).start()
    assert service.run_queues().ok
    earlier = ["a", 1, 2, 3, 1, 2]
    assert [o.results for o in outcomes] == [[*earlier, [6, "a", 2, [1, 2], earlier]]]


def test_added_batches_run_ahead_of_the_chain_each_with_its_own_results(service, outcomes):
    adds = {4: [2], 7: [6, 5]}

    def numbered(n):
        return service.batch(str(n), finished="report").add_operation(work, n)

    @service.operation
    def work(context, n):
        context.results.append(n)
        for added in adds.get(n, ()):
            context.add_batch(numbered(added))

    assert service.process_batch(numbered(4).then(numbered(7)).start(), None).total == 5
    assert [o.results for o in outcomes] == [[4], [2], [7], [6], [5]]

    outcomes.clear()
    adds[6] = [1]
    service.process_batch(numbered(7).then(numbered(3).then(numbered(8))).start(), None)
    assert [o.results for o in outcomes] == [[7], [6], [1], [5], [3], [8]]


def test_an_added_operation_runs_last_in_its_batch(service, note, outcomes):
    @service.operation
    def add(context):
        context.add_operation(note, "added")

    first = service.batch("1", finished="report").add_operation(add).add_operation(note, "own")
    first.then(service.batch("2", finished="report").add_operation(note, "next")).start()
    service.run_queues()
    assert [o.results for o in outcomes] == [["own", "added"], ["next"]]


@pytest.mark.parametrize("error", [ValueError("no"), Fail("no"), SystemExit("no")], ids=repr)
def test_a_failure_rolls_back_tells_the_callback_and_can_be_resumed(
    service, note, outcomes, ledger, error
):
    errors = [error]

    @service.operation
    def risky(context, n):
        enter(context.session, n)
        context.results.append("risky")
        service.queue("q").create_item(n)
        if errors:
            raise errors.pop()

    batch = service.batch("T", finished="report", error_message="Sorry.").add_operation(note, "a")
    batch.add_operation(risky, 1).add_operation(note, word="b")
    batch_id = batch.then(service.batch("Later").add_operation(risky, 2)).start()

    report = service.run_queues()
    assert (report.failed, report.ok) == (1, False)
    assert f"batch {batch_id} 'T' failed" in report.problems[0]
    progress = service.batch_progress(batch_id)
    assert (progress.state, progress.done, progress.error_message) == ("failed", True, "Sorry.")
    assert progress.error.endswith("no")
    assert ("Traceback" in progress.error) != isinstance(error, Fail)
    assert [(o.success, o.results) for o in outcomes] == [(False, ["a"])]
    assert outcomes[0].remaining == [("risky", [1], {}), ("note", [], {"word": "b"})]
    assert (ledger(), service.queue("q").number_of_items()) == ([], 0)

    assert service.resume_batch(batch_id)
    assert not service.resume_batch(batch_id)
    assert service.run_queues().ok
    assert [(o.success, o.results) for o in outcomes[1:]] == [(True, ["a", "risky", "b"])]
    assert (ledger(), service.queue("q").number_of_items()) == ([1, 2], 2)


def test_a_callback_that_raises_fails_the_batch_and_runs_again_only_on_resume(service, ledger):
    calls = []

    @service.batch_finished
    def flaky(outcome, connection):
        calls.append(outcome.success)
        enter(connection, len(calls))
        assert len(calls) > 1

    batch_id = service.batch("T", finished=flaky).start()
    assert service.process_batch(batch_id, None).state == "failed"
    service.run_queues()
    assert (calls, ledger()) == ([True], [])
    service.resume_batch(batch_id)
    assert service.process_batch(batch_id, None).success
    assert (calls, ledger()) == ([True, True], [2])


def test_a_batch_passes_between_runners_and_a_tiny_limit_still_takes_a_step(
    service, count, outcomes
):
    batch_id = service.batch("T", finished="report").add_operation(count, 4).start()
    assert [service.process_batch(batch_id, 0).percentage for _ in range(2)] == [25, 50]
    service.run_cron()
    assert service.process_batch(batch_id).success
    assert [o.results for o in outcomes] == [[1, 2, 3, 4]]


@sqlite
def test_a_runner_with_named_queues_leaves_batches_alone(service, note):
    service.worker("q")(lambda data: None)
    batch_id = service.batch("T").add_operation(note, "a").start()
    service.run_queues("q")
    assert not service.batch_progress(batch_id).done


@sqlite
def test_an_endless_batch_keeps_to_the_budget_and_lets_queues_have_turns(service):
    @service.operation
    def endless(context):
        context.sandbox["n"] = context.sandbox.get("n", 0) + 1
        context.finished = 0
        if context.sandbox["n"] == 1:
            stop.queue.create_item(context.batch_id)

    @service.worker("stop")
    def stop(batch_id):
        service.cancel_batch(batch_id)

    batch_id = service.batch("T").add_operation(endless).start()
    assert service.run_queues(time_limit=60).processed == 1
    service.resume_batch(batch_id)
    service.run_queues(time_limit=0.1)
    assert service.batch_progress(batch_id).state == "running"


def test_start_joins_the_callers_transaction(service, engine, note):
    service.migrate()
    with engine.connect() as connection:
        service.batch("Undone").add_operation(note, "a").start(connection=connection)
        connection.rollback()
        service.batch("Kept").add_operation(note, "a").start(connection=connection)
        connection.commit()
    service.run_queues()
    assert [(b.title, b.state) for b in service.batches()] == [("Kept", "succeeded")]


def test_cancelling_rolls_back_the_step_in_flight_and_others_wait_their_turn(service, ledger):
    entered, cancelled = threading.Event(), threading.Event()

    @service.operation
    def slow(context):
        entered.set()
        assert cancelled.wait(30)
        enter(context.connection, 1)

    batch_id = service.batch("T").add_operation(slow).start()
    holder = threading.Thread(target=service.process_batch, args=(batch_id, None))
    holder.start()
    assert entered.wait(30)
    assert service.process_batch(batch_id, 0.05).state == "running"
    assert service.cancel_batch(batch_id)
    assert not service.cancel_batch(batch_id)
    cancelled.set()
    holder.join()
    assert (service.batch_progress(batch_id).state, ledger()) == ("cancelled", [])
    service.resume_batch(batch_id)
    assert service.process_batch(batch_id, None).success
    assert ledger() == [1]


def test_an_old_runner_leaves_a_new_operation_alone(service, url, note, outcomes):
    @service.operation
    def novelty(context):
        context.results.append("new")

    batch = service.batch("T", finished="report").add_operation(note, "a").add_operation(novelty)
    batch_id = batch.start()
    with QueueService(url) as old:
        old.operation(note)
        assert old.run_queues().ok
        assert old.run_queues().ok
        progress = old.batch_progress(batch_id)
        assert (progress.state, progress.current) == ("running", 1)
        with pytest.raises(SetupError, match="needs 'novelty' next"):
            old.process_batch(batch_id)
    service.run_queues()
    assert [o.results for o in outcomes] == [["a", "new"]]


def test_an_operation_that_never_advances_is_stopped(run):
    calls = []

    def stuck(context):
        calls.append(1)
        context.sandbox["n"] = 0
        context.results.append("again")
        context.finished = 0.5

    progress = run(stuck)
    assert progress.state == "failed"
    assert "stuck does not advance" in progress.error
    assert len(calls) == IDLE_CALLS + 1


@pytest.mark.parametrize(("rows", "state"), [(IDLE_CALLS + 20, "succeeded"), (-1, "failed")])
def test_an_operation_that_may_advance_in_the_database_gets_more_calls(rows, state):
    calls = []
    with QueueService("memory://") as service:

        @service.operation
        def sweep(context):
            calls.append(context.connection.scalar(text("SELECT 1")))
            context.finished = len(calls) == rows

        batch_id = service.batch("T").add_operation(sweep).start()
        assert service.process_batch(batch_id, None).state == state
    assert len(calls) == (rows if rows > 0 else IDLE_DATABASE_CALLS)


@sqlite
def test_an_operation_can_ask_to_wait(service, advance, note):
    waits = [Requeue(600)]

    @service.operation
    def patient(context):
        if waits:
            raise waits.pop()

    batch_id = service.batch("T").add_operation(note, "a").add_operation(patient).start()
    service.run_queues()
    assert service.process_batch(batch_id, 0).current == 1
    advance(601)
    service.run_queues()
    assert service.batch_progress(batch_id).success


@sqlite
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"finished": float("nan")}, "context.finished is nan"),
        ({"finished": "half"}, "context.finished is 'half'"),
        ({"finished": 0, "sandbox": {1: 2}}, "context.sandbox[1] would not arrive"),
        ({"finished": 0, "sandbox": []}, "must stay a dict"),
        ({"results": []}, "cannot be replaced"),
        ({"finsihed": 0}, "finsihed"),
    ],
)
def test_a_misused_context_fails_the_batch_with_the_cause(run, change, complaint):
    def misuse(context):
        for name, value in change.items():
            setattr(context, name, value)

    assert complaint in run(misuse).error


def test_a_result_that_json_would_change_fails_its_step(run, ledger):
    def leave(context):
        enter(context.connection, 1)
        context.results.append({"tags": {1}})

    assert "['tags'] is the set" in run(leave).error
    assert ledger() == []


def test_long_lists_are_stored_whole(run, outcomes):
    many = [*range(12_000), *["x" * 600_000] * 3]
    assert run(lambda context: context.results.extend(many), finished="report").success
    assert outcomes[0].results == many


@sqlite
def test_arguments_arrive_typed_by_their_annotations(service):
    seen = []

    @service.operation(name="renamed")
    def typed(context, path: Path, plain, *ids: UUID, flag=False, **points: Point):
        seen.append((path, plain, ids, flag, points))

    ids = UUID(int=1), UUID(int=2)
    batch = service.batch("T").add_operation("renamed", Path("a"), Path("b"), *ids, p=Point(1))
    batch.add_operation(typed, plain=(1,), path="c", flag=True).start()
    service.run_queues()
    assert seen == [(Path("a"), "b", ids, False, {"p": Point(1)}), (Path("c"), [1], (), True, {})]


@sqlite
def test_mistakes_are_refused_before_anything_is_stored(service, note):
    def generator(context):
        yield

    batch = service.batch("T")
    for mistake, complaint in [
        (lambda: batch.add_operation(print), "'print' is not registered"),
        (lambda: batch.add_operation("os.system", "true"), "The app has: note"),
        (lambda: batch.add_operation(note), "missing a required argument: 'word'"),
        (lambda: batch.then(batch), "cannot follow itself"),
        (lambda: batch.then(1), "not a batch"),
        (lambda: service.batch("T", finished=note), "@service.batch_finished"),
        (lambda: service.batch("T", lease_time=0), "lease_time"),
        (lambda: service.operation(note), "already called 'note'"),
        (lambda: service.operation(generator), "is a generator"),
        (lambda: service.operation(lambda: None), "takes no context"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            mistake()
    with pytest.raises(PayloadError, match="word"):
        batch.add_operation(note, object())
    for batch_id in (1, -1, 2**70, "1"):
        with pytest.raises(NotFoundError):
            service.process_batch(batch_id)
    assert service.batches() == []


def test_batches_are_listed_newest_first_and_go_ten_days_after_their_end(
    service, engine, note, advance
):
    ended = service.batch("Ended").add_operation(note, "a").start()
    service.run_queues()
    service.operation(name="waits")(lambda context: _raise(Requeue(timedelta(days=99))))
    running = service.batch("Running").add_operation("waits").start()
    assert service.batch_secret(ended) != service.batch_secret(running)
    assert [b.batch_id for b in service.batches(1, 1)] == [ended]

    advance(9.9 * 86400)
    service.run_queues()
    assert [b.batch_id for b in service.batches()] == [running, ended]
    advance(0.2 * 86400)
    service.run_queues()
    with engine.connect() as connection:
        query = text("SELECT id FROM qs_batches UNION SELECT batch_id FROM qs_batch_entries")
        assert connection.scalars(query).all() == [running]
    assert [b.batch_id for b in service.batches()] == [running]


def _raise(error):
    raise error
