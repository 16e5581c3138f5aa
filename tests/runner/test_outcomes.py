"""Each thing that a worker can do, and what becomes of its item."""

import asyncio
import logging
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import text

from queue_service import Fail, Requeue, SuspendQueue
from queue_service.queues.workers import WorkerOptions
from tests.support.waiting import wait_until


def counts(report):
    return report.processed, report.retried, report.failed


def test_items_run_once_each_in_order_on_the_calling_thread(service):
    seen = []
    worker = service.worker("q")(lambda n: seen.append((n, threading.current_thread())))
    worker.queue.create_items(range(3000))
    assert counts(service.run_queues()) == (3000, 0, 0)
    assert seen == [(n, threading.current_thread()) for n in range(3000)]
    assert worker.queue.number_of_items() == 0


def test_a_worker_that_requeues_once_is_called_twice_in_one_run(service):
    seen = []

    @service.worker("q", max_attempts=1)
    def work(data, item):
        seen.append((data, item.attempts))
        if len(seen) == 1:
            raise Requeue

    work.queue.create_items(["a", "b"])
    assert counts(service.run_queues()) == (2, 0, 0)
    assert seen == [("a", 1), ("b", 1), ("a", 1)]


def test_an_item_that_always_requeues_holds_up_no_other_whatever_its_priority(service):
    done = []

    @service.worker("q")
    def work(data):
        if data == "stubborn":
            raise Requeue
        done.append(data)

    work.queue.create_item("stubborn", priority=9)
    work.queue.create_items(["a", "b"])
    work.queue.create_item("c", priority=-9)
    service.run_queues(items_limit=4)
    assert done == ["a", "b", "c"]


def test_a_requeue_can_wait(service, advance):
    @service.worker("q")
    def work(data):
        raise Requeue(delay=100)

    work.queue.create_item(1)
    assert counts(service.run_queues()) == (0, 0, 0)
    assert work.queue.claim_item() is None
    advance(101)
    assert work.queue.claim_item().attempts == 1


def test_a_worker_that_fails_once_succeeds_after_its_backoff(service, advance):
    @service.worker("q", backoff=100)
    def work(data, item):
        assert item.attempts == 2

    work.queue.create_item(1)
    assert counts(service.run_queues()) == (0, 1, 0)
    advance(50)
    assert counts(service.run_queues()) == (0, 0, 0)
    advance(51)
    assert counts(service.run_queues()) == (1, 0, 0)


def test_of_three_items_the_second_suspends_the_queue(service):
    seen = []

    @service.worker("q", max_attempts=1)
    def work(n):
        seen.append(n)
        if n == 2:
            raise SuspendQueue

    other = service.worker("other")(lambda n: None)
    work.queue.create_items([1, 2, 3])
    other.queue.create_items(range(5))
    assert counts(service.run_queues()) == (6, 0, 0)
    assert seen == [1, 2]
    assert [(item.data, item.attempts) for item in work.queue.claim_items(9)] == [(2, 1), (3, 1)]


def test_a_briefly_suspended_queue_is_revisited_after_the_others(service):
    seen = []

    @service.worker("a")
    def work(data):
        seen.append(data)
        if seen.count(data) == 1:
            raise SuspendQueue(delay=0.7)

    work.queue.create_item("a")
    service.worker("b")(lambda data: seen.append(data)).queue.create_item("b")
    assert counts(service.run_queues()) == (2, 0, 0)
    assert seen == ["a", "b", "a"]


@pytest.mark.parametrize(("budget", "delay"), [(100, 30), (5, 10)])
def test_a_longer_suspension_ends_the_run_and_holds_for_all(service, advance, budget, delay):
    @service.worker("q", budget=budget)
    def work(data):
        raise SuspendQueue(delay)

    work.queue.create_item(1)
    assert service.run_queues().started == 1
    assert service.run_queues().started == 0
    advance(delay)
    assert work.queue.claim_item().attempts == 1


def test_a_suspension_does_not_shorten_a_pause(service, advance):
    @service.worker("q")
    def work(data):
        work.queue.pause()
        raise SuspendQueue(60)

    work.queue.create_item(1)
    service.run_queues()
    advance(1000)
    assert work.queue.stats().paused


def test_fail_keeps_the_item_at_once(service):
    @service.worker("q")
    def work(data):
        raise Fail("no such user")

    item_id = work.queue.create_item({"user": 1})
    report = service.run_queues()
    [failed] = work.queue.failed_items()
    assert (failed.item_id, failed.data, failed.attempts) == (item_id, {"user": 1}, 1)
    assert not report.ok
    assert report.problems[0].endswith("no such user")


class Unprintable(Exception):
    def __str__(self):
        raise TypeError


@pytest.mark.parametrize(
    "error",
    [
        SystemExit(0),
        asyncio.CancelledError(),
        StopIteration(),
        IndexError(),
        Unprintable(),
        ValueError("\0 \ud800 😀" * 50_000),
    ],
    ids=lambda error: type(error).__name__,
)
def test_anything_else_is_retried_and_then_kept_with_each_error(service, error):
    @service.worker("q", max_attempts=3, backoff=0)
    def work(data):
        if data == "bad":
            raise error

    work.queue.create_items(["good", "bad", "good"])
    assert counts(service.run_queues()) == (2, 2, 1)
    [failed] = work.queue.failed_items()
    assert [attempt.attempt for attempt in failed.errors] == [1, 2, 3]
    assert type(error).__name__ in failed.error
    assert len(failed.error.encode()) <= 8192


@pytest.mark.only("sqlite")
def test_an_item_keeps_its_first_error_and_the_latest(service):
    work = service.worker("q", max_attempts=120, backoff=0)(lambda data: sys.exit())
    work.queue.create_item(1)
    service.run_queues()
    assert [e.attempt for e in work.queue.failed_items()[0].errors] == [1, *range(22, 121)]


def test_a_payload_that_the_worker_cannot_take_fails_alone(service, engine):
    @dataclass
    class Order:
        number: int

    service.queue("q").create_items([{"number": 1}, {"number": "two"}, "junk", {"number": 4}])
    with engine.begin() as connection:
        change = text("UPDATE qs_items SET data = :junk WHERE id = 3")
        connection.execute(change, {"junk": b"\xff{"})
    seen = []

    @service.worker("q")
    def work(order: Order):
        seen.append(order)

    assert counts(service.run_queues()) == (2, 0, 2)
    assert seen == [Order(1), Order(4)]


def test_a_queue_with_no_worker_is_left_alone(service):
    service.worker("known")(lambda data: None)
    service.queue("new").create_item(1)
    assert counts(service.run_queues()) == counts(service.run_cron()) == (0, 0, 0)
    assert service.queue("new").claim_item().attempts == 1


def test_in_process_a_timeout_ends_the_lease(service):
    @service.worker("q", timeout=0.2, max_attempts=1)
    def work(data):
        wait_until(work.queue.failed_items)

    work.queue.create_item(1)
    assert counts(service.run_queues()) == (0, 0, 1)
    assert work.queue.failed_items()[0].error == "Timed out after 0.2 s."


@pytest.mark.only("sqlite")
def test_ctrl_c_in_process_puts_the_items_back(service):
    @service.worker("q")
    def work(n):
        if n == 50:
            raise KeyboardInterrupt

    work.queue.create_items(range(100))
    with pytest.raises(KeyboardInterrupt):
        service.run_queues()
    assert [(i.data, i.attempts) for i in work.queue.claim_items(99)] == [
        (n, 1) for n in range(50, 100)
    ]


@pytest.mark.only("sqlite")
def test_a_broken_backoff_function_does_not_wedge_the_queue(service):
    work = service.worker("q", backoff=lambda attempt: "soon")(lambda data: 1 / 0)
    work.queue.create_item(1)
    assert counts(service.run_queues()) == (0, 1, 0)
    assert work.queue.stats().delayed == 1


@given(st.integers(1, 10**9), st.floats(0, 3600))
def test_the_backoff_doubles_up_to_an_hour(attempt, first):
    ideal = min(first * 2 ** min(attempt - 1, 64), 3600)
    assert 0.84 * ideal <= WorkerOptions(backoff=first).delay_after(attempt) <= ideal


@pytest.mark.only("sqlite")
def test_failures_are_logged_with_their_queue_item_and_attempt(service, caplog):
    work = service.worker("q", max_attempts=2, backoff=0)(lambda data: 1 / 0)
    item_id = work.queue.create_item(1)
    service.run_queues()
    assert [(r.levelno, r.queue, r.item_id, r.attempt) for r in caplog.records] == [
        (logging.WARNING, "q", item_id, 1),
        (logging.ERROR, "q", item_id, 2),
    ]


@pytest.mark.only("sqlite")
def test_an_around_hook_sees_each_item_and_cannot_hide_its_error(service):
    seen = []

    @service.around_item
    @contextmanager
    def swallow(item):
        seen.append(item.data)
        with suppress(ZeroDivisionError):
            yield

    service.worker("q", max_attempts=1)(lambda n: 1 / n).queue.create_items([1, 0])
    assert counts(service.run_queues()) == (1, 0, 1)
    assert seen == [1, 0]
