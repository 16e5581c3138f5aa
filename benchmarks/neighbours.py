"""What other rows, and other transactions, cost us."""

from collections.abc import Iterator
from functools import partial

from sqlalchemy import insert, select

from benchmarks.contenders.base import bulk_and_drain_rates
from benchmarks.contenders.ours import Ours, app_engine
from benchmarks.harness import TITLES, Bench, expect, scenario, timed
from benchmarks.results import Result
from queue_service import Queue
from queue_service.backends.sql.tables import failures, items


@scenario
def crowded(bench: Bench) -> Iterator[Result]:
    """Claims beside a million delayed items, a million failed, and a million in another queue."""
    crowd, count = bench.size((1_000_000, 300), quick=(2000, 50))

    def claim_rate(queue: Queue[int]) -> float:
        queue.create_items(range(count))
        claimed = []
        took = timed(lambda: claimed.extend(queue.claim_item() for _ in range(count)))
        expect([item.data for item in claimed], list(range(count)), "as the items claimed")
        expect(sum(map(queue.delete_item, claimed)), count, "items deleted")
        return count / took

    for database in bench.databases:
        with bench.scope():
            queues = _crowded(bench, database, crowd), bench.service(bench.url(database)).queue("q")
            beside, alone = bench.medians(*(partial(claim_rate, q) for q in queues), repeats=5)
        path = f"A claim beside three million other items, {TITLES[database]}"
        yield Result(path, beside, "Without them", alone, 0.8)


def _crowded(bench: Bench, database: str, crowd: int) -> Queue[int]:
    url = bench.url(database)
    service = bench.service(url)
    queue = service.queue("q")
    queue.create_items(range(crowd), delay=86_400)
    # Copying the rows is far quicker than making a million items fail.
    kept = [name for name in failures.c.keys() if name in items.c]  # noqa: SIM118
    copies = select(*items.c[*kept], items.c.created.label("failed"))
    with app_engine(bench, url).begin() as connection:
        connection.execute(insert(failures).from_select([*kept, "failed"], copies))
    expect(service.queue("other").create_items(range(crowd)), crowd, "items in the other queue")
    stats = queue.stats()
    expect((stats.delayed, stats.failed), (crowd, crowd), "delayed and failed items")
    return queue


@scenario
def snapshot(bench: Bench) -> Iterator[Result]:
    """Draining 500,000 on PostgreSQL, once, while an old snapshot keeps every dead row."""

    def beside_snapshot() -> Ours:
        ours = Ours(bench, "postgresql")
        engine = app_engine(bench, ours.url, isolation_level="REPEATABLE READ")
        bench.keep(engine.connect()).execute(select(items.c.id))
        return ours

    if "postgresql" in bench.databases:
        count = bench.size(500_000, quick=2000)
        makers = beside_snapshot, partial(Ours, bench, "postgresql")
        (_, beside), (_, alone) = bench.medians(
            *(partial(bulk_and_drain_rates, make, count) for make in makers), repeats=1
        )
        yield Result("Drain beside an open snapshot, PostgreSQL", beside, "Without it", alone, 0.8)
