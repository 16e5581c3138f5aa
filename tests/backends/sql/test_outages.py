"""Servers that restart, connections that break, locks that are held, and disks that fill."""

import subprocess
import sys
import threading
import time
from textwrap import dedent

import pytest
from sqlalchemy import text

from queue_service import CommitUnknown, DatabaseUnavailable, QueueService
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

on_servers = pytest.mark.only("postgresql", "mysql")

BLOCKS = """
@service.worker("q")
def work(n):
    note(n)
    wait_for("go")
"""


@pytest.fixture
def proxy(url):
    with Proxy(url) as proxy:
        yield proxy


@on_servers
def test_a_daemon_and_a_producer_outlive_a_server_crash(site, queue, server):
    site.write(BLOCKS)
    queue.create_item(1)
    daemon = site.start("queue-service", "run")
    site.wait_for_notes()
    server.crash()
    site.raise_flag("go")
    with pytest.raises(DatabaseUnavailable, match="Cannot reach"):
        queue.create_item("refused")
    server.start()
    queue.create_item(2)
    wait_until(lambda: not queue.number_of_items())
    assert site.notes() == ["1", "2"]
    assert daemon.poll() is None


@on_servers
def test_a_daemon_replaces_links_that_went_silent(site, queue, proxy):
    site.url = proxy.url
    site.write('service.worker("q")(note)')
    site.start("queue-service", "run", "--no-cron")
    queue.create_item(1)
    wait_until(lambda: not queue.number_of_items())
    proxy.silence()
    queue.create_item(2)
    assert site.wait_for_notes(2) == ["1", "2"]


@on_servers
@pytest.mark.parametrize("when", ["at the start", "with an engine", "midway", "in a transaction"])
def test_a_cron_run_exits_3_when_the_link_goes_silent(site, queue, proxy, when):
    site.url = proxy.url
    site.write(f"""
        if {when == "with an engine"}:
            import sqlalchemy
            service = QueueService(sqlalchemy.create_engine({proxy.url!r}))

        @service.worker("q")
        def work(n, connection):
            query = lambda: {when == "in a transaction"} and connection.execute(text("SELECT 1"))
            query()
            note(n)
            wait_for("go")
            query()
    """)
    queue.create_item(1)
    proxy.silent = when in ("at the start", "with an engine")
    process = site.start("queue-cron")
    if not proxy.silent:
        site.wait_for_notes()
        proxy.silent = True
        proxy.silence()
        site.raise_flag("go")
    done = site.finish(process, timeout=25)  # its budget, plus 10 s
    assert (done.returncode, "Traceback" in done.stderr) == (3, False)
    assert queue.number_of_items() == 1


@on_servers
@pytest.mark.parametrize(
    ("last_words", "options"), [(b"INSERT INTO qs_items", {}), (b"COMMIT\0", {"delay": 1})]
)
def test_an_insert_whose_commit_may_have_happened_is_not_repeated(
    queue, proxy, backend, last_words, options
):
    with QueueService(proxy.url) as service:
        service.queue("q").create_queue()
        proxy.cut_after = last_words if backend == "postgresql" else last_words.rstrip(b"\0")
        with pytest.raises(CommitUnknown, match="may have happened"):
            service.queue("q").create_item(1, **options)
    assert wait_until(queue.number_of_items) == 1


@on_servers
def test_a_connection_that_was_dropped_while_idle_is_replaced(queue, proxy):
    with QueueService(proxy.url) as service:
        for n in range(3):
            service.queue("q").create_item(n)
            proxy.cut()
    assert queue.number_of_items() == 3


@on_servers
def test_deadlocks_are_retried(service, engine, ledger):
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE pair (id INT PRIMARY KEY, n INT)"))
        connection.execute(text("INSERT INTO pair VALUES (0, 0), (1, 0)"))
    both, tries = threading.Barrier(2, timeout=30), []

    def cross(first):
        def work(tx):
            tries.append(first)
            tx.send(f"UPDATE pair SET n = n + 1 WHERE id = {first}")
            if tries.count(first) == 1:
                both.wait()
            tx.send(f"UPDATE pair SET n = n + 1 WHERE id = {1 - first}")

        service.database.write(work)

    threads = [threading.Thread(target=cross, args=[first]) for first in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    with engine.connect() as connection:
        assert connection.scalars(text("SELECT n FROM pair")).all() == [2, 2]
    assert len(tries) > 2


def test_an_enqueue_waits_out_a_lock_for_longer_than_one_lock_timeout(queue, engine):
    queue.create_queue()
    results = []
    with engine.begin() as connection:
        queue.create_item(1, key="k", connection=connection)
        waiter = threading.Thread(target=lambda: results.append(queue.create_item(2, key="k")))
        waiter.start()
        waiter.join(4.5)
    waiter.join()
    assert results == [None]


@on_servers
def test_a_drain_goes_on_beside_a_transaction_that_stays_open(service, queue, engine):
    seen = []
    service.worker("q")(seen.append)
    queue.create_queue()
    with engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection:
        connection.execute(text("SELECT count(*) FROM qs_items"))
        queue.create_item("late", connection=connection)
        queue.create_items(range(20_000))
        assert service.run_queues(time_limit=100).processed == 20_000
        connection.commit()
    service.run_queues()
    assert seen == [*range(20_000), "late"]


@pytest.mark.only("sqlite")
def test_a_full_disk_is_a_clear_error_and_loses_nothing(url):
    """The process's limit on file size stands in for the end of the disk."""
    script = f"""
        import resource, signal
        from queue_service import *

        def limit(size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        service, seen, added = QueueService({url!r}), [], 0
        queue = service.worker("q")(lambda data: seen.append(data[0])).queue
        queue.create_queue()
        limit(400_000)
        try:
            while True:
                queue.create_item([added, "x" * 5000])
                added += 1
        except DatabaseUnavailable as error:
            print(error)
        try:
            queue.create_items(["x" * 500_000] * 30)
        except QueueServiceError as error:
            print(error)
        limit(resource.RLIM_INFINITY)
        service.run_queues()
        assert seen == list(range(added)) and added
    """
    done = subprocess.run([sys.executable, "-c", dedent(script)], capture_output=True, text=True)
    assert (done.stderr, done.stdout.count("make room")) == ("", 2)


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_the_apps_own_writers_get_in_while_we_drain(site, queue, engine, ledger, journal):
    with engine.connect() as connection:
        connection.exec_driver_sql(f"PRAGMA journal_mode = {journal}")
    site.write("""
        @service.worker("q")
        def work(n, connection):
            connection.execute(text("INSERT INTO ledger VALUES (-1)"))
            time.sleep(0.01)
    """)
    queue.create_items(range(10_000))
    site.start("queue-cron", "--processes", 2, "--time-limit", 100)
    wait_until(ledger)
    for n in range(25):  # each would fail with "database is locked" if it were starved
        with engine.begin() as connection:
            connection.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": n})
        time.sleep(0.03)
    assert ledger()[-25:] == list(range(25))
    assert queue.number_of_items() > 5000
