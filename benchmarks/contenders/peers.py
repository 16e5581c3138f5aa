"""The peers. Their libraries load at first use, so that other scenarios run without them."""

import asyncio
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import msgspec

from benchmarks.contenders.base import Contender, Make, bulk_and_drain_rates
from benchmarks.contenders.loops import PyMySQLLoop, plain_url
from benchmarks.harness import Bench

#: Each run finds the best of these for PgQueuer. Its default of 10 is far slower.
BATCH_SIZES = (300, 1000, 3000)


class Huey(Contender):
    """It deletes an item before running it, so a crash loses that item. It has no bulk enqueue."""

    def __init__(self, bench: Bench, queues: int = 1, results: bool = False) -> None:
        from huey import SqliteHuey

        super().__init__(queues)
        self.huey = SqliteHuey(
            filename=str(bench.folder() / "huey.db"), fsync=True, results=results
        )
        bench.at_end(self.huey.storage.close)

        def work(item):
            self.seen.append(item)
            return item if results else None

        # One queue with many kinds of task, which is how Huey serves many kinds of work best.
        self.tasks = {name: self.huey.task(name=name)(work) for name in self.names}

    def add_each(self, items: list[Any]) -> None:
        self.tasks[self.names[0]].map(items)

    def add_all(self, items: list[Any]) -> None:
        for name, share in self.spread(items):
            self.tasks[name].map(share)

    def drain(self, count: int) -> None:
        while task := self.huey.dequeue():  # its consumer's loop, without the logging and sleeps
            self.huey.execute(task)

    def size(self) -> int:
        return self.huey.pending_count()


class PersistQueue(Contender):
    def __init__(self, bench: Bench) -> None:
        from persistqueue import SQLiteAckQueue

        super().__init__()
        self.queue = SQLiteAckQueue(str(bench.folder()))
        bench.at_end(self.queue.close)

    def add_each(self, items: list[Any]) -> None:
        for item in items:
            self.queue.put(item)

    add_all = add_each

    def drain(self, count: int) -> None:
        for number in range(1, count + 1):
            item = self.queue.get(block=False, raw=True)
            self.seen.append(item["data"])
            self.queue.ack(id=item["pqid"])
            if number % 200 == 0:  # or each `get` would scan all that were acknowledged
                self.queue.clear_acked_data(max_delete=0, keep_latest=0)

    def size(self) -> int:
        return len(self.queue.queue()) - self.queue.acked_count()


class PgQueuer(Contender):
    """On asyncpg and uvloop, with its default, durable tables."""

    def __init__(self, bench: Bench, queues: int = 1, batch_size: int = BATCH_SIZES[0]) -> None:
        import asyncpg
        from pgqueuer import AsyncpgDriver, Queries

        super().__init__(queues)
        self.batch_size = batch_size
        url = plain_url(bench.url("postgresql"))
        self.run = event_loop(bench)
        self.connection = self.run(asyncpg.connect(url))
        bench.at_end(lambda: self.run(self.connection.close()))
        self.queries = Queries(AsyncpgDriver(self.connection))
        self.run(self.queries.install())

    def add_each(self, items: list[Any]) -> None:
        async def add() -> None:
            for item in items:
                await self.queries.enqueue(self.names[0], msgspec.json.encode(item))

        self.run(add())

    def add_all(self, items: list[Any]) -> None:
        names = [self.names[place % len(self.names)] for place in range(len(items))]
        encoded = list(map(msgspec.json.encode, items))
        self.run(self.queries.enqueue(names, encoded, [0] * len(items)))

    def drain(self, count: int) -> None:
        from pgqueuer import QueueManager

        manager = QueueManager(self.queries)

        async def work(job):
            self.seen.append(msgspec.json.decode(job.payload))
            if len(self.seen) == count:  # its drain mode would first wait out a poll
                manager.shutdown.set()

        for name in self.names:
            manager.entrypoint(name)(work)
        self.run(manager.run(batch_size=self.batch_size))

    def size(self) -> int:
        return self.run(self.connection.fetchval("SELECT count(*) FROM pgqueuer"))


def rival(bench: Bench, database: str, queues: int = 1) -> tuple[str, Make]:
    """The name and the maker of the one to beat on that database."""
    if database == "sqlite":
        return "Huey", partial(Huey, bench, queues)
    if database == "mysql":
        return "A PyMySQL loop", partial(PyMySQLLoop, bench, queues)
    size = _best_batch_size(bench)
    return f"PgQueuer at batch size {size}", partial(PgQueuer, bench, queues, size)


@cache
def _best_batch_size(bench: Bench) -> int:
    count = bench.size(10_000, quick=300)
    makers = [partial(PgQueuer, bench, batch_size=size) for size in BATCH_SIZES]
    rates = bench.medians(*(partial(bulk_and_drain_rates, make, count) for make in makers))
    return max(zip(rates, BATCH_SIZES, strict=True), key=lambda pair: pair[0][1])[1]


def event_loop(bench: Bench) -> Callable[[Any], Any]:
    """Returns a function that runs a coroutine on one uvloop."""
    import uvloop

    return bench.keep(asyncio.Runner(loop_factory=uvloop.new_event_loop)).run
