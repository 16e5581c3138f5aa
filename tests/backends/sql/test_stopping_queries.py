"""A worker's query does not go on in the server after we have given up on it."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from queue_service import QueueService
from tests.support.pgbouncer import pgbouncer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.only("postgresql", "mysql")

#: Queries that take minutes, and that do not look at their socket meanwhile.
SLOW = {"postgresql": "SELECT pg_sleep(300)", "mysql": "SELECT BENCHMARK(1e10, SHA2(1, 256))"}
RUNNING = {
    "postgresql": "SELECT query FROM pg_stat_activity WHERE state = 'active'",
    "mysql": "SELECT info FROM information_schema.processlist",
}


@pytest.fixture
def is_running(server, backend):
    return lambda: (SLOW[backend],) in server.execute(RUNNING[backend])


@pytest.fixture
def is_unlocked(engine, ledger):
    with engine.begin() as connection:
        connection.execute(text("INSERT INTO ledger VALUES (0)"))

    def is_unlocked():
        with engine.connect() as connection:
            try:
                return bool(
                    connection.execute(text("SELECT n FROM ledger FOR UPDATE NOWAIT")).all()
                )
            except DBAPIError:
                return False

    return is_unlocked


def stop_one_of_two(url, backend, how, busy, is_running, is_unlocked):
    locked, go_on, started = threading.Event(), threading.Event(), []

    def hold_lock():
        with service.database.worker_transaction(600, label=7) as transaction:
            started.append(transaction)
            transaction.connection.execute(text("UPDATE ledger SET n = 1"))
            locked.set()
            if busy:
                transaction.connection.execute(text(SLOW[backend]))
            go_on.wait(30)
            transaction.commit(lambda tx: None)

    with QueueService(url) as service, QueueService(url) as other, ThreadPoolExecutor() as threads:
        service.migrate()
        holder = threads.submit(hold_lock)
        assert locked.wait(30)
        wait_until(lambda: is_running() == busy)
        with service.database.worker_transaction(600, label=0x17) as neighbour:
            neighbour.connection.execute(text("SELECT 1"))
            other.database.terminate(8)
            assert not is_unlocked()
            started[0].abort() if how == "abort" else other.database.terminate(7)
            wait_until(lambda: is_unlocked() and not is_running(), timeout=10)
            neighbour.connection.execute(text("INSERT INTO ledger VALUES (2)"))
            neighbour.commit(lambda tx: None)
        go_on.set()
        assert holder.exception(30)


@pytest.mark.parametrize("busy", [True, False])
@pytest.mark.parametrize("how", ["abort", "terminate"])
def test_one_transaction_can_be_ended_from_outside(
    driver_url, backend, ledger, is_running, is_unlocked, how, busy
):
    stop_one_of_two(driver_url, backend, how, busy, is_running, is_unlocked)
    assert ledger() == [0, 2]


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("how", ["abort", "terminate"])
def test_also_through_pgbouncer(url, backend, ledger, is_running, is_unlocked, how):
    with pgbouncer(url) as pooled_url:
        stop_one_of_two(pooled_url, backend, how, True, is_running, is_unlocked)
    assert ledger() == [0, 2]


def test_a_transaction_that_was_aborted_before_its_first_use_never_begins(service, ledger):
    service.migrate()
    with service.database.worker_transaction(600) as transaction:
        transaction.abort()
        with pytest.raises(Exception, match="timed out or lost its lease"):
            transaction.connection.execute(text("INSERT INTO ledger VALUES (1)"))
        with pytest.raises(Exception, match="timed out or lost its lease"):
            transaction.commit(lambda tx: None, only_if_written=True)
    assert ledger() == []


def test_a_query_outlives_its_killed_process_by_its_timeout_at_most(
    site, queue, backend, is_running, is_unlocked
):
    site.write(f"""
        @service.worker("q", timeout=2)
        def work(_, connection):
            connection.execute(text("UPDATE ledger SET n = 1"))
            connection.execute(text({SLOW[backend]!r}))

        service.run_queues()
    """)
    queue.create_item(None)
    process = site.start("python", site.app, app=False)
    wait_until(is_running)
    process.send_signal(signal.SIGKILL)
    wait_until(lambda: is_unlocked() and not is_running(), timeout=10)
