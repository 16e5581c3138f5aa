"""A timeout harms only its own item, and an item never runs beside itself."""

import asyncio
import threading
import time
from contextlib import suppress

import pytest
from sqlalchemy import text

from tests.support.waiting import wait_until

on_sqlite = pytest.mark.only("sqlite")

SLOW_QUERIES = {
    "sqlite": "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n",
    "postgresql": "SELECT pg_sleep(300)",
    "mysql": "SELECT BENCHMARK(10000000000, SHA2('x', 256))",
}


@on_sqlite
@pytest.mark.parametrize(
    "block",
    [
        "time.sleep(999)",
        "await asyncio.gather(spin())",
        "while True: time.sleep(0.4); await pause()",
    ],
)
def test_an_async_item_that_blocks_the_loop_fails_alone(site, queue, block):
    site.write(f"""
        import asyncio

        pause = lambda: asyncio.sleep(0.001)

        async def spin():
            while True:
                pass

        @service.worker("q", timeout=1, max_attempts=1)
        async def work(n):
            for step in range(10):
                await pause()
                if (n, step) == (25, 2):
                    {block}
            note(n)
    """)
    queue.create_items(range(50))
    site.run("queue-cron", "--time-limit", 60)
    assert [(f.data, "Timed out" in f.error) for f in queue.failed_items()] == [(25, True)]
    assert set(map(int, site.notes())) == set(range(50)) - {25}


@on_sqlite
def test_time_for_which_another_item_blocks_the_loop_is_not_counted(service):
    runs = []

    @service.worker("blocker")
    async def blocker(n):
        while len(runs) < 10:
            await asyncio.sleep(0.001)
        time.sleep(1.2)

    @service.worker("q", timeout=0.8, max_attempts=1)
    async def work(n):
        runs.append(n)
        for _ in range(20):
            await asyncio.sleep(0.01)

    blocker.queue.create_item(0)
    work.queue.create_items(range(10))
    assert service.run_queues().processed == 11
    assert sorted(runs) == list(range(10))


@on_sqlite
def test_c_code_that_holds_the_gil_past_its_timeout_fails_alone(site, queue):
    site.write("""
        import re

        @service.worker("q", timeout=1, max_attempts=1)
        def work(n):
            time.sleep(0.1 if n == 2 else 0.3)
            if n == 2:
                re.match("(a+)+$", "a" * 99 + "b")
    """)
    queue.create_items(range(4))
    site.run("queue-cron", "--threads", 4, "--time-limit", 60)
    assert ([failed.data for failed in queue.failed_items()], queue.number_of_items()) == ([2], 0)


@on_sqlite
def test_async_items_that_hang_in_threads_fail_alone_and_let_the_command_end(site, queue):
    site.write("""
        import asyncio

        @service.worker("q", timeout=1, max_attempts=1)
        async def work(n):
            await asyncio.to_thread(wait_for, "never" if n < 8 else ".")
            await asyncio.to_thread(note, n)
    """)
    queue.create_items(range(12))
    site.run("queue-cron", "--time-limit", 60)
    assert sorted(failed.data for failed in queue.failed_items()) == list(range(8))
    assert set(map(int, site.notes())) == set(range(8, 12))


@on_sqlite
def test_the_program_of_an_async_item_ends_with_its_timeout(site, queue):
    site.write("""
        import asyncio

        @service.worker("q", timeout=0.5, max_attempts=1)
        async def work(n):
            program = await asyncio.create_subprocess_exec("/bin/sleep", "999")
            await program.wait()
    """)
    queue.create_item(1)
    assert site.run("queue-cron").returncode == 1  # A survivor would hold its pipes open.


def test_an_item_that_returns_when_its_query_is_stopped_loses_its_attempt(site, queue, backend):
    site.write(f"""
        @service.worker("q", timeout=0.3, max_attempts=1)
        def work(n, connection):
            note(n)
            try:
                connection.execute(text({SLOW_QUERIES[backend]!r}))
            finally:
                time.sleep(n / 100)
    """)
    queue.create_items(range(6))
    site.run("queue-cron", "--time-limit", 80)
    assert (site.notes(), len(queue.failed_items())) == (list("012345"), 6)


@on_sqlite
@pytest.mark.parametrize(("fault", "count"), [("wait_for('never')", 10), ("raise MemoryError", 1)])
def test_processes_that_wait_for_long_items_hold_up_no_new_ones(site, service, queue, fault, count):
    site.write(f"""
        import asyncio

        @service.worker("long")
        async def long(n):
            note("long")
            await asyncio.Event().wait()

        @service.worker("q", timeout=0.1, max_attempts=1)
        def work(n):
            note("fault")
            {fault}

        service.worker("mail")(note)
    """)
    site.start("queue-service", "run", "--no-cron", "--threads", 2)
    for n in range(count):
        service.queue("long").create_item(n)
        wait_until(lambda n=n: site.notes().count("long") > n)
        queue.create_item(n)
        wait_until(lambda n=n: site.notes().count("fault") > n)
        service.queue("mail").create_item(f"mail {n}", delay=0.4)
        assert wait_until(lambda n=n: f"mail {n}" in site.notes())


@on_sqlite
def test_threads_that_all_spin_still_time_out(site, queue):
    site.write("""
        @service.worker("q", timeout=0.5, max_attempts=1)
        def work(n):
            while True:
                pass
    """)
    queue.create_items(range(16))
    site.run("queue-cron", "--threads", 16, "--time-limit", 80)
    assert len(queue.failed_items()) == 16


@on_sqlite
@pytest.mark.parametrize("last_to_end", ["successor", "recoverer"])
def test_a_run_does_not_end_before_the_items_that_it_has_put_back(site, queue, last_to_end):
    """The first process hands over and then dies. Its successor looks for items too early."""
    site.write(f"""
        import atexit

        ROLES = ["first", "successor", "recoverer", "later"]
        role = next((role for role in ROLES if not (HERE / role).exists()), "later")
        (HERE / role).touch()

        @atexit.register
        def end():
            (HERE / f"{{role}} ended").touch()
            if role == {last_to_end!r}:
                wait_for("recoverer ended")
                time.sleep(0.3)

        if role in ("successor", "recoverer"):
            wait_for("recoverer" if role == "successor" else "successor ended")

        service.worker("hangs", timeout=0.3, max_attempts=1)(lambda n: wait_for("never"))

        @service.worker("q")
        def work(n):
            if role == "first":
                wait_for("successor")
                os._exit(1)
            note(n)

        if role == "first":
            service.queue("hangs").create_item(0)
    """)
    queue.create_item(1)
    site.run("queue-cron", "--threads", 2, "--time-limit", 80)
    assert (site.notes(), queue.number_of_items()) == (["1"], 0)


def test_a_timeout_restarts_no_other_item_and_holds_up_no_new_one(site, service, queue):
    site.write("""
        service.worker("q", timeout=0.3, max_attempts=2, backoff=0)(lambda n: wait_for("never"))
        service.worker("healthy")(lambda n: (note(n), wait_for("go")))
        service.worker("later")(note)
    """)
    service.queue("healthy").create_item("healthy")
    daemon = site.start("queue-service", "run", "--no-cron", "--threads", 8)
    site.wait_for_notes()
    queue.create_item(1)
    service.queue("later").create_item("later", delay=1.5)
    site.wait_for_notes(2)
    site.raise_flag("go")
    [failed] = wait_until(queue.failed_items)
    wait_until(lambda: not service.queue("healthy").number_of_items())
    assert (site.notes(), failed.attempts) == (["healthy", "later"], 2)
    daemon.terminate()
    assert "Timed out after 0.3 s" in site.finish(daemon).stderr


@pytest.mark.parametrize("how", ["alone", "beside another", "in process"])
def test_a_timed_out_query_is_stopped_and_its_locks_are_freed(
    site, service, queue, engine, ledger, backend, how
):
    with engine.begin() as connection:
        connection.execute(text("INSERT INTO ledger VALUES (0)"))
    site.write(f"""
        @service.worker("q", timeout=1, max_attempts=1)
        def slow(n, connection):
            connection.execute(text("UPDATE ledger SET n = n + 100"))
            note("locked")
            connection.execute(text({SLOW_QUERIES[backend]!r}))

        @service.worker("next", timeout=15, max_attempts=1)
        def needs_the_lock(n, connection):
            wait_for("notes")
            connection.execute(text("UPDATE ledger SET n = n + 1"))

        if __name__ == "__main__":
            service.run_queues(threads=2)
    """)
    queue.create_item(1)
    service.queue("next").create_item(2)
    if how == "in process":
        site.run("python", site.app, app=False, timeout=30)
    elif how == "alone":
        for name in ("q", "next"):
            site.run("queue-cron", name)
    else:
        site.run("queue-cron", "--threads", 2)
    assert (ledger(), queue.failed_items()[0].error) == ([1], "Timed out after 1 s.")


@on_sqlite
def test_an_async_worker_that_swallows_its_timeout_has_timed_out(service):
    @service.worker("q", timeout=0.1, max_attempts=1)
    async def work(n):
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    work.queue.create_item(1)
    assert service.run_queues().processed == 0
    assert "Timed out" in work.queue.failed_items()[0].error


@pytest.mark.parametrize("concurrency", [None, 1])
@pytest.mark.parametrize("runs", [1, 2])
def test_an_item_that_timed_out_in_process_does_not_run_beside_itself(service, concurrency, runs):
    running, overlaps, starts = [], [], []

    @service.worker("q", timeout=0.1, max_attempts=2, backoff=0, concurrency=concurrency)
    def work(n):
        overlaps.extend(other for other in running if other == n or concurrency)
        starts.append(n)
        running.append(n)
        time.sleep(0.6)
        running.remove(n)

    def drain():
        while work.queue.number_of_items():
            service.run_queues(threads=4)

    work.queue.create_items([1, 2])
    threads = [threading.Thread(target=drain) for _ in range(runs)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (overlaps, sorted(starts)) == ([], [1, 1, 2, 2])


def test_a_slow_import_costs_no_lease_while_c_code_holds_the_gil(site, queue):
    site.write("""
        import ctypes

        note("imported")
        if (HERE / "started").exists():
            wait_for("never")

        @service.worker("q", lease_time=2)
        def work(n):
            (HERE / "started").touch()
            ctypes.PyDLL(None).sleep(4)
    """)
    queue.create_item(1)
    process = site.start("queue-cron")
    wait_until((site.folder / "started").exists)
    assert wait_until(lambda: queue.claim_item() or process.poll() is not None) is True
    assert (site.notes(), queue.number_of_items()) == (["imported"], 0)


@pytest.mark.only("sqlite")
def test_a_call_that_times_out_while_another_run_claims_still_counts(service, monkeypatch):
    started, may_end, claim = [], threading.Event(), service.backend.record_and_claim

    @service.worker("q", timeout=0.5, max_attempts=1, concurrency=1)
    def work(n):
        started.append(n)
        may_end.wait(30)

    def after_the_timeout(changes, requests):
        if requests and started:
            wait_until(lambda: work.queue.stats().failed)
        return claim(changes, requests)

    work.queue.create_items([1, 2])
    monkeypatch.setattr(service.backend, "record_and_claim", after_the_timeout)
    first = threading.Thread(target=service.run_queues, kwargs={"items_limit": 1})
    first.start()
    wait_until(lambda: started)
    service.run_queues(time_limit=1)
    assert started == [1]
    may_end.set()
    first.join()
