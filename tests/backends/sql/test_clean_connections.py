"""What one worker does to its connection reaches neither the next worker nor our own writes."""

import threading

import pytest
from sqlalchemy import create_engine, event, make_url, text

from queue_service import QueueService
from queue_service.backends.sql.dialects.connection import OwnConnection
from queue_service.backends.sql.dialects.postgresql import connection as postgresql
from queue_service.runner import claim_sizes, slot_claim, slots
from tests.support.waiting import wait_until

#: What a worker may do, and a query whose answer that changes.
CHANGES = {
    "postgresql": [
        ("SET search_path = tenant", "SHOW search_path"),
        ("SELECT set_config('search_path', 'tenant', false)", "SHOW search_path"),
        ("SET app.tenant = 'b'", "SELECT coalesce(current_setting('app.tenant', true), '')"),
        ("SELECT enter()", "SELECT coalesce(current_setting('app.tenant', true), '')"),
        ("SET TIME ZONE 'Asia/Tokyo'", "SHOW timezone"),
        ("SET ROLE pg_monitor", "SELECT current_user"),
        ("SET SESSION AUTHORIZATION pg_monitor", "SELECT current_user"),
        ("CREATE TEMP TABLE scratch (n INT)", "SELECT to_regclass('scratch')::text"),
        ("SELECT pg_advisory_lock(1)", "SELECT count(*) FROM pg_locks WHERE objid = 1"),
        ("LISTEN news", "SELECT count(*) FROM pg_listening_channels()"),
        ("PREPARE one AS SELECT 1", "SELECT count(*) FROM pg_prepared_statements WHERE from_sql"),
        (
            "DECLARE c CURSOR WITH HOLD FOR SELECT 1",
            "SELECT count(*) FROM pg_cursors WHERE is_holdable",
        ),
    ],
    "mysql": [
        ("USE mysql", "SELECT DATABASE()"),
        ("SET time_zone = '+09:00'", "SELECT @@time_zone"),
        ("/*!40014 SET foreign_key_checks = 0 */", "SELECT @@foreign_key_checks"),
        (
            "SET SESSION sql_mode = '', @@unique_checks = OFF",
            "SELECT CONCAT(@@sql_mode, @@unique_checks)",
        ),
        ("SET timestamp = 1", "SELECT YEAR(NOW()) > 1970"),
        ("SET NAMES latin1", "SELECT @@character_set_client"),
        ("SET @tenant = 'b'", "SELECT @tenant"),
        ("SELECT 'b' INTO @tenant", "SELECT @tenant"),
        ("SELECT enter()", "SELECT @tenant"),
        ("CREATE TEMPORARY TABLE ledger SELECT 1 AS n", "SELECT count(*) FROM ledger"),
        ("SELECT GET_LOCK(DATABASE(), 0)", "SELECT IS_FREE_LOCK(DATABASE()) FROM DUAL"),
    ],
}
ENTER = {
    "postgresql": "CREATE FUNCTION enter() RETURNS text"
    " RETURN set_config('app.tenant', 'b', false)",
    "mysql": "CREATE FUNCTION enter() RETURNS TEXT DETERMINISTIC RETURN @tenant := 'b'",
}
ON_CONNECT = {"postgresql": "SET app.tenant = 'a'", "mysql": "SET @tenant = 'a'"}
CONNECT_ARGS = {
    "postgresql": {"options": "-c timezone=Africa/Cairo"},
    "mysql": {"init_command": "SET time_zone = '+02:00'"},
}


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.parametrize("given", ["url", "connect_args", "listener"])
@pytest.mark.parametrize("succeeds", [True, False])
def test_the_next_worker_gets_the_connection_as_the_app_makes_it(
    url, backend, ledger, given, succeeds
):
    engine = create_engine(url, connect_args={} if given == "url" else CONNECT_ARGS[backend])
    if given == "listener":

        @event.listens_for(engine, "connect")
        def set_up(raw, _):
            raw.cursor().execute(ON_CONNECT[backend])
            raw.commit()

    with engine.begin() as connection:
        connection.execute(text(ENTER[backend]))
        expected = [connection.scalar(text(query)) for _, query in CHANGES[backend]]
    seen = []
    with QueueService(url if given == "url" else engine) as service:

        @service.worker("change", max_attempts=1)
        def change(sql, connection):
            connection.exec_driver_sql(sql)
            assert succeeds

        look = service.worker("look")(lambda sql, session: seen.append(session.scalar(text(sql))))
        for sql, query in CHANGES[backend]:
            change.queue.create_item(sql)
            assert service.run_queues().processed == succeeds, sql
            look.queue.create_item(query)
            service.run_queues()
    engine.dispose()
    assert seen == expected


@pytest.mark.only("postgresql", "mysql")
def test_workers_that_make_only_common_changes_share_one_connection(driver_url, backend, ledger):
    who = {"postgresql": "SELECT pg_backend_pid()", "mysql": "SELECT CONNECTION_ID() FROM DUAL"}
    common = {
        "postgresql": ["SET LOCAL search_path = public"],
        "mysql": ["SET time_zone = '+01:00', @tenant = 1", f"USE {make_url(driver_url).database}"],
    }
    seen = set()
    with QueueService(driver_url) as service:

        @service.worker("q", max_attempts=1)
        def work(n, connection):
            for sql in common[backend]:
                connection.exec_driver_sql(sql)
            connection.execute(text("UPDATE ledger SET n = :n WHERE 'a@b' <> ''"), {"n": n})
            seen.add(connection.scalar(text(who[backend])))
            assert n % 2

        work.queue.create_items(range(20))
        assert (service.run_queues().processed, len(seen)) == (10, 1)


@pytest.mark.only("postgresql", "mysql")
def test_a_worker_may_move_to_a_tenant_and_still_enqueue_and_finish(
    driver_url, backend, new_url, engine
):
    if backend == "mysql":
        tenant = make_url(new_url()).database
        moves, where = [f"USE {tenant}"], "SELECT DATABASE()"
    else:
        tenant, where = (
            "pg_monitor in pg_catalog",
            "SELECT current_user || ' in ' || current_schema",
        )
        moves = ["SET LOCAL ROLE pg_monitor", "SET LOCAL search_path = pg_catalog"]
    with QueueService(driver_url) as service:

        @service.worker("q", max_attempts=1)
        def work(_, connection):
            for move in moves:
                connection.exec_driver_sql(move)
            service.queue("next").create_item(1)
            assert connection.exec_driver_sql(where).scalar() == tenant

        work.queue.create_item(None)
        assert service.run_queues().processed == 1
        assert (work.queue.number_of_items(), service.queue("next").number_of_items()) == (0, 1)


@pytest.fixture
def one_claim(monkeypatch):
    """However slow the machine is, all items but the first run in one claim, back to back."""
    for module in (claim_sizes, slots):
        monkeypatch.setattr(module, "CLAIM_TIME", 20)
    for module in (claim_sizes, slot_claim):
        monkeypatch.setattr(module, "LONGEST_CLAIM_TIME", 20)
    monkeypatch.setattr(postgresql, "_CHAIN_TIME", 20)


@pytest.mark.only("postgresql")
@pytest.mark.usefixtures("one_claim")
def test_a_rollback_does_not_bring_back_what_the_item_before_it_set(service):
    seen = []

    @service.worker("q", max_attempts=1)
    def work(sql, connection):
        seen.append(connection.scalar(text("SHOW search_path")))
        connection.exec_driver_sql(sql)

    work.queue.create_items(["SELECT 1", "SET search_path = tenant", "SELECT 1 / 0", "SELECT 1"])
    assert (service.run_queues().processed, len(set(seen))) == (3, 1)


@pytest.mark.only("postgresql")
@pytest.mark.usefixtures("one_claim")
def test_a_transaction_that_was_begun_for_an_item_which_never_used_it_is_not_left_open(
    service, server, url
):
    @service.worker("q")
    def work(reads, connection):
        if reads:
            connection.exec_driver_sql("SELECT 1")

    work.queue.create_items([True, True, False])
    assert service.run_queues().processed == 3
    is_open = f"datname = '{make_url(url).database}' AND state = 'idle in transaction'"
    wait_until(lambda: not server.execute(f"SELECT 1 FROM pg_stat_activity WHERE {is_open}"), 10)


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.usefixtures("one_claim")
def test_an_item_that_only_reads_costs_few_round_trips(service, backend, monkeypatch):
    sent, execute = [], OwnConnection.execute

    def counting(own, sql, parameters=None):
        sent.append(threading.current_thread())
        return execute(own, sql, parameters)

    work = service.worker("q")(lambda _, connection: connection.exec_driver_sql("SELECT 1").all())
    work.queue.create_items(range(100))
    monkeypatch.setattr(OwnConnection, "execute", counting)
    assert service.run_queues().processed == 100
    expected = 1 if backend == "postgresql" else 0  # That is beside the worker's own query.
    assert round(sent.count(threading.current_thread()) / 100) == expected
