import os
import threading
from collections.abc import Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated

import pytest
from sqlalchemy import text

from queue_service import Fail, Item, Requeue, SuspendQueue, UsageError
from queue_service.backends.records import ClaimRequest
from queue_service.runner import dispatcher
from tests.support.waiting import wait_until


@dataclass
class Mail:
    to: str


def write(connection, numbers):
    connection.execute(text("INSERT INTO ledger VALUES (:n)"), [{"n": n} for n in numbers])


def attempts(queue):
    return {item.data: (item.state, item.attempts) for item in queue.find_items(limit=1000)}


def test_a_worker_gets_typed_payloads_in_order_and_a_short_last_chunk(service):
    chunks = []

    @service.worker("q", chunk_size=3)
    def send(mails: list[Mail], items):
        assert [item.data for item in items] == mails
        chunks.append([mail.to for mail in mails])

    send.queue.create_items(map(Mail, "abcdef"))
    send.queue.create_item(Mail("first"), priority=1)
    assert service.run_queues().processed == 7
    assert chunks == [["first", "a", "b"], ["c", "d", "e"], ["f"]]
    assert send.queue.number_of_items() == 0


def test_async_chunks_run_side_by_side_and_items_limit_counts_items(service):
    seen = []

    @service.worker("q", chunk_size=4)
    async def send(numbers):
        seen.append(numbers)

    send.queue.create_items(range(20))
    assert service.run_queues(items_limit=10).processed == 10
    assert sorted(seen) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


@pytest.mark.parametrize("error", [ValueError("bad"), Fail("bad")])
def test_a_transactional_chunk_is_halved_until_one_item_fails_alone(service, ledger, error):
    sizes = []

    @service.worker("q", chunk_size=16, max_attempts=1, keep=60)
    def credit(numbers: list[int], connection):
        sizes.append(len(numbers))
        write(connection, numbers)
        if 5 in numbers:
            raise error

    credit.queue.create_items(range(32))
    report = service.run_queues()
    assert (report.processed, report.retried, report.failed) == (31, 0, 1)
    assert ledger() == [n for n in range(32) if n != 5]
    assert sizes[:3] == [16, 8, 4]
    assert len(sizes) <= 11
    assert attempts(credit.queue) == {n: ("failed" if n == 5 else "done", 1) for n in range(32)}


@pytest.mark.parametrize("error", [ValueError("down"), Fail("down")])
def test_a_plain_chunk_that_raises_costs_each_item_an_attempt(service, advance, error):
    sizes = []

    @service.worker("q", chunk_size=8, max_attempts=3)
    def send(numbers):
        sizes.append(len(numbers))
        raise error

    send.queue.create_items(range(8))
    assert service.run_queues().retried == 8
    assert attempts(send.queue) == dict.fromkeys(range(8), ("delayed", 1))
    for _ in range(2):
        advance(100)
        report = service.run_queues()
    assert sizes == [8, 4, 4, 2, 2, 2, 2]
    assert report.failed == 8
    assert all("down" in item.error for item in send.queue.failed_items())


@pytest.mark.parametrize("writes", [True, False])
def test_a_rejected_item_gets_its_own_outcome_and_the_rest_are_done(service, ledger, writes):
    errors = {1: ValueError("later"), 2: Fail("never"), 3: Requeue(60)}

    @service.worker("q", chunk_size=10, keep=60)
    def credit(numbers, items, connection):
        for item in items:
            if item.data in errors:
                item.reject(errors[item.data])
            elif writes:
                write(connection, [item.data])

    credit.queue.create_items(range(5))
    report = service.run_queues()
    assert (report.processed, report.retried, report.failed) == (2, 1, 1)
    assert ledger() == [0, 4] * writes
    assert attempts(credit.queue) == {
        0: ("done", 1),
        4: ("done", 1),
        1: ("delayed", 1),
        2: ("failed", 1),
        3: ("delayed", 0),
    }


@pytest.mark.parametrize("readable", [[], [1, 2]])
def test_a_payload_that_cannot_be_decoded_fails_alone(service, readable):
    chunks = []

    @service.worker("q", chunk_size=10)
    def add(numbers: list[int]):
        chunks.append(numbers)

    service.queue("q", object).create_items([*readable[:1], "x", "y", *readable[1:]])
    assert service.run_queues().failed == 2
    assert chunks == [readable] * bool(readable)
    assert all("cannot be read as int" in item.error for item in add.queue.failed_items())


@pytest.mark.parametrize("signal", [Requeue(60), SuspendQueue(60)])
def test_requeue_and_suspend_apply_to_the_whole_chunk_and_keep_its_size(service, advance, signal):
    chunks = []

    @service.worker("q", chunk_size=4)
    def send(numbers):
        chunks.append(numbers)
        if len(chunks) == 1:
            raise signal

    send.queue.create_items(range(4))
    assert service.run_queues().processed == 0
    assert {count for _, count in attempts(send.queue).values()} == {0}
    advance(61)
    assert service.run_queues().processed == 4
    assert chunks == [[0, 1, 2, 3]] * 2


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(("signal", "most"), [(SuspendQueue(), 1), (Requeue(), 30)])
def test_rejecting_with_a_signal_rests_the_queue_as_raising_it_does(service, signal, most):
    calls = []

    @service.worker("q", chunk_size=4)
    def send(numbers, items):
        calls.append(numbers)
        items[0].reject(signal)

    send.queue.create_items(range(3))
    assert service.run_queues(time_limit=1).processed == 2
    assert len(calls) <= most


def test_a_rate_limit_counts_calls(service):
    chunks = []
    worker = service.worker("q", chunk_size=5, rate_limit="2/h")(lambda ns: chunks.append(ns))
    worker.queue.create_items(range(20))
    assert service.run_queues(threads=4).processed == 10
    assert list(map(len, chunks)) == [5, 5]


def test_concurrency_counts_calls(service):
    both, leased = threading.Barrier(2, timeout=30), []

    @service.worker("q", chunk_size=5, concurrency=2)
    def send(numbers):
        both.wait()
        leased.append(send.queue.stats().leased)
        both.wait()

    send.queue.create_items(range(20))
    assert service.run_queues(threads=4).processed == 20
    assert leased == [10] * 4


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.parametrize("then", ["is slow", "suspends"])
def test_a_chunk_that_was_claimed_ahead_is_given_back(service, monkeypatch, then):
    monkeypatch.setattr(dispatcher, "_QUICK_CHUNK", 60)
    seen = []

    @service.worker("q", chunk_size=2)
    def send(numbers):
        seen.extend(numbers)
        if numbers == [2, 3]:
            wait_until(lambda: claims == [2, 2, 2])
            if then == "suspends":
                raise SuspendQueue(3600)
            wait_until(lambda: send.queue.stats().waiting == 2)

    claims, claim = [], service.backend.record_and_claim

    def counting(changes, requests):
        recorded, results = claim(changes, requests)
        claims.extend(len(result.items) for result in results)
        return recorded, results

    monkeypatch.setattr(service.backend, "record_and_claim", counting)
    send.queue.create_items(range(6))
    service.run_queues()
    assert seen == list(range(6 if then == "is slow" else 4))
    assert send.queue.stats().leased == 0


def test_only_a_daemon_lets_a_short_chunk_fill(service, queue, advance):
    def claim():
        request = ClaimRequest("q", 3, lambda _: 3600, is_chunk=True, max_wait=60)
        return len(service.backend.claim(request).items)

    queue.create_items([1, 2])
    assert claim() == 0
    queue.create_items([3, 4])
    assert (claim(), claim()) == (3, 0)
    advance(61)
    assert claim() == 1
    queue.create_item(0, deadline=10)
    assert claim() == 0
    advance(9)
    assert claim() == 1
    service.worker("q", chunk_size=3, max_wait=3600)(lambda numbers: None).queue.create_item(5)
    assert service.run_queues().processed == 1


@pytest.mark.only("sqlite")
def test_a_daemon_runs_a_chunk_as_soon_as_it_is_full(site, queue):
    site.write("""
        service.worker("q", chunk_size=3, max_wait=3600)(lambda numbers: note(*numbers))
        service.worker("other")(lambda _: note("other"))
    """)
    queue.create_items([1, 2])
    site.start("queue-service", "run", "--no-cron")
    site.run("queue-service", "enqueue", "other", "0")
    assert site.wait_for_notes() == ["other"]
    queue.create_item(3)
    assert site.wait_for_notes(2) == ["other", "1 2 3"]


@pytest.mark.parametrize("change", ["cancel", "delete"])
def test_losing_one_item_rolls_the_chunk_back_and_runs_the_others_again(service, ledger, change):
    @service.worker("q", chunk_size=5)
    def credit(numbers, items, connection):
        if 2 in numbers:
            item = items[2]
            cancel = lambda: credit.queue.cancel_item(item.item_id)  # noqa: E731
            delete = lambda: service.backend.delete("q", [item.item_id])  # noqa: E731
            threading.Thread(target=cancel if change == "cancel" else delete).start()
            wait_until(lambda: item.cancelled)
            assert not items[1].cancelled
        write(connection, numbers)

    credit.queue.create_items(range(5))
    assert service.run_queues().processed == 4
    assert ledger() == [0, 1, 3, 4]


def test_a_slow_chunk_keeps_the_leases_of_all_its_items(service, advance):
    @service.worker("q", chunk_size=3, lease_time=2)
    def send(numbers, items):
        ids = [item.item_id for item in items]
        items[1].report(0.5, "half")
        wait_until(lambda: all(send.queue.get_item(n).moment > items[0].expire for n in ids))
        wait_until(lambda: send.queue.get_item(ids[1]).message == "half")

    send.queue.create_items(range(3))
    assert service.run_queues().processed == 3


@pytest.mark.parametrize("arguments", ["numbers", "numbers, connection"])
def test_a_chunk_that_kills_its_process_is_halved(site, queue, arguments):
    site.write(f"""
        @service.worker("q", chunk_size=4, max_attempts=1)
        def work({arguments}):
            note(*numbers)
            if 2 in numbers:
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    queue.create_items(range(4))
    assert site.run("queue-cron").returncode == 1
    assert site.notes() == ["0 1 2 3", "0 1", "2 3", "2", "3"]
    assert [(item.data, item.attempts) for item in queue.failed_items()] == [(2, 1)]


def test_a_chunk_whose_lease_lapses_comes_back_in_halves(service, queue, advance):
    chunks = []
    service.worker("q", chunk_size=8, max_attempts=1)(lambda numbers: chunks.append(numbers))
    queue.create_items(range(8))
    service.backend.claim(ClaimRequest("q", 8, lambda _: 5, is_chunk=True))
    advance(6)
    assert service.run_queues().processed == 8
    assert chunks == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.only("sqlite")
def test_a_timeout_counts_as_the_chunk_raising(service):
    @service.worker("q", chunk_size=3, timeout=0.1)
    async def send(numbers):
        import asyncio

        await asyncio.Event().wait()

    send.queue.create_items(range(3))
    assert service.run_queues().retried == 3
    assert all("Timed out" in item.error for item in send.queue.find_items())


@pytest.mark.only("sqlite")
def test_around_item_is_held_for_each_item_of_a_chunk(service):
    seen = []

    @service.around_item
    @contextmanager
    def note(item):
        seen.append(item.data)
        yield

    service.worker("q", chunk_size=3)(lambda _: seen.append("call")).queue.create_items([1, 2])
    service.run_queues()
    assert seen == [1, 2, "call"]


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    "kind", [list[int], Sequence[int], list[int] | None, Annotated[list[int], "ids"]]
)
def test_the_queues_type_is_that_of_the_elements(service, kind):
    def work(numbers: kind): ...

    assert service.worker("q", chunk_size=2)(work).queue.codec.kind is int


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("kind", [int, Mail, tuple[int, ...], set[int], dict, list[Item[int]], str])
def test_a_first_parameter_that_cannot_take_a_list_is_refused(service, kind):
    def work(data: kind): ...

    with pytest.raises(UsageError, match="gets a list of payloads"):
        service.worker("q", chunk_size=2)(work)


@pytest.mark.only("sqlite")
def test_mistakes_about_chunks_are_refused_with_their_remedy(service):
    with pytest.raises(UsageError, match="Give chunk_size too"):
        service.worker("q", max_wait=1)
    for size in (0, 10_001, 1.5, True):
        with pytest.raises(UsageError, match="from 1 to 10,000"):
            service.worker("q", chunk_size=size)
    with pytest.raises(UsageError, match="by name: items"):
        service.worker("q", chunk_size=2)(lambda numbers, item: None)
    with pytest.raises(UsageError, match="A task cannot take chunks"):
        service.task(chunk_size=2)(os.getpid)
    service.queue("q").create_item(1)
    with pytest.raises(UsageError, match="Raise the error instead"):
        service.queue("q").claim_item().reject(ValueError())
