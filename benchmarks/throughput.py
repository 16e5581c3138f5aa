"""Enqueueing and draining through the library, beside the peers."""

from collections.abc import Iterator
from functools import partial

from benchmarks.app import command_rate
from benchmarks.contenders.base import bulk_and_drain_rates, payloads, single_rate
from benchmarks.contenders.loops import LOOPS, PyMySQLLoop
from benchmarks.contenders.ours import JOURNAL_MODES, Ours, OursByHand
from benchmarks.contenders.peers import PersistQueue, PgQueuer, rival
from benchmarks.harness import TITLES, Bench, expect, scenario, timed
from benchmarks.results import Result

_DRAIN_TARGETS = {"sqlite": 30, "postgresql": 6, "mysql": 10}
_BULK_TARGETS = {"sqlite": 40, "postgresql": 3}
_MOST = 500_000


@scenario
def drain(bench: Bench) -> Iterator[Result]:
    """Bulk enqueue, and a drain of no-op items through the library and through queue-cron."""
    for database in bench.databases:
        name, peer = rival(bench, database)
        count = bench.size(100_000 if database == "mysql" else 300_000, quick=2000)
        ours, command, theirs = bench.medians(
            partial(bulk_and_drain_rates, partial(Ours, bench, database), count // 2),
            partial(command_rate, bench, database, count),
            bench.paced(partial(bulk_and_drain_rates, peer), 1.5, _MOST),
        )
        title, target = TITLES[database], _DRAIN_TARGETS[database]
        yield Result(f"Drain, {title}", ours[1], name, theirs[1], target)
        yield Result(f"Drain by queue-cron, with its start, {title}", command, name, theirs[1])
        yield Result(
            f"Bulk enqueue, {title}", ours[0], name, theirs[0], _BULK_TARGETS.get(database)
        )


@scenario
def single(bench: Bench) -> Iterator[Result]:
    """One commit for each item enqueued, which the disk's sync bounds."""
    peers = {
        "sqlite": ("persist-queue", PersistQueue, 1),
        "postgresql": ("PgQueuer", PgQueuer, 1.3),
        "mysql": ("A PyMySQL loop", PyMySQLLoop, None),
    }
    for database in bench.databases:
        name, peer, target = peers[database]
        modes = JOURNAL_MODES if database == "sqlite" else ()
        makers = [partial(peer, bench), partial(Ours, bench, database)]
        makers += [partial(Ours, bench, database, journal=mode) for mode in modes]
        theirs, ours, *shared = bench.medians(
            *(bench.paced(partial(single_rate, make), 0.6, _MOST) for make in makers)
        )
        yield Result(f"Single enqueue, {TITLES[database]}", ours, name, theirs, target)
        for mode, rate in zip(modes, shared, strict=True):
            yield Result(f"Single enqueue, the app's SQLite file in {mode}", rate, name, theirs)


@scenario
def by_hand(bench: Bench) -> Iterator[Result]:
    """claim_item and delete_item, one item at a time."""
    for database in bench.databases:
        name, peer = LOOPS.get(database, ("persist-queue", PersistQueue))
        makers = partial(OursByHand, bench, database), partial(peer, bench)
        ours, theirs = bench.medians(
            *(bench.paced(partial(bulk_and_drain_rates, make), 1, _MOST) for make in makers)
        )
        path, target = (
            f"claim_item + delete_item, {TITLES[database]}",
            0.7 if database in LOOPS else 1,
        )
        yield Result(path, ours[1], name, theirs[1], target)


@scenario
def keys(bench: Bench) -> Iterator[Result]:
    """Bulk enqueue with keys, all new and then all merged."""
    items = payloads(bench.size(50_000, quick=1000))

    def rates(database: str, key, *added: int) -> tuple[float, ...]:
        queue = bench.service(bench.url(database)).queue("q")

        def rate(wanted: int) -> float:
            took = timed(lambda: expect(queue.create_items(items, key=key), wanted, "items added"))
            expect(queue.number_of_items(), len(items), "items")
            return len(items) / took

        return tuple(map(rate, added))

    for database in bench.databases:
        [plain], keyed = bench.medians(
            partial(rates, database, None, len(items)),
            partial(rates, database, "user:{}".format, len(items), 0),
        )
        for kind, rate in zip(("new", "merged"), keyed, strict=True):
            path = f"Bulk enqueue with {kind} keys, {TITLES[database]}"
            yield Result(path, rate, "Without keys", plain, 0.5)
