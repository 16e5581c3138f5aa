"""Tasks whose results are kept, and what a million kept items cost."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from time import perf_counter

from benchmarks.contenders.base import bulk_and_drain_rates
from benchmarks.contenders.ours import OursAsTasks
from benchmarks.contenders.peers import Huey, rival
from benchmarks.harness import TITLES, Bench, expect, scenario, timed
from benchmarks.results import Result
from queue_service import operations
from queue_service.times import UNITS, micros

_TARGETS = {"sqlite": 12, "postgresql": 3}


@scenario
def tasks(bench: Bench) -> Iterator[Result]:
    """A drain of no-op tasks that return a value, which is kept."""
    for database in bench.databases:
        name, peer = rival(bench, database)
        if database == "sqlite":
            name, peer = "Huey with results", partial(Huey, bench, results=True)
        count = bench.size(30_000 if database == "mysql" else 100_000, quick=1000)
        ours, theirs = bench.medians(
            partial(bulk_and_drain_rates, partial(OursAsTasks, bench, database), count),
            bench.paced(partial(bulk_and_drain_rates, peer), 1.5, count),
        )
        path = f"Drain of tasks with results, {TITLES[database]}"
        yield Result(path, ours[1], name, theirs[1], _TARGETS.get(database))


@scenario
def kept(bench: Bench) -> Iterator[Result]:
    """Claims, status and look-ups beside a million kept items, and pruning them."""
    for database in bench.databases:
        with bench.scope():
            yield from _kept(bench, database, bench.size(1_000_000, quick=3000))


def _kept(bench: Bench, database: str, count: int) -> Iterator[Result]:
    full, empty = OursAsTasks(bench, database), OursAsTasks(bench, database)
    [queue], about = full.queues.values(), f"a million kept items, {TITLES[database]}"
    queue.create_items(({"number": n} for n in range(count)), key=lambda data: str(data["number"]))
    full.drain(count)
    expect(queue.stats().done, count, "items kept")

    def claim_rate(contender: OursAsTasks) -> float:
        [own], rounds = contender.queues.values(), bench.size(500, quick=20)
        contender.add_all(list(range(rounds)))
        took = timed(lambda: [own.claim_item() for _ in range(rounds)])
        leased = [item.item_id for item in own.find_items(state="leased", limit=rounds)]
        expect(operations.delete(contender.service, *leased), rounds, "items claimed")
        return rounds / took

    def status_time(contender: OursAsTasks) -> float:
        return _milliseconds(lambda _: operations.status(contender.service), range(100))

    empty.add_all(list(range(1000)))
    empty.drain(1000)
    if database == "postgresql":
        # Any large drain leaves dead rows in the queue's table, until autovacuum comes by.
        for each in (full, empty):
            each.service.database.read(lambda tx: tx.send("VACUUM qs_items"))
    ours, theirs = bench.medians(*(partial(claim_rate, each) for each in (full, empty)), repeats=7)
    yield Result(f"A claim beside {about}", ours, "Without them", theirs, 0.9)
    ours, theirs = bench.medians(*(partial(status_time, each) for each in (full, empty)), repeats=7)
    yield Result(f"`status` beside {about}", ours, "Without them", theirs, 1.1, "ms", at_most=True)

    keys = list(map(str, random.Random(0).sample(range(count), 200)))
    by_key = _milliseconds(lambda key: expect(len(queue.find_items(key=key)), 1, "found"), keys)
    by_id = _milliseconds(queue.get_item, [queue.find_items(key=key)[0].item_id for key in keys])
    for name, took in (("Finding by key", by_key), ("`get_item`", by_id)):
        yield Result(f"{name} among {about}", took, target=5, unit="ms", at_most=True)

    full.service.database.clock_offset += micros(2 * UNITS["d"])
    steps, began = [], perf_counter()
    while full.service.backend.prune():
        steps.append(perf_counter() - began)
        began = perf_counter()
    expect(queue.stats().done, 0, "items kept")
    path = f"Longest step of pruning {about}"
    yield Result(path, 1000 * max(steps), target=100, unit="ms", at_most=True)


def _milliseconds(call: Callable[..., object], arguments) -> float:
    times = []
    for argument in arguments:
        began = perf_counter()
        call(argument)
        times.append(perf_counter() - began)
    return 1000 * median(times)
