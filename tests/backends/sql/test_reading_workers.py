"""An item that only reads needs no commit of its own. Any other must still end with its writes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from queue_service import QueueService
from tests.support.servers import DRIVERS

pytestmark = pytest.mark.only(*DRIVERS)

READ = text("SELECT n FROM ledger")
ADD_ONE = {
    "postgresql": "CREATE FUNCTION add_one() RETURNS INT LANGUAGE sql"
    " AS 'INSERT INTO ledger VALUES (1) RETURNING 1'",
    "mysql": "CREATE FUNCTION add_one() RETURNS INT DETERMINISTIC"
    " BEGIN INSERT INTO ledger VALUES (1); RETURN 1; END",
}


@pytest.fixture
def service(driver_url):
    several_statements = "?client_flag=65536" if "pymysql" in driver_url else ""
    with QueueService(driver_url + several_statements) as service:
        yield service


@pytest.mark.parametrize(
    "write",
    [
        "INSERT INTO ledger VALUES (1)",
        "SELECT add_one() FROM (SELECT 1) AS one",
        "SELECT add_one () FROM (SELECT 1) AS one",
        "SELECT * FROM adding",
    ],
)
def test_a_write_after_reads_commits_with_its_item_however_it_is_hidden(
    service, backend, engine, ledger, write
):
    with engine.begin() as connection:
        connection.exec_driver_sql(ADD_ONE[backend])
        connection.exec_driver_sql("CREATE VIEW adding AS SELECT add_one() AS n")
    seen = []

    @service.worker("q", max_attempts=1)
    def work(step, connection):
        connection.execute(READ).all()
        seen.append(len(ledger()))
        if step != "read":
            connection.exec_driver_sql(write).close()
        if step == "fail":
            raise ValueError(step)
        if step == "cancel":
            with ThreadPoolExecutor(1) as elsewhere:
                elsewhere.submit(work.queue.cancel_item, key="cancel").result()

    work.queue.create_items(["read", "write", "read", "fail"])
    work.queue.create_item("cancel", key="cancel")
    report = service.run_queues()
    assert (report.processed, report.failed) == (3, 1)
    assert (seen, ledger()) == ([0, 0, 1, 1, 1], [1])


@pytest.mark.parametrize("strength", ["update", "share"])
def test_a_row_that_is_locked_after_reads_stays_locked_until_the_item_ends(
    service, backend, engine, ledger, strength
):
    with engine.begin() as connection:
        connection.exec_driver_sql("INSERT INTO ledger VALUES (1)")
    lock = "LOCK IN SHARE MODE" if (backend, strength) == ("mysql", "share") else f"FOR {strength}"

    def can_lock():
        try:
            with engine.begin() as other:
                return bool(other.exec_driver_sql("SELECT n FROM ledger FOR UPDATE NOWAIT").all())
        except DBAPIError:
            return False

    seen = []

    @service.worker("q")
    def work(_, connection):
        connection.execute(READ).all()
        seen.append(can_lock())
        connection.exec_driver_sql(f"SELECT n FROM ledger {lock}").all()
        seen.append(can_lock())

    work.queue.create_items(range(2))
    assert service.run_queues().processed == 2
    assert (seen, can_lock()) == ([True, False] * 2, True)


@pytest.mark.only("mysql")
@pytest.mark.parametrize("call", ["lock_it()", "`lock_it`()", "lock_it ()", "lock_it/**/()"])
def test_a_lock_that_a_function_takes_lasts_until_the_item_ends(service, engine, ledger, call):
    with engine.begin() as connection:
        connection.exec_driver_sql("INSERT INTO ledger VALUES (1)")
        connection.exec_driver_sql(
            "CREATE FUNCTION lock_it() RETURNS INT READS SQL DATA"
            " RETURN (SELECT n FROM ledger LOCK IN SHARE MODE)"
        )
    unlocked = []

    @service.worker("q")
    def work(_, connection):
        connection.exec_driver_sql(f"SELECT {call} FROM (SELECT 1) AS one").all()
        with engine.begin() as other:
            unlocked.append(other.execute(text(f"{READ} FOR UPDATE SKIP LOCKED")).all())

    work.queue.create_item(None)
    assert (service.run_queues().processed, unlocked) == (1, [[]])


@pytest.mark.only("mysql")
def test_a_call_that_sends_several_statements_loses_no_result_and_no_write(service, engine, ledger):
    with engine.begin() as connection:
        connection.exec_driver_sql(ADD_ONE["mysql"])
        connection.exec_driver_sql("CREATE VIEW adding AS SELECT add_one() AS n")
    seen = []

    @service.worker("q")
    def work(way, connection):
        with connection.connection.cursor() as cursor:
            if way == "many":
                cursor.executemany("SELECT n, %s FROM adding", ((n,) for n in range(3)))
            else:
                cursor.execute("SELECT 7; SELECT n FROM adding")
                seen.extend(cursor.fetchall())
                cursor.nextset()
                seen.extend(cursor.fetchall())

    work.queue.create_items(["many", "script"])
    assert (service.run_queues().processed, seen, ledger()) == (2, [(7,), (1,)], [1] * 4)


@pytest.mark.only("mysql")
def test_a_worker_that_ignores_the_loss_of_its_connection_after_reads_fails(
    service, server, url, ledger
):
    @service.worker("q", max_attempts=1)
    def work(_, connection):
        raw = connection.connection
        with raw.cursor() as cursor:
            cursor.execute(READ.text)
            server.end_sessions(url)
            with suppress(Exception):
                cursor.execute("INSERT INTO ledger VALUES (1)")
        raw.rollback()

    work.queue.create_item(None)
    assert service.run_queues().failed == 1
    assert "ended early" in work.queue.failed_items()[0].errors[-1].text


def test_a_worker_can_end_its_own_series_from_a_thread(service, advance):
    calls = []

    @service.worker("q")
    def work(_, connection):
        with ThreadPoolExecutor(1) as thread:
            cancel = thread.submit(work.queue.cancel_item, key="k", connection=connection)
            calls.append(cancel.result())

    work.queue.create_item(None, key="k", repeat="@daily")
    advance(86400)
    assert service.run_queues(items_limit=3).processed == 1
    assert (calls, work.queue.number_of_items()) == ([1], 0)


@pytest.mark.parametrize("fails", [False, True])
def test_another_thread_or_service_that_is_given_the_connection_joins_its_transaction(
    service, driver_url, ledger, fails
):
    other_url = driver_url.replace("127.0.0.1", "localhost")
    with QueueService(other_url) as other, ThreadPoolExecutor(1) as thread:

        @service.worker("q", max_attempts=1)
        def work(way, connection):
            connection.execute(READ).all()
            if way == "thread":
                thread.submit(service.queue("next").create_item, 1, connection=connection).result()
            else:
                other.queue("next").create_item(1, connection=connection)
            if fails:
                raise ValueError(way)

        work.queue.create_items(["thread", "service"] * 2)
        report = service.run_queues()
    assert (report.failed, service.queue("next").number_of_items()) == ((4, 0) if fails else (0, 4))
