"""However the app has set up its engine or its server, we work, or refuse with the cause."""

from concurrent.futures import ThreadPoolExecutor, wait

import psycopg
import pymysql
import pytest
from sqlalchemy import create_engine, event, make_url, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from queue_service import DatabaseUnavailable, PayloadError, QueueService, SetupError
from tests.support.servers import MySQL, PostgreSQL, with_driver
from tests.support.waiting import wait_until

on_servers = pytest.mark.only("postgresql", "mysql")
ASYNC_DRIVERS = {"sqlite": "aiosqlite", "postgresql": "asyncpg", "mysql": "aiomysql"}


def exercise(engine, ledger, **options):
    """Use most kinds of statement: on our connections, on the app's, and on a worker's."""
    with QueueService(engine, **options) as service:

        @service.worker("q", max_attempts=1, concurrency=2, rate_limit="1000/s")
        def work(n, session):
            session.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": n})
            service.queue("next").create_item(n, key=str(n))
            assert n

        @service.operation
        def add(context):
            context.each(range(8, 12), lambda n: work(n, context.session))

        service.cron(every=60, name="hook")(lambda session: work(12, session))
        work.queue.create_item(0)
        work.queue.create_items([1, 2, 3], key=str)
        with Session(engine) as session, session.begin():
            work.queue.create_item(4, connection=session)
            work.queue.create_items([5, 6, 7], key=str, connection=session)
            service.batch("Add").add_operation(add).start(connection=session)
        report = service.run_cron()
        assert (report.failed, report.hooks_failed, ledger()) == (1, 0, list(range(1, 13)))
        assert work.queue.retry_failed() == 1
        service.queue("next").delete_queue()
        assert service.queue("next").number_of_items() == 0
    engine.dispose()


@on_servers
def test_every_driver_works(driver_url, ledger):
    exercise(create_engine(driver_url), ledger)


@pytest.mark.only("postgresql")
@pytest.mark.parametrize(
    "arguments", [{"prepare_threshold": 0}, {"cursor_factory": psycopg.ClientCursor}], ids=str
)
def test_psycopgs_options_work(url, ledger, arguments):
    exercise(create_engine(url, connect_args=arguments), ledger)


@pytest.mark.only("mysql")
@pytest.mark.parametrize("setting", ["sql_safe_updates = 1", "sql_select_limit = 1"])
def test_mysqls_safety_settings_work(url, ledger, setting):
    exercise(create_engine(url, connect_args={"init_command": f"SET {setting}"}), ledger)


@pytest.mark.only("mysql")
def test_many_items_can_end_on_a_connection_with_safe_updates(url, ledger):
    engine = create_engine(url, connect_args={"init_command": "SET sql_safe_updates = 1"})
    with QueueService(engine) as service:

        @service.worker("q", chunk_size=50, keep=60)
        def work(numbers, connection):
            connection.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": len(numbers)})

        work.queue.create_items(range(50))
        assert (service.run_queues().processed, ledger()) == (50, [50])
    engine.dispose()


@on_servers
def test_a_worker_can_stream_rows(driver_url, ledger):
    with QueueService(driver_url) as service:

        @service.worker("q", max_attempts=1)
        def work(_, connection):
            query = text("SELECT 1 UNION SELECT 2 UNION SELECT 3").execution_options(yield_per=2)
            for n in list(connection.scalars(query)):
                connection.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": n})

        work.queue.create_item(None)
        assert (service.run_queues().processed, ledger()) == (1, [1, 2, 3])


@on_servers
def test_two_phase_sessions_work(engine, ledger):
    factory = sessionmaker(engine, twophase=True)
    with QueueService(engine, session_factory=factory) as service:

        @service.worker("q", max_attempts=1)
        def work(n, session):
            session.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": n})

        with factory.begin() as session:
            work.queue.create_item(1, connection=session)
        assert (service.run_queues().processed, ledger()) == (1, [1])


def test_a_schema_translate_map_works_unless_it_would_move_our_tables(engine, ledger):
    moving = engine.execution_options(schema_translate_map={None: "tenant"})
    with QueueService(moving) as service, pytest.raises(SetupError, match="schema_translate_map"):
        service.queue("q").create_item(1)
    exercise(engine.execution_options(schema_translate_map={"shared": "tenant"}), ledger)


@pytest.mark.parametrize("is_async", [False, True])
def test_hide_parameters_holds_in_a_worker(url, backend, is_async):
    make = create_async_engine if is_async else create_engine
    engine = make(
        with_driver(url, ASYNC_DRIVERS[backend]) if is_async else url, hide_parameters=True
    )
    seen = []
    with QueueService(engine) as service:

        @service.worker("q", max_attempts=1)
        def work(secret, connection):
            try:
                connection.execute(text("SELECT :secret FROM missing"), {"secret": secret})
            except Exception as error:
                seen.append(str(error))

        work.queue.create_item("s3cret")
        service.run_queues()
    assert "parameters hidden" in seen[0]


@pytest.mark.only("postgresql")
@pytest.mark.parametrize("query", ["ssl=disable", "prepared_statement_cache_size=0"])
def test_an_option_that_only_asyncpg_has_may_stay_in_the_url(url, query):
    theirs = make_url(with_driver(url, "asyncpg")).update_query_string(query, append=True)
    with QueueService(create_async_engine(theirs)) as service:
        service.queue("q").create_item(1)
        assert service.queue("q").number_of_items() == 1


@pytest.mark.parametrize("setting", ["connect_args", "creator", "listeners"])
def test_an_async_engine_that_we_cannot_connect_like_is_refused(url, backend, setting):
    options = {
        "connect_args": {"connect_args": {"ssl": "require"}},
        "creator": {"async_creator": lambda: None},
    }
    engine = create_async_engine(
        with_driver(url, ASYNC_DRIVERS[backend]), **options.get(setting, {})
    )
    with QueueService(engine) as service:
        if setting == "listeners":
            event.listen(engine.sync_engine, "connect", lambda *_: None)
        with pytest.raises(SetupError, match=setting):
            service.queue("q").create_item(1)


@pytest.mark.only("mysql")
def test_a_creator_must_ask_mysql_to_count_matched_rows(url, ledger):
    def engine_with(flag):
        where = make_url(url).translate_connect_args(username="user")
        return create_engine(url, creator=lambda: pymysql.connect(**where, client_flag=flag))

    with QueueService(engine_with(0)) as service, pytest.raises(SetupError, match="FOUND_ROWS"):
        service.queue("q").create_item(1)
    exercise(engine_with(pymysql.constants.CLIENT.FOUND_ROWS), ledger)


@pytest.fixture
def twins(url, new_url, backend):
    """Two engines with equal URLs, of which the second leads to another database."""
    other = make_url(new_url()).database
    arguments = {"dbname" if backend == "postgresql" else "database": other}
    return create_engine(url), create_engine(url, connect_args=arguments)


@on_servers
def test_a_worker_enqueues_in_its_own_transaction_only_on_its_own_database(url, twins):
    with (
        QueueService(twins[0]) as service,
        QueueService(twins[1]) as elsewhere,
        QueueService(url) as alike,
    ):

        @service.worker("q", max_attempts=1)
        def work(_, connection):
            elsewhere.queue("next").create_item("kept")
            alike.queue("next").create_item("rolled back")
            raise ValueError

        work.queue.create_item(None)
        service.run_queues()
        counts = [each.queue("next").number_of_items() for each in (service, elsewhere)]
        assert counts == [0, 1]


def test_one_enqueue_adds_one_item_though_its_notification_times_out(servers):
    """A commit that waits for a missing standby holds the lock that every NOTIFY needs."""
    servers("postgresql")  # which skips if there is none
    waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    with PostgreSQL("--synchronous-standby-names=gone", "--synchronous-commit=local") as server:
        engine = create_engine(server.url(), connect_args={"options": "-c lock_timeout=20"})
        with QueueService(engine) as service, ThreadPoolExecutor() as threads:
            service.migrate()
            stall = "SET synchronous_commit = on; CREATE TABLE stall (n INT); NOTIFY other"
            threads.submit(server.execute, stall)
            wait_until(lambda: server.execute(f"SELECT 1 {waiting}"))
            added = threads.submit(service.queue("q").create_item, 1)
            has_returned = bool(wait([added], timeout=20).done)
            server.execute(f"SELECT pg_cancel_backend(pid) {waiting}")
            ids = [item.item_id for item in service.queue("q").find_items()]
            assert (has_returned, ids) == (True, [added.result()])


@on_servers
def test_after_a_failover_we_leave_the_connections_that_are_read_only(driver_url, backend):
    read_only = {
        "postgresql": "SET default_transaction_read_only = on",
        "mysql": "SET SESSION TRANSACTION READ ONLY",
    }
    engine, demoted = create_engine(driver_url), [True]

    @event.listens_for(engine, "connect")
    def set_up(raw, _):
        if demoted:
            raw.cursor().execute(read_only[backend])
            raw.commit()

    with QueueService(driver_url) as primary, QueueService(engine) as service:
        primary.migrate()
        with pytest.raises(DatabaseUnavailable, match="read-only") as raised:
            service.queue("q").create_item(1)
        assert type(raised.value) is DatabaseUnavailable
        assert service.queue("q").number_of_items() == 0
        demoted.clear()
        service.queue("q").create_item(1)
        assert service.queue("q").number_of_items() == 1


@pytest.fixture(scope="module")
def strict_server(servers):
    servers("mysql")  # which skips if there is none
    with MySQL("--log-bin=log", "--binlog-format=ROW", "--max-allowed-packet=1M") as server:
        yield server


def test_a_binary_log_of_statements_is_refused(strict_server):
    statements = {"init_command": "SET binlog_format = STATEMENT"}
    engine = create_engine(strict_server.create_database(), connect_args=statements)
    with QueueService(engine) as service, pytest.raises(SetupError, match=r"binlog_format.*ROW"):
        service.queue("q").create_item(1)


def test_only_a_payload_that_fits_no_packet_is_refused(strict_server):
    with QueueService(strict_server.create_database()) as service:
        queue, large = service.queue("q"), "x" * 600_000
        for add in (queue.create_item, lambda data: queue.create_items(["small", data])):
            with pytest.raises(PayloadError, match="max_allowed_packet"):
                add(large)
        assert queue.number_of_items() == 0
        payloads = [f"{n}{'x' * 100_000}" for n in range(30)]
        assert queue.create_items(payloads) == 30
        assert [item.data for item in queue.claim_items(30)] == payloads


@on_servers
def test_a_backend_with_an_equal_url_may_be_another_database(twins):
    with QueueService(twins[0], backends={"far": twins[1]}) as service:
        service.queue("far").create_item(1)
    with QueueService(twins[1]) as elsewhere:
        assert elsewhere.queue("far").number_of_items() == 1
