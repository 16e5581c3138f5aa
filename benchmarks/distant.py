"""A database across a network, where round trips are the cost."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.contenders.base import Make, single_rate
from benchmarks.contenders.loops import LOOPS
from benchmarks.contenders.ours import Ours
from benchmarks.harness import TITLES, Bench, scenario, timed
from benchmarks.link import Link
from benchmarks.results import Result
from benchmarks.subscriptions import LOOP, Site, with_ours, without_a_queue


class _Distant:
    """A bench whose databases are each behind a link."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench

    def __getattr__(self, name: str):
        return getattr(self._bench, name)

    def url(self, database: str) -> str:
        self.link = Link(self._bench, self._bench.url(database))
        return self.link.url


@scenario
def distant(bench: Bench) -> Iterator[Result]:
    """The subscription job one by one, and single enqueues, over a link that adds 1 ms."""
    far, count = _Distant(bench), bench.size(600, quick=50)

    def job(database: str, prepare: Callable) -> tuple[float, float]:
        site = Site(far, database, "", count)
        steps, before = prepare(site), far.link.round_trips
        took = sum(map(timed, steps))
        round_trips = far.link.round_trips - before
        site.verify()
        return count / took, round_trips / count

    def enqueues(make: Make) -> float:
        return single_rate(make, count)

    for database in filter(LOOPS.__contains__, bench.databases):
        where, (name, loop) = f"{TITLES[database]} 1 ms away", LOOPS[database]
        ours, theirs, single, bare = bench.medians(
            partial(job, database, with_ours),
            partial(job, database, without_a_queue),
            partial(enqueues, partial(Ours, far, database)),
            partial(enqueues, partial(loop, far)),
        )
        yield Result(f"Subscription job, one by one, {where}", ours[0], LOOP, theirs[0], 0.7)
        path = f"Its round trips for each subscriber, {TITLES[database]}"
        yield Result(path, ours[1], LOOP, theirs[1], unit="trips", at_most=True)
        yield Result(f"Single enqueue, {where}", single, name, bare, 0.9)
