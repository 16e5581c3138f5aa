"""Budgets, fairness, and how many items a claim takes."""

import threading
import time

import pytest

from queue_service import QueueService
from queue_service.runner.options import RunOptions
from queue_service.runs import Plan
from tests.support.waiting import wait_until


def slow(data):
    time.sleep(0.03)


def test_items_limit_is_exact_across_queues(service):
    for name in "ab":
        service.worker(name)(lambda n: None).queue.create_items(range(2000))
    assert service.run_queues(items_limit=0).processed == 0
    assert service.run_queues(items_limit=1234, threads=3).processed == 1234
    assert sum(service.queue(name).stats().waiting for name in "ab") == 4000 - 1234


@pytest.mark.only("sqlite")
def test_no_item_starts_after_the_time_limit_and_one_in_flight_finishes(service):
    work = service.worker("q")(lambda seconds: time.sleep(seconds))
    work.queue.create_items([0, 0, 1.2, 0, 0])
    assert service.run_queues(time_limit=1).processed == 3
    assert work.queue.stats().waiting == 2


@pytest.mark.only("sqlite")
def test_a_budget_caps_one_queue_and_not_the_others(service):
    service.worker("capped", budget=0.1)(slow).queue.create_items(range(100))
    service.worker("free")(slow).queue.create_items(range(15))
    service.run_queues(time_limit=60)
    assert 96 <= service.queue("capped").stats().waiting < 100
    assert service.queue("free").number_of_items() == 0


@pytest.mark.only("sqlite")
def test_a_deep_queue_starves_no_other_within_a_run(service):
    seen = []

    def work(name):
        seen.append(name)
        slow(name)

    for name, depth in [("deep", 1000), ("b", 3), ("c", 3)]:
        service.worker(name)(work).queue.create_items([name] * depth)
    service.run_queues(items_limit=9)
    assert seen == ["deep", "b", "c"] * 3


def test_the_least_recently_served_queue_is_first_in_the_next_run(service):
    seen = []
    for name in "abc":
        service.worker(name)(seen.append).queue.create_items([name] * 10)
    for _ in range(7):
        service.run_queues(items_limit=1)
    assert "".join(seen) == "abcabca"


@pytest.mark.only("sqlite")
def test_items_that_workers_add_run_in_the_same_run(service):
    last = service.worker("last")(lambda n: None)
    service.worker("first")(lambda n: last.queue.create_item(n)).queue.create_items(range(5))
    assert service.run_queues().processed == 10


@pytest.mark.only("sqlite")
def test_skip_on_cron_leaves_a_queue_to_queue_cron(service):
    service.worker("heavy", skip_on_cron=True)(lambda n: None).queue.create_item(1)
    assert service.run_cron().processed == 0
    assert service.run_queues().processed == 1


def test_a_slow_item_is_recorded_before_the_next_starts(service):
    left = []

    @service.worker("q")
    def work(n):
        stats = work.queue.stats()
        left.append((stats.waiting, stats.leased))
        slow(n)

    work.queue.create_items(range(4))
    service.run_queues()
    assert left == [(3, 1), (2, 1), (1, 1), (0, 1)]


def test_when_an_item_turns_out_slow_its_neighbours_are_recorded_or_given_back(service):
    seen = []

    @service.worker("q")
    def work(n):
        seen.append(n)
        if n == 1500:
            wait_until(lambda: (s := work.queue.stats()).leased == 1 and s.waiting == 1499)

    work.queue.create_items(range(3000))
    assert service.run_queues().processed == 3000
    assert seen == list(range(3000))


@pytest.mark.only("sqlite")
def test_large_payloads_are_claimed_a_few_at_a_time(service):
    leased = []

    @service.worker("q")
    def work(data):
        if len(data) > 1 and not leased:
            leased.append(work.queue.stats().leased)

    work.queue.create_items(["s"] * 2 + ["x" * 10**6] * 40)
    assert service.run_queues().processed == 42
    assert leased[0] <= 10


def test_an_item_that_outlasts_its_lease_many_times_runs_once(service, url):
    runs = []

    @service.worker("q", lease_time=1)
    def work(n):
        runs.append(n)
        end = time.monotonic() + 3
        wait_until(lambda: runs.append(rival.queue("q").claim_item()) or time.monotonic() > end)

    work.queue.create_item(1)
    with QueueService(url) as rival:
        assert service.run_queues().processed == 1
    assert set(runs) == {1, None}


def test_overlapping_runs_work_side_by_side(url):
    seen, both = [], threading.Barrier(2, timeout=30)

    def run():
        with QueueService(url) as service:
            first = iter([both.wait])
            service.worker("q")(lambda n: (seen.append(n), next(first, int)()))
            service.run_queues()

    with QueueService(url) as service:
        service.queue("q").create_items(range(3000))
    threads = [threading.Thread(target=run) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen) == list(range(3000))


@pytest.mark.only("sqlite")
def test_in_a_daemon_a_budget_is_the_length_of_a_turn(service):
    seen = []

    def work(name):
        seen.append(name)
        slow(name)

    service.worker("a", budget=30)(work).queue.create_items(["a"] * 5)
    service.worker("b")(work).queue.create_items(["b"] * 2)
    service.runs.run(Plan("run", ("a", "b")), RunOptions(items_limit=7, forever=True))
    assert "".join(seen) == "aaaaabb"
