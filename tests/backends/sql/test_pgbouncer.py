import pytest
from sqlalchemy import NullPool, create_engine, text

from queue_service import QueueService
from tests.support.pgbouncer import pgbouncer
from tests.support.waiting import wait_until


@pytest.fixture
def pooled_url(url):
    with pgbouncer(url) as pooled_url:
        yield pooled_url


@pytest.mark.only("postgresql")
def test_everything_works_through_pgbouncer_in_transaction_mode(site, pooled_url, engine, ledger):
    site.url = pooled_url
    site.write("""
        @service.worker("q", concurrency=2, rate_limit="1000/s", max_attempts=1)
        def work(n, connection):
            connection.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": n})

        service.cron(every=0.2, name="hook")(lambda: note("tick"))
    """)
    daemon = site.start("queue-service", "run", "--threads", 4)
    with QueueService(pooled_url) as service:
        for n in range(50):
            service.queue("q").create_item(n, key=str(n) if n % 2 else None)
        with engine.begin() as direct:
            service.queue("q").create_items(range(50, 100), connection=direct)
        wait_until(lambda: not service.queue("q").number_of_items())
    site.wait_for_notes(8)
    daemon.terminate()
    assert "WARNING" not in site.finish(daemon).stderr
    assert ledger() == list(range(100))


@pytest.mark.only("postgresql")
def test_what_a_worker_sets_does_not_reach_the_poolers_other_clients(url):
    state = text(
        "SELECT current_setting('search_path'), current_setting('application_name'),"
        " (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'), to_regclass('scratch')"
    )
    with pgbouncer(url, size=1) as pooled_url, QueueService(pooled_url) as service:

        @service.worker("q", max_attempts=1)
        def work(succeeds, connection):
            connection.execute(text("SET search_path = nowhere"))
            connection.execute(text("CREATE TEMP TABLE scratch (n INT)"))
            connection.execute(text("SELECT pg_advisory_lock(1)"))
            assert succeeds

        with create_engine(pooled_url, poolclass=NullPool).connect() as other:
            before = other.execute(state).one()
            other.rollback()
            work.queue.create_items([True, False])
            report = service.run_queues()
            assert (report.processed, report.failed) == (1, 1)
            assert other.execute(state).one() == before
