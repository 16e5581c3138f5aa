"""The Django app. Most cases are in django_project/shop/cases, for Django's own test runner."""

import json

import pytest
from sqlalchemy import inspect

from queue_service import QueueService, SetupError
from tests.support.django import assert_tests_pass, manage, python_with_django_6

CASES = [f"shop.cases.{name}" for name in ("atomic", "dashboard", "enqueueing", "querysets")]


def run_cases(url, cases, tmp_path, *, in_memory=False, database=None, **options):
    if url.startswith("sqlite") and not in_memory:
        database = {"TEST": {"NAME": str(tmp_path / "test.db")}}
    assert_tests_pass(manage(url, "test", "--noinput", *cases, database=database, **options))


def test_the_cases_pass_and_leave_the_real_database_alone(url, engine, tmp_path):
    run_cases(url, CASES, tmp_path)
    assert inspect(engine).get_table_names() == []


@pytest.mark.only("sqlite")
def test_the_cases_pass_on_an_in_memory_database(url, tmp_path):
    run_cases(url, CASES, tmp_path, in_memory=True)


def test_the_tasks_backend_passes_its_cases(url, engine, tmp_path):
    with engine.connect():
        if engine.name == "mysql" and engine.dialect.server_version_info < (8, 4):
            pytest.skip("Django 6 needs MySQL 8.4")
    cases, database = ["shop.cases.tasks"], None
    if url.startswith("postgresql"):  # Once is enough for the others on Django 6, and for its pool.
        cases, database = cases + CASES, {"OPTIONS": {"pool": True}}
    run_cases(url, cases, tmp_path, python=python_with_django_6(), database=database)


def test_the_commands_do_their_work_after_migrate(url, engine):
    early = manage(url, "queue_service", "enqueue", "add_member", '{"name": "early"}')
    assert (early.returncode, "Run: manage.py migrate" in early.stderr) == (2, True), early.stderr
    assert manage(url, "migrate", "--run-syncdb").returncode == 0
    with QueueService(url, auto_migrate=False) as service:
        service.queue("add_member").create_items([{"name": "a"}, {"name": "b"}])
    done = manage(url, "queue_cron", "add_*", "-v", "--threads", 2, "--settings", "settings")
    assert (done.returncode, done.stdout[:11]) == (0, "2 processed"), done.stderr
    assert manage(url, "queue_service", "updatedb", "--yes").returncode == 0
    with engine.connect() as connection:
        names = connection.exec_driver_sql("SELECT name FROM shop_member ORDER BY name")
        assert names.scalars().all() == ["a", "b", "updated"]


@pytest.mark.only("sqlite")
def test_the_commands_can_be_called_from_python_and_give_their_own_help(url):
    code = """
import io, sys
from django.core.management import call_command
call_command("migrate", run_syncdb=True, verbosity=0)
call_command("queue_service", "schedules", "--json", stdout=(out := io.StringIO()))
sys.stderr.write(out.getvalue())
"""
    assert json.loads(manage(url, "shell", "-c", code).stderr)[0]["name"] == "hook"
    assert "--time-limit" in manage(url, "help", "queue_cron").stdout


@pytest.mark.only("sqlite")
def test_what_cannot_keep_the_guarantee_is_refused_with_its_cause(url):
    code = """
from django.core.management import call_command
from queue_service.contrib.django import service
from queue_service.testing import Harness
call_command("migrate", run_syncdb=True, verbosity=0)

@service.operation
async def import_later(context): ...

for attempt in (lambda: call_command("check"), Harness(service).__enter__):
    try:
        attempt()
    except Exception as error:
        print(error)
print(service.process_batch(service.batch("Async").add_operation(import_later).start()).error)
"""
    done = manage(url, "shell", "-c", code)
    for words in ("import_later is async", "on the real database", "needs a transaction"):
        assert words in done.stdout, done.stdout + done.stderr


def test_atomic_is_refused_outside_django():
    with QueueService("memory://") as service:
        for decorator in (service.task, service.cron):
            with pytest.raises(SetupError, match=r"queue_service\.contrib\.django"):
                decorator(atomic=True)(lambda: None)
