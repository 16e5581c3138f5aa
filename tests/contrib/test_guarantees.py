"""What must hold in every framework. `frameworks.py` says what their sites declare."""

import os
import signal

import psutil
import pytest
from sqlalchemy import text

from tests.contrib.frameworks import FRAMEWORKS
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

TICK = 500


@pytest.fixture(params=FRAMEWORKS)
def site(request, tmp_path, url, ledger, service):
    service.migrate()
    site = FRAMEWORKS[request.param](tmp_path, url)
    yield site
    site.close()


def start_batch(service, numbers):
    service.operation(name="credit_rows")(lambda context, numbers: None)
    return service.batch("Credit").add_operation("credit_rows", list(numbers)).start()


def with_echoes(*numbers):
    return sorted([*numbers, *(n + 1000 for n in numbers)])


def change_leases(engine, change):
    with engine.begin() as connection:
        for item_id in connection.scalars(text("SELECT id FROM qs_items WHERE token != 0")).all():
            connection.execute(text(f"UPDATE qs_items SET {change} WHERE id = {item_id}"))


def signal_each(pids, number):
    for pid in pids:
        os.kill(pid, number)


def freeze_between_renewals(engine, runners):
    """Return False if one was just renewing a lease, and so has its row locked."""
    signal_each(runners, signal.SIGSTOP)
    wait_until(lambda: all(psutil.Process(pid).status() == "stopped" for pid in runners))
    with engine.begin() as connection:
        free = connection.scalars(text("SELECT id FROM qs_items FOR UPDATE SKIP LOCKED")).all()
    if len(free) < 3:
        signal_each(runners, signal.SIGCONT)
    return len(free) == 3


def test_enqueueing_commits_and_rolls_back_with_the_caller(site, service, ledger):
    for view in [site.start("python", site.app, n, app=False) for n in (-1, 1)]:
        assert site.finish(view).stderr == ""
    assert ledger() == [1]
    assert [item.data for item in service.queue("echo").claim_items(5)] == [1]


def test_through_repeated_kills_everything_is_written_exactly_once(site, service, ledger, engine):
    service.queue("credit").create_items(range(30))
    batch_id = start_batch(service, range(100, 130))
    for flag in (f"kill-after-{TICK}", "kill-after-3", "kill-after-112", "hold-after-125"):
        site.raise_flag(flag)

    # A runner dies three times, and its supervisor recovers. Then both die at once.
    site.run("queue-service", "cron", "--force", "--only", "credit_tick")
    first = site.start("queue-cron")
    wait_until(lambda: [note for note in site.notes() if note.startswith("held")])
    site.signal_all(first, signal.SIGKILL)
    site.finish(first)
    site.raise_flag("go")
    change_leases(engine, "expire = 1")

    done = site.run("queue-cron")
    assert (done.returncode, site.notes().count("killed")) == (0, 3), done.stderr
    assert ledger() == with_echoes(*range(30), *range(100, 130), TICK)
    assert service.batch_progress(batch_id).state == "succeeded"


def test_a_frozen_holders_writes_roll_back(site, service, ledger, engine, backend):
    # On SQLite, one that has written keeps the write lock, so nobody can take its lease.
    moment = "before" if backend == "sqlite" else "after"
    service.queue("credit").create_item(1)
    batch_id = start_batch(service, [2])
    for n in (1, 2, TICK):
        site.raise_flag(f"hold-{moment}-{n}")
    runs = [
        site.start("queue-service", "cron", "--force", "--only", "credit_tick"),
        site.start("queue-cron", "--threads", 2),
    ]
    runners = {int(note.split()[1]) for note in site.wait_for_notes(3)}
    frozen = [] if backend == "sqlite" else runners  # It could freeze with a lock on the file.
    wait_until(lambda: not frozen or freeze_between_renewals(engine, frozen))
    change_leases(engine, "token = token + 1, expire = expire + 3600000000")
    site.raise_flag("go")
    signal_each(frozen, signal.SIGCONT)
    for run in runs:
        site.finish(run)

    assert (ledger(), service.queue("echo").number_of_items()) == ([], 0)
    assert service.queue("credit").number_of_items() == 1
    assert service.batch_progress(batch_id).state == "running"


@pytest.mark.only("postgresql", "mysql")
def test_a_dropped_connection_heals(site, service, ledger, url):
    site.raise_flag("beat")
    with Proxy(url) as proxy:
        site.url = proxy.url
        site.start("queue-service", "run")
        for n in (1, 2):
            beats = len(site.notes())
            service.queue("credit").create_item(n)
            wait_until(lambda n=n: n + 1000 in ledger())
            site.wait_for_notes(beats + 2)
            if n == 1:
                proxy.cut()
    assert ledger() == with_echoes(1, 2)
