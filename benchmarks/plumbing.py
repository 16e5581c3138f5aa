"""What the SQL backend's own pool and its compiled statements save over SQLAlchemy's."""

from collections.abc import Iterator
from functools import partial

from sqlalchemy import create_engine, insert

from benchmarks.harness import TITLES, Bench, expect, scenario, timed
from benchmarks.results import Result
from queue_service.backends.sql.expressions import NOW
from queue_service.backends.sql.tables import items

_INSERT = insert(items).values(expire=0, position=NOW, created=NOW, due=NOW, precedence=0)


@scenario
def plumbing(bench: Bench) -> Iterator[Result]:
    """A single enqueue, beside the same INSERT through SQLAlchemy's pool and `execute`."""
    count = bench.size(2000, quick=100)

    def rate(database: str, way: str) -> float:
        url = bench.url(database)
        queue, engine = (
            bench.service(url).queue("q"),
            create_engine(url, isolation_level="AUTOCOMMIT"),
        )
        bench.at_end(engine.dispose)
        held = bench.keep(engine.connect())
        values = {"queue": "q", "data": b"1", "clock_offset": 0}

        def pooled() -> None:
            with engine.connect() as connection:
                connection.execute(_INSERT, values)

        add = {
            "ours": partial(queue.create_item, 1),
            "execute": partial(held.execute, _INSERT, values),
            "pool": pooled,
        }[way]
        took = timed(lambda: [add() for _ in range(count)])
        expect(queue.number_of_items(), count, "items")
        return count / took

    for database in bench.databases:
        ways = (partial(rate, database, way) for way in ("ours", "execute", "pool"))
        ours, executed, pooled = bench.medians(*ways)
        path = f"Plumbing of a single enqueue, {TITLES[database]}"
        yield Result(path, ours, "A bare `execute`", executed)
        yield Result(path, ours, "The same from `QueuePool`", pooled)
