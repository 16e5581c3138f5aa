"""Async functions that declare a session or a connection."""

import asyncio
import functools
import threading
from contextlib import suppress

import pytest
from sqlalchemy import NullPool, event, insert, select, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import (
    AsyncConnection,
    AsyncSession,
    async_sessionmaker,
    create_async_engine,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from queue_service import QueryRows, QueueService, SetupError, UsageError
from queue_service.backends import greenlets
from queue_service.testing import Harness
from tests.support.asynchronous import async_url

SLOW_QUERY = {
    "sqlite": "WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n FROM t) SELECT max(n) FROM t",
    "postgresql": "SELECT pg_sleep(60)",
    "mysql": "SELECT sleep(60)",
}


class Base(DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "entries"
    n: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)


@pytest.fixture
def async_engine(url):
    return create_async_engine(async_url(url), poolclass=NullPool)


@pytest.fixture
def service(async_engine):
    with QueueService(async_engine) as service:
        yield service


@pytest.fixture
def entries(engine):
    Base.metadata.create_all(engine)

    def read():
        with engine.connect() as connection:
            return connection.scalars(select(Entry.n).order_by(Entry.n)).all()

    return read


def error_of(task):
    [item] = task.queue.find_items(state="failed")
    return item.errors[-1].text


def test_each_kind_of_function_gets_the_async_kind_and_commits_with_its_item(service, entries):
    @service.worker("q")
    async def worker(n: int, session, connection):
        assert (type(session), type(connection)) == (AsyncSession, AsyncConnection)
        session.add(Entry(n=n))
        await connection.execute(insert(Entry), [{"n": 10}, {"n": 11}])
        await task.aenqueue(2)

    @service.task
    async def task(session: AsyncSession, n: int) -> int:
        await (await session.connection()).execute(insert(Entry).values(n=n))
        return (await session.get(Entry, n)).n

    @service.cron
    async def hook(connection):
        await connection.execute(insert(Entry).values(n=3))

    @service.operation
    async def operation(context, session, n: int):
        assert session is context.session
        session.add(Entry(n=n))

    @service.batch_finished
    async def callback(outcome, session):
        await session.merge(Entry(n=5))

    worker.queue.create_item(1)
    service.batch("Batch", finished=callback).add_operation(operation, 4).start()
    assert service.run_cron().ok
    assert entries() == [1, 2, 3, 4, 5, 10, 11]
    assert task.queue.find_items()[0].result == 2


def test_an_error_undoes_the_writes_the_commits_and_what_was_enqueued(service, entries):
    mail = service.queue("mail")

    @service.task(max_attempts=1)
    async def task(session):
        await asyncio.gather(*(mail.acreate_item(n) for n in range(5)))
        session.add(Entry(n=1))
        await session.commit()
        await mail.acreate_items([5, 6], connection=session)
        await asyncio.to_thread(mail.create_item, 7)
        await service.batch("Batch").astart()
        assert len(await mail.afind_items()) == 8
        assert service.now()
        raise RuntimeError("after all that")

    task.enqueue()
    service.run_queues()
    assert "after all that" in error_of(task)
    assert (entries(), mail.number_of_items(), service.batches()) == ([], 0, [])


def test_rollback_and_savepoints_work_as_in_any_session(service, entries):
    @service.task
    async def task(session):
        async with session.begin():
            session.add(Entry(n=1))
        session.add(Entry(n=2))
        await session.flush()
        await session.rollback()
        with suppress(IntegrityError):
            async with session.begin_nested():
                await session.execute(insert(Entry).values(n=1))
        session.add(Entry(n=3))

    task.enqueue()
    assert service.run_queues().processed == 1
    assert entries() == [1, 3]


def test_rows_can_be_streamed(service, entries):
    @service.task
    async def task(session) -> int:
        await session.execute(insert(Entry), [{"n": n} for n in range(50)])
        rows = await session.stream_scalars(select(Entry.n).execution_options(yield_per=7))
        return sum([n async for n in rows])

    item_id = task.enqueue()
    service.run_queues()
    assert task.queue.get_result(item_id) == sum(range(50))


@pytest.mark.only("postgresql", "mysql")
def test_a_sync_engine_of_any_driver_serves_too(driver_url, entries):
    with QueueService(driver_url) as service:

        @service.task
        async def task(session):
            await session.execute(insert(Entry), [{"n": 1}, {"n": 2}])
            session.add(Entry(n=sum(await session.scalars(select(Entry.n)))))

        task.enqueue()
        assert (service.run_queues().processed, entries()) == (1, [1, 2, 3])


@pytest.mark.parametrize("ending", ["ROLLBACK", "cancelled query"])
def test_a_transaction_that_ended_early_stays_dead(service, entries, backend, ending):
    refusals = []

    @service.task(max_attempts=1)
    async def task(session):
        await session.execute(insert(Entry).values(n=1))
        with suppress(Exception):
            async with asyncio.timeout(0.2):
                await session.execute(text(ending if ending.isupper() else SLOW_QUERY[backend]))
        try:
            await session.execute(insert(Entry).values(n=2))
        except Exception as error:
            refusals.append(error)
        with suppress(Exception):
            await session.rollback()
            await session.execute(insert(Entry).values(n=3))

    task.enqueue()
    assert service.run_queues().failed == 1
    assert (entries(), len(refusals)) == ([], 1)


def test_a_timeout_stops_the_query_and_harms_no_other_item(service, entries, backend):
    @service.task(timeout=1.5, max_attempts=1)  # The others must fit in it on a busy machine.
    async def task(session, n: int):
        await session.execute(insert(Entry).values(n=n))
        if n == 0:
            await session.execute(text(SLOW_QUERY[backend]))

    task.queue.create_items({"n": n} for n in range(5))
    report = service.run_queues()
    assert (report.processed, report.failed, entries()) == (4, 1, [1, 2, 3, 4])
    assert "timed out" in error_of(task).lower()


@pytest.mark.only("postgresql", "mysql")  # On SQLite, cancelling waits for the write lock.
@pytest.mark.parametrize("swallows", [False, True])
def test_cancelling_an_item_rolls_its_writes_back(service, entries, swallows):
    @service.task
    async def task(session):
        await session.execute(insert(Entry).values(n=1))
        threading.Thread(target=task.queue.cancel_item, args=[item_id]).start()
        with suppress(*[asyncio.CancelledError] * swallows):
            await asyncio.sleep(60)

    item_id = task.enqueue()
    service.run_queues()
    assert (task.queue.get_item(item_id).state, entries()) == ("cancelled", [])


def test_only_so_many_are_open_and_the_others_wait_without_blocking_or_timing_out(
    async_engine, entries, backend
):
    expected = {"sqlite": 1, "postgresql": 10, "mysql": 3}[backend]
    count, started, open_now, most = 8 * expected, [], set(), set()
    options = {} if backend == "postgresql" else {"max_async_transactions": 3}
    with QueueService(async_engine, **options) as service:

        @service.task(timeout=2, max_attempts=1)
        async def task(session, n: int):
            started.append(n)
            await session.execute(insert(Entry).values(n=n))
            open_now.add(n)
            while len(started) < count or not (most or len(open_now) == expected):
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.33)  # The last ones wait for longer than the timeout.
            most.add(len(open_now))
            open_now.remove(n)

        task.queue.create_items({"n": n} for n in range(count))
        assert service.run_queues().processed == count
    assert (max(most), entries()) == (expected, list(range(count)))


@pytest.mark.only("sqlite")
def test_one_that_is_cancelled_while_it_waits_leaves_at_once(service, entries):
    @service.task(max_attempts=1)
    async def task(session, impatient: bool):
        await asyncio.sleep(0.1 * impatient)
        try:
            async with asyncio.timeout(0.1 if impatient else None):
                await session.execute(insert(Entry).values(n=impatient))
        finally:
            left.append(impatient)
        while len(left) < 2:
            await asyncio.sleep(0.01)

    left = []
    task.queue.create_items([{"impatient": False}, {"impatient": True}])
    assert (service.run_queues().failed, entries()) == (1, [0])


@pytest.mark.only("sqlite")
def test_a_call_that_would_block_the_loop_is_refused_with_its_async_form(service, entries):
    holding, refused = asyncio.Event(), asyncio.Event()

    @service.task(max_attempts=1)
    async def holder(session):
        await session.execute(insert(Entry).values(n=1))
        holding.set()
        await refused.wait()
        service.queue("mail").create_item(1)

    @service.task(max_attempts=1)
    async def neighbour():
        await holding.wait()
        refused.set()
        service.queue("mail").create_item(1)

    holder.enqueue(), neighbour.enqueue()
    assert service.run_queues().failed == 2
    assert all("acreate_item" in error_of(task) for task in (holder, neighbour))


@pytest.mark.only("sqlite")
def test_a_session_that_outlives_its_worker_writes_nothing(service, entries):
    kept = []

    @service.task
    async def task(session):
        kept.append(session)

    task.enqueue()
    service.run_queues()
    with pytest.raises(UsageError, match="has finished"):
        asyncio.run(kept[0].execute(insert(Entry).values(n=1)))


@pytest.mark.only("sqlite")
def test_a_plain_decorator_does_not_change_the_kind(service, entries):
    async def inner(session):
        await session.execute(insert(Entry).values(n=1))

    service.task(functools.wraps(inner)(lambda **given: inner(**given))).enqueue()
    assert (service.run_queues().processed, entries()) == (1, [1])


def test_the_apps_session_factory_serves_both_kinds(async_engine, entries):
    class Audited(Session):
        pass

    class Theirs(AsyncSession):
        sync_session_class = Audited

    kinds, commits = [], []
    event.listen(Audited, "after_commit", lambda _: commits.append(len(entries())))
    factory = async_sessionmaker(async_engine, class_=Theirs)
    with QueueService(async_engine, session_factory=factory) as service:

        @service.task
        async def first(session):
            kinds.append(type(session))
            session.add(Entry(n=1))
            await second.aenqueue()

        @service.task
        def second(session):
            kinds.append(type(session))
            session.add(Entry(n=2))

        first.enqueue()
        assert [service.run_queues(name).processed for name in ("first", "second")] == [1, 1]
    assert (kinds, commits) == ([Theirs, Audited], [1, 2])


def test_a_model_on_another_database_is_refused(async_engine, new_url, entries):
    other = create_async_engine(async_url(new_url()), poolclass=NullPool)
    factory = async_sessionmaker(async_engine, binds={Entry: other})
    with QueueService(async_engine, session_factory=factory) as service:

        @service.task(max_attempts=1)
        async def task(session):
            session.add(Entry(n=1))

        task.enqueue()
        service.run_queues()
        assert "One transaction cannot span both" in error_of(task)


def test_a_chunk_commits_with_its_items(service, entries):
    @service.worker("q", chunk_size=5, max_attempts=1)
    async def worker(numbers: list[int], session):
        await session.execute(insert(Entry), [{"n": n} for n in numbers])

    worker.queue.create_items([*range(9), 0])
    assert (service.run_queues().failed, entries()) == (1, list(range(9)))


def test_they_work_within_a_tests_own_transaction(service, engine, entries):
    @service.task
    async def task(session):
        session.add(Entry(n=1))

    with engine.connect() as connection, Harness(service, connection) as harness:
        task.enqueue()
        harness.drain()
        assert connection.scalars(select(Entry.n)).all() == [1]
    assert entries() == []


def test_aeach_undoes_a_bad_row_alone(service, entries):
    @service.operation
    async def fill(context, session):
        async def add(n):
            session.add(Entry(n=n))
            await session.flush()

        await context.aeach([*range(40), 7, 40], add, max_errors=1)

    @service.operation
    async def double(context):
        async def add(entry):
            await context.connection.execute(insert(Entry).values(n=entry.n + 100))

        await context.aeach(QueryRows(select(Entry).where(Entry.n < 100)), add)

    batch_id = service.batch("Batch").add_operation(fill).add_operation(double).start()
    progress = service.process_batch(batch_id, None)
    assert (progress.state, progress.error_count) == ("succeeded", 1)
    assert entries() == [*range(41), *range(100, 141)]


def test_astart_joins_the_callers_transaction(service, async_engine):
    async def start(*, commit):
        async with AsyncSession(async_engine) as session:
            with pytest.raises(UsageError, match="astart"):
                service.batch("Batch").start(connection=session)
            await service.batch(f"commit={commit}").astart(connection=session)
            await (session.commit() if commit else session.rollback())

    asyncio.run(start(commit=False))
    asyncio.run(start(commit=True))
    asyncio.run(service.batch("alone").astart())
    assert [batch.title for batch in service.batches()] == ["alone", "commit=True"]


@pytest.mark.only("sqlite")
def test_what_cannot_have_an_async_transaction_is_refused_when_it_is_declared(service, monkeypatch):
    async def as_data(session: AsyncSession): ...

    with pytest.raises(UsageError, match="would get the data"):
        service.worker("q")(as_data)
    monkeypatch.setattr(greenlets, "find_spec", lambda name: None)
    with pytest.raises(SetupError, match=r"\[asyncio\]"):
        service.task(as_data)


def test_a_batch_fans_out_to_an_async_chunk_worker_whose_writes_commit_once(service, entries):
    @service.worker("q", chunk_size=8, max_attempts=1)
    async def credit(numbers: list[int], session):
        session.add_all(Entry(n=n) for n in numbers)
        await session.flush()
        assert 5 not in numbers

    @service.operation
    async def spread(context):
        await context.afan_out(range(20), credit, max_errors=1)

    batch_id = service.batch("Round").add_operation(spread).start()
    assert service.process_batch(batch_id, None).success
    assert [error.row for error in service.batch_errors(batch_id)] == [5]
    assert entries() == [n for n in range(20) if n != 5]
