"""The rows of an Excel workbook.

A workbook can only be read from its start. So the first step copies its rows into the batch's
blocks, and every later step, on any host, reads from there.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from queue_service.batch.sources import files
from queue_service.batch.sources.base import BadRow, Blocks, Page, ReadContext, Source, SourceFile
from queue_service.batch.sources.files import NO_RESULT, FileFault
from queue_service.batch.sources.header import Header, Record, find_header, fold
from queue_service.batch.sources.table import Columns, FileRow, Table
from queue_service.errors import SetupError, UsageError
from queue_service.tracebacks import storable

if TYPE_CHECKING:
    from queue_service.batch.sources.workbook import Sheet, Workbook

#: A block holds about this many bytes of rows, as lines of JSON, before it is compressed.
_BLOCK = 2**16
#: In bytes. The first step holds all the blocks in memory, and stores them in one transaction.
_LARGEST_COPY = 100_000_000
_decode = msgspec.json.Decoder(Record).decode_lines


class _Cursor(msgspec.Struct):
    keys: list[str]
    header: list[str]
    blocks: int
    #: The block in which the next row is looked for, and how many of its rows to pass over.
    block: int = 0
    skip: int = 0


class XlsxRows(Source[FileRow]):
    """For `context.each`. `sheet` is a name, or an index from 0."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        columns: Sequence[str] | None = None,
        sheet: str | int | None = None,
    ) -> None:
        if not find_spec("openpyxl"):
            raise SetupError(
                "XlsxRows needs openpyxl. Install queue-service with its [xlsx] extra."
            )
        if not (sheet is None or isinstance(sheet, str) or (type(sheet) is int and sheet >= 0)):
            raise UsageError(f"sheet is {sheet!r}: give a sheet's name, or its index from 0.")
        self._path, self._columns, self._sheet = Path(path), Columns(columns), sheet

    def start(self, context: ReadContext) -> tuple[Any, int]:
        from queue_service.batch.sources.workbook import open_workbook

        with files.opened(context.folder, self._path) as file, open_workbook(file) as workbook:
            sheet, header = self._find_table(workbook)
            keys = self._columns.keys(header)
            below = (record for record in workbook.records(sheet) if record[0] > header.row)
            table = Table(keys, header.cells)
            blocks, total = _copy(table.filled(below), context.blocks)
        return msgspec.to_builtins(_Cursor(table.keys, table.header, blocks)), total

    def read(self, context: ReadContext, cursor: Any, limit: int) -> Page:
        at = msgspec.convert(cursor, _Cursor)
        table = Table(at.keys, at.header)

        def following() -> Iterator[tuple[int, int, Record]]:
            for block in range(at.block, at.blocks):
                records = _decode(zlib.decompress(context.blocks.get(block)))
                for place, record in enumerate(records, 1):
                    yield block, place, record

        found = list(islice(following(), at.skip, at.skip + limit))

        def cursor_after(count: int) -> Any:
            block, skip, _ = found[count - 1]
            return msgspec.to_builtins(msgspec.structs.replace(at, block=block, skip=skip))

        return Page(
            [self._row(table, cells) for _, _, (_, cells) in found],
            lambda index: found[index][2][0],
            cursor_after,
            file=SourceFile(storable(self._path.name), tuple(table.header), sheet=self._sheet),
            cells=lambda index: _without_formulas(found[index][2][1]),
        )

    def _find_table(self, workbook: Workbook) -> tuple[Sheet, Header]:
        """Take the first sheet that has the columns, or else the one that comes nearest."""
        wanted, tried = self._columns.wanted, []
        tables = (
            (sheet, find_header(map(_as_shown, workbook.records(sheet)), wanted))
            for sheet in self._candidates(workbook.sheets)
        )
        for sheet, header in tables:
            if header.cells and not self._columns.missing(header):
                could_be_notes = not wanted and sum(map(bool, header.names)) == 1
                if could_be_notes and any(len(later.cells) > 1 for _, later in tables):
                    raise FileFault(
                        f"cannot be read: its sheet {sheet.name!r} could hold notes or the rows."
                        " Remove the sheets that are not to be read.",
                        option="Or give sheet= or columns=.",
                    )
                return sheet, header
            tried.append((sheet, header))
        return max(tried, key=lambda pair: (pair[1].fit[0], bool(pair[1].cells)))

    def _candidates(self, sheets: list[Sheet]) -> list[Sheet]:
        if self._sheet is None:
            return [sheet for sheet in sheets if sheet.is_visible] or sheets
        if isinstance(self._sheet, int):
            chosen, name = sheets[self._sheet :][:1], f"number {self._sheet + 1}"
        else:
            chosen = [sheet for sheet in sheets if fold(sheet.name) == fold(self._sheet)]
            name = repr(self._sheet)
        if not chosen:
            names = ", ".join(sheet.name for sheet in sheets)
            raise FileFault(f"has no sheet {name}. Its sheets are: {names:.500}. Add or rename it.")
        return chosen

    def _row(self, table: Table, cells: list[str]) -> FileRow | BadRow:
        if NO_RESULT not in cells:
            return table.row(cells)
        wanted = self._columns.wanted
        for key, cell in zip(table.keys, cells, strict=False):
            if cell == NO_RESULT and (fold(key) in wanted if wanted else key):
                return BadRow(
                    f"The formula under {key!r} has no saved result. Type its value, or open the"
                    " original workbook in a spreadsheet and save it again."
                )
        return table.row(_without_formulas(cells))


def _copy(records: Iterable[Record], blocks: Blocks) -> tuple[int, int]:
    """Return how many blocks and how many rows there are."""
    lines, encoder = bytearray(), msgspec.json.Encoder()
    count = total = size = stored = 0
    for record in records:
        if len(lines) >= _BLOCK:
            blocks.add(block := zlib.compress(lines, 1))
            count, size, stored = count + 1, size + len(lines), stored + len(block)
            lines.clear()
            # Many cells can share one long string, so the archive's size does not bound these.
            if size > files.LARGEST_WORKBOOK:
                raise FileFault(files.TOO_LARGE)
            if stored > _LARGEST_COPY:
                raise FileFault(
                    f"has rows that take over {_LARGEST_COPY // 10**6} MB even when compressed."
                    " Split it into smaller workbooks."
                )
        encoder.encode_into(record, lines, -1)
        lines += b"\n"
        total += 1
    blocks.add(zlib.compress(lines, 1))
    return count + 1, total


def _as_shown(record: Record) -> Record:
    return record[0], _without_formulas(record[1])


def _without_formulas(cells: list[str]) -> list[str]:
    return ["" if cell == NO_RESULT else cell for cell in cells]
