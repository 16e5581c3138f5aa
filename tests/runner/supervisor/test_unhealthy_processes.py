"""A process that can no longer do its work is replaced, and its items lose no attempt."""

import os
import signal
import subprocess

import pytest

from tests.support.waiting import wait_until

on_sqlite = pytest.mark.only("sqlite")

LEAK = """
import resource

resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
leak = []

@service.worker("q", max_attempts=1)
def work(n{}):
    leak.extend(os.open(os.devnull, os.O_RDONLY) for _ in range(2))
    {}
"""


@pytest.mark.parametrize("write", ["pass", 'connection.execute(text("SELECT 1"))'])
def test_a_leak_of_descriptors_fails_no_item(site, queue, write):
    site.write(LEAK.format(", connection" * (write != "pass"), write))
    queue.create_items(range(100))
    done = site.run("queue-cron", "--time-limit", 80)
    assert (done.returncode, queue.number_of_items(), queue.failed_items()) == (0, 0, [])


@on_sqlite
def test_in_process_a_leak_of_descriptors_ends_the_run_with_its_cause(site, queue):
    site.write(LEAK.format("", "") + "service.run_queues()")
    queue.create_items(range(100))
    done = site.run("python", site.app, app=False)
    assert "file descriptors" in done.stderr.splitlines()[-1]
    assert (queue.failed_items(), queue.number_of_items() > 0) == ([], True)


@on_sqlite
@pytest.mark.parametrize(
    "damage",
    [
        "sys.stdout.close()",
        "os.close(1)",
        "sys.stderr.close()",
        "[leak.append(os.open(os.devnull, os.O_RDONLY)) for _ in range(999)]",
    ],
)
def test_only_the_item_that_damages_its_process_can_fail(site, queue, damage):
    site.write(f"""
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        leak = []

        @service.worker("q", max_attempts=1)
        def work(n):
            if n == 5:
                {damage}
            print(n, flush=True)
            print(n, file=sys.stderr)
    """)
    queue.create_items(range(20))
    site.run("queue-cron")
    assert ([failed.data for failed in queue.failed_items()], queue.number_of_items()) == ([5], 0)


@on_sqlite
def test_items_that_print_go_on_after_the_reader_of_stdout_has_left(site, queue):
    site.write('service.worker("q", max_attempts=1)(lambda n: print(n, flush=True))')
    daemon = site.start("queue-service", "run", "--no-cron")
    queue.create_item("first")
    assert daemon.stdout.readline() == "first\n"
    daemon.stdout.close()
    queue.create_items(range(20))
    wait_until(lambda: not queue.number_of_items())
    assert queue.failed_items() == []


@on_sqlite
def test_a_command_can_start_with_its_standard_streams_closed(site, queue):
    site.write("""
        @service.worker("q", max_attempts=1)
        def work(n):
            os.write(1, b"x" * 100)
            os.write(2, b"x" * 100)
    """)
    queue.create_items(range(20))
    done = site.run("queue-cron", preexec_fn=lambda: os.closerange(0, 3))
    assert (done.returncode, queue.number_of_items(), queue.failed_items()) == (0, 0, [])


@on_sqlite
@pytest.mark.parametrize("fault", ["raise ImportError('half a deploy')", "os._exit(4)"])
def test_a_daemon_outlives_a_broken_deploy(site, queue, fault):
    site.write(f"""
        if (HERE / "broken").exists():
            note("broken")
            {fault}
        service.worker("q")(lambda n: note(os.getpid()))
    """)
    daemon = site.start("queue-service", "run", "--no-cron")
    queue.create_item(1)
    [runner] = site.wait_for_notes()
    wait_until(lambda: not queue.number_of_items())
    site.raise_flag("broken")
    os.kill(int(runner), signal.SIGKILL)
    wait_until(lambda: site.notes().count("broken") >= 2 or daemon.poll() is not None)
    (site.folder / "broken").unlink()
    queue.create_item(2)
    wait_until(lambda: not queue.number_of_items() or daemon.poll() is not None)
    daemon.terminate()
    done = site.finish(daemon)
    assert (done.returncode, queue.number_of_items()) == (0, 0)
    assert "half a deploy" in done.stderr or "code 4" in done.stderr


@pytest.mark.only("postgresql", "mysql")
def test_an_outage_does_not_import_the_app_again(site, queue, server):
    site.write("""
        note("imported")
        service.worker("q", lease_time=1)(lambda n: (note("running"), wait_for("go")))
    """)
    queue.create_item(1)
    daemon = site.start("queue-service", "run", "--no-cron")
    site.wait_for_notes(2)
    server.crash()
    with pytest.raises(subprocess.TimeoutExpired):
        daemon.wait(2)
    server.start()
    site.raise_flag("go")
    wait_until(lambda: not queue.number_of_items())
    assert site.notes().count("imported") == 1
