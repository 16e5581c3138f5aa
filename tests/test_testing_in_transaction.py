"""The harness inside a test's own open transaction."""

import pytest
from sqlalchemy import StaticPool, create_engine, inspect, text
from sqlalchemy.orm import Session

from queue_service import QueueService, SetupError, UsageError
from queue_service.testing import Harness


@pytest.fixture
def app(tmp_path):
    with QueueService(f"sqlite:///{tmp_path}/real.db") as service:

        @service.worker("credit", max_attempts=2, backoff=60)
        def credit(n: int, session):
            add(session, n)
            session.commit()
            if n < 10:
                credit.queue.create_item(n + 10, key=str(n))
            assert n != 3

        @service.cron("0 9 * * *")
        def hook(connection):
            add(connection, 100)

        @service.operation
        def rows(context):
            context.each(
                range(200, 230), lambda n: (add(context.session, n), 1 / (n - 205)), max_errors=1
            )

        yield service
    assert not (tmp_path / "real.db").exists()


def add(connection, n):
    connection.execute(text(f"INSERT INTO ledger VALUES ({n})"))


def read(connection):
    return connection.scalars(text("SELECT n FROM ledger ORDER BY n")).all()


def use_everything(app, connection):
    add(connection, 0)
    with Harness(app, connection) as harness:
        assert (harness.items("credit", "waiting", "failed"), app.batches()) == ([], [])
        app.queue("credit").create_items([1, 3], key=str, connection=connection)
        app.queue("credit").create_item(2, delay=3600)
        batch_id = app.batch("Rows").add_operation("rows").start()
        report = harness.drain(allow_errors=True)
        assert (report.processed, report.retried) == (2, 1)
        harness.advance(3600)
        assert harness.drain(allow_errors=True).failed == 1
        assert harness.run_hooks(force=True).hooks_run == 1
        assert app.batch_progress(batch_id).error_count == 1
    assert read(connection) == [0, 1, 2, 11, 12, 100, *range(200, 205), *range(206, 230)]


def test_everything_runs_in_the_tests_transaction_and_goes_with_it(app, engine, ledger):
    for as_session in (False, True):
        with engine.connect() as connection, Session(connection) as session:
            use_everything(app, session if as_session else connection)
        assert ledger() == []


@pytest.mark.parametrize("options", [{}, {"poolclass": StaticPool}])
def test_an_in_memory_sqlite_works(app, options):
    engine = create_engine("sqlite://", **options)
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE ledger (n BIGINT)"))
    for _ in range(2):
        with engine.connect() as connection:
            use_everything(app, connection)
    assert inspect(engine).get_table_names() == ["ledger"]
    engine.dispose()


def test_our_tables_are_made_after_the_test_has_read_or_it_is_told_why_not(app, engine, ledger):
    with engine.connect() as connection:
        read(connection)
        if engine.name == "mysql":
            with pytest.raises(SetupError, match="migrate"):
                use_everything(app, connection)
            connection.rollback()
        use_everything(app, connection)
    assert ledger() == []


def test_the_apps_session_commits_and_rolls_back_within_it(app, engine, ledger):
    with engine.connect() as connection, Harness(app, connection) as harness:
        with Session(connection, join_transaction_mode="create_savepoint") as session:
            for n, end in ((11, session.commit), (12, session.rollback)):
                app.queue("credit").create_item(n, connection=session)
                end()
        harness.drain()
        assert read(connection) == [11]
        connection.rollback()
        app.queue("credit").create_item(13)
        assert harness.enqueued("credit") == [13]
    assert ledger() == []


def test_a_worker_can_neither_commit_nor_break_the_tests_transaction(app, engine, ledger):
    @app.task(max_attempts=1)
    def send(connection, sql: str):
        add(connection, 1)
        connection.exec_driver_sql(sql)

    statements = ["COMMIT", "ROLLBACK", "SELECT * FROM missing"]
    statements += ["CREATE TABLE more (n INT)"] * (engine.name == "mysql")
    with engine.connect() as connection, Harness(app, connection) as harness:
        add(connection, 0)
        send.queue.create_items({"sql": sql} for sql in statements)
        assert harness.drain(allow_errors=True).failed == len(statements)
        assert read(connection) == [0]
    assert ledger() == []


def test_async_workers_run_one_at_a_time_with_their_sessions(app, engine, ledger):
    @app.task
    async def add_later(session, n: int):
        await session.execute(text(f"INSERT INTO ledger VALUES ({n})"))
        await app.queue("credit").acreate_item(n + 20)
        assert n != 1

    with engine.connect() as connection, Harness(app, connection) as harness:
        add_later.queue.create_items({"n": n} for n in range(3))
        assert harness.drain(allow_errors=True).retried == 1
        assert read(connection) == [0, 2, 20, 22]
    assert ledger() == []


def test_a_connection_without_a_transaction_is_refused(app, engine):
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        with pytest.raises(UsageError, match="autocommit"), Harness(app, connection):
            pass
        assert "real.db" in str(app.database)
