import random
import shutil
import tracemalloc
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import text

from queue_service import QueueService, SetupError, SourceError, UsageError, XlsxRows
from queue_service.backends.sql.batches import BLOCKS
from queue_service.batch.sources import files, xlsx_rows
from queue_service.batch.sources.base import BadRow
from tests.support.batches import enter, read_all, write_workbook

CLEAN = [["email", "name"], ["a@example.org", "Åsa"], ["b@example.org", " 007"]]
ROWS = [{"email": "a@example.org", "name": "Åsa"}, {"email": "b@example.org", "name": " 007"}]
SHEET, STRINGS = "xl/worksheets/sheet1.xml", "xl/sharedStrings.xml"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "upload"  # Uploads are often stored without a suffix.


def read(path, steps=(), **options):
    return read_all(lambda: XlsxRows(path.name, **options), path.parent, steps)


def edit(path, part, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old in parts[part]
    parts[part] = parts[part].replace(old, new)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("columns", [None, ["email"], ["name", "email"]], ids=str)
@pytest.mark.parametrize(
    ("table", "numbers"),
    [
        (CLEAN, [2, 3]),
        ([[" EMail ", "Name\xa0"], *CLEAN[1:]], [2, 3]),
        ([["Members"], [], *CLEAN], [4, 5]),
        ([[], CLEAN[0], [" "], CLEAN[1], [], CLEAN[2]], [4, 6]),
        ([["", "", *row] for row in CLEAN], [2, 3]),
        ([*CLEAN[:2], [*CLEAN[2], "", "a remark"]], [2, 3]),
    ],
)
def test_a_sheet_as_people_lay_it_out_reads_like_a_clean_one(path, table, numbers, columns):
    write_workbook(path, table)
    assert read(path, columns=columns) == dict(zip(numbers, ROWS, strict=True))


@pytest.mark.parametrize("from_1904", [False, True])
def test_values_are_text(path, from_1904):
    cases = [
        *[(3.0, "", "3"), (-2.5, "0.00", "-2.5"), (0.1 + 0.2, "", "0.3"), (0, "", "0")],
        *[(1e-7, "", "0.0000001"), (1e21, "", "1" + "0" * 21), (0.25, "0%", "0.25")],
        *[(4915112345678, "", "4915112345678"), (1234, "00000", "01234"), (None, "0", "")],
        *[(True, "", "TRUE"), (False, "", "FALSE"), (7, '0 "days"', "7")],
        (date(2027, 1, 4), "DD.MM.YYYY", "2027-01-04"),
        (date(2027, 1, 4), 14, "2027-01-04"),
        (date(2027, 1, 4), 31, "2027-01-04"),
        (datetime(2027, 1, 4, 9, 30), 14, "2027-01-04T09:30:00"),
        (datetime(2027, 1, 4), "yyyy-mm-dd hh:mm", "2027-01-04T00:00:00"),
        (time(9, 30), "hh:mm", "09:30:00"),
        (timedelta(hours=26, minutes=5), "[h]:mm", "26:05:00"),
        (10**9, 14, "1000000000"),
        *((value, "", value) for value in ("a\r\nb\x01", "_x000D_", " 🎉 ", "007")),
    ]
    with xlsxwriter.Workbook(path, {"date_1904": from_1904}) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["n", "value"])
        for number, (value, code, _) in enumerate(cases, 1):
            sheet.write(number, 0, number)
            sheet.write(number, 1, value, workbook.add_format({"num_format": code or 0}))
        sheet.write_rich_string(len(cases) + 1, 1, "a ", workbook.add_format({"bold": 1}), "b")
        for number, result in enumerate([2, "ab", "#N/A"], len(cases) + 2):
            sheet.write_formula(number, 1, "=A1", None, result)
    wanted = [*(text for _, _, text in cases), "a b", "2", "ab", "#N/A"]
    assert [row["value"] for row in read(path, columns=["value"]).values()] == wanted


def test_a_formula_without_a_saved_result_is_a_bad_row_only_in_a_wanted_column(path):
    workbook = openpyxl.Workbook()
    for row in (["a", "b", "=2+2"], ["x", "=1+1"]):
        workbook.active.append(row)
    workbook.save(path)
    assert read(path, columns=["a"]) == {2: {"a": "x", "b": ""}}
    assert type(read(path, columns=["b"])[2]) is type(read(path)[2]) is BadRow


def test_inline_strings_are_read_beside_an_empty_list_of_shared_ones(path):
    write_workbook(path, [["n"], [1]])
    edit(path, STRINGS, b"<si><t>n</t></si>", b"")
    edit(path, SHEET, b't="s"><v>0</v>', b't="inlineStr"><is><t>n</t></is>')
    assert read(path) == {2: {"n": "1"}}


def test_a_wrong_dimension_and_cells_without_names_lose_nothing(path):
    write_workbook(path, CLEAN)
    edit(path, SHEET, b'ref="A1:B3"', b'ref="A1"')
    edit(path, SHEET, b' r="', b' unknown="')
    assert list(read(path).values()) == ROWS


def test_the_sheet_is_the_one_asked_for_or_the_first_visible_one_with_the_columns(path):
    other = [["email"], ["c@example.org"]]
    write_workbook(path, Empty=[], Old=other, Notes=[["Read me"]], Members=CLEAN, Later=other)
    edit(path, "xl/workbook.xml", b'name="Old"', b'name="Old" state="hidden"')
    assert list(read(path, columns=["email"]).values()) == ROWS
    assert read(path, sheet="later ") == read(path, sheet=1) == {2: {"email": "c@example.org"}}
    with pytest.raises(SourceError, match=r"no sheet 'May'. Its sheets are: Empty, Old, Notes"):
        read(path, sheet="May")
    with pytest.raises(SourceError, match=r"missing the column 'age'.* has: email, name"):
        read(path, columns=["email", "age"])
    with pytest.raises(SourceError, match="'Notes' could hold notes or the rows"):
        read(path)
    with pytest.raises(SourceError, match="it is empty"):
        read(path, sheet=0)
    with pytest.raises(UsageError, match="sheet is -1"):
        XlsxRows(path, sheet=-1)


@settings(max_examples=30)
@given(steps=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), max_size=12))
def test_resuming_anywhere_gives_every_row_once(tmp_path_factory, steps):
    path = tmp_path_factory.getbasetemp() / "resumed.xlsx"
    write_workbook(path, [["n"], *([n] for n in range(30))])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xlsx_rows, "_BLOCK", 40)
        assert read(path, steps) == {n + 2: {"n": str(n)} for n in range(30)}


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"email\na\n", "is not an Excel workbook.* use CsvRows"),
        (b"", "is not an Excel workbook"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "old .xls format or with a password"),
        (b"PK\x03\x04 and no more", "is damaged"),
    ],
)
def test_another_kind_of_file_is_named(path, content, complaint):
    path.write_bytes(content)
    with pytest.raises(SourceError, match=complaint):
        read(path)


@pytest.mark.parametrize(
    ("part", "old", "new"),
    [
        (SHEET, b"</sheetData>", b""),
        (SHEET, b"sheetData>", b"other>"),
        (SHEET, b"<v>4</v>", b"<v>99</v>"),
        (SHEET, b"<v>4</v>", b"<v>-2</v>"),
        (SHEET, b'r="B3"', b'r="ZZZZZZ3"'),
        (SHEET, b'<row r="3"', b'<row r="1"'),
        (SHEET, b'<row r="3"', b'<row r="1048577"'),
        (STRINGS, b"<sst", b'<!DOCTYPE sst [<!ENTITY a "b">]><sst'),
        ("xl/_rels/workbook.xml.rels", b"sheet1.xml", b"gone.xml"),
    ],
)
def test_a_damaged_part_is_refused_before_any_row(path, part, old, new):
    write_workbook(path, CLEAN)
    edit(path, part, old, new)
    with pytest.raises(SourceError, match="is damaged") as refusal:
        read(path)
    assert refusal.value.reason.endswith("save it again as .xlsx.")


def test_a_changed_or_lost_byte_is_refused_or_changes_no_row(path):
    write_workbook(path, CLEAN)
    whole, chance, refused = path.read_bytes(), random.Random(1), 0
    for place in chance.sample(range(len(whole)), 200):
        ending = chance.choice([b"", bytes([whole[place] ^ 255]) + whole[place + 1 :]])
        path.write_bytes(whole[:place] + ending)
        try:
            assert list(read(path).values()) == ROWS
        except SourceError as refusal:
            refused += bool(refusal.reason) or pytest.fail(str(refusal))
    assert refused > 100


@pytest.mark.parametrize(
    ("part", "old", "filler", "times", "complaint"),
    [
        (SHEET, b"</sheetData>", b"<row/>", 10**7, "unpacks to over"),
        (SHEET, b"</sheetData>", b'<row><c t="s"><v>2</v></c></row>', 2000, "unpacks to over"),
        (SHEET, b"</row></sheetData>", b'<c t="s"><v>2</v></c>', 2000, "row 2, has over 4,194,304"),
        (STRINGS, b"</t></si></sst>", b"x", 40 * 10**6, "has a row of over 4,194,304"),
        ("xl/styles.xml", b"</styleSheet>", b" ", 40 * 10**6, "over 20 MB of styles"),
    ],
    ids=["archive", "shared string", "wide row", "long string", "styles"],
)
def test_a_workbook_that_unpacks_past_a_limit_is_refused_in_little_memory(
    path, monkeypatch, part, old, filler, times, complaint
):
    monkeypatch.setattr(files, "LARGEST_WORKBOOK", 50 * 10**6)
    write_workbook(path, [["a", "b"], ["x" * 32_000]])
    edit(path, part, old, filler * times + old)
    tracemalloc.start()
    try:
        with pytest.raises(SourceError, match=complaint):
            read(path, columns=["a"])
        assert tracemalloc.get_traced_memory()[1] < 60 * 10**6
    finally:
        tracemalloc.stop()


def test_rows_whose_copy_would_be_too_large_are_refused(path, monkeypatch):
    monkeypatch.setattr(xlsx_rows, "_LARGEST_COPY", 10**6)
    write_workbook(path, [["a"], *[[random.Random(1).randbytes(16_000).hex()]] * 200])
    with pytest.raises(SourceError, match="over 1 MB even when compressed"):
        read(path)


def test_later_steps_need_only_the_database_and_leave_no_copy_behind(url, engine, ledger, tmp_path):
    def load(context, path):
        def add(row):
            enter(context.connection, int(row["n"]))

        context.each(XlsxRows(path), add, max_errors=1)

    def step(batch_id=None):
        """Each is taken by a new service, as on another host."""
        with QueueService(url) as service:
            service.operation(load)
            if not batch_id:
                batch_id = service.batch("T").add_operation(load, str(uploads / "a")).start()
            return service.process_batch(batch_id, 0)

    def blocks():
        with engine.connect() as connection:
            query = "SELECT count(*) FROM qs_batch_entries WHERE series = :series"
            return connection.scalar(text(query), {"series": BLOCKS})

    (uploads := tmp_path / "uploads").mkdir()
    write_workbook(uploads / "a", [["n", "pad"], ["bad"], *([n, "x" * 900] for n in range(300))])
    progress = step()
    assert (progress.total, blocks() > 2) == (301, True)
    shutil.rmtree(uploads)
    while not progress.done:
        progress = step(progress.batch_id)
    assert (progress.error, progress.error_count, blocks()) == (None, 1, 0)
    assert ledger() == list(range(300))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(xlsx_rows, "find_spec", lambda name: None)
    with pytest.raises(SetupError, match=r"\[xlsx\]"):
        XlsxRows("a.xlsx")
