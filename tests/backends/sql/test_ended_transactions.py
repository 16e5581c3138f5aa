"""A worker's transaction that ends early on a server stays dead, whatever the worker catches."""

import threading
from contextlib import suppress

import pytest
from sqlalchemy import text

from queue_service import QueueService

pytestmark = pytest.mark.only("postgresql", "mysql")


def write(connection, n):
    connection.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": n})


@pytest.fixture
def deadlock(engine, backend):
    """Returns a function that makes the transaction behind `execute` lose a deadlock."""
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE pair (id INT PRIMARY KEY, n INT)"))
        connection.execute(text("CREATE TABLE ballast (n INT)"))
        connection.execute(text("INSERT INTO pair VALUES (0, 0), (1, 0)"))
    holds, threads = threading.Event(), []

    def rival():
        with engine.connect() as connection:
            # MySQL picks the smaller transaction, and PostgreSQL the one that looks first.
            connection.exec_driver_sql("INSERT INTO ballast VALUES (0)" + ", (0)" * 500)
            if backend == "postgresql":
                connection.exec_driver_sql("SET LOCAL deadlock_timeout = '1min'")
            connection.exec_driver_sql("UPDATE pair SET n = 1 WHERE id = 1")
            holds.set()
            connection.exec_driver_sql("UPDATE pair SET n = 1 WHERE id = 0")

    def lose(execute):
        if backend == "postgresql":
            execute("SET LOCAL deadlock_timeout = '300ms'")
        execute("UPDATE pair SET n = 2 WHERE id = 0")
        threads.append(threading.Thread(target=rival))
        threads[-1].start()
        assert holds.wait(30)
        execute("UPDATE pair SET n = 2 WHERE id = 1")

    yield lose
    for thread in threads:
        thread.join()


def through_sqlalchemy(connection, deadlock):
    deadlock(connection.exec_driver_sql)


def through_a_cursor(connection, deadlock):
    deadlock(connection.connection.cursor().execute)


def in_a_savepoint(connection, deadlock):
    with connection.begin_nested():
        deadlock(connection.exec_driver_sql)


WAYS = [through_sqlalchemy, through_a_cursor, in_a_savepoint]


@pytest.mark.parametrize("way", WAYS)
def test_a_caught_deadlock_never_commits_half_of_a_worker(
    driver_url, backend, ledger, deadlock, way
):
    with QueueService(driver_url) as service:

        @service.worker("q", max_attempts=1)
        def transfer(_, connection):
            kept = connection.connection.cursor()
            write(connection, -1)
            with suppress(Exception):
                way(connection, deadlock)
            with suppress(Exception):
                kept.execute("INSERT INTO ledger VALUES (1)")

        transfer.queue.create_item(None)
        report = service.run_queues()
        if (backend, way) == ("postgresql", in_a_savepoint):  # which loses only the savepoint
            assert (report.processed, ledger()) == (1, [-1, 1])
        else:
            assert (report.failed, ledger()) == (1, [])
            assert "deadlock" in transfer.queue.failed_items()[0].error.lower()


def test_a_worker_may_roll_back_after_a_deadlock_and_start_again(service, ledger, deadlock):
    @service.worker("q", max_attempts=1)
    def transfer(_, connection):
        write(connection, -1)
        with suppress(Exception):
            deadlock(connection.exec_driver_sql)
        connection.rollback()
        write(connection, -1)
        write(connection, 1)

    transfer.queue.create_item(None)
    assert (service.run_queues().processed, ledger()) == (1, [-1, 1])


@pytest.mark.parametrize("max_errors", [0, None])
@pytest.mark.parametrize("way", WAYS)
def test_a_step_that_caught_a_deadlock_runs_again(
    service, advance, ledger, deadlock, way, max_errors
):
    pending = [way]

    @service.operation
    def fill(context):
        def add(n):
            write(context.connection, n)
            if n == 25 and pending:
                with suppress(Exception):
                    pending.pop()(context.connection, deadlock)

        context.each(range(40), add, max_errors=max_errors)

    batch = service.batch("Fill").add_operation(fill).start()
    for _ in range(2):
        service.run_queues()
        advance(3600)
    progress = service.batch_progress(batch)
    assert (progress.success, progress.error_count, ledger()) == (True, 0, list(range(40)))


@pytest.mark.parametrize(
    "sql",
    [
        "COMMIT",
        "ROLLBACK",
        "/* done */ commit and chain;",
        "-- undo\nROLLBACK AND CHAIN",
        "INSERT INTO ledger VALUES (5); COMMIT; BEGIN",
    ],
)
@pytest.mark.parametrize("raw", [False, True])
def test_commit_or_rollback_as_sql_fails_the_item_and_stores_nothing(service, ledger, sql, raw):
    @service.worker("q", max_attempts=1)
    def work(_, connection):
        cursor = connection.connection.cursor()
        write(connection, -1)
        with suppress(Exception):
            (cursor.execute if raw else connection.exec_driver_sql)(sql)
        with suppress(Exception):
            cursor.execute("INSERT INTO ledger VALUES (1)")

    work.queue.create_item(None)
    assert (service.run_queues().failed, ledger()) == (1, [])
    assert "as SQL" in work.queue.failed_items()[0].error


def test_a_cursors_own_connection_cannot_commit_either(service, ledger):
    @service.worker("q", max_attempts=1)
    def work(_, connection):
        with connection.connection.cursor() as cursor:
            cursor.execute("INSERT INTO ledger VALUES (1)")
            cursor.connection.commit()
        raise ValueError

    work.queue.create_item(None)
    assert (service.run_queues().failed, ledger()) == (1, [])


def test_a_cursor_that_is_kept_cannot_write_in_the_next_items_transaction(service, ledger):
    kept = []

    @service.worker("q")
    def work(n, connection):
        kept.append(connection.connection.cursor())
        with suppress(Exception):
            kept[0].execute(f"INSERT INTO ledger VALUES ({n})")

    work.queue.create_items([1, 2])
    assert (service.run_queues().processed, ledger()) == (2, [1])


@pytest.mark.only("mysql")
@pytest.mark.parametrize(
    "end",
    [
        lambda connection: connection.exec_driver_sql("START TRANSACTION"),
        lambda connection: connection.exec_driver_sql("SET @@autocommit = 1"),
        lambda connection: connection.execution_options(isolation_level="AUTOCOMMIT"),
        lambda connection: connection.connection.begin(),
        lambda connection: connection.exec_driver_sql("CALL give_up()"),
        lambda connection: connection.connection.cursor().callproc("give_up"),
    ],
    ids=["start", "variable", "option", "driver", "call", "callproc"],
)
def test_mysqls_other_ways_to_end_a_transaction_store_nothing(service, engine, ledger, end):
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE PROCEDURE give_up() ROLLBACK")

    @service.worker("q", max_attempts=1)
    def work(_, connection):
        write(connection, -1)
        connection.commit()
        end(connection)
        write(connection, 1)

    work.queue.create_item(None)
    assert (service.run_queues().failed, ledger()) == (1, [])


def test_ddl_and_sql_that_only_mentions_commit_succeed(service, backend, ledger):
    routine = {
        "mysql": "CREATE PROCEDURE p() BEGIN CREATE TABLE other (n INT); COMMIT; END",
        "postgresql": "CREATE PROCEDURE p() LANGUAGE plpgsql AS $$ BEGIN NULL; END $$",
    }

    @service.worker("q", max_attempts=1)
    def work(_, connection):
        connection.exec_driver_sql(routine[backend])
        write(connection, 1)
        connection.commit()
        connection.exec_driver_sql("SELECT 'it''s; COMMIT', CASE WHEN 1 = 1 THEN 1 END -- ; COMMIT")
        connection.exec_driver_sql("CALL p()")
        connection.commit()
        write(connection, 2)

    work.queue.create_item(None)
    assert (service.run_queues().processed, ledger()) == (1, [1, 2])


HIDDEN_COMMITS = {
    "mysql": [
        *("CREATE TABLE IF NOT EXISTS ledger (n INT)", "TRUNCATE ledger", "ANALYZE TABLE ledger"),
        *("LOCK TABLES ledger WRITE", "/*!40101 COMMIT */"),
    ],
    "postgresql": ["/* a /* b */ c */ COMMIT", "CREATE TABLE z (begin date); COMMIT"],
}


@pytest.mark.parametrize("enqueues", [False, True])
def test_a_statement_that_would_commit_earlier_writes_is_refused(
    service, backend, ledger, enqueues
):
    @service.worker("q", max_attempts=1)
    def work(sql, connection):
        service.queue("other").create_item(1) if enqueues else write(connection, 1)
        with suppress(Exception):
            connection.exec_driver_sql(sql)

    count = work.queue.create_items(HIDDEN_COMMITS[backend])
    assert (service.run_queues().failed, ledger()) == (count, [])
    assert service.queue("other").number_of_items() == 0


@pytest.mark.only("mysql")
def test_work_that_a_procedure_has_committed_is_not_repeated(service, engine, ledger):
    with engine.begin() as connection:
        connection.exec_driver_sql("CREATE PROCEDURE save() COMMIT")

    @service.worker("q", backoff=0)
    def work(_, connection):
        write(connection, 1)
        connection.exec_driver_sql("CALL save()")
        raise OSError("for now")

    work.queue.create_item(None)
    assert (service.run_queues().failed, ledger()) == (1, [1])
    assert "for now" in work.queue.failed_items()[0].error


def test_an_update_may_change_the_schema_after_it_has_written(service, ledger):
    @service.update("shop", 1)
    def update(context):
        write(context.connection, 1)
        context.connection.exec_driver_sql("ALTER TABLE ledger ADD other INT")

    assert service.updates.apply(*service.updates.pending()).success
    assert ledger() == [1]


def test_an_enqueue_reaches_our_tables_after_the_caller_has_switched_schema(
    engine, new_url, backend
):
    with QueueService(engine) as service, QueueService(new_url()) as other:
        queue, switch = service.queue("q"), f"USE {other.database.engine.url.database}"
        for each in (service, other):
            each.migrate()
        with engine.connect() as connection:
            if backend == "postgresql":
                connection.exec_driver_sql("CREATE SCHEMA b")
                connection.exec_driver_sql("CREATE TABLE b.qs_items (LIKE qs_items INCLUDING ALL)")
                switch = "SET LOCAL search_path = b"
            connection.exec_driver_sql(switch)
            queue.create_item(1, connection=connection)
            queue.create_items([2, 3, 4], key=str, connection=connection)
            queue.cancel_item(key="4", connection=connection)
            connection.commit()
        assert [item.data for item in queue.claim_items(9)] == [1, 2, 3]
