from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar

import pytest
from sqlalchemy import text

from queue_service import UsageError

INSIDE = ContextVar("inside", default=None)


def test_it_is_held_anew_around_every_kind_of_call(service):
    seen, entered = {}, []

    @service.around_call
    @contextmanager
    def number_the_call():
        entered.append(INSIDE.get())
        reset = INSIDE.set(len(entered))
        yield
        INSIDE.reset(reset)

    def note(name):
        seen[name] = INSIDE.get()

    async def async_task():
        note("async task")

    async def async_hook():
        note("async hook")

    @service.operation
    def two_steps(context):
        note(f"step {len(context.sandbox)}")
        context.finished, context.sandbox["again"] = len(context.sandbox), True

    service.worker("plain")(lambda data: note("worker")).queue.create_item(1)
    service.task(name="task")(lambda session: note("task")).enqueue()
    service.task(async_task).enqueue()
    service.cron(name="hook")(lambda: note("hook"))
    service.cron(async_hook)
    service.batch_finished(name="end")(lambda outcome: note("callback"))
    service.batch("Batch", finished="end").add_operation(two_steps).start()
    service.update("site", 1)(lambda context: note("update"))

    assert service.run_cron(threads=1).ok
    service.updates.apply(*service.updates.pending())
    assert len(seen) == 9
    assert None not in seen.values()
    assert entered == [None] * 9


def test_it_is_outside_around_item(service):
    order = []

    @contextmanager
    def noting(name):
        order.append(name)
        yield

    service.around_item(lambda item: noting("item"))
    service.around_call(lambda: noting("call"))
    service.worker("q")(lambda data: None).queue.create_item(1)
    service.run_queues()
    assert order == ["call", "item"]


def test_its_error_after_the_commit_is_logged_and_undoes_nothing(service, ledger, caplog):
    @service.around_call
    @contextmanager
    def fails_on_leaving():
        yield
        raise RuntimeError("no clean-up")

    def write(connection):
        connection.execute(text("INSERT INTO ledger VALUES (1)"))

    service.task(write).enqueue()
    service.operation(name="step")(lambda context: write(context.connection))
    batch_id = service.batch("Batch").add_operation("step").start()
    report = service.run_queues()
    assert (report.processed, report.retried, ledger()) == (1, 0, [1, 1])
    assert service.batch_progress(batch_id).state == "succeeded"
    assert caplog.text.count("RuntimeError: no clean-up") == 2


@pytest.mark.only("sqlite")
def test_it_cannot_swallow_an_error(service):
    service.around_call(lambda: suppress(ZeroDivisionError))
    task = service.task(name="divide", max_attempts=1)(lambda: 1 / 0)
    task.enqueue()
    assert "around_call hook swallowed" in service.run_queues().problems[0]


@pytest.mark.only("sqlite")
def test_what_could_not_be_held_is_refused_at_once(service):
    def generator():
        yield

    async def async_generator():
        yield

    for hook in (generator, asynccontextmanager(async_generator), lambda item: suppress(OSError)):
        with pytest.raises(UsageError, match="around_call hook"):
            service.around_call(hook)
