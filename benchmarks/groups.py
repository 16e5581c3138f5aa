"""Ordered groups, and claims beside many groups or a held one."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.harness import TITLES, Bench, expect, scenario, timed
from benchmarks.results import Result
from queue_service import Fail, Queue


class _Trial:
    def __init__(self, bench: Bench, database: str, *, ordered: bool) -> None:
        self.service, self._seen = bench.service(bench.url(database)), []

        @self.service.worker("q", ordered=ordered)
        def work(number: int) -> None:
            if number < 0:
                raise Fail("It holds its group.")
            self._seen.append(number)

        self.queue: Queue[int] = work.queue

    def drain_rate(self, count: int, groups: int) -> float:
        """Add that many items, spread over that many groups if any, and time their drain."""
        self._seen.clear()
        self.queue.create_items(range(count), group=_spread(groups) if groups else None)
        took = timed(partial(self.service.run_queues, time_limit=3600))
        by_group = sorted(self._seen, key=lambda number: number % (groups or 1))
        wanted = sorted(range(count), key=lambda number: number % (groups or 1))
        expect(by_group == wanted, True, "as whether each item ran once and in order")
        return count / took

    def claim_rate(self, count: int) -> float:
        took = timed(
            lambda: [self.queue.delete_item(self.queue.claim_item()) for _ in range(count)]
        )
        return count / took


def _spread(groups: int) -> Callable[[int], str]:
    return lambda number: f"customer:{number % groups}"


@scenario
def ordered(bench: Bench) -> Iterator[Result]:
    """A drain of ordered no-op items, beside our drain without groups."""

    def rate(database: str, groups: int) -> float:
        return _Trial(bench, database, ordered=bool(groups)).drain_rate(count, groups)

    count = bench.size(100_000, quick=2000)
    shapes = {"1,000 groups of 100": count // 100, "one group of 100,000": 1}
    targets = dict.fromkeys(shapes, 0.25)
    shapes["100,000 groups of one"] = count
    for database in bench.databases:
        plain, *rates = bench.medians(*(partial(rate, database, n) for n in (0, *shapes.values())))
        for shape, ours in zip(shapes, rates, strict=True):
            path = f"Ordered drain, {shape}, {TITLES[database]}"
            yield Result(path, ours, "Without groups", plain, targets.get(shape))


@scenario
def among_groups(bench: Bench) -> Iterator[Result]:
    """Claims beside a held group of a million items, and among 100,000 groups."""
    for database in bench.databases:
        with bench.scope():
            held, many, few, alone = (_Trial(bench, database, ordered=True) for _ in range(4))
            held.queue.create_item(-1, group="held")
            held.queue.create_items(
                range(bench.size(1_000_000, quick=1000)), group=lambda _: "held"
            )
            held.service.run_queues()
            expect(held.queue.stats().held_groups, 1, "groups held")
            count = bench.size(20_000, quick=200)
            rates = bench.medians(
                *(partial(t.drain_rate, count, 100) for t in (held, alone)), repeats=5
            )
            path = f"Drain beside a held group of a million, {TITLES[database]}"
            yield Result(path, rates[0], "Without it", rates[1], 0.8)

            total = bench.size(200_000, quick=2000)
            many.queue.create_items(range(total), group=_spread(total // 2))
            few.queue.create_items(range(total), group=_spread(100))
            count = bench.size(300, quick=20)
            rates = bench.medians(*(partial(t.claim_rate, count) for t in (many, few)), repeats=5)
            path = f"Claims by hand among 100,000 groups, {TITLES[database]}"
            yield Result(path, rates[0], "Among 100", rates[1], 0.8)
