import csv
import io
import json
import os
import pty
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner
from sqlalchemy import column, select, table, text

from queue_service import CsvRows, QueryRows
from queue_service.cli.app import Locator
from queue_service.cli.main import main

pytestmark = pytest.mark.only("sqlite")


@pytest.fixture
def batch(service):
    """Runs `queue-service batch` on the test's own service."""
    return lambda *words: CliRunner().invoke(
        main, ["batch", *map(str, words)], obj=Locator(_service=service), catch_exceptions=False
    )


def test_run_types_its_arguments_and_reports_progress_and_row_errors(service, batch):
    @service.operation
    def divide(context, rows: int, label):
        context.message = f"{label!r}\x1b[31m"
        context.each(range(rows), lambda n: 1 / (n % 10), max_errors=None)

    done = batch("run", "divide", 120, "007", "--title", "Sums\n")
    assert done.exit_code == 0
    assert "100% Completed 120 of 120. Row errors: 12. '007'\\x1b[31m\n" in done.stdout
    assert "row 90: ZeroDivisionError: division by zero\n... and 2 more" in done.stderr

    listed = batch("list").stdout.splitlines()[1].split()
    assert (listed[:4], listed[-1]) == (["1", "succeeded", "100%", "12"], "Sums\\n")
    assert "100% (120 of 120)" in batch("show", 1).stdout
    assert json.loads(batch("show", 1, "--json").stdout)["success"] is True
    assert json.loads(batch("list", "--json").stdout)[0]["error_count"] == 12
    assert len(batch("errors", 1).stdout.splitlines()) == 12
    assert json.loads(batch("errors", 1, "--json").stdout)[-1]["row"] == 110
    assert "already succeeded" in batch("resume", 1).stdout
    assert "already ended" in batch("cancel", 1).stdout


def test_a_failed_or_cancelled_batch_resumes(service, batch):
    faults = [ValueError("not yet")]

    @service.operation
    def flaky(context):
        if faults:
            raise faults.pop()

    failed = batch("run", "flaky")
    assert failed.exit_code == 1
    assert "failed: ValueError: not yet" in failed.stderr
    assert "Traceback" not in failed.output
    assert "raise faults.pop()" in batch("show", 1).stdout
    assert batch("resume", 1, "--detach").exit_code == 0
    assert batch("cancel", 1).stdout == "Cancelled batch 1.\n"
    assert "Batch 1 succeeded" in batch("resume", 1).stdout


def test_mistakes_get_one_line_and_start_nothing(service, batch):
    @service.operation
    def count(context, rows: int):
        pass

    for words, complaint in [
        (("run", "cuont"), "The app has: count"),
        (("run", "count"), "missing a required argument: 'rows'"),
        (("run", "count", "many"), "rows cannot be 'many'"),
        *(((verb, 7), "no batch 7") for verb in ("show", "resume", "cancel", "errors")),
    ]:
        done = batch(*words)
        assert (done.exit_code, len(done.output.splitlines())) == (2, 1)
        assert complaint in done.stderr
    assert batch("list").stdout == "There are no batches.\n"


def test_errors_name_their_file_and_are_saved_without_replacing_another(service, batch, tmp_path):
    @service.operation
    def load(context, path):
        context.each(CsvRows(path), lambda row: int(row["n"]), max_errors=None)

    (tmp_path / "sums.csv").write_text("N\n1\n=x\n")
    batch("run", "load", tmp_path / "sums.csv", "--detach")
    assert batch("list").stdout.splitlines()[1].split()[1] == "waiting"
    batch("resume", 1)
    assert batch("errors", 1).stdout.startswith("row 3 of sums.csv: ValueError")
    saved = [Path(batch("errors", 1, "--save", tmp_path).stdout.strip()) for _ in range(2)]
    assert [path.name for path in saved] == ["sums-failed-rows.csv", "sums-failed-rows-2.csv"]
    assert saved[0].read_text().endswith("'=x','=x\n")


def test_errors_as_csv_hold_no_formula(service, batch, engine):
    keys = ["=1+1", " @SUM(1)", "+1", "-1", "\t=1", "a;=1", 'a;"=1', "a\r=1"]
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE cells (k TEXT)"))
        connection.execute(text("INSERT INTO cells VALUES (:k)"), [{"k": k} for k in keys])

    @service.operation
    def convert(context):
        rows = QueryRows(select(table("cells", column("k"))), "k")
        context.each(rows, lambda row: int(f"x{row.k}"), max_errors=None)

    batch("run", "convert")
    saved = batch("errors", 1, "--csv").stdout
    header, *rows = csv.reader(io.StringIO(saved))
    assert (header, len(rows)) == (["row", "error"], len(keys))
    assert "'=1+1" in [row[0] for row in rows]
    for delimiter in ",;\t":
        cells = [
            cell for row in csv.reader(io.StringIO(saved), delimiter=delimiter) for cell in row
        ]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]


WAITING = """
@service.operation
def wait(context):
    n = context.sandbox["n"] = context.sandbox.get("n", 0) + 1
    context.connection.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": n})
    context.message, context.finished = "[bold]half", n / 2
    if n == 2:
        note("waiting")
        wait_for("go")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_is_resumable_at_once(site, service, ledger, number):
    site.write(WAITING)
    process = site.start("queue-service", "batch", "run", "wait", "--lease-time", "1h")
    site.wait_for_notes()
    site.signal_all(process, number)
    done = site.finish(process)
    assert (done.returncode, ledger()) == (130, [1])
    assert done.stderr.endswith("queue-service batch resume 1\n")
    site.raise_flag("go")
    assert site.run("queue-service", "batch", "resume", 1).returncode == 0
    assert ledger() == [1, 2]


def test_a_closed_output_is_no_fault_of_the_batch(site, service, ledger):
    site.write("""
        @service.update("shop", 1)
        def chatter(context):
            wait_for("go")
            n = context.sandbox["n"] = context.sandbox.get("n", 0) + 1
            context.connection.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": n})
            context.message, context.finished = n, n / 30
    """)
    process = site.start("queue-service", "updatedb", "--yes")
    assert any(line.startswith("Running") for line in process.stdout)
    process.stdout.close()
    site.raise_flag("go")
    assert (process.wait(60), process.stderr.read(), ledger()) == (1, "", [1])


def test_a_terminal_gets_a_live_bar(site, ledger):
    site.write(WAITING)
    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "120"}
    process = site.start("queue-service", "batch", "run", "wait", stdout=theirs, env=environment)
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while more := terminal.read(4096):
            screen += more
            if b"50%" in screen:
                site.raise_flag("go")
    assert site.finish(process).returncode == 0
    assert all(part in screen.decode() for part in ("━", "[bold]half", "100%"))
