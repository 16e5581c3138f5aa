"""The subscription job with an `AsyncSession`, beside PgQueuer making the same writes.

PgQueuer runs on asyncpg and uvloop, and commits each revocation apart from its notice and its job.
"""

import asyncio
from collections.abc import Callable, Iterator
from datetime import date
from functools import partial

from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession, create_async_engine

from benchmarks.contenders.loops import plain_url
from benchmarks.contenders.peers import event_loop
from benchmarks.harness import Bench, scenario, timed
from benchmarks.results import Result
from benchmarks.subscriptions import Site, Steps
from examples.subscriptions.models import Subscriber

#: PgQueuer's figure is that of the best of these.
_BATCH_SIZES = (10, 100)


def async_engine(site: Site) -> AsyncEngine:
    """Its pool has as many connections as we open transactions."""
    return create_async_engine(site.url.replace("psycopg", "asyncpg"), pool_size=10, max_overflow=0)


async def check(session: AsyncSession, subscriber_id: int) -> str | None:
    """Returns the address to notify, if any."""
    subscriber = await session.get(Subscriber, subscriber_id)
    if subscriber.has_access and subscriber.paid_until < date.today():
        subscriber.has_access = False
        return subscriber.email
    return None


def with_ours(site: Site) -> Steps:
    service = site.bench.service(async_engine(site))

    @service.worker("notices")
    async def notify(email: str):
        site.notified.append(email)

    @service.worker("checks")
    async def work(subscriber_id: int, session):
        if email := await check(session, subscriber_id):
            await notify.queue.acreate_item(email)

    return partial(work.queue.create_items, site.ids), partial(service.run_queues, time_limit=3600)


def with_ours_in_chunks(site: Site) -> Steps:
    service = site.bench.service(async_engine(site))

    @service.worker("notices")
    async def notify(email: str):
        site.notified.append(email)

    @service.worker("checks", chunk_size=500)
    async def work(ids: list[int], session):
        await notify.queue.acreate_items(await session.run_sync(site.check_many, ids))

    return partial(work.queue.create_items, site.ids), partial(service.run_queues, time_limit=3600)


def without_a_queue(site: Site) -> Steps:
    """Only the workers' own transactions, ten at a time, on the driver and loop that we use."""
    engine, ids = create_async_engine(site.url, pool_size=10), iter(site.ids)

    async def work() -> None:
        for subscriber_id in ids:
            async with AsyncSession(engine) as session, session.begin():
                if email := await check(session, subscriber_id):
                    site.notified.append(email)

    async def run() -> None:
        await asyncio.gather(*(work() for _ in range(10)))
        await engine.dispose()

    return lambda: None, lambda: asyncio.run(run())


def with_pgqueuer(site: Site, batch_size: int) -> Steps:
    import asyncpg
    from pgqueuer import AsyncpgDriver, Queries, QueueManager

    run, engine = event_loop(site.bench), async_engine(site)
    connection = run(asyncpg.connect(plain_url(site.url)))
    site.bench.at_end(lambda: (run(connection.close()), run(engine.dispose())))
    queries = Queries(AsyncpgDriver(connection))
    run(queries.install())
    manager, count = QueueManager(queries), len(site.ids)
    left = count + count // 5

    def count_down() -> None:
        nonlocal left
        if not (left := left - 1):  # Its drain mode would first wait out a poll.
            manager.shutdown.set()

    @manager.entrypoint("notices")
    async def notify(job):
        site.notified.append(job.payload.decode())
        count_down()

    @manager.entrypoint("checks")
    async def work(job):
        async with AsyncSession(engine) as session, session.begin():
            email = await check(session, int(job.payload))
        if email:
            await queries.enqueue("notices", email.encode())
        count_down()

    def fill() -> None:
        run(queries.enqueue(["checks"] * count, [b"%d" % n for n in site.ids], [0] * count))

    return fill, lambda: run(manager.run(batch_size=batch_size))


@scenario
def async_subscriptions(bench: Bench) -> Iterator[Result]:
    """The subscription job with an AsyncSession, in subscribers a second."""

    def rate(prepare: Callable[[Site], Steps]) -> float:
        site = Site(bench, "postgresql", "", bench.size(4000, quick=100))
        seconds = sum(map(timed, prepare(site)))
        site.verify()
        return len(site.ids) / seconds

    if "postgresql" in bench.databases:
        peers = [partial(with_pgqueuer, batch_size=size) for size in _BATCH_SIZES]
        trials = (with_ours, with_ours_in_chunks, without_a_queue, *peers)
        ours, in_chunks, bare, *theirs = bench.medians(*(partial(rate, each) for each in trials))
        best, size = max(zip(theirs, _BATCH_SIZES, strict=True))
        name, about = f"PgQueuer at batch size {size}", "Subscription job with an AsyncSession"
        yield Result(f"{about}, one by one, PostgreSQL", ours, name, best, 1)
        yield Result(f"{about}, in chunks, PostgreSQL", in_chunks, name, best, 1)
        yield Result("Its transactions alone on psycopg, with no queue", bare, name, best)
