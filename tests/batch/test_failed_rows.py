import csv
import io
from functools import partial

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import text

from queue_service import CsvRows, Fail, XlsxRows
from queue_service.batch.failed_rows import save_failed_rows
from queue_service.batch.sources.formulas import escape, unescape
from tests.support.batches import write_workbook

RISKY = [
    *("=1+1", "+49 30 1234", "-2+3", "-12.50", "@SUM(1)", " =1", "\t=1", "\r=1", "'=1", "''+1"),
    *("'plain", "a;=1", 'a,"=1', "a\n=1", "007", "é €", "_x000D_", "#N/A"),
]


def formulas(content):
    """The cells that a spreadsheet would run, with whichever separator it expects."""
    tables = (csv.reader(io.StringIO(content, newline=""), delimiter=each) for each in ",;\t")
    cells = [cell.lstrip() for table in tables for row in table for cell in row]
    return [cell for cell in cells if cell[:1] in tuple("=+-@")]


@pytest.fixture
def upload(service, tmp_path):
    """Imports a file, and returns the rows that were accepted and the files of failed rows."""
    current = {}

    @service.operation
    def load(context):
        def check(row):
            if row["ok"] != "yes":
                raise Fail("=Say yes, 🎉.")
            context.results.append([dict(row), row.cells])

        context.each(current["source"], check, max_errors=None)

    def upload(source):
        current["source"] = source
        progress = service.process_batch(service.batch("T").add_operation(load).start(), None)
        assert progress.error is None
        saved = save_failed_rows(service.batch_manager, progress, tmp_path, for_operator=False)
        return service.batch_results(progress.batch_id), saved

    return upload


def expected(values):
    return [[{"=text": value, "ok": "yes"}, [value, "", "yes"]] for value in values]


@settings(max_examples=500)
@given(st.text(st.sampled_from("=+-@'\",; \t\r\n\xa0a1."), max_size=8))
def test_escaping_leaves_no_formula_and_can_be_undone(cell):
    assert unescape(escape(cell)) == cell
    line = io.StringIO()
    csv.writer(line).writerow(["a", escape(cell), "b"])
    assert formulas(line.getvalue()) == []


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("delimiter", "options"),
    [
        (",", {}),
        (";", {"columns": ["ok"], "encoding": "cp1252"}),
        ("\t", {"columns": ["=text", "ok"], "encoding": "utf-16"}),
        (":", {"delimiter": ":"}),
    ],
)
def test_failed_csv_rows_are_corrected_and_read_again_as_they_were(
    upload, tmp_path, delimiter, options
):
    encoding = options.get("encoding", "utf-8-sig")
    with open(path := tmp_path / "in.csv", "w", encoding=encoding, newline="") as file:
        rows = [["Title"], [], ["=Text", "", "OK"], ["a", "", "yes"]]
        csv.writer(file, delimiter=delimiter).writerows(rows + [[v, "", "nope"] for v in RISKY])
    for correct_ones in (["a"], []):  # The second time, nothing has been corrected.
        accepted, [path] = upload(CsvRows(path, **options))
        assert accepted == expected(correct_ones)
        content = path.read_bytes().decode(encoding)
        assert formulas(content) == []
        assert content.count("Why this row failed") == 1
    path.write_bytes(content.replace("nope", "yes").encode(encoding))
    assert upload(CsvRows(path, **options)) == (expected(RISKY), [])


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("sheet", [None, "Second", 1])
def test_failed_workbook_rows_are_a_workbook_that_reads_again(upload, tmp_path, sheet):
    values = [*RISKY, "a\x01b"]
    rows = [["=Text", "", "OK"], *([value, "", "nope"] for value in values)]
    write_workbook(tmp_path / "in.xlsx", First=[], Second=rows)
    _, [path] = upload(XlsxRows(tmp_path / "in.xlsx", sheet=sheet))
    assert path.name == "failed-rows.xlsx"
    _, [path] = upload(XlsxRows(path, sheet=sheet))
    workbook = openpyxl.load_workbook(path)
    assert workbook.active.column_dimensions["B"].width > 50  # The reasons can be read.
    assert {c.data_type for row in workbook.active for c in row if c.value} == {"s"}
    assert [cell.value for cell in workbook.active[2]][:3] == ["2", "=Say yes, 🎉.", "=1+1"]
    for row in list(workbook.active)[1:]:
        row[4].value = "yes"
    workbook.save(path)
    assert upload(XlsxRows(path, sheet=sheet)) == (expected(values), [])


def test_a_row_error_keeps_the_cells_as_the_file_had_them(service, run, tmp_path):
    def spoil(row):
        row.clear()
        row.cells.clear()
        raise ValueError("secret")

    long = ",".join(["x" * 100_000] * 3)
    (path := tmp_path / "in.csv").write_text(f"A,B,C\n1,\0🎉\n1,2,3,4\n{long}\n")
    source = CsvRows(path, columns=["a"])
    progress = run(lambda context: context.each(source, spoil, max_errors=None))
    short, wide, huge = service.batch_errors(progress.batch_id)
    assert (short.file.name, short.file.header) == ("in.csv", ("A", "B", "C"))
    assert (short.cells, short.reason) == (("1", "\0🎉"), "")
    assert (wide.cells, wide.reason[:24]) == (("1", "2", "3", "4"), "The row has extra cells:")
    assert (huge.cells, huge.reason[:20]) == ((), "This row is too long")


def test_a_row_that_the_database_refuses_is_explained_in_our_own_words(
    service, run, engine, backend, tmp_path
):
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE codes (code VARCHAR(3) UNIQUE)"))

    def load(context):
        insert = text("INSERT INTO codes VALUES (:code)")
        context.each(CsvRows(path), partial(context.connection.execute, insert), max_errors=None)

    (path := tmp_path / "in.csv").write_text("code\na\na\nlong\n")
    reasons = [error.reason[:21] for error in service.batch_errors(run(load).batch_id)]
    assert reasons == ["It may be a duplicate", *["A value is too long, "] * (backend != "sqlite")]


@pytest.mark.only("sqlite")
def test_an_apostrophe_in_an_ordinary_file_stays(upload, tmp_path):
    (path := tmp_path / "in.csv").write_text("=text,,ok\n'=1,,yes\n")
    assert upload(CsvRows(path)) == (expected(["'=1"]), [])
