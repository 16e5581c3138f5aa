"""The harness's own logic. The timing is not a test."""

import json
from dataclasses import asdict

import pytest
from click.testing import CliRunner

from benchmarks import publish
from benchmarks.contenders.base import bulk_and_drain_rates
from benchmarks.contenders.ours import Ours
from benchmarks.harness import Bench
from benchmarks.results import Result


@pytest.fixture
def bench():
    with Bench(quick=False) as bench:
        yield bench


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        (Result("rate", 50, "peer", 10, target=5), True),
        (Result("rate", 49, "peer", 10, target=5), False),
        (Result("time", 17, "baseline", 10, target=1.6, unit="ms", at_most=True), False),
        (Result("memory", 60, target=120, unit="MB", at_most=True), True),
        (Result("for information", 1, "peer", 10), None),
    ],
)
def test_a_result_is_judged_in_the_direction_of_its_target(result, verdict):
    assert result.met is verdict


def test_trials_take_turns_and_each_figure_gets_its_median(bench):
    figures = iter([1, (9, 4), 100, (7, 6), 2, (8, 50)])
    assert bench.medians(lambda: next(figures), lambda: next(figures)) == [2, (8, 6)]


@pytest.mark.parametrize(("rate", "count"), [(10, 500), (4000, 8000), (10**9, 50_000)])
def test_a_paced_trial_gets_the_items_that_fit_its_time(bench, rate, count):
    given = []
    bench.paced(lambda number: given.append(number) or (10**9, rate), seconds=2, most=50_000)()
    assert given[-1] == count


@pytest.mark.parametrize("spoil", [list.pop, lambda seen: seen.append(0)])
def test_a_drain_that_skips_or_repeats_an_item_gives_no_figure(bench, spoil):
    class Careless(Ours):
        def drain(self, count):
            super().drain(count)
            spoil(self.seen)

    with pytest.raises(RuntimeError, match="each item arriving once"):
        bulk_and_drain_rates(lambda: Careless(bench, "sqlite"), 10)


def test_saved_results_become_a_table():
    rows = [Result("Drain <fast>", 123_456, "Huey", 4000, 25), Result("Slow", 1, "Huey", 2, 1)]
    saved = {"quick": False, "machine": {"Hardware": "2 cores"}, "results": [*map(asdict, rows)]}
    done = CliRunner().invoke(publish.main, ["-"], input=json.dumps(saved))
    assert "| Drain <fast> | 123,000/s | Huey, 4,000/s | 30.9x | 25x | met |" in done.output
    assert "| Slow | 1/s | Huey, 2/s | 0.5x | 1x | missed |" in done.output
