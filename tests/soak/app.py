"""The app that the soak runs. Everything it does leaves a trace in a table or a file."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from queue_service import QueueService
from queue_service.backends.sql import finish
from tests.soak.ledger import GROUP_LIMITS, LEASE_TIME, PLAIN_ITEM_TIME, backends, group_of

DATA = Path(os.environ["SOAK_DATA"])
service = QueueService(os.environ["SOAK_URL"], backends=backends(DATA))
journal = os.open(os.environ["SOAK_JOURNAL"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
options = {"lease_time": LEASE_TIME, "timeout": 15, "max_attempts": 1000, "backoff": lambda _: 0.1}

if os.environ.get("SOAK_WITHOUT_TOKEN_CHECK"):
    finish._delete_unmarked = lambda tx, ids, *_: tx.delete_ids(finish.items, ids)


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


@service.worker("chunked", chunk_size=20, **options)
def chunked(numbers, items, connection):
    """Now and then one item fails its chunk, which must be halved."""
    for item in items:
        write(connection, "chunked", item.data, note_start("chunked", item.data, item))
        assert item.data % 97 or item.attempts > 1


@contextmanager
def noting_span(kind, item):
    """Note from when to when the item ran under its first lease, in microseconds."""
    began = time.time()
    yield
    ended = min(time.time(), item.expire.timestamp())
    os.write(
        journal, f"span/{kind}/{group_of(item.data)} {began * 1e6:.0f} {ended * 1e6:.0f}\n".encode()
    )


@service.worker("ordered", ordered=True, **options)
def ordered(n, item):
    with noting_span("ordered", item):
        time.sleep(PLAIN_ITEM_TIME)
        assert n % 97 or item.attempts > 1
        note_start("ordered", n, item)


@service.worker("ordered-writes", ordered=True, **options)
def ordered_writes(n, item, connection):
    write(connection, "ordered-writes", n, note_start("ordered-writes", n, item))
    advance = text("UPDATE latest SET n = :n WHERE id = :id AND n < :n")
    if not connection.execute(advance, {"n": n, "id": int(group_of(n))}).rowcount:
        write(connection, "overtaken", n)
    assert n % 97 or item.attempts > 1


@service.worker("limited", group_concurrency=GROUP_LIMITS["limited"], **options)
def limited(n, item):
    with noting_span("limited", item):
        time.sleep(10 * PLAIN_ITEM_TIME)
        note_start("limited", n, item)


@service.worker("fanned", chunk_size=10, **options)
def fanned(numbers, connection):
    for n in numbers:
        write(connection, "fanned", n)


@service.operation
def fan_out(context, first, stop):
    if context.fan_out(range(first, stop), fanned):
        context.results += [first, stop]


@service.batch_finished
def round_ended(outcome, connection):
    first, stop = outcome.results
    count = text("SELECT count(*) FROM writes WHERE kind = 'fanned' AND n >= :a AND n < :b")
    is_complete = connection.scalar(count, {"a": first, "b": stop}) == stop - first
    write(connection, "callback" if is_complete else "early callback", first)
