"""A file is in WAL by our choice only while it is ours alone."""

import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import create_engine

from queue_service import QueueService
from tests.support.sqlite import ask, journal_mode, payloads
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.only("sqlite"),
    pytest.mark.skipif(sys.platform != "linux", reason="we choose WAL only on Linux"),
]
ADD_TABLE = "CREATE TABLE ledger (n)"


@pytest.fixture
def path(url):
    return Path(url.removeprefix("sqlite:///"))


def enqueue(target, data=1):
    with QueueService(target) as service:
        service.queue("q").create_item(data)


def test_a_file_leaves_wal_once_the_app_has_tables_in_it(url, path):
    enqueue(url)
    enqueue(url)
    assert journal_mode(path) == "wal"
    ask(path, ADD_TABLE)
    enqueue(url)
    assert (journal_mode(path), payloads(path)) == ("delete", [1, 1, 1])


@pytest.mark.parametrize("sign", ["engine", "worker"])
def test_a_file_leaves_wal_for_good_once_the_app_means_to_write_in_it(url, path, engine, sign):
    enqueue(url)
    with QueueService(engine if sign == "engine" else url) as service:
        if sign == "worker":
            service.worker("q")(lambda data, session: None)
        service.queue("q").create_item(1)
    enqueue(url)
    assert journal_mode(path) == "delete"


@pytest.mark.parametrize("lock_file", [bytes(40), None], ids=["with its lock file", "without"])
def test_a_file_that_the_first_release_switched_leaves_wal(url, path, lock_file):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")
        connection.executescript(
            (Path(__file__).parents[2] / "storage/stored/0003_sqlite.sql").read_text()
        )
        for (name,) in connection.execute(
            "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'qs_*'"
            " AND name NOT GLOB 'sqlite_*'"
        ).fetchall():
            connection.execute(f"DROP TABLE {name}")
        connection.executescript(f"VACUUM; {ADD_TABLE}")
    if lock_file:
        Path(f"{path}-qs-lock").write_bytes(lock_file)
    enqueue(url)
    assert journal_mode(path) == "delete"


def test_a_file_leaves_wal_under_running_daemons(site, url, path):
    # Without a hook to poll for, the hooks' process would let go only at its next heartbeat.
    site.write(
        "service.worker('q')(lambda data: note(data))\n"
        "service.cron('0 0 1 1 *', name='yearly')(lambda: None)"
    )
    enqueue(url)
    site.start("queue-service", "run", "--processes", 2)
    site.wait_for_notes()
    ask(path, ADD_TABLE)
    wait_until(lambda: journal_mode(path) == "delete", timeout=10)
    enqueue(url, 2)
    assert site.wait_for_notes(2) == ["1", "2"]


def test_work_goes_on_while_the_app_keeps_the_file_in_wal_by_staying_connected(url, path):
    enqueue(url, 0)
    with QueueService(url) as service:
        with closing(sqlite3.connect(path)) as app:
            app.execute(ADD_TABLE)
            for n in (1, 2):
                service.queue("q").create_item(n)
            assert journal_mode(path) == "wal"
        service.queue("q").create_item(3)
        assert (journal_mode(path), payloads(path)) == ("delete", [0, 1, 2, 3])


def test_until_then_the_app_cannot_checkpoint_during_our_writes(url, path):
    enqueue(url)
    with closing(sqlite3.connect(path)) as app, QueueService(url) as service:
        app.execute(ADD_TABLE)
        refused = []

        @service.worker("q")
        def work(n, connection):
            connection.exec_driver_sql("INSERT INTO ledger VALUES (1)")
            refused.extend(ask(path, "PRAGMA wal_checkpoint"))

        assert (service.run_queues().processed, refused) == (1, [1])


@pytest.mark.parametrize("order", ["tables first", "tables later"])
def test_a_file_that_the_app_put_in_wal_stays_there(url, path, order):
    ask(path, "PRAGMA journal_mode = WAL")
    if order == "tables later":
        enqueue(url)
        enqueue(url)
    ask(path, ADD_TABLE)
    enqueue(url)
    enqueue(create_engine(url))
    assert journal_mode(path) == "wal"


def test_the_app_can_choose_wal_after_we_have_left_it(url, path):
    enqueue(url)
    ask(path, ADD_TABLE)
    enqueue(url)
    ask(path, "PRAGMA journal_mode = WAL")
    enqueue(url)
    assert journal_mode(path) == "wal"


def test_a_new_file_at_the_path_of_a_shared_one_is_judged_afresh(url, path):
    ask(path, ADD_TABLE)
    enqueue(url)
    os.unlink(path)
    enqueue(url)
    assert journal_mode(path) == "wal"
