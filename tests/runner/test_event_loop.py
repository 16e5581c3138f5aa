"""All async code of one process runs on one event loop."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import create_async_engine

from queue_service import UsageError
from queue_service.testing import Harness
from tests.support.asynchronous import async_url


def enqueue_every_kind(service, work):
    """Return a function that enqueues seven calls of `work`, of which two are one operation's."""

    async def two_steps(context):
        await work()
        context.finished, context.sandbox["again"] = len(context.sandbox), True

    service.operation(two_steps)
    service.operation(name="rows")(lambda context: context.each([1], lambda row: work()))
    service.batch_finished(name="end")(lambda outcome: work())
    service.cron(name="hook")(work)
    task, wrapped = service.task(work), service.task(name="wrapped")(lambda: work())

    def enqueue():
        task.enqueue(), wrapped.enqueue()
        service.batch("B", finished="end").add_operation(two_steps).add_operation("rows").start()

    return enqueue


def test_the_apps_pool_serves_every_kind_of_call_through_successive_runs(service, url):
    engine, loops = create_async_engine(async_url(url)), []

    async def work():
        async with engine.connect() as connection:
            await connection.execute(text("SELECT 1"))
        loops.append(asyncio.get_running_loop())

    enqueue = enqueue_every_kind(service, work)
    for _ in range(2):
        with Harness(service) as harness:
            enqueue()
            harness.run_hooks()
            harness.drain()
    asyncio.run_coroutine_threadsafe(engine.dispose(), loops[0]).result()
    assert loops == [loops[0]] * 14


@pytest.mark.only("sqlite")
def test_within_lifespan_it_is_the_apps_own_loop(service):
    loops = []

    async def work():
        loops.append(asyncio.get_running_loop())

    enqueue = enqueue_every_kind(service, work)

    async def app():
        async with service.lifespan():
            enqueue()
            with pytest.raises(UsageError, match="to_thread"):
                service.run_cron()
            await asyncio.to_thread(service.run_cron)
        assert loops == [asyncio.get_running_loop()] * 7
        enqueue()
        service.run_cron()
        assert len(loops) == 14
        assert asyncio.get_running_loop() not in loops[7:]

    asyncio.run(app())


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("kind", ["task", "step"])
def test_the_end_of_lifespan_waits_for_the_calls_on_the_apps_loop(service, kind):
    started, loops = asyncio.Event(), []

    async def work():
        started.set()
        await asyncio.sleep(0.1)
        loops.append(asyncio.get_running_loop())

    if kind == "task":
        service.task(work).enqueue()
    else:
        service.operation(name="step")(lambda context: work())
        service.batch("Batch").add_operation("step").start()

    async def app():
        async with service.lifespan():
            run = threads.submit(service.run_queues)
            await started.wait()
        return run, asyncio.get_running_loop()

    with ThreadPoolExecutor() as threads:
        run, loop = asyncio.run(app())
    assert (run.result().ok, loops) == (True, [loop])


@pytest.mark.only("sqlite")
def test_a_task_that_a_pool_keeps_lives_until_the_process_ends(site):
    site.write("""
        import asyncio

        async def keep_alive():
            try:
                await asyncio.Event().wait()
            finally:
                note("cancelled")

        @service.task
        async def start():
            global kept
            kept = asyncio.create_task(keep_alive())

        @service.task
        async def look():
            note("alive", not kept.done())

        start.enqueue(), service.run_queues(), look.enqueue()
    """)
    assert site.run("queue-cron").returncode == 0
    assert site.notes() == ["alive True", "cancelled"]


@pytest.mark.only("sqlite")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_gets_a_loop_of_its_own_and_leaves_its_parents_alone(service, ledger):
    @service.task
    async def task(connection, n: int):
        await connection.execute(text(f"INSERT INTO ledger VALUES ({n})"))

    def run(n):
        task.enqueue(n)
        return service.run_queues().processed

    run(1)
    if not (child := os.fork()):
        try:
            os._exit(10 + run(2))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 11
    run(3)
    assert ledger() == [1, 2, 3]
