"""Writes the rows that failed in the format of their own file, to be corrected and read again."""

import codecs
import csv
import re
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from itertools import chain, count, groupby
from pathlib import Path
from typing import IO

from queue_service.batch.manager import BatchManager
from queue_service.batch.progress import Progress
from queue_service.batch.sources.base import SourceFile
from queue_service.batch.sources.formulas import escape
from queue_service.batch.sources.header import ADDED_COLUMNS
from queue_service.errors import SetupError

#: The batch's own user sees this in place of an exception's text.
UNEXPLAINED = "This row could not be processed."
_PAGE = 200
#: At the default width, a spreadsheet would show only the first word or two of a reason.
_ADDED_WIDTHS = {"A": 22, "B": 70}
#: A workbook writes these as `_x000D_`: what XML forbids or changes, and text that looks like that.
_NOT_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def save_failed_rows(
    manager: BatchManager, batch: Progress, folder: Path, *, for_operator: bool
) -> list[Path]:
    """Write a new file into the folder for each file that has failed rows, and return their paths.

    The batch's own user gets no exception's text, no key of a query, and no name of a file.
    """
    offsets = range(0, batch.error_count, _PAGE)
    errors = (error for offset in offsets for error in manager.errors(batch, _PAGE, offset))
    shown = (error for error in errors if for_operator or error.file)
    paths = []
    for file, group in groupby(shown, lambda error: error.file):
        rows = (
            (str(e.row), e.error if for_operator else e.reason or UNEXPLAINED, *e.cells)
            for e in group
        )
        paths.append(_free_path(folder, file, is_named=for_operator))
        with paths[-1].open("xb") as target:
            _write(target, file, rows)
    return paths


def _free_path(folder: Path, file: SourceFile | None, *, is_named: bool) -> Path:
    stem, suffix = "failed-rows", ".xlsx" if file and not file.delimiter else ".csv"
    if file and is_named:
        stem = re.sub(r"\W+", "-", f"{Path(file.name).stem:.40}-{stem}").lstrip("-")
    paths = (folder / f"{stem}{f'-{number}' * (number > 1)}{suffix}" for number in count(1))
    return next(path for path in paths if not path.exists())


def _write(target: IO[bytes], file: SourceFile | None, rows: Iterable[Sequence[str]]) -> None:
    if file is None:
        return _write_csv(target, chain([("row", "error")], rows), ",", "utf-8")
    rows = chain([(*ADDED_COLUMNS, *file.header)], rows)
    if file.delimiter and file.encoding:
        return _write_csv(target, rows, file.delimiter, file.encoding)
    return _write_workbook(target, rows, file.sheet)


def _write_csv(
    target: IO[bytes], rows: Iterable[Sequence[str]], delimiter: str, encoding: str
) -> None:
    if codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"  # Without the byte order mark, Excel assumes another encoding.
    # The cells came from this encoding, so only a reason can hold a character that it lacks.
    writer = csv.writer(codecs.getwriter(encoding)(target, "replace"), delimiter=delimiter)
    writer.writerows(map(escape, row) for row in rows)


def _write_workbook(
    target: IO[bytes], rows: Iterable[Sequence[str]], sheet: str | int | None
) -> None:
    """Every cell is typed and formatted as text, so none is a formula, and none needs escaping."""
    if not find_spec("openpyxl"):
        raise SetupError("These rows are from a workbook. Install queue-service's [xlsx] extra.")
    from openpyxl import Workbook
    from openpyxl.cell import Cell, WriteOnlyCell

    workbook = Workbook(write_only=True)
    for _ in range(sheet if isinstance(sheet, int) else 0):
        workbook.create_sheet().sheet_state = "hidden"  # The rows keep their sheet's index.
    worksheet = workbook.create_sheet(sheet if isinstance(sheet, str) else "Failed rows")
    workbook.active = len(workbook.sheetnames) - 1
    for letter, characters in _ADDED_WIDTHS.items():
        worksheet.column_dimensions[letter].width = characters

    def as_text(text: str) -> Cell:
        cell = WriteOnlyCell(worksheet, _NOT_XML.sub(lambda m: f"_x{ord(m[0]):04X}_", text))
        cell.data_type, cell.number_format = "s", "@"
        return cell

    for row in rows:
        worksheet.append([as_text(text) if text else None for text in row])
    workbook.save(target)
