"""Batches: an import beside a hand-written loop, how time grows, and an import under fire."""

import csv
import os
import signal
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import date
from functools import partial
from pathlib import Path
from statistics import quantiles
from types import SimpleNamespace
from typing import Any

import psutil
import xlsxwriter
from sqlalchemy import Engine, String, create_engine, func, insert, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from benchmarks.harness import TITLES, Bench, expect, scenario, timed
from benchmarks.results import Result
from queue_service import Context, CsvRows, QueryRows, QueueService, XlsxRows

_KILLS = 10


class Base(DeclarativeBase):
    pass


class Member(Base):
    __tablename__ = "members"

    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str] = mapped_column(String(100))
    name: Mapped[str] = mapped_column(String(100))


_INSERT = insert(Member.__table__)
#: Ways to write one row, given something with a `session` and a `connection`.
_WRITERS: dict[str, Callable[[Any, Any], object]] = {
    "ORM": lambda to, row: to.session.add(Member(email=row["email"], name=row["name"])),
    "Core": lambda to, row: to.connection.execute(_INSERT, row),
}


def import_members(context: Context, path: str, style: str) -> None:
    context.each(CsvRows(path, columns=["email", "name"]), partial(_WRITERS[style], context))


def import_workbook(context: Context, path: str) -> None:
    def add(row: dict[str, str]) -> None:
        context.connection.execute(_INSERT, {"email": row["email"], "name": row["name"]})

    context.each(XlsxRows(path, columns=["email", "name"]), add)


@scenario
def batch_import(bench: Bench) -> Iterator[Result]:
    """A CSV import, beside a loop that makes the same inserts and commits every 1,000 rows."""
    for database in bench.databases:
        for style in _WRITERS:
            count = bench.size(50_000 if database == "sqlite" else 12_000, quick=500)
            path = _write_csv(bench, count)
            trials = (partial(t, bench, database, path, count, style) for t in (_import, _loop))
            ours, theirs = (count / seconds for seconds in bench.medians(*trials))
            title = f"Import CSV rows, {style}, {TITLES[database]}"
            yield Result(title, ours, "A hand-written loop", theirs, target=0.8)


@scenario
def batch_growth(bench: Bench) -> Iterator[Result]:
    """How much longer ten times the rows, operations or results take."""
    for what, trial, full in (
        ("CSV rows", _csv_rows, 20_000),
        ("query rows", _query_rows, 20_000),
        ("operations", _operations, 200),
        ("results", _results, 20_000),
    ):
        count = bench.size(full, quick=full // 100)
        large, small = bench.medians(
            partial(trial, bench, 10 * count), partial(trial, bench, count)
        )
        title = f"A batch of {10 * count:,} {what}, SQLite"
        yield Result(title, large, f"{count:,}", small, target=12, unit="s", at_most=True)


@scenario
def batch_kills(bench: Bench) -> Iterator[Result]:
    """An import of a million rows that is killed ten times, while the app writes to its file."""
    count = bench.size(1_000_000, quick=50_000)
    engine, service = _site(bench, "sqlite")
    batch = service.batch("Import", lease_time=1)
    batch_id = batch.add_operation(import_members, _write_csv(bench, count), "Core").start()
    waits = []
    with closing(sqlite3.connect(engine.url.database or "", isolation_level=None)) as app:
        app.execute("CREATE TABLE visits (n)")

        def visit() -> None:
            began = time.perf_counter()
            app.execute("INSERT INTO visits VALUES (1)")
            waits.append(time.perf_counter() - began)

        peak = _run_through_kills(engine, service, batch_id, count, visit)
    _expect_members(engine, count)
    title = f"Import {count:,} rows, killed {_KILLS} times, SQLite"
    yield Result(f"{title}: memory", peak / 2**20, target=120, unit="MB", at_most=True)
    p99 = 1000 * quantiles(waits, n=100, method="inclusive")[-1]
    yield Result(f"{title}: the app's writes, p99", p99, target=250, unit="ms", at_most=True)


@scenario
def workbook(bench: Bench) -> Iterator[Result]:
    """A workbook of eight columns: its import through ten kills, and how its time grows."""
    count = bench.size(200_000, quick=50_000)
    path, tenth = _write_workbook(bench, count), _write_workbook(bench, count // 10)
    engine, service = _site(bench, "sqlite")
    batch_id = service.batch("Import", lease_time=1).add_operation(import_workbook, path).start()
    peak = _run_through_kills(engine, service, batch_id, count)
    _expect_members(engine, count)
    title = f"Import a workbook of {count:,} rows, killed {_KILLS} times, SQLite: memory"
    yield Result(title, peak / 1e6, target=200, unit="MB", at_most=True)

    def read(path: str, count: int) -> float:
        return _each(bench.service(bench.url()), XlsxRows(path), count)

    large, small = bench.medians(partial(read, path, count), partial(read, tenth, count // 10))
    title = f"A batch of {count:,} workbook rows, SQLite"
    yield Result(title, large, f"{count // 10:,}", small, target=12, unit="s", at_most=True)


def _run_through_kills(
    engine: Engine,
    service: QueueService,
    batch_id: int,
    count: int,
    meanwhile: Callable[[], None] = lambda: None,
) -> int:
    """Return the most memory that an importing process was seen to have, in bytes."""
    command = [sys.executable, "-m", __name__, str(engine.url), str(batch_id)]
    peak = 0
    for round_ in range(1, _KILLS + 2):
        with subprocess.Popen(command, cwd=Path(__file__).parents[1]) as importer:
            memory = psutil.Process(importer.pid).memory_info
            stop = count * round_ / (_KILLS + 1)
            while service.batch_progress(batch_id).current < stop and importer.poll() is None:
                peak = max(peak, memory().rss)
                meanwhile()
                time.sleep(0.03)
            if round_ <= _KILLS:
                importer.kill()
        expect(importer.returncode, -signal.SIGKILL * (round_ <= _KILLS), "as the exit code")
    return peak


def _write_workbook(bench: Bench, count: int) -> str:
    """Like Excel's own, it has shared strings, and like LibreOffice's, a height for each row."""
    path = bench.folder() / "members.xlsx"
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["Email", "Name", "Street", "City", "Number", "Fee", "Since", "Paid"])
        for n in range(1, count + 1):
            texts = [f"member{n}@example.org", f"Member {n}", f"Street {n}", f"City {n % 100}"]
            sheet.write_row(n, 0, [*texts, n, n / 7, date(2027, 1, 1 + n % 28), n % 2 == 0])
            sheet.set_row(n, 13)
    return os.fspath(path)


def _write_csv(bench: Bench, count: int) -> str:
    path = bench.folder() / "members.csv"
    with open(path, "w") as file:
        file.write("email,name\n")
        file.writelines(f"member{n}@example.org,Member {n}\n" for n in range(count))
    return os.fspath(path)


def _site(bench: Bench, database: str) -> tuple[Engine, QueueService]:
    engine = create_engine(bench.url(database))
    Base.metadata.create_all(engine)
    service = bench.service(engine)
    service.operation(import_members)
    service.operation(import_workbook)
    return engine, service


def _expect_members(engine: Engine, count: int) -> None:
    with engine.connect() as connection:
        found = connection.execute(select(func.count(), func.count(Member.email.distinct()))).one()
    engine.dispose()
    expect(tuple(found), (count, count), "members and distinct addresses")


def _run(service: QueueService, *calls: tuple[Any, ...]) -> float:
    def work() -> None:
        batch = service.batch("Benchmark")
        for call in calls:
            batch.add_operation(*call)
        expect(service.process_batch(batch.start(), None).error, None, "as the batch's error")

    return timed(work)


def _import(bench: Bench, database: str, path: str, count: int, style: str) -> float:
    engine, service = _site(bench, database)
    seconds = _run(service, (import_members, path, style))
    _expect_members(engine, count)
    return seconds


def _loop(bench: Bench, database: str, path: str, count: int, style: str) -> float:
    engine, _ = _site(bench, database)

    def work() -> None:
        with open(path, newline="") as file, engine.connect() as connection, Session(engine) as orm:
            write = partial(_WRITERS[style], SimpleNamespace(session=orm, connection=connection))
            commit = orm.commit if style == "ORM" else connection.commit
            for number, row in enumerate(csv.DictReader(file), 1):
                write(row)
                if number % 1000 == 0:
                    commit()
            commit()

    seconds = timed(work)
    _expect_members(engine, count)
    return seconds


def _csv_rows(bench: Bench, count: int) -> float:
    return _each(bench.service(bench.url()), CsvRows(_write_csv(bench, count)), count)


def _query_rows(bench: Bench, count: int) -> float:
    engine, service = _site(bench, "sqlite")
    with engine.begin() as connection:
        connection.execute(_INSERT, [{"email": "", "name": ""}] * count)
    engine.dispose()
    return _each(service, QueryRows(select(Member.id)), count)


def _each(service: QueueService, source: Any, count: int) -> float:
    seconds = _run(service, (service.operation(lambda context: context.each(source, len)),))
    expect(service.batches()[0].current, count, "rows")
    return seconds


def _operations(bench: Bench, count: int) -> float:
    service = bench.service(bench.url())
    return _run(service, *[(service.operation(lambda context: context.results.append(1)),)] * count)


def _results(bench: Bench, count: int) -> float:
    service = bench.service(bench.url())

    @service.operation
    def collect(context: Context) -> None:
        context.results.extend(range(100))
        context.finished = len(context.results) / count

    return _run(service, (collect,))


if __name__ == "__main__":  # the process that `batch_kills` and `workbook` kill
    with QueueService(sys.argv[1]) as own:
        own.operation(import_members)
        own.operation(import_workbook)
        own.process_batch(int(sys.argv[2]), None)
