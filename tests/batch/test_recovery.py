"""Kills, deadlocks, lost connections and other writers."""

import signal
import sqlite3
import threading
from contextlib import closing

import pytest
from sqlalchemy import text

from queue_service.batch.executor import MAX_ATTEMPTS
from tests.support.batches import enter
from tests.support.waiting import wait_until

servers_only = pytest.mark.only("postgresql", "mysql")

KILLED = """
def die_once(flag):
    if not (HERE / flag).exists():
        (HERE / flag).touch()
        os.kill(os.getpid(), signal.SIGKILL)

@service.operation
def load(context):
    def row(row):
        context.connection.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": int(row["n"])})
        time.sleep(0.011 * (int(row["n"]) % 100 > 88))  # a step ends between any two kills
        if row["n"].endswith("50"):
            die_once(row["n"])
    context.each(CsvRows(HERE / "rows.csv"), row)

@service.operation
def fatal(context):
    note("tried")
    os.kill(os.getpid(), signal.SIGKILL)

@service.batch_finished
def report(outcome, connection):
    connection.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": -1 - outcome.success})
    die_once("report")
"""


def test_more_kills_than_a_step_has_attempts_leave_every_row_and_the_callback_once(site, ledger):
    rows = 100 * (MAX_ATTEMPTS + 2)
    (site.folder / "rows.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(rows)))
    site.write(KILLED)
    site.run("queue-service", "batch", "run", "load", "--finished", "report", "--detach")
    done = site.run("queue-cron", "--time-limit", 80)
    assert (done.returncode, done.stderr) == (0, "")
    assert ledger() == [-2, *range(rows)]


@pytest.mark.only("sqlite")
def test_a_step_that_always_kills_its_process_fails_its_batch(site, service, ledger):
    site.write(KILLED)
    site.run("queue-service", "batch", "run", "fatal", "--finished", "report", "--detach")
    done = site.run("queue-cron", "--time-limit", 80)
    assert done.returncode == 1
    assert "batch 1 'fatal' failed: The process was killed by SIGKILL" in done.stderr
    assert len(site.notes()) == MAX_ATTEMPTS + 1  # the first may have been another's doing
    assert (service.batch_progress(1).state, ledger()) == ("failed", [-1])


@pytest.mark.parametrize("command", [("queue-service", "batch", "resume", 1), ("queue-cron",)])
@pytest.mark.only("sqlite")
def test_a_killed_holders_batch_is_free_after_its_own_lease_time(site, service, advance, command):
    site.write("""
        @service.operation
        def hang(context):
            note("in")
            wait_for("never")
    """)
    site.run("queue-service", "batch", "run", "hang", "--lease-time", 600, "--detach")
    holder = site.start(*command)
    site.wait_for_notes()
    site.signal_all(holder, signal.SIGKILL)
    site.finish(holder)

    service.operation(name="hang")(lambda context: None)
    advance(400)
    assert not service.process_batch(1, 0).done
    advance(201)
    assert service.process_batch(1, 0).success


def test_a_holder_that_lost_its_lease_commits_nothing(service, site, ledger):
    site.write("""
        service.database.clock_offset = 31_000_000  # microseconds: the lease has lapsed

        @service.operation
        def write(context):
            context.connection.execute(text("INSERT INTO ledger VALUES (1)"))
    """)

    @service.operation
    def write(context):
        assert site.run("queue-cron").returncode == 0
        enter(context.connection, 0)

    assert service.process_batch(service.batch("T").add_operation(write).start(), None).success
    assert ledger() == [1]


def hang_up(connection):
    postgres = connection.dialect.name == "postgresql"
    end = "SELECT pg_terminate_backend(pg_backend_pid())" if postgres else "KILL CONNECTION_ID()"
    connection.execute(text(end))


@servers_only
@pytest.mark.parametrize("max_errors", [0, None])
def test_a_lost_connection_retries_the_step_and_blames_no_row(run, ledger, max_errors):
    faults = {3, 40}

    def write(context):
        def row(n):
            enter(context.session, n)
            if n in faults:
                faults.remove(n)
                hang_up(context.connection)

        context.each(range(60), row, max_errors=max_errors)

    progress = run(write)
    assert (progress.error, progress.error_count, ledger()) == (None, 0, list(range(60)))


@servers_only
def test_a_step_that_always_loses_its_connection_fails(run):
    assert f"tried {MAX_ATTEMPTS} times" in run(lambda context: hang_up(context.connection)).error


@servers_only
def test_a_deadlock_retries_the_step_and_blames_no_row(service, engine):
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE pair (id INT PRIMARY KEY, n INT)"))
        connection.execute(text("INSERT INTO pair VALUES (0, 0), (1, 0)"))
    both_hold_one, calls = threading.Barrier(2), []

    @service.operation
    def cross(context, first):
        def row(_):
            calls.append(first)
            bump = text("UPDATE pair SET n = n + 1 WHERE id = :id")
            context.session.execute(bump, {"id": first})
            if calls.count(first) == 1:
                both_hold_one.wait(30)
            context.session.execute(bump, {"id": 1 - first})

        context.each([0], row, max_errors=None)

    for first in (0, 1):
        service.batch("T").add_operation(cross, first).start()
    service.run_queues(threads=2, time_limit=60)
    assert [(b.success, b.error_count) for b in service.batches()] == [(True, 0)] * 2
    assert len(calls) > 2
    with engine.connect() as connection:
        assert connection.scalars(text("SELECT n FROM pair")).all() == [2, 2]


@pytest.mark.only("sqlite")
def test_the_apps_own_writers_get_in_during_an_import(site, url, ledger):
    site.write("""
        @service.operation
        def load(context):
            insert = text("INSERT INTO ledger VALUES (1)")
            context.each(range(10**9), lambda n: context.connection.execute(insert))
            note("step")
    """)
    importer = site.start("queue-service", "batch", "run", "load")
    site.wait_for_notes(6)
    waits = []
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)) as app:
        for _ in range(9):
            before = len(site.notes())
            app.execute("INSERT INTO ledger VALUES (0)")
            waits.append((after := len(site.notes())) - before)
            wait_until(lambda: len(site.notes()) > after)
    assert importer.poll() is None
    assert sorted(waits)[4] <= 2, "a writer should sit out no more than two steps"
