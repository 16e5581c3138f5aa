"""Whatever a worker does to its process, its own item gets an outcome and no other is harmed."""

import asyncio
import functools
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from contextvars import ContextVar

import psutil
import pytest

from queue_service import Fail, Requeue, SuspendQueue
from tests.support.servers import is_alive, require
from tests.support.site import BIN
from tests.support.waiting import wait_until

on_sqlite = pytest.mark.only("sqlite")


def wrapped(function):
    return functools.wraps(function)(lambda *arguments: function(*arguments))


@on_sqlite
def test_a_coroutine_that_a_worker_or_hook_returns_is_awaited(service):
    ran = []

    async def body(n):
        ran.append(n)

    async def forgets_to_await(n=0):
        return body(n)

    service.worker("async")(forgets_to_await).queue.create_item(1)
    service.worker("wrapped")(wrapped(forgets_to_await)).queue.create_item(2)
    service.cron(forgets_to_await)
    service.run_cron()
    assert sorted(ran) == [0, 1, 2]


@on_sqlite
@pytest.mark.parametrize("kind", ["generator", "async generator", "from async", "transactional"])
def test_an_item_whose_worker_returns_a_generator_is_not_done(service, kind):
    def generator(n):
        yield n

    async def async_generator(n):
        yield n

    async def from_async(n):
        return generator(n)

    work = {
        "generator": wrapped(generator),
        "async generator": wrapped(async_generator),
        "from async": from_async,
        "transactional": lambda n, session: generator(n),
    }[kind]
    queue = service.worker("q", max_attempts=1)(work).queue
    queue.create_item(1)
    assert service.run_queues().processed == 0
    assert "yield" in queue.failed_items()[0].error


@on_sqlite
@pytest.mark.parametrize("kind", ["sync", "async", "threads", "around"])
def test_each_item_starts_with_the_callers_context_variables(service, kind):
    tenant, seen = ContextVar("tenant"), []

    def work(n):
        seen.append(tenant.get())
        tenant.set(n)

    async def work_async(n):
        work(n)

    @contextmanager
    def around(item):
        work(item.data)
        yield

    if kind == "around":
        service.around_item(around)
    function = {"async": work_async, "around": lambda n: None}.get(kind, work)
    service.worker("q")(function).queue.create_items(range(300))
    tenant.set("the caller's")
    service.run_queues(threads=4 if kind == "threads" else 1, tasks=2)
    assert [*seen, tenant.get()] == ["the caller's"] * 301


@on_sqlite
def test_outcomes_and_backoffs_that_misbehave_block_no_queue(service):
    class Later(Requeue):
        def __init__(self):
            pass

    class Rest(SuspendQueue):
        def __init__(self):
            pass

    class Unprintable(BaseException):
        def __repr__(self):
            raise RuntimeError

    def backoff(attempt):
        raise Unprintable

    errors, seen = [ValueError(), Later(), Rest()], []

    @service.worker("q", backoff=backoff)
    def work(n):
        seen.append(n)
        if errors:
            raise errors.pop(0)

    work.queue.create_items([1, 2, 3])
    assert service.run_queues().retried == 1
    assert service.run_queues().processed == 2
    assert seen == [1, 2, 3, 3, 2]


@on_sqlite
@pytest.mark.parametrize("base", [Exception, Fail, MemoryError])
@pytest.mark.parametrize("is_async", [False, True])
def test_an_exception_whose_every_attribute_raises_is_recorded(service, base, is_async):
    class Unreadable(base):
        def __getattribute__(self, name):
            raise RuntimeError

    def work(n):
        raise Unreadable

    async def work_async(n):
        work(n)

    queue = service.worker("q", max_attempts=1)(work_async if is_async else work).queue
    queue.create_item(1)
    assert service.run_queues().failed == 1


@on_sqlite
def test_an_async_worker_that_cancels_every_other_task_stops_no_run(service):
    @service.worker("q", backoff=0)
    async def work(n):
        for task in asyncio.all_tasks() - {asyncio.current_task()} if n == 5 else ():
            task.cancel()
        await asyncio.sleep(0.001)

    work.queue.create_items(range(50))
    assert service.run_queues(tasks=1).processed == 50


@on_sqlite
@pytest.mark.parametrize("threads", [1, 3])
def test_workers_can_use_a_multiprocessing_pool(site, queue, threads):
    site.write("""
        import multiprocessing

        @service.worker("q", max_attempts=1, timeout=20)
        def work(n):
            with multiprocessing.get_context("fork").Pool(2):
                pass  # its processes get SIGTERM just as they start
    """)
    queue.create_items(range(150))
    done = site.run("queue-cron", "--threads", threads, "--time-limit", 80, "-v")
    assert done.stdout.startswith("150 processed")


@pytest.mark.parametrize("kind", ["def work(n, connection)", "async def work(n)"])
def test_a_fork_that_leaves_the_worker_ends_there(site, queue, ledger, kind):
    site.write(f"""
        @service.worker("q", max_attempts=1)
        {kind}:
            if "connection" in locals():
                connection.execute(text("INSERT INTO ledger VALUES (:n)"), dict(n=n))
            if pid := os.fork():
                note(n, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            elif n % 3 == 1:
                raise ValueError
            elif n % 3 == 2:
                sys.exit(7)
    """)
    queue.create_items(range(12))
    assert site.run("queue-cron", "--tasks", 1, timeout=40).returncode == 0
    assert site.notes() == [f"{n} {(0, 1, 7)[n % 3]}" for n in range(12)]
    assert ledger() == (list(range(12)) if "connection" in kind else [])


@on_sqlite
def test_a_worker_has_no_children_but_its_own(site, queue):
    site.write("""
        @service.worker("q", max_attempts=1, timeout=10)
        def work(n):
            os.fork() or os._exit(0)
            os.wait()
            try:
                os.wait()
            except ChildProcessError:
                note("no more")
    """)
    queue.create_item(1)
    assert (site.run("queue-cron").returncode, site.notes()) == (0, ["no more"])


@on_sqlite
@pytest.mark.parametrize("target", ["the runner", "the supervisor", "both", "a timeout"])
def test_the_programs_of_an_item_end_when_it_is_killed(site, queue, target):
    site.write(f"""
        import subprocess

        @service.worker("q", max_attempts=1, timeout={1 if target == "a timeout" else 99})
        def work(n):
            if not (HERE / "notes").exists():
                shell = ["/bin/sh", "-c", "/bin/sleep 999 >/dev/null 2>&1 & echo $!"]
                program = subprocess.Popen(["/bin/sleep", "999"])
                note(os.getpid(), program.pid, int(subprocess.check_output(shell)))
                wait_for("never")
    """)
    queue.create_item(1)
    command = site.start("queue-cron", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    runner, *programs = (psutil.Process(int(pid)) for pid in site.wait_for_notes()[0].split())
    if target in ("the runner", "both"):
        runner.kill()
    if target in ("the supervisor", "both"):
        command.kill()
    assert wait_until(lambda: not any(map(is_alive, [runner, *programs])), timeout=10)


@on_sqlite
def test_a_program_that_a_finished_item_left_running_is_not_killed(site, queue):
    site.write("""
        script = f"until [ -e {HERE}/go ]; do /bin/sleep 0.05; done; echo sent >> {HERE}/notes"
        service.worker("q")(lambda n: os.system(f"({script}) >/dev/null 2>&1 &"))
    """)
    queue.create_item(1)
    assert site.run("queue-cron").returncode == 0
    site.raise_flag("go")
    assert site.wait_for_notes() == ["sent"]


@on_sqlite
def test_as_the_first_process_of_a_container_the_daemon_leaves_no_zombies(site, queue):
    unshare = [require(shutil.which("unshare"), "unshare"), "--pid", "--fork", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a PID namespace")
    site.write('service.worker("q")(lambda n: os.system("/bin/true &"))')
    queue.create_items(range(10))
    daemon = [BIN / "queue-service", "--app", site.app, "run"]
    outer = psutil.Process(site.start(*unshare, "--mount-proc", *daemon, app=False).pid)
    wait_until(lambda: not queue.number_of_items())
    assert wait_until(lambda: all(map(is_alive, outer.children(recursive=True))), timeout=10)


PROGRAM = """
import subprocess

@service.worker("q", max_attempts=1)
def work(n):
    script = f"echo $$ >> {HERE}/notes; until [ -e {HERE}/go ]; do /bin/sleep 0.05; done"
    subprocess.run(["/bin/sh", "-c", script], check=True)
"""


@on_sqlite
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_commands_group_lets_a_workers_program_finish(site, queue, number):
    site.write(PROGRAM)
    queue.create_item(1)
    daemon = site.start("queue-service", "run", "--grace", 60)
    site.wait_for_notes()
    site.signal_all(daemon, number)
    site.raise_flag("go")
    assert site.finish(daemon).returncode == 0
    assert (queue.number_of_items(), queue.failed_items(), len(site.notes())) == (0, [], 1)


@on_sqlite
@pytest.mark.parametrize("threads", [1, 4])
def test_a_signal_to_every_process_costs_no_attempt(site, queue, threads):
    site.write(PROGRAM)
    queue.create_items(range(threads))
    daemon = site.start("queue-service", "run", "--grace", 60, "--threads", threads)
    programs = site.wait_for_notes(threads)
    for pid in [daemon.pid, *(c.pid for c in psutil.Process(daemon.pid).children()), *programs]:
        os.kill(int(pid), signal.SIGTERM)  # as systemd does by default
    assert site.finish(daemon).returncode == 0
    assert [item.attempts for item in queue.claim_items(9)] == [1] * threads


@on_sqlite
def test_an_item_that_signals_its_own_process_group_uses_its_attempts(site, queue):
    site.write("""
        import subprocess

        @service.worker("q", max_attempts=1)
        def work(script):
            subprocess.run(["/bin/sh", "-c", script], check=True)
    """)
    queue.create_items(["kill 0; /bin/sleep 9", "true"])
    assert site.run("queue-cron").returncode == 1
    assert (len(queue.failed_items()), queue.number_of_items()) == (1, 0)


@on_sqlite
def test_under_nohup_a_hangup_is_ignored(site, queue):
    site.write('service.worker("q")(note)')
    queue.create_item(1)
    nohup = shutil.which("nohup")
    daemon = site.start(nohup, BIN / "queue-service", "--app", site.app, "run", app=False)
    site.wait_for_notes()
    site.signal_all(daemon, signal.SIGHUP)
    queue.create_item(2, delay=0.3)
    assert site.wait_for_notes(2) == ["1", "2"]


@on_sqlite
def test_suspending_the_command_suspends_its_runner(site, queue):
    site.write('service.worker("q")(lambda n: note(os.getpid()))')
    queue.create_item(1)
    daemon = site.start("queue-service", "run", "--no-cron")
    runner = psutil.Process(int(site.wait_for_notes()[0]))
    wait_until(lambda: not queue.number_of_items())
    site.signal_all(daemon, signal.SIGSTOP)
    wait_until(lambda: runner.status() == psutil.STATUS_STOPPED)
    site.signal_all(daemon, signal.SIGCONT)
    queue.create_item(2)
    assert site.wait_for_notes(2)[1] == str(runner.pid)
