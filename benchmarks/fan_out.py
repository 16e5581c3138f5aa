"""A million rows of a table, fanned out by a batch."""

import sys
from collections.abc import Iterator
from functools import partial

from sqlalchemy import text

from benchmarks.app import JOBS, PEAK, App
from benchmarks.contenders.ours import app_engine
from benchmarks.harness import TITLES, Bench, expect, scenario
from benchmarks.results import Result
from tests.support.site import BIN


def _with_numbers(bench: Bench, database: str, thousands: int) -> App:
    app = App(bench, database)
    with app_engine(bench, app.url).begin() as connection:
        connection.execute(text("CREATE TABLE thousand (n INTEGER)"))
        connection.execute(
            text("INSERT INTO thousand VALUES (:n)"), [{"n": n} for n in range(1000)]
        )
        connection.execute(text("CREATE TABLE numbers (id INTEGER PRIMARY KEY)"))
        fill = (
            "INSERT INTO numbers SELECT 1000 * a.n + b.n FROM thousand a, thousand b WHERE a.n < :k"
        )
        connection.execute(text(f"{fill} ORDER BY 1"), {"k": thousands})
    return app


def _fanned_out(bench: Bench, database: str, thousands: int) -> tuple[float, float]:
    """Rows a second, and the peak memory."""
    app = _with_numbers(bench, database, thousands)
    took, lines = app.run(*PEAK, BIN / "queue-service", "--app", JOBS, "batch", "run", "fan_out")
    [batch] = app.service.batches()
    expect((batch.success, batch.current), (True, 1000 * thousands), "as its success and its rows")
    return 1000 * thousands / took, float(lines[-1])


def _by_hand(bench: Bench, database: str, thousands: int) -> float:
    took, lines = _with_numbers(bench, database, thousands).run(sys.executable, JOBS, "no-op")
    expect(lines, [str(1000 * thousands)], "as the items done")
    return 1000 * thousands / took


@scenario
def fan_out(bench: Bench) -> Iterator[Result]:
    """A million rows through `fan_out`, beside the same items enqueued and drained by hand."""
    thousands = bench.size(1000, quick=2)
    for database in bench.databases:
        trials = (partial(trial, bench, database, thousands) for trial in (_fanned_out, _by_hand))
        (ours, memory), theirs = bench.medians(*trials, repeats=1)
        about = f"a million rows, {TITLES[database]}"
        yield Result(f"Fanning out {about}", ours, "By hand", theirs, 0.5)
        yield Result(f"Memory, fanning out {about}", memory, target=120, unit="MB", at_most=True)
