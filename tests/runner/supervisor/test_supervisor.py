"""Real processes, real signals."""

import os
import random
import signal
import time

import psutil
import pytest

from tests.support.servers import is_alive
from tests.support.waiting import wait_until

WRITES = """
@service.worker("q", lease_time=1, backoff=0, max_attempts=1000)
def work(n, connection):
    connection.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": n})
    time.sleep(0.002)
"""

HANGS = {
    "python": "while True: pass",
    "c": "import re; re.match('(a+)+$', 'a' * 99 + 'b')",
    "thread": "import threading; t = threading.Timer(999, print); t.start(); t.join()",
    "program": "import subprocess; subprocess.run(['/bin/sleep', '999'])",
}


def test_sigkill_at_any_instant_loses_nothing_and_doubles_no_write(site, queue, ledger):
    site.write(WRITES)
    queue.create_items(range(500))
    chance = random.Random(1)
    for _ in range(4):
        left = queue.number_of_items()
        process = site.start("queue-cron", "--threads", chance.randint(1, 3))
        wait_until(lambda left=left: queue.number_of_items() < left or not left)
        time.sleep(chance.uniform(0, 0.05))
        site.signal_all(process, signal.SIGKILL)
    site.start("queue-service", "run", "--no-cron")
    wait_until(lambda: not queue.number_of_items())
    assert ledger() == list(range(500))


@pytest.mark.parametrize("threads", [1, 4])
def test_an_item_that_kills_its_process_fails_and_its_neighbours_finish(site, queue, threads):
    site.write("""
        @service.worker("q", max_attempts=1)
        def work(n):
            time.sleep(0.05 if n in range(295, 305) else 0)
            if n == 300:
                os.kill(os.getpid(), signal.SIGKILL)
            note(n)
    """)
    queue.create_items(range(600))
    done = site.run("queue-cron", "--threads", threads)
    [failed] = queue.failed_items()
    assert (done.returncode, failed.data, failed.attempts) == (1, 300, 1)
    assert "killed by SIGKILL" in done.stderr
    assert set(map(int, site.notes())) == set(range(600)) - {300}


DIES_AFTER_CLAIMING = """
    for name in "abcdef":
        service.worker(name, max_attempts=1, lease_time=3600)(lambda n: note(n))

    backend, claims = type(service.backend), []
    record_and_claim = backend.record_and_claim

    def die_after_committing(*arguments):
        recorded, results = record_and_claim(*arguments)
        claims.extend(result for result in results if result.items)
        if {condition}:
            (HERE / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return recorded, results

    backend.record_and_claim = die_after_committing
"""


@pytest.mark.parametrize("claims_before", [0, 1])
def test_items_whose_claim_was_committed_just_before_a_crash_run_in_the_same_run(
    site, service, claims_before
):
    """The second claim is for several queues at once."""
    once = f"len(claims) > {claims_before} and not (HERE / 'died').exists()"
    site.write(DIES_AFTER_CLAIMING.format(condition=once))
    for n in range(18):
        service.queue("abcdef"[n % 6]).create_item(n)
    done = site.run("queue-cron")
    assert (site.folder / "died").exists()
    assert (done.returncode, sorted(map(int, site.notes()))) == (0, list(range(18)))


@pytest.mark.only("sqlite")
def test_a_run_whose_process_dies_after_every_claim_gives_up(site, service):
    site.write(DIES_AFTER_CLAIMING.format(condition="claims"))
    service.queue("a").create_item(1)
    done = site.run("queue-cron")
    assert (done.returncode, "keeps ending between items" in done.stderr) == (2, True)


def test_an_item_that_kills_the_whole_command_is_set_aside_too(site, queue):
    site.write("""
        @service.worker("q", max_attempts=2, backoff=0, lease_time=0.5)
        def work(n):
            note(n)
            if n == 20:
                os.killpg(0, signal.SIGKILL)
    """)
    queue.create_items(range(40))
    wait_until(lambda: site.run("queue-cron") and not queue.number_of_items(), timeout=60)
    assert [(item.data, item.attempts) for item in queue.failed_items()] == [(20, 2)]
    assert site.notes().count("20") == 3
    assert set(site.notes()) == set(map(str, range(40)))


@pytest.mark.only("sqlite")
def test_a_worker_that_exits_its_process_quietly_is_not_taken_for_done(site, queue):
    site.write('service.worker("q", max_attempts=1)(lambda n: os._exit(0))')
    queue.create_item(1)
    assert site.run("queue-cron").returncode == 1
    assert "exited with code 0" in queue.failed_items()[0].error


@pytest.mark.parametrize("ending", ["pass", "raise Fail", "raise Requeue", "raise ValueError"])
def test_a_frozen_worker_that_wakes_too_late_changes_nothing(site, queue, ledger, backend, ending):
    # On SQLite, a write before the freeze would hold the only lock, and nobody could take over.
    early = "pass" if backend == "sqlite" else "write()"
    site.write(f"""
        @service.worker("q", lease_time=0.5)
        def work(n, connection):
            write = lambda: connection.execute(text("INSERT INTO ledger VALUES (1)"))
            {early}
            note("freezing")
            os.kill(os.getpid(), signal.SIGSTOP)
            write()
            {ending}
    """)
    queue.create_item(1)
    process = site.start("queue-cron")
    site.wait_for_notes()
    taken = wait_until(lambda: queue.claim_item(600))
    site.signal_all(process, signal.SIGCONT)
    assert site.finish(process).returncode == 0
    assert (ledger(), queue.stats().leased) == ([], 1)
    assert queue.delete_item(taken)


@pytest.mark.parametrize(
    ("number", "everyone"), [(signal.SIGTERM, False), (signal.SIGINT, True)], ids=["term", "ctrl-c"]
)
def test_on_a_signal_the_running_item_finishes_and_the_rest_are_released(
    site, queue, number, everyone
):
    site.write("""
        @service.worker("q")
        def work(n):
            if n == 100:
                note("running")
                wait_for("go")
    """)
    queue.create_items(range(500))
    process = site.start("queue-cron", "--grace", 60)
    site.wait_for_notes()
    site.signal_all(process, number) if everyone else process.send_signal(number)
    wait_until(lambda: queue.stats().waiting == 399)
    site.raise_flag("go")
    done = site.finish(process)
    assert (done.returncode, done.stderr) == (0, "")
    assert [item.data for item in queue.claim_items(999)] == list(range(101, 500))


@pytest.mark.parametrize("how", ["signal", "time limit"])
def test_an_item_that_outlasts_the_grace_period_is_put_back_unharmed(site, queue, ledger, how):
    site.write("""
        @service.worker("q", max_attempts=1)
        def work(n, connection):
            connection.execute(text("INSERT INTO ledger VALUES (1)"))
            note("running")
            wait_for("never")
    """)
    queue.create_items([1, 2])
    limit = ["--time-limit", 3] if how == "time limit" else []
    process = site.start("queue-cron", "--grace", "0.1s", *limit)
    site.wait_for_notes()
    if how == "signal":
        process.terminate()
    assert site.finish(process).returncode == 0
    assert [(item.data, item.attempts) for item in queue.claim_items(9)] == [(1, 1), (2, 1)]
    assert ledger() == []


def check_timeout(site, queue, hang):
    site.write(f"""
        @service.worker("q", timeout=0.7, max_attempts=1)
        def work(data):
            if data == "hang":
                {HANGS[hang]}
            note(data)
    """)
    queue.create_items(["before", "hang", "after"])
    assert site.run("queue-cron").returncode == 1  # a survivor would hold its pipes open
    assert [(f.data, f.error) for f in queue.failed_items()] == [("hang", "Timed out after 0.7 s.")]
    assert set(site.notes()) == {"before", "after"}


def test_a_timeout_holds_in_c_code_and_other_work_goes_on(site, queue):
    check_timeout(site, queue, "c")


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("hang", ["python", "thread", "program"])
def test_a_timeout_holds_however_the_worker_hangs(site, queue, hang):
    check_timeout(site, queue, hang)


def test_a_lease_is_renewed_while_c_code_holds_the_gil(site, queue):
    site.write("""
        import ctypes

        @service.worker("q", lease_time=3)
        def work(n):
            note("running")
            ctypes.PyDLL(None).sleep(5)
    """)
    queue.create_item(1)
    process = site.start("queue-cron")
    site.wait_for_notes()
    assert wait_until(lambda: queue.claim_item() or process.poll() is not None) is True
    assert (site.notes(), queue.number_of_items()) == (["running"], 0)


@pytest.mark.only("sqlite")
def test_a_child_ends_with_its_supervisor_even_in_c_code(site, queue):
    site.write(f"""
        @service.worker("q")
        def work(n):
            note(os.getpid())
            {HANGS["c"]}
    """)
    queue.create_item(1)
    process = site.start("queue-cron")
    child = psutil.Process(int(site.wait_for_notes()[0]))
    process.kill()
    assert wait_until(lambda: not is_alive(child))


@pytest.mark.only("sqlite")
def test_a_thread_that_a_worker_leaves_behind_does_not_keep_the_command_alive(site, queue):
    site.write("""
        import atexit, threading
        atexit.register(note, "flushed")
        service.worker("q")(lambda n: threading.Thread(target=wait_for, args=["never"]).start())
    """)
    queue.create_item(1)
    assert site.run("queue-cron").returncode == 0
    assert site.notes() == ["flushed"]


def test_processes_share_the_work_and_the_items_limit(site, queue):
    site.write("""
        @service.worker("q")
        def work(n):
            (HERE / f"{os.getpid()}.pid").touch()
            while len(list(HERE.glob("*.pid"))) < 3:
                time.sleep(0.01)
    """)
    queue.create_items(range(100))
    done = site.run("queue-cron", "--processes", 3, "--items-limit", 50, "-v")
    assert done.stdout.startswith("50 processed, 0 retried, 0 failed")
    assert queue.stats().waiting == 50


@pytest.mark.only("sqlite")
def test_a_leaky_process_is_replaced_between_items(site, queue):
    site.write("""
        leak = []

        @service.worker("q")
        def work(n):
            leak.append(b"x" * 60_000_000)
            time.sleep(0.15)
            note(n, os.getpid())
    """)
    queue.create_items(range(6))
    assert site.run("queue-cron", "--max-memory", "150M").returncode == 0
    numbers, pids = zip(*map(str.split, site.notes()), strict=True)
    assert numbers == tuple("012345")
    assert len(set(pids)) > 1


@pytest.mark.only("sqlite")
def test_a_daemon_replaces_a_dead_child_and_stops_cleanly(site, queue):
    site.write('service.worker("q")(lambda n: note(os.getpid()))')
    process = site.start("queue-service", "run", "--no-cron")
    queue.create_item(1)
    [first] = site.wait_for_notes()
    wait_until(lambda: not queue.number_of_items())
    os.kill(int(first), signal.SIGKILL)
    queue.create_item(2)
    assert site.wait_for_notes(2)[1] != first
    process.terminate()
    assert site.finish(process).returncode == 0
