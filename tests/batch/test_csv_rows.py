import csv
import gzip
import hashlib
import io
import os
import shutil
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queue_service import CsvRows, SourceError
from queue_service.batch.sources.base import BadRow, ReadContext
from tests.support.batches import read_all, write_workbook

CLEAN = "email,name\na@example.org,Åsa\nb@example.org, 007\n"
ROWS = [{"email": "a@example.org", "name": "Åsa"}, {"email": "b@example.org", "name": " 007"}]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "members.csv"


def read(path, content, steps=(), **options):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_all(lambda: CsvRows(path.name, **options), path.parent, steps)


@pytest.mark.parametrize("columns", [None, ["email"], ["name", "email"]], ids=str)
@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        (CLEAN, [2, 3]),
        (CLEAN.rstrip("\n"), [2, 3]),
        ("\ufeff" + CLEAN, [2, 3]),
        (CLEAN.replace(",", ";"), [2, 3]),
        (CLEAN.replace(",", "\t"), [2, 3]),
        (CLEAN.replace(",", "|"), [2, 3]),
        ("\ufeffsep=|\r\n" + CLEAN.replace(",", "|"), [2, 3]),
        (CLEAN.replace("\n", "\r\n"), [2, 3]),
        (CLEAN.replace("\n", "\r"), [2, 3]),
        (CLEAN.replace("\n", "\r\r\n"), [3, 5]),
        ("\n" + CLEAN.replace("\n", "\n , \n"), [4, 6]),
        (CLEAN.replace("\n", ",,\n"), [2, 3]),
        (CLEAN.replace("sa\n", "sa,\n"), [2, 3]),
        ("," + CLEAN.replace("\n", "\n,"), [2, 3]),
        ("Members\n" + CLEAN, [3, 4]),
        ("Email\n" + CLEAN, [3, 4]),
        ('"Members,\nall of them",\nJanuary,\n,\n' + CLEAN, [5, 6]),
        ("Members, January\n\n" + CLEAN.replace(",", ";"), [4, 5]),
        (CLEAN.replace("email,name", ' EMail ,"Name\xa0"'), [2, 3]),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(path, content, numbers, columns):
    assert read(path, content, columns=columns) == dict(zip(numbers, ROWS, strict=True))


def test_columns_are_spelled_as_asked_and_found_in_any_case(path):
    [row] = read(path, "E-MAIL,First  Name,Age\na,b\n", columns=["E-mail"]).values()
    assert row == {"E-mail": "a", "first name": "b", "age": ""}
    assert (row["First Name"], row.get("e-mail"), row.get("x", 1)) == ("b", "a", 1)
    assert "AGE" in row


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ("name;sum\na;1,5\nb;2,5\n", {"name": "a", "sum": "1,5"}),
        ("name,tags\na,x;y;z\nb,x;y;z\n", {"name": "a", "tags": "x;y;z"}),
        ("last, first;id\nA, B;1\nC;2\n", {"last, first": "A, B", "id": "1"}),
        ("name\nA;B\nC\nD\n", {"name": "A;B"}),
        ("name,tags\na,x|y|z\nb,x|y|z\n", {"name": "a", "tags": "x|y|z"}),
        ("tags\nx|y\n", {"tags": "x|y"}),
        ("Members, 2027\n\na,b,c\n1,2,3\n", {"a": "1", "b": "2", "c": "3"}),
    ],
)
def test_separators_within_values_and_titles_do_not_mislead(path, content, first):
    assert next(iter(read(path, content).values())) == first


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("place", range(3))
def test_a_value_that_spells_a_missing_column_is_not_taken_for_the_header(path, delimiter, place):
    rows = ["a,post", "b,post"]
    rows.insert(place, "c,Email")
    content = "\n".join(["address,contact by", *rows]).replace(",", delimiter)
    with pytest.raises(SourceError, match=f"row {place + 2} has a column's name, but could be"):
        read(path, content, columns=["email"])


@pytest.mark.parametrize("title", ["Members, January", "Date:,2027-01-04", "Date,2027-01-04\n"])
def test_a_title_as_wide_as_the_header_is_passed_over(path, title):
    assert list(read(path, f"{title}\n{CLEAN}", columns=["email"]).values()) == ROWS


@pytest.mark.parametrize(("saved", "asked"), [("e\u0301", "é"), ("É", "e\u0301")])
def test_a_column_is_found_however_its_accents_are_stored(path, saved, asked):
    assert read(path, f"{saved},b\n1,2\n", columns=[asked]) == {2: {asked: "1", "b": "2"}}


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("after_separator", ["", " "])
@pytest.mark.parametrize("cell", [' "{}"', '"{}" ', '  "{}"  '])
@pytest.mark.parametrize("name", ["Oak, Ida", 'a, ""b"" , c', 'one\n, ""two"" ,\nthree ', ""])
def test_spaces_around_a_quoted_cell_are_no_part_of_it(
    path, delimiter, after_separator, cell, name
):
    quoted = cell.format(name)
    content = f"a,{after_separator}b,{after_separator}c\n{quoted},{quoted},1\n2,3,{quoted}"
    text = name.replace('""', '"').replace(",", delimiter)
    rows = read(path, content.replace(",", delimiter), [(1, 1)])
    assert [row.cells for row in rows.values()] == [[text, text, "1"], ["2", "3", text]]


def test_a_space_after_each_separator_is_dropped_only_if_the_header_has_it_too(path):
    assert read(path, "a, b\n1, 007\n") == {2: {"a": "1", "b": "007"}}
    assert read(path, 'a,b\n5" disk, "Big" Al\n') == {2: {"a": '5" disk', "b": ' "Big" Al'}}


def test_a_column_that_is_not_wanted_may_repeat_but_never_gives_one_of_two_values(path):
    rows = read(path, "Note,Email,note\n,a,\n,b,x\nx,c,y\n", columns=["email"])
    assert [rows[2], rows[3]] == [{"email": "a", "note": ""}, {"email": "b", "note": "x"}]
    assert (rows[4], rows[4].cells) == ({"email": "c"}, ["x", "c", "y"])
    with pytest.raises(SourceError, match="repeats 'Note'"):
        rows[4].get("Note")
    with pytest.raises(SourceError, match="column 'note' repeated"):
        read(path, "Note,Email,note\n", columns=["email", "note"])


@pytest.mark.parametrize("columns", [None, ["total"]])
@pytest.mark.parametrize("last", ["", "DR"])
def test_the_cells_of_unnamed_columns_are_reached_by_position(path, columns, last):
    content = f"Day,,Total,\n1,-2.50,7.50,{last}\n2,1.00,8.50,CR\n"
    rows = read(path, content, columns=columns)
    assert rows == {2: {"day": "1", "total": "7.50"}, 3: {"day": "2", "total": "8.50"}}
    assert [rows[2].cells, rows[3].cells[3]] == [["1", "-2.50", "7.50", last], "CR"]


def test_a_trailing_separator_on_every_line_does_not_hide_a_shifted_row(path):
    rows = read(path, "email,name,\na,Ida,\nb,Oak, Ida,\n")
    assert (rows[2]["name"], type(rows[3])) == ("Ida", BadRow)


@pytest.mark.parametrize("data", [1, 2, 300])
@pytest.mark.parametrize(
    "preamble",
    [
        'Holder:,Club 7\nBalance,"2,000.00"\n\nEntries\n',
        "Holder,Club\nKind,Savings\nEntries\n",
        "Holder,Club,,\n,,,\nKind,Savings,,\n,,,\n",
        "Holder:,Club\nBalance:,20\n",
        "Entry,,Amount,\n",
        "From,2027-01-01,To,2027-01-31\n\n",
    ],
)
def test_a_preamble_is_never_taken_for_the_header(path, preamble, data):
    content = preamble + "Day,Text,Out,In\n" + "2027-01-04,Fee,1.00,\n" * data
    with pytest.raises(SourceError, match=r"could be a title or the header.* give columns="):
        read(path, content)
    rows = list(read(path, content, columns=["day"]).values())
    assert rows == [{"day": "2027-01-04", "text": "Fee", "out": "1.00", "in": ""}] * data


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1", "utf-16"])
def test_a_workbook_is_named_as_one_whatever_the_encoding(path, encoding):
    write_workbook(path, [["email"], ["a"]])
    with pytest.raises(SourceError, match=r"is a workbook.* use XlsxRows") as refusal:
        read(path, path.read_bytes(), encoding=encoding)
    assert "XlsxRows" not in refusal.value.reason


def test_a_row_with_extra_cells_is_a_bad_row(path):
    rows = read(path, "email\na\nSmith, J\nb,\n", columns=["email"])
    assert (rows[2], type(rows[3]), rows[4]) == ({"email": "a"}, BadRow, {"email": "b"})


@pytest.mark.parametrize(
    ("content", "options", "complaint"),
    [
        (CLEAN.encode("cp1252"), {}, "row 2, is not UTF-8 text"),
        (b'a,b\n"1\n2",3\n' + b"1,2\n" * 50_000 + b"\xe9,1\n", {}, "row 50003, is not UTF-8"),
        (CLEAN.encode("utf-16"), {"columns": ["email"]}, "row 1, is not UTF-8"),
        ("a,b\n1,2\n".encode("utf-16-le"), {}, "row 1, is not UTF-8"),
        (CLEAN, {"encoding": "utf-16"}, "row 1, is not UTF-16"),
        ("T\n" + CLEAN, {"columns": ["mail"]}, "missing the column 'mail'.* row 2, has: email, n"),
        ("a,b,A \n1,2,3\n", {}, "column 'a' repeated in its header, in row 1"),
        (CLEAN + 'c,"open\nd,e\n', {}, "row 4, has an unclosed quote"),
        (CLEAN + 'c,"open\nd,"e"\n', {}, "row 4, has an unclosed quote"),
        (CLEAN + 'c,"open\n' + "d,e\n" * 50_000, {}, "row 4, has an unclosed quote"),
        ("\n , \n", {"columns": ["email"]}, "it is empty"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", {}, "is a workbook in the old .xls format"),
        (gzip.compress(CLEAN.encode(), mtime=0), {}, "is compressed with gzip"),
        (CLEAN + 'c, "open\nd,e\n', {}, "row 4, has an unclosed quote"),
        ("a" * 100_001 + "\n1\n", {}, "row 1, is a header of over 100,000 characters"),
        ("a,b;c\n1,2;3\n", {}, "could be ',' or ';'"),
        ("All members\n\nemail\na\n", {}, "row 1 could be a title or the header"),
        ("name\nSmith, J\nDoe, K\n", {}, "row 1 could be a title or the header"),
        ("email\na\nb,c\nd,\n", {}, "row 1 could be a title or the header"),
        ("name,,\nAnn,1,2\nBo,3,4\n", {}, "row 1 could be a title or the header"),
        ("day;\n2027-01-04;Fee\n2027-01-05;Rent\n", {}, "row 1 could be a title or the header"),
        (CLEAN, {"columns": ["a", "b"]}, "missing the columns 'a', 'b'.* rename them"),
        ("Members, 2027\na,b,c\n1,2,3\n", {}, "could be a title or the header"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_broken_or_ambiguous_file_is_refused_before_any_row(path, content, options, complaint):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(SourceError, match=complaint) as refusal:
        CsvRows(path, **options).start(ReadContext(path.parent, None, None))
    assert refusal.value.reason.startswith("The file")
    assert not any(word in refusal.value.reason for word in (path.name, "="))


def test_what_is_no_file_is_refused(path):
    context = ReadContext(path.parent, None, None)
    with pytest.raises(SourceError, match="No such file"):
        CsvRows(path).start(context)
    os.mkfifo(path)
    with pytest.raises(SourceError, match="not a file that can be read twice"):
        CsvRows(path).start(context)


CELLS = st.text(st.sampled_from('a1 ,;\t"\r\n\\é€🎉\ufeff\u2028\x85'), max_size=5)
STEPS = st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), max_size=12)


@settings(max_examples=200)
@given(
    table=st.lists(st.tuples(CELLS, CELLS), max_size=12),
    steps=STEPS,
    delimiter=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    codec=st.sampled_from(["utf-8", "utf-16-le", "utf-16-be"]),
    # Puts the rows across the edge of a block of the decoder.
    padding=st.sampled_from([0, 4060, 8150]),
)
def test_resuming_anywhere_gives_the_rows_that_were_written(
    tmp_path_factory, table, steps, delimiter, ending, codec, padding
):
    def line(cells):
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerow(cells)
        return text.getvalue().removesuffix("\r\n") + ending

    content = "\ufeff" + "".join(map(line, [["T" * (padding + 1)], ["a", "b"], *table]))
    path = tmp_path_factory.getbasetemp() / "resumed.csv"
    rows = read(path, content.encode(codec), steps, columns=["a", "b"], encoding=codec[:6])
    assert rows == {n: {"a": a, "b": b} for n, (a, b) in enumerate(table, 3) if (a + b).strip()}


def test_a_cursor_of_the_first_release_goes_on(path):
    path.write_text("Email, Name\na, Ida\nb, Eva\n")
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    cursor = {"stamp": "", "digest": digest, "delimiter": ",", "keys": ["email", "name"]}
    cursor |= {"position": "0", "row": 1, "skip": 2}
    page = CsvRows(path).read(ReadContext(path.parent, None, None), cursor, 5)
    assert (page.rows, page.label(0)) == ([{"email": "b", "name": " Eva"}], 3)
    assert page.file.header == ("email", "name")


def test_resuming_does_not_go_over_the_earlier_rows(path, monkeypatch):
    path.write_text("n\n" + "".join(f"{n}\n" for n in range(5000)))
    source, context = CsvRows(path), ReadContext(path.parent, None, None)
    cursor = source.read(context, source.start(context)[0], 4990).cursor_after(4990)
    lines, reader = [], csv.reader

    def spy(given, **options):
        return reader((lines.append(line) or line for line in given), **options)

    monkeypatch.setattr(csv, "reader", spy)
    assert source.read(context, cursor, 2).rows == [{"n": "4990"}, {"n": "4991"}]
    assert lines == ["4990\n", "4991\n"]


def test_a_batch_finds_its_file_from_anywhere_and_refuses_it_once_changed(
    service, path, monkeypatch
):
    seen = []
    original = "n\n" + "".join(f"{n}\n" for n in range(10, 99)) + "1,2\n"
    path.write_text(original)

    @service.operation
    def load(context, name):
        context.each(CsvRows(name), lambda row: seen.append(int(row["n"])), max_errors=1)

    monkeypatch.chdir(path.parent)
    batch_id = service.batch("T").add_operation(load, path.name).start()
    monkeypatch.chdir("/")
    assert service.process_batch(batch_id, 0).total == 90

    before = path.stat()
    path.write_text(original.replace("98", "89"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert f"from row {len(seen) + 2} on" in service.process_batch(batch_id, None).error

    path.with_name("backup").write_text(original)
    shutil.move(path.with_name("backup"), path)
    service.resume_batch(batch_id)
    assert service.process_batch(batch_id, None).success
    assert seen == list(range(10, 99))
    [error] = service.batch_errors(batch_id)
    assert str(error).startswith("row 91: The row has extra cells")


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("start", "filler", "row"),
    [("", "x", 1), ("a,b\n1,2\n", "xyz" * 9 + ",", 3), ("a\n", '"' + "x" * 99 + '\n",', 2)],
    ids=["no line end", "long row", "row of many lines"],
)
def test_a_huge_row_is_refused_in_little_memory(run, tmp_path, start, filler, row):
    path = tmp_path / "huge.csv"
    path.write_text(start + filler * (40_000_000 // len(filler)))
    tracemalloc.start()
    try:
        progress = run(lambda context: context.each(CsvRows(path), id))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert f"row {row}, has over 4,194,304 characters" in progress.error
    assert peak < 30_000_000
