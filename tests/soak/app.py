"""The app that the soak runs. Everything it does leaves a trace in a table or a file."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from queue_service import QueueService
from queue_service.backends.sql import finish
from tests.soak.ledger import LEASE_TIME, PLAIN_ITEM_TIME, backends

DATA = Path(os.environ["SOAK_DATA"])
service = QueueService(os.environ["SOAK_URL"], backends=backends(DATA))
journal = os.open(os.environ["SOAK_JOURNAL"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
options = {"lease_time": LEASE_TIME, "timeout": 15, "max_attempts": 1000, "backoff": lambda _: 0.1}

if os.environ.get("SOAK_WITHOUT_TOKEN_CHECK"):
    finish._DELETE_UNMARKED = finish._DELETE


def write(connection, kind, n, lease=0):
    values = {"kind": kind, "n": n, "lease": lease}
    connection.execute(text("INSERT INTO writes VALUES (:kind, :n, :lease)"), values)


def note_start(kind, n, item):
    lease = round(item.expire.timestamp() * 1000)
    os.write(journal, f"{kind} {n} {lease}\n".encode())
    return lease


@service.worker("plain", **options)
def plain(n, item):
    time.sleep(PLAIN_ITEM_TIME)
    note_start("plain", n, item)


@service.worker("transactional", **options)
def transactional(n, item, connection):
    write(connection, "transactional", n, note_start("transactional", n, item))


@service.worker("slow", **options)
def slow(n, item, connection):
    """Longer than its lease, so that a frozen holder often wakes while its successor is at work."""
    lease = note_start("slow", n, item)
    time.sleep(1.5 * LEASE_TIME)
    write(connection, "slow", n, lease)


@service.worker("apart", **options)
def apart(n, item):
    time.sleep(PLAIN_ITEM_TIME)
    note_start("apart", n, item)


def fork(item, connection):
    if pid := os.fork():
        os.waitpid(pid, 0)
    elif item.data % 2:
        sys.exit(1)


def use_a_pool(item, connection):
    with multiprocessing.get_context("fork").Pool(2):
        pass


def start_programs(item, connection):
    subprocess.run(["sh", "-c", "sleep 0.05 & true"], check=True)


def copy_the_databases(item, connection):
    # Journals come and go while the folder is copied.
    with tempfile.TemporaryDirectory(dir=DATA.parent) as backup, suppress(shutil.Error):
        shutil.copytree(DATA, f"{backup}/data")


def swallow_a_database_error(item, connection):
    """The error ends the transaction. On MySQL, only a deadlock does that."""
    try:
        if connection.dialect.name == "mysql":
            for row in (0, 1) if item.data % 2 else (1, 0):
                connection.execute(
                    text("UPDATE counters SET n = n + 1 WHERE id = :id"), {"id": row}
                )
                time.sleep(0.05)
        elif item.attempts == 1:
            conflict = "OR ROLLBACK" * (connection.dialect.name == "sqlite")
            connection.execute(text(f"INSERT {conflict} INTO counters VALUES (0, 0)"))
    except DBAPIError:
        note_start("swallowed", item.data, item)


class Odd(BaseException):
    exceptions = None

    def __str__(self):
        raise self


def raise_something_odd(item, connection):
    def recurse():
        try:
            recurse()
        except RecursionError as error:
            raise RecursionError from error

    if item.attempts == 1:
        raise Odd
    if item.attempts == 2:
        recurse()


MISBEHAVIOURS = [fork, use_a_pool, start_programs, copy_the_databases, raise_something_odd]
MISBEHAVIOURS += [swallow_a_database_error] * 4  # neighbours, so that they can deadlock


@service.worker("misbehaving", **options)
def misbehaving(n, item, connection):
    """Whatever it does in between, its two writes must be stored together, and once."""
    lease = note_start("misbehaving", n, item)
    write(connection, "misbehaving", n, lease)
    MISBEHAVIOURS[n % len(MISBEHAVIOURS)](item, connection)
    write(connection, "second write", n, lease)


@service.cron(every=0.5, lease_time=LEASE_TIME, timeout=15)
def hook(tick, connection):
    write(connection, "tick", round(tick.timestamp() * 1000))


@service.operation
def write_rows(context, count):
    def row(n):
        time.sleep(0.001)
        write(context.connection, "batch", n)

    context.each(range(count), row)
