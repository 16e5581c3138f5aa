"""The subscription job: check each subscriber through the ORM, and revoke and notify a fifth.

The peers make the same writes, but commit them apart from their items.
"""

from collections.abc import Callable, Iterator
from datetime import date
from functools import partial
from typing import NamedTuple

import msgspec
from sqlalchemy import func, insert, select
from sqlalchemy.orm import Session

from benchmarks.contenders.loops import plain_url
from benchmarks.contenders.ours import app_engine
from benchmarks.contenders.peers import BATCH_SIZES, Huey, PgQueuer, event_loop
from benchmarks.harness import Bench, expect, scenario, timed
from benchmarks.results import Result
from examples.subscriptions.models import Base, Subscriber

_THREADS = (1, 4, 16)
_CHUNK = 500
LOOP = "A plain ORM loop"

Steps = tuple[Callable[[], object], Callable[[], object]]


class Place(NamedTuple):
    title: str
    database: str
    journal: str = ""


_PLACES = [
    Place("the app's SQLite file in WAL", "sqlite", "WAL"),
    Place("the app's SQLite file in DELETE", "sqlite", "DELETE"),
    Place("PostgreSQL", "postgresql"),
    Place("MariaDB", "mysql"),
]


class Site:
    def __init__(self, bench: Bench, database: str, journal: str, count: int) -> None:
        self.bench, self.url = bench, bench.url(database)
        self.engine = app_engine(bench, self.url, journal, pool_size=max(_THREADS))
        self.ids = range(1, count + 1)
        self.notified: list[str] = []
        Base.metadata.create_all(self.engine)
        rows = [
            {"email": f"member{n}@example.org", "paid_until": date.max if n % 5 else date.min}
            for n in self.ids
        ]
        with self.engine.begin() as connection:
            connection.execute(insert(Subscriber), rows)

    def check(self, session: Session, subscriber_id: int) -> str | None:
        """Returns the address to notify, if any."""
        subscriber = session.get(Subscriber, subscriber_id)
        if subscriber.has_access and subscriber.paid_until < date.today():
            subscriber.has_access = False
            return subscriber.email
        return None

    def check_many(self, session: Session, ids: list[int]) -> list[str]:
        """Returns the addresses to notify. It locks its rows, as the example does."""
        query = select(Subscriber).where(Subscriber.id.in_(ids)).with_for_update()
        today = date.today()
        expired = [s for s in session.scalars(query) if s.has_access and s.paid_until < today]
        for subscriber in expired:
            subscriber.has_access = False
        return [subscriber.email for subscriber in expired]

    def run_job(self, ids: list[int]) -> list[str]:
        """What a peer's job does with one id, or with a list that was made by hand."""
        with Session(self.engine) as session, session.begin():
            if len(ids) > 1:
                return self.check_many(session, ids)
            return list(filter(None, [self.check(session, ids[0])]))

    def lists(self, size: int) -> list[list[int]]:
        return [list(self.ids[start : start + size]) for start in range(0, len(self.ids), size)]

    def verify(self) -> None:
        with self.engine.connect() as connection:
            revoked = connection.scalar(select(func.count()).where(~Subscriber.has_access))
        counts = revoked, len(self.notified), len(set(self.notified))
        expect(counts, (len(self.ids) // 5,) * 3, "revocations, notices and addresses")


def with_ours(site: Site) -> Steps:
    service = site.bench.service(site.engine)

    @service.worker("notices")
    def notify(email: str):
        site.notified.append(email)

    @service.worker("checks")
    def check(subscriber_id: int, session):
        if email := site.check(session, subscriber_id):
            notify.queue.create_item(email)

    return partial(check.queue.create_items, site.ids), partial(service.run_queues, time_limit=3600)


def with_ours_in_chunks(site: Site) -> Steps:
    service = site.bench.service(site.engine)

    @service.worker("notices")
    def notify(email: str):
        site.notified.append(email)

    @service.worker("checks", chunk_size=_CHUNK)
    def check(ids: list[int], session):
        notify.queue.create_items(site.check_many(session, ids))

    enqueue = partial(check.queue.create_items, site.ids, key=lambda n: f"subscriber:{n}")
    return enqueue, partial(service.run_queues, time_limit=3600)


def without_a_queue(site: Site) -> Steps:
    def loop() -> None:
        for subscriber_id in site.ids:
            site.notified += site.run_job([subscriber_id])

    return lambda: None, loop


def with_huey(site: Site, size: int = 1) -> Steps:
    peer = Huey(site.bench)

    @peer.huey.task()
    def notify(email):
        site.notified.append(email)

    @peer.huey.task()
    def check(ids):
        for email in site.run_job(ids):
            notify(email)

    return lambda: [check(ids) for ids in site.lists(size)], partial(peer.drain, len(site.ids))


def with_procrastinate(site: Site, concurrency: int, size: int = 1) -> Steps:
    from procrastinate import App, PsycopgConnector

    run = event_loop(site.bench)
    app = App(connector=PsycopgConnector(conninfo=plain_url(site.url), max_size=concurrency + 4))
    run(app.connector.open_async())
    site.bench.at_end(lambda: run(app.close_async()))
    run(app.schema_manager.apply_schema_async())

    @app.task(name="notify")
    async def notify(email):
        site.notified.append(email)

    @app.task(name="check")
    def check(ids):
        if emails := site.run_job(ids):
            notify.batch_defer(*({"email": email} for email in emails))

    def drain() -> None:
        options = {"wait": False, "listen_notify": False, "install_signal_handlers": False}
        run(app.run_worker_async(concurrency=concurrency, **options))
        if len(site.notified) < len(site.ids) // 5:  # it can stop just before the last is deferred
            run(app.run_worker_async(concurrency=concurrency, **options))

    return lambda: run(check.batch_defer_async(*({"ids": ids} for ids in site.lists(size)))), drain


def with_pgqueuer(site: Site, batch_size: int, size: int = 1) -> Steps:
    """Its jobs call the ORM right on the event loop, which is quicker here than on threads."""
    from pgqueuer import QueueManager

    peer = PgQueuer(site.bench)
    manager = QueueManager(peer.queries)

    async def enqueue(name: str, values: list) -> None:
        payloads = list(map(msgspec.json.encode, values))
        await peer.queries.enqueue([name] * len(values), payloads, [0] * len(values))

    @manager.entrypoint("notify")
    async def notify(job):
        site.notified.append(msgspec.json.decode(job.payload))
        if len(site.notified) == len(site.ids) // 5:  # its drain mode would first wait out a poll
            manager.shutdown.set()

    @manager.entrypoint("check")
    async def check(job):
        if emails := site.run_job(msgspec.json.decode(job.payload)):
            await enqueue("notify", emails)

    return (
        lambda: peer.run(enqueue("check", site.lists(size))),
        lambda: peer.run(manager.run(batch_size=batch_size)),
    )


def _rates(bench: Bench, place: Place, prepare: Callable, count: int) -> tuple[float, float]:
    """Subscribers a second for the whole job, and for its workers alone."""
    site = Site(bench, place.database, place.journal, count)
    filling, draining = map(timed, prepare(site))
    site.verify()
    return count / (filling + draining), count / draining


def _peers(place: Place, size: int = 1) -> dict[str, list[Callable]]:
    """Each peer's figure is that of the best of its settings."""
    if place.database == "sqlite":
        return {"Huey": [partial(with_huey, size=size)]}
    if place.database == "mysql":
        return {}
    return {
        "Procrastinate": [partial(with_procrastinate, concurrency=n, size=size) for n in _THREADS],
        "PgQueuer": [partial(with_pgqueuer, batch_size=n, size=size) for n in BATCH_SIZES],
    }


def _compare(
    bench: Bench, place: Place, ours: Callable, others: dict[str, list[Callable]], most: int
) -> Iterator[tuple[float, str, float]]:
    """Our rate for the whole job, with the name and the rate of each of the others."""
    named = [(name, each) for name, settings in others.items() for each in settings]
    trials = (partial(_rates, bench, place, each) for each in (ours, *(each for _, each in named)))
    mine, *theirs = bench.medians(*(bench.paced(trial, 1, most) for trial in trials))
    for name in others:
        yield mine[0], name, max(r[0] for (n, _), r in zip(named, theirs, strict=True) if n == name)


@scenario
def subscriptions(bench: Bench) -> Iterator[Result]:
    """The subscription job with one transactional item for each subscriber."""
    for place in (place for place in _PLACES if place.database in bench.databases):
        others = {LOOP: [without_a_queue], **_peers(place)}
        for ours, name, theirs in _compare(bench, place, with_ours, others, 10_000):
            path = f"Subscription job, one by one, {place.title}"
            yield Result(path, ours, name, theirs, 0.7 if name == LOOP else 1)


@scenario
def chunks(bench: Bench) -> Iterator[Result]:
    """The subscription job in chunks of 500, with its keyed enqueueing."""
    for place in (place for place in _PLACES if place.database in bench.databases):
        targets = {LOOP: 7} | dict.fromkeys(_peers(place), 10)
        others = {LOOP: [without_a_queue], **_peers(place)}
        others |= {f"{name} given lists": each for name, each in _peers(place, _CHUNK).items()}
        for ours, name, theirs in _compare(bench, place, with_ours_in_chunks, others, 100_000):
            path = f"Subscription job in chunks, {place.title}"
            yield Result(path, ours, name, theirs, targets.get(name))
