"""What a worker does to its SQLite transaction and connection harms only its own item."""

import sqlite3
import threading
from contextlib import suppress

import pytest
from sqlalchemy import event, text

from queue_service import QueueService
from tests.support.sqlite import ask
from tests.support.waiting import wait_until

pytestmark = pytest.mark.only("sqlite")
INSERT = "INSERT INTO ledger VALUES (1)"
ENDLESS = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c) SELECT {} FROM c"


@pytest.fixture
def path(url):
    return url.removeprefix("sqlite:///")


@pytest.mark.parametrize(
    "end",
    [
        lambda raw, cursor: raw.executescript("SELECT 1"),
        lambda raw, cursor: cursor.executescript("SELECT 1"),
        lambda raw, cursor: cursor.execute("COMMIT"),
        lambda raw, cursor: raw.execute(" ; -- '\n/* ; */ end transaction"),
        lambda raw, cursor: raw.execute("\ufeffCOMMIT /* to"),
        lambda raw, cursor: cursor.execute("ROLLBACK /* to */"),
        lambda raw, cursor: cursor.connection.execute("COMMIT"),
        lambda raw, cursor: cursor.execute("INSERT OR ROLLBACK INTO ledger (rowid) VALUES (1)"),
    ],
)
def test_nothing_is_stored_of_a_transaction_that_its_worker_tries_to_end(service, ledger, end):
    @service.worker("q", max_attempts=1)
    def work(n, connection):
        raw = connection.connection.driver_connection
        cursor = raw.cursor()
        cursor.execute(INSERT)
        for call in (lambda: end(raw, cursor), lambda: cursor.execute(INSERT)):
            with suppress(Exception):
                call()

    work.queue.create_item(1)
    assert (service.run_queues().failed, ledger()) == (1, [])


def test_savepoints_and_sql_that_only_mentions_commit_work(service, ledger):
    @service.worker("q")
    def work(n, connection):
        connection.exec_driver_sql(
            "CREATE TRIGGER t AFTER INSERT ON ledger BEGIN SELECT 'commit'; END"
        )
        for sql in ("SAVEPOINT a", INSERT, "ROLLBACK TRANSACTION TO a", "RELEASE a", INSERT):
            connection.exec_driver_sql(sql)

    work.queue.create_item(1)
    assert (service.run_queues().processed, ledger()) == (1, [1])


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_cursor_that_is_kept_neither_writes_nor_locks(service, path, ledger, mode):
    ask(path, f"PRAGMA journal_mode = {mode}")
    kept = []

    @service.worker("q")
    def work(n, connection):
        connection.exec_driver_sql(INSERT)
        kept.append(
            connection.connection.cursor().execute(ENDLESS.format("(SELECT n FROM ledger)"))
        )

    work.queue.create_item(1)
    assert service.run_queues().processed == 1
    assert ask(path, "INSERT INTO ledger VALUES (2)", timeout=0) == []
    with pytest.raises(Exception, match="has finished"):
        kept[0].execute(INSERT)
    assert ledger() == [1, 2]


def sql(statement):
    return lambda raw: raw.execute(statement)


@pytest.mark.parametrize(
    "change",
    [
        sql("PRAGMA busy_timeout = 1"),
        sql("/* */ pragma main.case_sensitive_like(1)"),
        sql("EXPLAIN PRAGMA recursive_triggers = 1"),
        sql("PRAGMA query_only = 1"),
        sql("ATTACH ':memory:' AS other"),
        sql("CREATE TEMP TABLE ledger (n)"),
        sql('CREATE TABLE "temp".ledger (n)'),
        sql("CREATE TEMP TRIGGER t BEFORE INSERT ON qs_items BEGIN SELECT RAISE(IGNORE); END"),
        lambda raw: raw.create_function("apps", 0, lambda: "replaced"),
        lambda raw: raw.set_authorizer(None),
        lambda raw: setattr(raw, "row_factory", lambda cursor, row: "odd"),
        lambda raw: setattr(raw, "text_factory", bytes),
    ],
)
def test_the_next_item_gets_the_connection_as_the_app_makes_it(engine, change):
    @event.listens_for(engine, "connect")
    def set_up(raw, _):
        raw.create_function("apps", 0, lambda: "own")
        raw.set_authorizer(lambda _, a, b, *__: sqlite3.SQLITE_IGNORE * (b == "secret"))

    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE vault AS SELECT 1 AS secret"))
    probe = text(
        "SELECT apps(), 'a' LIKE 'A', (SELECT secret FROM vault), * FROM pragma_busy_timeout,"
        " pragma_recursive_triggers, pragma_query_only, (SELECT count(*) FROM sqlite_temp_master),"
        " (SELECT count(*) FROM pragma_database_list WHERE name = 'other')"
    )
    seen = []
    with QueueService(engine) as service:

        @service.worker("q", max_attempts=1)
        def work(is_probe, connection):
            if is_probe:
                seen.append(tuple(connection.execute(probe).one()))
            else:
                change(connection.connection.driver_connection)

        for is_probe in (True, False, True):
            work.queue.create_item(is_probe)
            service.run_queues()
    assert seen == [("own", 1, None, 4000, 0, 0, 0, 0)] * 2


def test_a_row_factory_that_the_app_sets_does_not_reach_our_queries(engine):
    @event.listens_for(engine, "connect")
    def set_up(raw, _):
        raw.row_factory = sqlite3.Row

    with QueueService(engine) as service:
        assert service.database.read(lambda tx: tx.send("SELECT 1").rows) == [(1,)]


def test_ordinary_workers_share_one_connection(engine, ledger):
    opened = []
    event.listen(engine, "connect", lambda *_: opened.append(1))
    with QueueService(engine) as service:

        @service.worker("q")
        def work(n, connection):
            connection.exec_driver_sql("CREATE TABLE IF NOT EXISTS other (n)")
            connection.exec_driver_sql("PRAGMA main.table_info(ledger)").all()
            connection.exec_driver_sql(INSERT)

        work.queue.create_items(range(20))
        assert service.run_queues().processed == 20
    assert len(opened) < 5


@pytest.mark.parametrize("mode", ["delete", "wal"])
@pytest.mark.parametrize("hang", ["in Python", "with rows unread", "in a query", "in a write"])
def test_a_worker_that_times_out_in_our_process_loses_the_write_lock_for_good(
    service, path, ledger, mode, hang
):
    ask(path, f"PRAGMA journal_mode = {mode}")
    began, wake, errors = threading.Event(), threading.Event(), []

    @service.worker("q", timeout=0.2, max_attempts=1)
    def work(n, connection):
        cursor = connection.connection.cursor()
        cursor.execute(INSERT)
        began.set()
        try:
            if hang == "with rows unread":
                cursor.execute(ENDLESS.format("(SELECT n FROM ledger)"))
            elif hang != "in Python":
                verb = "INSERT INTO ledger " * (hang == "in a write")
                cursor.execute(verb + ENDLESS.format("count(*)") + " WHERE n < 0 LIMIT 1")
        finally:
            wake.wait(30)
            try:
                cursor.execute(INSERT)
            except Exception as error:
                errors.append(error)

    work.queue.create_item(1)
    runner = threading.Thread(target=service.run_queues, daemon=True)
    runner.start()
    try:
        assert began.wait(30)
        assert ask(path, "INSERT INTO ledger VALUES (2)", timeout=10) == []
        service.queue("other").create_item(1)
    finally:
        wake.set()
    runner.join(30)
    wait_until(lambda: errors)
    assert ledger() == [2]
