"""Queues with few items each share a slot and a commit, and lose nothing by it."""

import ctypes

import pytest

from queue_service import SuspendQueue
from queue_service.runner import claim_sizes, slot_work, slots
from tests.support.waiting import wait_until

NAMES = [f"q{number:02}" for number in range(40)]


@pytest.fixture(autouse=True)
def _long_claims(monkeypatch):
    """However slow the machine is, all the items of a test fit in one claim."""
    for module in (claim_sizes, slots):
        monkeypatch.setattr(module, "CLAIM_TIME", 20)
    monkeypatch.setattr(claim_sizes, "LONGEST_CLAIM_TIME", 20)


def register(service, work):
    """Each queue gets three items, and a worker whose code is its own."""
    for name in NAMES:
        own = eval(f"lambda n: work({name!r}, n)", {"work": work})
        service.worker(name)(own).queue.create_items(range(3))


def test_many_short_queues_are_drained_in_order_with_few_commits(service, monkeypatch):
    monkeypatch.setattr(slot_work, "LONGEST_CLAIM_TIME", 20)
    seen, commits, commit = {name: [] for name in NAMES}, [], service.backend.record_and_claim
    register(service, lambda name, n: seen[name].append(n))
    monkeypatch.setattr(
        service.backend, "record_and_claim", lambda *both: commits.append(1) or commit(*both)
    )
    assert service.run_queues().processed == 3 * len(NAMES)
    assert seen == {name: [0, 1, 2] for name in NAMES}
    assert len(commits) < len(NAMES) / 2
    counts = service.backend.counts(since=1)
    assert [counts[name].recent.processed for name in NAMES] == [3] * len(NAMES)


def test_a_slow_item_gives_back_the_queues_behind_it_and_lets_those_before_it_end(service):
    def work(name, n):
        if (name, n) == ("q20", 1):
            wait_until(lambda: service.queue("q21").stats().waiting == 3)
            wait_until(lambda: not service.queue("q19").number_of_items())

    for name in NAMES:
        service.worker(name, max_attempts=1)(
            lambda n, item: work(item.queue, n)
        ).queue.create_items(range(3))
    report = service.run_queues()
    assert (report.processed, report.failed) == (3 * len(NAMES), 0)


def test_a_paused_or_suspended_queue_stops_no_other_on_its_slot(service):
    seen = []

    def work(name, n):
        seen.append(name)
        if name == "q20":
            raise SuspendQueue(3600)

    register(service, work)
    service.queue("q30").pause()
    assert service.run_queues().processed == 3 * (len(NAMES) - 2)
    assert (seen.count("q20"), seen.count("q30")) == (1, 0)
    assert [service.queue(name).stats().waiting for name in ("q20", "q30")] == [3, 3]


@pytest.mark.only("sqlite")
def test_an_item_that_holds_the_gil_is_not_excused_by_the_queues_on_its_slot(service):
    def work(n, item):
        for _ in range(8 if (item.queue, n) == ("q20", 1) else 0):
            ctypes.PyDLL(None).usleep(400_000)

    for name in NAMES:
        service.worker(name, timeout=1, max_attempts=1)(work).queue.create_items(range(3))
    assert service.run_queues().failed == 1


@pytest.mark.parametrize("fault", ["os.kill(os.getpid(), signal.SIGKILL)", "wait_for('ever')"])
def test_an_item_that_kills_or_hangs_costs_the_other_queues_on_its_slot_nothing(
    site, service, fault
):
    site.write(f"""
        def work(n, item):
            if (item.queue, n) == ("q20", 1):
                {fault}

        for name in {NAMES}:
            service.worker(name, max_attempts=1, timeout=1)(lambda n, item: work(n, item))
    """)
    for name in NAMES:
        service.queue(name).create_items(range(3))
    site.run("queue-cron", timeout=30)
    counts = service.backend.counts()
    assert {name: c.failed for name, c in counts.items() if c.failed or c.queued} == {"q20": 1}
