"""Reads the sheets of an .xlsx file as rows of text, in memory that does not grow with them.

openpyxl finds the sheets, and knows number formats and dates. Its own row iterator is not used,
because that keeps every shared string and every row's height in memory, and has no limits.
"""

import errno
import os
import re
import tempfile
import zipfile
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import IO, Any, BinaryIO, NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder, XMLParser

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles import numbers
from openpyxl.utils import column_index_from_string
from openpyxl.utils.datetime import from_excel
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import ARC_STYLE, SHARED_STRINGS, SHEET_MAIN_NS

from queue_service.batch.sources import files
from queue_service.batch.sources.files import LONGEST_ROW, NO_RESULT, FileFault
from queue_service.batch.sources.header import Record

#: In bytes. The list of sheets and the styles are read whole, so they have a limit of their own.
_LARGEST_PART = 20_000_000

_LAST_ROW = 2**20
_CHUNK = 2**16
_VALUE, _FORMULA, _INLINE, _TEXT, _RUN = (
    f"{{{SHEET_MAIN_NS}}}{name}" for name in ("v", "f", "is", "t", "r")
)
#: These built-in formats are dates in East Asian locales. openpyxl does not list them.
_LOCAL_DATES = dict.fromkeys([*range(27, 32), 36, *range(50, 59)], "yyyy-mm-dd")


class Sheet(NamedTuple):
    name: str
    is_visible: bool
    #: The name of its file within the archive.
    part: str


class _Archive(zipfile.ZipFile):
    def read(self, name: str | zipfile.ZipInfo, pwd: bytes | None = None) -> bytes:
        with self.open(name) as part:
            content = part.read(_LARGEST_PART + 1)
        if len(content) > _LARGEST_PART:
            raise FileFault(
                f"has over {_LARGEST_PART // 10**6} MB of styles or names. Copy its rows into a"
                " new workbook."
            )
        return content


class _Builder(TreeBuilder):
    def doctype(self, *declared: object) -> None:
        raise ValueError("A workbook has no DOCTYPE, whose entities could expand without limit.")


class Workbook:
    """`spool` is an empty file, which takes the strings that the cells share."""

    def __init__(self, file: BinaryIO, spool: IO[bytes]) -> None:
        with _refusing_damage():
            reader = ExcelReader(file, keep_links=False)
            self._archive = reader.archive = _Archive(file)
            self._check_archive()
            reader.read_manifest()
            reader.read_workbook()
            self.sheets = [
                Sheet(sheet.name, sheet.state == "visible", relation.target)
                for sheet, relation in reader.parser.find_sheets()
                if relation.Type.endswith("/worksheet")
            ]
            if not self.sheets:
                raise ValueError("It has no worksheet.")
            self._styles = self._read_styles(reader.wb.epoch)
            self._spool, self._ends = spool, array("I", [0])
            parts = {part.ContentType: part.PartName for part in reader.package.Override}
            if SHARED_STRINGS in parts:
                self._spool_strings(parts[SHARED_STRINGS].removeprefix("/"))

    def records(self, sheet: Sheet) -> Iterator[Record]:
        """Yield the rows that have a value, each without the empty cells at its end."""
        number = 0
        with _refusing_damage():
            for row in self._children(sheet.part, "*/{*}sheetData"):
                before, number = number, int(row.get("r") or number + 1)
                if not before < number <= _LAST_ROW:
                    raise ValueError(f"Row {number} follows row {before}.")
                if cells := self._cells(row, number):
                    yield number, cells

    def _cells(self, row: Element, number: int) -> list[str]:
        cells: list[str] = []
        column, room = 0, LONGEST_ROW
        for cell in row:
            name = cell.get("r")
            column = column_index_from_string(name.rstrip("0123456789")) if name else column + 1
            if text := self._value(cell):
                if (room := room - len(text)) < 0:
                    raise FileFault(f"has over {LONGEST_ROW:,} characters. Shorten it.", row=number)
                cells += [""] * (column - len(cells))
                cells[column - 1] = text
        return cells

    def _value(self, cell: Element) -> str:
        kind, value = cell.get("t", "n"), cell.findtext(_VALUE)
        if kind == "inlineStr" and (inline := cell.find(_INLINE)) is not None:
            return _rich_text(inline)
        if not value:
            return NO_RESULT if kind != "str" and cell.find(_FORMULA) is not None else ""
        if kind == "s":
            if (index := int(value)) < 0:
                raise IndexError(index)
            start, end = self._ends[index : index + 2]
            return os.pread(self._spool.fileno(), end - start, start).decode()
        if kind == "n":
            return self._styles.get(cell.get("s", "0"), _number)(value)
        if kind == "b":
            return "TRUE" if value in ("1", "true") else "FALSE"
        if kind == "d":  # The date is in ISO 8601 already.
            return re.sub(r"T00:00:00(\.0+)?Z?$", "", value)
        return _unescaped(value)  # It is a formula's text, or an error such as #N/A.

    def _check_archive(self) -> None:
        """`zipfile` never gives more of a part than the size that is declared for it."""
        parts = self._archive.infolist()
        if sum(part.file_size for part in parts) > files.LARGEST_WORKBOOK:
            raise FileFault(files.TOO_LARGE)
        if {part.compress_type for part in parts} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            raise ValueError("No spreadsheet compresses like this.")
        if damaged := self._archive.testzip():  # This is far quicker than reading the rows.
            raise ValueError(f"{damaged} has the wrong checksum.")

    def _read_styles(self, epoch: datetime) -> dict[str, Callable[[str], str]]:
        """Return the function that writes a number in each style, by the style's index."""
        if ARC_STYLE not in self._archive.namelist():
            return {}
        parser = XMLParser(target=_Builder())
        parser.feed(self._archive.read(ARC_STYLE))
        styles = parser.close()
        codes = _LOCAL_DATES | numbers.BUILTIN_FORMATS
        for custom in styles.iterfind("{*}numFmts/{*}numFmt"):
            codes[int(custom.attrib["numFmtId"])] = custom.attrib["formatCode"]
        writers = {number: _writer(code, epoch) for number, code in codes.items()}
        return {
            str(index): writers.get(int(style.get("numFmtId", 0)), _number)
            for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        }

    def _spool_strings(self, part: str) -> None:
        for string in self._children(part, "*"):
            self._ends.append(self._ends[-1] + self._spool.write(_rich_text(string).encode()))
        self._spool.flush()

    def _children(self, part: str, path: str) -> Iterator[Element]:
        """Yield each child of the element at `path` when it is complete, and then forget it."""
        builder = _Builder()
        top = builder.start("top", {})  # Through this, we see the tree while it is being built.
        parser, parent, held = XMLParser(target=builder), None, 0
        with self._archive.open(part) as stream:
            while chunk := stream.read(_CHUNK):
                parser.feed(chunk)
                held += len(chunk)
                parent = top.find(path) if parent is None else parent
                if parent is not None and len(parent) > 1:
                    yield from parent[:-1]
                    del parent[:-1]
                    held = 0
                if parent is not None and parent not in (top[0], *top[0][-1:]):
                    break  # What follows the rows, such as links, is of no use to us.
                if held > LONGEST_ROW:
                    raise FileFault(f"has a row of over {LONGEST_ROW:,} bytes. Shorten it.")
            else:
                parser.close()
        if parent is None:
            raise ValueError(f"{part} has no {path}.")
        yield from parent


@contextmanager
def open_workbook(file: BinaryIO) -> Iterator[Workbook]:
    kind = files.kind_of(os.pread(file.fileno(), 8, 0))
    if kind == files.OLD_WORKBOOK:
        raise FileFault(f"is {kind}. Save it as .xlsx, without a password.")
    if kind != files.ZIP:
        raise FileFault(
            "is not an Excel workbook. Open it in a spreadsheet, and save it as .xlsx.",
            option="If this is CSV text, use CsvRows.",
        )
    with tempfile.TemporaryFile() as spool:
        yield Workbook(file, spool)


@contextmanager
def _refusing_damage() -> Iterator[None]:
    """The libraries raise errors of many types for a damaged file."""
    try:
        yield
    except (FileFault, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # The disk is at fault, and not the file.
        raise FileFault(
            "is damaged, or is not an Excel workbook. Open it in a spreadsheet, and save it again"
            " as .xlsx.",
            option=f"Reading it raised {error!r:.300}.",
        ) from None


def _rich_text(string: Element) -> str:
    """Join the runs of a string, without the phonetic guides that lie beside them."""
    runs = (run.findtext(_TEXT, "") for run in string.findall(_RUN))
    return _unescaped(string.findtext(_TEXT) or "".join(runs))


def _unescaped(text: str) -> str:
    """A workbook writes a character that XML forbids as `_x000D_`, in units of UTF-16."""
    if "_x" not in text:
        return text
    units: bytes = unescape(text).encode("utf-16", "surrogatepass")
    return units.decode("utf-16", "replace")


def _writer(code: str, epoch: datetime) -> Callable[[str], str]:
    if re.fullmatch("00+", code):  # This is how a postcode keeps its leading zeros.
        return lambda value: _number(value).zfill(len(code))
    if not numbers.is_date_format(code):
        return _number
    shows_time = numbers.is_datetime(code.lower()) != "date"
    return partial(_moment, epoch, numbers.is_timedelta_format(code), shows_time)


def _number(value: str) -> str:
    """Write it without an exponent, and to the 15 digits that a spreadsheet shows."""
    return value if value.isdigit() else f"{Decimal(f'{float(value) + 0:.15g}'):f}"


def _moment(epoch: datetime, is_duration: bool, shows_time: bool, value: str) -> str:
    try:
        moment: Any = from_excel(float(value), epoch, timedelta=is_duration)
    except (OverflowError, ValueError):
        return _number(value)
    if isinstance(moment, timedelta):
        minutes, seconds = divmod(round(abs(moment.total_seconds())), 60)
        return f"{'-' * (moment.days < 0)}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
    if isinstance(moment, datetime) and moment.time() == time() and not shows_time:
        moment = moment.date()
    return str(moment.isoformat())
