"""Workers whose writes commit together with their item's deletion."""

import threading
from contextlib import suppress

import pytest
from sqlalchemy import BigInteger, create_engine, event, inspect, text
from sqlalchemy.exc import DBAPIError, NoResultFound
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, scoped_session, sessionmaker

from queue_service import QueueService, Requeue, UsageError
from tests.support.waiting import wait_until


class Base(DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "ledger"
    n: Mapped[int] = mapped_column(BigInteger, primary_key=True, autoincrement=False)


def write(to, n):
    to.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": n})


def test_writes_and_new_items_commit_only_if_the_worker_returns(service, ledger):
    notices = service.queue("notices")

    @service.worker("q", max_attempts=1)
    def work(n, session):
        session.add(Entry(n=n))
        notices.create_item(n)
        notices.create_items([n], key=str, connection=session)
        if n == 2:
            raise ValueError
        if n == 3:
            raise Requeue(100)

    work.queue.create_items([1, 2, 3, 4])
    assert service.run_queues().processed == 2
    assert ledger() == [1, 4]
    assert [item.data for item in notices.claim_items(9)] == [1, 1, 4, 4]


@pytest.mark.parametrize(
    "commit",
    [
        lambda session, connection: session.commit(),
        lambda session, connection: connection.commit(),
        lambda session, connection: session.connection().connection.commit(),
    ],
    ids=["session", "connection", "driver"],
)
def test_a_commit_inside_the_worker_is_only_a_savepoint(service, ledger, commit):
    @service.worker("q", max_attempts=1)
    def work(n, session, connection):
        write(session, n)
        commit(session, connection)
        assert n == 1

    work.queue.create_items([1, 2])
    service.run_queues()
    assert ledger() == [1]


@pytest.mark.parametrize("kind", ["session", "connection"])
def test_a_rollback_inside_the_worker_goes_back_to_its_last_commit(service, ledger, kind):
    def script(to):
        for n, end in enumerate([to.rollback, to.commit, to.commit, to.rollback]):
            write(to, n)
            service.queue("notices").create_item(n)
            end()
        with suppress(KeyError), to.begin_nested():
            write(to, 4)
            raise KeyError
        write(to, 5)

    workers = {
        "session": lambda _, session: script(session),
        "connection": lambda _, connection: script(connection),
    }
    service.worker("q")(workers[kind]).queue.create_item(None)
    assert service.run_queues().processed == 1
    assert ledger() == [1, 2, 5]
    assert [item.data for item in service.queue("notices").claim_items(9)] == [1, 2]


def test_the_sessions_events_surround_the_real_commit(service, ledger):
    seen = []

    @service.worker("q")
    def work(n, session):
        session.add(Entry(n=1))
        event.listen(session, "before_commit", lambda _: write(session, 2))
        event.listen(session, "after_commit", lambda _: seen.extend(ledger()))

    work.queue.create_item(None)
    service.run_queues()
    assert seen == [1, 2]


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("change", "trace"),
    [
        ("CREATE TABLE other (n)", "SELECT count(*) FROM sqlite_master WHERE name = 'other'"),
        ("WITH t AS (SELECT 1) INSERT INTO ledger SELECT * FROM t", "SELECT n FROM ledger"),
        ("PRAGMA user_version = 1", "PRAGMA user_version"),
    ],
)
def test_no_kind_of_write_is_taken_for_a_read(service, engine, ledger, change, trace):
    work = service.worker("q")(lambda sql, session: session.execute(text(sql)))
    work.queue.create_items(["SELECT 1", change])
    assert service.run_queues().processed == 2
    with engine.connect() as connection:
        assert connection.scalar(text(trace)) == 1


def test_a_second_connection_from_the_workers_engine_is_refused(service, ledger):
    @service.worker("q")
    def work(n, connection):
        write(connection, n)
        with pytest.raises(UsageError, match="one connection"):
            inspect(connection.engine).has_table("ledger")
        assert inspect(connection).has_table("ledger")

    work.queue.create_item(1)
    assert (service.run_queues().processed, ledger()) == (1, [1])


def test_a_workers_fork_never_writes_on_its_connection(site, service, queue):
    site.write("""
        @service.worker("q")
        def work(n, session):
            if not (pid := os.fork()):
                service.queue("next").create_item("from the fork")
                try:
                    session.execute(text("SELECT 1"))
                except Exception as error:
                    note(error)
                os._exit(0)
            os.waitpid(pid, 0)
    """)
    queue.create_item(1)
    assert site.run("queue-cron").returncode == 0
    assert service.queue("next").number_of_items() == 1
    assert "another process" in site.notes()[0]


def test_a_scoped_session_is_left_usable_and_a_foreign_one_is_refused(url, new_url, engine, ledger):
    foreign = create_engine(new_url())
    for bind, failed in [(engine, 0), (foreign, 1)]:
        scoped = scoped_session(sessionmaker(bind))
        with QueueService(url, session_factory=scoped) as service:
            service.worker("q", max_attempts=1)(lambda n, session: write(session, n))
            service.queue("q").create_item(failed)
            assert service.run_queues().failed == failed
        assert scoped.scalar(text("SELECT 1")) == 1
        scoped.remove()
    foreign.dispose()
    assert ledger() == [0]


def test_a_listener_can_veto_the_commit(service, ledger):
    def veto(session):
        raise NoResultFound

    @service.worker("q", max_attempts=1)
    def work(n, session):
        write(session, n)
        event.listen(session, "before_commit", veto)

    work.queue.create_item(1)
    assert (service.run_queues().failed, ledger()) == (1, [])


@pytest.mark.only("postgresql")
def test_what_a_worker_sets_on_its_connection_does_not_reach_our_queries(service):
    @service.worker("q")
    def work(n, connection):
        connection.execute(text("SET default_transaction_read_only = on"))

    work.queue.create_item(1)
    assert service.run_queues().processed == 1
    assert work.queue.create_item(2)


def test_a_worker_may_use_the_usual_with_blocks(service, ledger):
    @service.worker("q")
    def work(n, session):
        with session, session.begin():
            session.add(Entry(n=n))

    work.queue.create_items([1, 2])
    assert service.run_queues().processed == 2
    assert ledger() == [1, 2]


def test_a_worker_can_recover_from_a_database_error(service, ledger):
    @service.worker("q")
    def work(n, connection):
        write(connection, 1)
        connection.commit()
        try:
            connection.execute(text("SELECT * FROM missing"))
        except DBAPIError:
            connection.rollback()
        write(connection, 2)

    work.queue.create_item(None)
    assert service.run_queues().processed == 1
    assert ledger() == [1, 2]


def test_neither_autocommit_nor_a_bound_session_factory_escapes_the_transaction(url, ledger):
    engine = create_engine(url, isolation_level="AUTOCOMMIT")
    factory = sessionmaker(engine, binds={Entry: engine}, info={"ours": True}, autoflush=False)
    with QueueService(engine, session_factory=factory) as service:

        @service.worker("q", max_attempts=1)
        def work(n, session):
            session.add(Entry(n=n))
            session.commit()
            assert session.info["ours"]
            assert n == 1

        work.queue.create_items([1, 2])
        service.run_queues()
    engine.dispose()
    assert ledger() == [1]


def test_an_error_at_the_final_flush_is_the_items_failure(service):
    work = service.worker("q", max_attempts=1)(lambda n, session: session.add(Entry(n=n)))
    work.queue.create_item(1)
    assert service.run_queues().failed == 1
    assert "ledger" in work.queue.failed_items()[0].error


def test_writes_roll_back_if_the_lease_was_lost(service, url, ledger):
    @service.worker("q")
    def work(n, connection):
        rival.database.clock_offset = 10**9
        rival_thread = threading.Thread(target=lambda: taken.append(rival.queue("q").claim_item()))
        rival_thread.start()
        rival_thread.join()
        write(connection, n)

    taken = []
    work.queue.create_item(1)
    with QueueService(url) as rival:
        assert service.run_queues().processed == 0
        assert ledger() == []
        assert rival.queue("q").delete_item(taken[0])


def test_the_transaction_begins_at_first_use(service, url, ledger):
    @service.worker("q")
    def work(n, session):
        other = threading.Thread(target=service.queue("free").create_item, args=[n])
        other.start()
        other.join()
        write(session, n)

    work.queue.create_item(1)
    assert service.run_queues().processed == 1


def test_a_connection_kept_after_its_worker_ended_is_dead(service, ledger):
    kept = []
    service.worker("q")(lambda n, session: kept.append(session)).queue.create_item(1)
    service.run_queues()
    with pytest.raises(Exception, match=r"finished|closed"):
        write(kept[0], 1)
    assert ledger() == []


@pytest.mark.only("postgresql")
def test_a_write_that_hides_in_a_plain_query_commits_only_with_its_item(service, engine, ledger):
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "CREATE FUNCTION visit() RETURNS int AS 'INSERT INTO ledger VALUES (1) RETURNING 1'"
            " LANGUAGE sql; CREATE VIEW visited AS SELECT visit() AS n"
        )

    @service.worker("q")
    def work(is_cancelled, item, connection):
        connection.execute(text("SELECT n FROM visited"))
        if is_cancelled:
            with engine.begin() as other:
                work.queue.cancel_item(item.item_id, connection=other)

    work.queue.create_items([True, False, True, False])
    assert (service.run_queues().processed, ledger()) == (2, [1, 1])


def test_many_threads_each_commit_their_own(service, ledger):
    work = service.worker("q")(lambda n, connection: write(connection, n))
    work.queue.create_items(range(200))
    assert service.run_queues(threads=20).processed == 200
    assert ledger() == list(range(200))


@pytest.mark.only("sqlite")
def test_a_long_transaction_does_not_cost_another_runner_its_lease(service, url, ledger):
    """The transaction shuts out the other's renewals. They must come before any new claim."""
    runs, release = [], threading.Event()

    def plain(data):
        runs.append(data)
        release.wait(30)

    @service.worker("locker")
    def hold_lock(data, connection):
        write(connection, 1)
        wait_until(lambda: not service.queue("plain").stats().leased)

    with QueueService(url) as other:
        other.worker("plain", lease_time=1)(plain).queue.create_item("once")
        service.worker("plain")(runs.append)
        runner = threading.Thread(target=other.run_queues)
        runner.start()
        wait_until(lambda: runs)
        hold_lock.queue.create_item(None)
        service.run_queues()
        release.set()
        runner.join()
    assert runs == ["once"]
