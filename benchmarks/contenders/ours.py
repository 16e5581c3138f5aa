"""queue-service, through the library."""

from typing import Any

from sqlalchemy import Engine, create_engine, event

from benchmarks.contenders.base import Contender
from benchmarks.harness import Bench, expect

#: Those of SQLite's journal modes that survive a crash.
JOURNAL_MODES = ("DELETE", "TRUNCATE", "PERSIST", "WAL")


class Ours(Contender):
    def __init__(self, bench: Bench, database: str, queues: int = 1, journal: str = "") -> None:
        """With a `journal` mode, it shares an SQLite file with the app."""
        super().__init__(queues)
        self.url = bench.url(database)
        self.service = bench.service(app_engine(bench, self.url, journal) if journal else self.url)
        if journal:
            mode = self.service.database.read(lambda tx: tx.send("PRAGMA journal_mode").rows[0][0])
            expect(mode.upper(), journal, "as the journal mode")
        self.queues = {name: self.register(name).queue for name in self.names}

    def register(self, name: str) -> Any:
        return self.service.worker(name)(lambda item: self.seen.append(item))

    def add_each(self, items: list[Any]) -> None:
        queue = self.queues[self.names[0]]
        for item in items:
            queue.create_item(item)

    def add_all(self, items: list[Any]) -> None:
        for name, share in self.spread(items):
            self.queues[name].create_items(share)

    def drain(self, count: int) -> None:
        self.service.run_queues(time_limit=3600)

    def size(self) -> int:
        return sum(queue.number_of_items() for queue in self.queues.values())


class OursByHand(Ours):
    def drain(self, count: int) -> None:
        queue = self.queues[self.names[0]]
        while item := queue.claim_item():
            self.seen.append(item.data)
            queue.delete_item(item)


class OursAsTasks(Ours):
    def register(self, name: str) -> Any:
        def work(number: int) -> int:
            self.seen.append(number)
            return number

        return self.service.task(name=name)(work)

    def add_all(self, items: list[Any]) -> None:
        super().add_all([{"number": number} for number in items])


def app_engine(bench: Bench, url: str, journal: str = "", **options: Any) -> Engine:
    """The engine of an app, with durable commits in the given SQLite journal mode."""
    engine = create_engine(url, **options)
    bench.at_end(engine.dispose)
    if journal:
        pragmas = f"PRAGMA journal_mode = {journal}; PRAGMA synchronous = FULL"
        event.listen(engine, "connect", lambda raw, _: raw.executescript(pragmas))
    return engine
