"""Queues in beanstalkd, beside a bare client on the same durable server."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import greenstalk

from benchmarks.contenders.base import Contender, bulk_and_drain_rates, single_rate
from benchmarks.harness import Bench, scenario
from benchmarks.results import Result
from queue_service import QueueService
from tests.support.beanstalkd import PROGRAM, Beanstalkd

_PEER = "A greenstalk loop"
_MOST = 100_000


class Ours(Contender):
    def __init__(self, bench: Bench, server: Beanstalkd) -> None:
        super().__init__()
        self.service = bench.keep(QueueService(bench.url(), backends={"ours": server.url}))
        self.service.migrate()
        self.queue = self.service.worker("ours")(self.seen.append).queue
        self.queue.purge()

    def add_each(self, items: list[Any]) -> None:
        for item in items:
            self.queue.create_item(item)

    def add_all(self, items: list[Any]) -> None:
        self.queue.create_items(items)

    def drain(self, count: int) -> None:
        self.service.run_queues(time_limit=3600)

    def size(self) -> int:
        return self.queue.number_of_items()


class GreenstalkLoop(Contender):
    def __init__(self, bench: Bench, server: Beanstalkd) -> None:
        super().__init__()
        self.client = bench.keep(greenstalk.Client(server.address, use="bare", watch="bare"))
        self.drain(self.size())
        self.seen.clear()

    def add_each(self, items: list[Any]) -> None:
        for item in items:
            self.client.put(json.dumps(item))

    add_all = add_each

    def drain(self, count: int) -> None:
        for _ in range(count):
            job = self.client.reserve()
            self.seen.append(json.loads(job.body))
            self.client.delete(job)

    def size(self) -> int:
        stats = self.client.stats_tube("bare")
        return stats["current-jobs-ready"] + stats["current-jobs-reserved"]


@scenario
def beanstalkd(bench: Bench) -> Iterator[Result]:
    """Enqueueing and draining in beanstalkd, with a sync for each write."""
    if not PROGRAM:
        print("Skipping beanstalkd: its server program is not installed.")
        return
    server = bench.keep(Beanstalkd())
    makers = partial(Ours, bench, server), partial(GreenstalkLoop, bench, server)
    ours, theirs = bench.medians(
        *(bench.paced(partial(bulk_and_drain_rates, make), 1.5, _MOST) for make in makers)
    )
    yield Result("Drain, beanstalkd", ours[1], _PEER, theirs[1], 0.7)
    yield Result("Bulk enqueue, beanstalkd", ours[0], _PEER, theirs[0])
    ours, theirs = bench.medians(
        *(bench.paced(partial(single_rate, make), 0.6, _MOST) for make in makers)
    )
    yield Result("Single enqueue, beanstalkd", ours, _PEER, theirs)
