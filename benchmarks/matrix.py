"""Bulk enqueue and drain at other sizes and on shared files."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.contenders.base import bulk_and_drain_rates
from benchmarks.contenders.ours import JOURNAL_MODES, Ours
from benchmarks.contenders.peers import rival
from benchmarks.harness import TITLES, Bench, scenario
from benchmarks.results import Result

_SIZES = {"10 KB": 10_000, "500 KB": 500_000}
_SECONDS = 0.4
_MOST = 30_000
_MOST_BYTES = 20_000_000


@scenario
def sizes(bench: Bench) -> Iterator[Result]:
    """Payloads of 10 KB and 500 KB."""
    for label, size in _SIZES.items():
        count = min(_MOST, _MOST_BYTES // size) // bench.size(1, quick=20)
        for result in _beside_rivals(bench, f"{label} payloads", count, size=size):
            yield replace(result, target=None if "MariaDB" in result.path else 1)


@scenario
def queues(bench: Bench) -> Iterator[Result]:
    """Items spread over 500 queues."""
    number = bench.size(500, quick=20)
    for result in _beside_rivals(bench, f"{number} queues of 20 items", 20 * number, queues=number):
        is_judged = result.path.startswith("Drain") and "PostgreSQL" in result.path
        yield replace(result, target=3 if is_judged else None)


@scenario
def short_backlog(bench: Bench) -> Iterator[Result]:
    """A backlog of 100, where the cost of starting a run shows."""
    yield from _beside_rivals(bench, "a backlog of 100", 100)


@scenario
def shared_file(bench: Bench) -> Iterator[Result]:
    """The app's own SQLite file in each journal mode. Huey keeps a file of its own, in WAL."""
    name, peer = rival(bench, "sqlite")
    makers = [peer, *(partial(Ours, bench, "sqlite", journal=mode) for mode in JOURNAL_MODES)]
    theirs, *ours = bench.medians(
        *(bench.paced(partial(bulk_and_drain_rates, make), _SECONDS, _MOST) for make in makers)
    )
    for mode, rates in zip(JOURNAL_MODES, ours, strict=True):
        yield from _rows(f"the app's SQLite file in {mode}", rates, name, theirs)


def _beside_rivals(
    bench: Bench, label: str, count: int, size: int | None = None, queues: int = 1
) -> Iterator[Result]:
    for database in bench.databases:
        name, peer = rival(bench, database, queues)
        ours, theirs = bench.medians(
            partial(bulk_and_drain_rates, partial(Ours, bench, database, queues), count, size),
            bench.paced(partial(bulk_and_drain_rates, peer, size=size), _SECONDS, count),
        )
        yield from _rows(f"{label}, {TITLES[database]}", ours, name, theirs)


def _rows(
    label: str, ours: tuple[float, float], name: str, theirs: tuple[float, float]
) -> Iterator[Result]:
    yield Result(f"Bulk enqueue, {label}", ours[0], name, theirs[0])
    yield Result(f"Drain, {label}", ours[1], name, theirs[1])
