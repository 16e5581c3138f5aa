"""`queue-cron` as a crontab meets it: any directory, a bare environment."""

import pytest

from tests.support.servers import free_port

on_sqlite = pytest.mark.only("sqlite")

APP = """
@service.worker("q", max_attempts=2)
def work(data):
    if data == "retry":
        raise ValueError
    if data != "fine":
        raise Fail(data)
"""


def test_it_is_silent_when_all_is_well_retries_included(site, queue):
    site.write(APP)
    queue.create_items(["fine", "retry"])
    done = site.run("queue-cron")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert (queue.number_of_items(), queue.stats().delayed) == (1, 1)


@on_sqlite
def test_failures_give_a_short_harmless_digest_and_exit_1(site, queue):
    site.write(APP)
    queue.create_items(["\x1b[2Jwiped\x07"] * 300 + ["fine"])
    done = site.run("queue-cron", "-v")
    assert done.returncode == 1
    assert done.stdout.startswith("1 processed, 0 retried, 300 failed")
    assert len(done.stderr.splitlines()) == 11
    assert "290 more" in done.stderr
    assert "\x1b" not in done.stderr


@on_sqlite
def test_the_app_can_be_named_in_each_way(site, queue):
    site.write(APP)
    (site.folder / "shop").mkdir()
    (site.folder / "shop/__init__.py").touch()
    (site.folder / "shop/tasks.py").write_text("from jobs import service as renamed")
    for arguments, options in [
        (["--app", f"{site.app}:service"], {}),
        (["--app", "jobs.py"], {"cwd": site.folder}),
        (["--app", "shop.tasks:renamed", "--chdir", site.folder], {}),
        (["--app", site.folder / "shop/tasks.py"], {}),
        ([], {"env": {"QUEUE_SERVICE_APP": str(site.app)}}),
    ]:
        queue.create_item("fine")
        done = site.run("queue-cron", "q", *arguments, app=False, **options)
        assert (done.stderr, queue.number_of_items()) == ("", 0)


@on_sqlite
@pytest.mark.parametrize(
    ("code", "arguments", "message"),
    [
        ("", ["--app", "/nowhere/jobs.py"], "/nowhere/jobs.py is not"),
        ("", ["--app", "no.such"], "no module 'no.such'"),
        ("", ["--time-limit", "soon"], "90s, 5m or 2h"),
        ("", ["--chdir", "/nowhere"], "Cannot change"),
        ("", ["typo"], "No worker is registered for 'typo'"),
        ("import missing", [], "No module named 'missing'"),
        ("def broken(:", [], "jobs.py, line"),
        ("os._exit(7)", [], "while it imported the app"),
        ("del service", [], "no QueueService"),
        ("other = QueueService('memory://')", [], "several services"),
        ("service = QueueService('nonsense')", [], "valid URL"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_no_traceback(site, code, arguments, message):
    site.write(code)
    done = site.run("queue-cron", "--processes", 2, *arguments)
    assert (done.returncode, done.stderr.count(message)) == (2, 1)
    assert "Traceback" not in done.stderr


@on_sqlite
def test_only_migrate_creates_a_file_at_a_relative_path(site):
    site.url = "sqlite:///relative.db"
    site.write(APP)
    done = site.run("queue-cron", cwd=site.folder)
    assert (done.returncode, (site.folder / "relative.db").exists()) == (2, False)
    assert "queue-service migrate" in done.stderr
    assert site.run("queue-service", "migrate", cwd=site.folder).returncode == 0
    assert site.run("queue-cron", "--chdir", site.folder).returncode == 0


@on_sqlite
@pytest.mark.parametrize("scheme", ["postgresql", "mysql"])
def test_an_unreachable_database_exits_3_without_its_password(site, scheme):
    site.url = f"{scheme}://me:s3cret@127.0.0.1:{free_port()}/db"
    site.write(APP)
    done = site.run("queue-cron")
    assert (done.returncode, len(done.stderr.splitlines())) == (3, 1)
    assert "s3cret" not in done.stderr


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    "command", [["queue-cron"], ["queue-service", "cron"], ["queue-service", "run"]], ids=" ".join
)
def test_an_app_with_nothing_to_run_is_refused(site, command):
    site.write()
    done = site.run(*command, timeout=20)
    assert (done.returncode, "registers no workers" in done.stderr) == (2, True)
