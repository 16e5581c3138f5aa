"""Backends for `django.tasks`, each in processes of its own on the Python that has Django 6."""

import os
import signal
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from sqlalchemy import NullPool, create_engine

from benchmarks.harness import Bench, expect, scenario
from benchmarks.results import Result
from tests.support.waiting import wait_until

_PYTHON = Path(__file__).parents[1] / ".venv/django6/bin/python"
_SITE = Path(__file__).parent / "apps/django_site.py"
_WAITING = {"ours": "qs_items", "django-tasks-db": "django_tasks_database_dbtaskresult"}
_KEPT = {"ours": "qs_results", "dj-queue": "dj_queue_jobs WHERE return_value IS NOT NULL"}


@scenario
def django_tasks(bench: Bench) -> Iterator[Result]:
    """Enqueueing and draining through django.tasks on PostgreSQL, with results kept."""
    if "postgresql" not in bench.databases:
        return
    if not _PYTHON.exists():
        raise RuntimeError("This needs Django 6, which make benchmark installs on Python 3.12.")
    ours, theirs = bench.medians(
        partial(_drain_rate, bench, "ours", bench.size(20_000, quick=1000)),
        partial(_drain_rate, bench, "dj-queue", bench.size(3000, quick=200)),
    )
    path = "Drain through `django.tasks`, PostgreSQL"
    yield Result(path, ours, "dj-queue on 32 threads", theirs, 10)
    count = bench.size(3000, quick=200)
    ours, theirs = bench.medians(*(partial(_enqueue_rate, bench, name, count) for name in _WAITING))
    yield Result("Enqueue through `django.tasks`, PostgreSQL", ours, "django-tasks-db", theirs, 1.3)


def _enqueue_rate(bench: Bench, backend: str, count: int) -> float:
    url = bench.url("postgresql")
    rate = float(subprocess.check_output(_command(backend, url, count, "enqueue")))
    expect(_count(url, _WAITING[backend]), count, "tasks stored")
    return rate


def _drain_rate(bench: Bench, backend: str, count: int) -> float:
    url = bench.url("postgresql")
    subprocess.check_call(_command(backend, url, count, "fill"))
    command = _command(backend, url, count, "drain")
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as runner:
        try:
            rate = float(runner.stdout.readline())
            wait_until(lambda: _count(url, _KEPT[backend]) == count)
        finally:
            os.killpg(runner.pid, signal.SIGKILL)
    return rate


def _command(backend: str, url: str, count: int, action: str) -> list[str]:
    return [str(_PYTHON), str(_SITE), backend, url, str(count), action]


def _count(url: str, rows: str) -> int:
    with create_engine(url, poolclass=NullPool).connect() as connection:
        return connection.exec_driver_sql(f"SELECT count(*) FROM {rows}").scalar_one()
