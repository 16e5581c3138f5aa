"""What the SQL backend's own pool, its compiled statements and its pauses on SQLite are worth."""

import sqlite3
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from time import perf_counter, sleep
from unittest.mock import patch

from sqlalchemy import Connection, create_engine, insert

from benchmarks.harness import TITLES, Bench, expect, scenario, timed
from benchmarks.results import Result
from queue_service.backends.sql.dialects.sqlite.dialect import SQLite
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


@scenario
def beside_the_app(bench: Bench) -> Iterator[Result]:
    """The longest wait of an app's own SQLite writer while a runner drains the same file."""
    seconds = bench.size(3, quick=1)

    def longest_wait(*, pauses: bool) -> float:
        if not pauses:
            bench.keep(patch.object(SQLite, "yield_to_app", lambda *_: None))
        path = bench.folder() / "site.db"
        app = bench.keep(closing(sqlite3.connect(path, timeout=60, isolation_level=None)))
        app.execute("CREATE TABLE visits (source)")
        service = bench.service(f"sqlite:///{path}")

        @service.worker("q")
        def work(_: int, connection: Connection) -> None:
            connection.exec_driver_sql("INSERT INTO visits VALUES ('worker')")
            sleep(0.005)

        work.queue.create_items(range(200 * seconds))
        run = bench.keep(ThreadPoolExecutor()).submit(service.run_queues, time_limit=seconds)
        waits = []
        while not run.done():
            began = perf_counter()
            app.execute("INSERT INTO visits VALUES ('app')")
            waits.append(perf_counter() - began)
            sleep(0.02)
        [(rows,)] = app.execute("SELECT count(*) FROM visits")
        expect(rows, run.result().processed + len(waits), "rows")
        return 1000 * max(waits)

    ours, without = bench.medians(*(partial(longest_wait, pauses=on) for on in (True, False)))
    path = "Longest wait of the app's writer during a drain, SQLite"
    yield Result(path, ours, "Without our pauses", without, unit="ms", at_most=True)
