"""The rows of a CSV file, read from any point without going over the earlier ones."""

import codecs
import csv
import hashlib
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import msgspec

from queue_service.batch.sources import files, formulas
from queue_service.batch.sources.base import (
    BadRow,
    Page,
    ReadContext,
    Source,
    SourceError,
    SourceFile,
)
from queue_service.batch.sources.csv_layout import DELIMITERS, find_layout, split
from queue_service.batch.sources.files import LONGEST_ROW, FileFault
from queue_service.batch.sources.header import Record, width
from queue_service.batch.sources.table import Columns, FileRow, Table
from queue_service.errors import UsageError
from queue_service.tracebacks import storable

_SEPARATOR_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\s]*', re.IGNORECASE)
#: Text is decoded in blocks. To tell in which row bad bytes are, they are marked with this.
_UNDECODABLE = "\ud800"
codecs.register_error("queue_service.mark", lambda error: (_UNDECODABLE, error.end))


class _Cursor(msgspec.Struct):
    #: The file as we first saw it. The digest is compared only if the stamp has changed.
    stamp: str
    digest: str
    delimiter: str
    keys: list[str]
    #: A position as `tell` gives it, the number of the row there, and how many rows to pass over.
    position: str
    row: int
    skip: int = 0
    #: The header as it was typed, and whether a space follows each separator.
    header: list[str] = []
    spaced: bool = False

    def table(self) -> Table:
        return Table(self.keys, self.header or self.keys, formulas.unescape)


class CsvRows(Source[FileRow]):
    """For `context.each`. A relative path is taken from where the batch was started."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        columns: Sequence[str] | None = None,
        encoding: str = "utf-8-sig",
        delimiter: str | None = None,
    ) -> None:
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise UsageError(f"delimiter is {delimiter!r}: give one character, such as ';'.")
        try:
            "".encode(encoding)
        except LookupError:
            raise UsageError(f"encoding is {encoding!r}: give one such as 'cp1252'.") from None
        self._path, self._encoding, self._delimiter = Path(path), encoding, delimiter
        self._columns = Columns(columns)

    def start(self, context: ReadContext) -> tuple[Any, int]:
        """Goes through the whole file, so that a broken one is refused before any row is used."""
        with self._opened(context) as file:
            stamp = _stamp(file)
            _refuse_other_formats(file)
            named = self._skip_preamble(file)
            top = file.tell()
            sample = list(io.StringIO(file.read(csv.field_size_limit()), newline=""))
            delimiters = self._delimiter or named or DELIMITERS
            layout = find_layout(sample, delimiters, self._columns.wanted)
            header, spaced = layout.header, layout.is_spaced
            if "\0" in "".join(header.cells):
                raise self._wrong_encoding(header.row)
            at = _Cursor(
                stamp, "", layout.delimiter, [], str(top), 1, header.row, header.cells, spaced
            )
            file.seek(top)
            records = islice(self._records(file, at), header.row, None)
            total = sum(1 for _ in Table(header.names, header.cells).filled(records))
            at.digest = _digest(file)
            if _stamp(file) != stamp:
                raise SourceError(f"{self._path} changed while it was read. Resume the batch.")
            at.keys = self._columns.keys(header)
        return msgspec.to_builtins(at), total

    def read(self, context: ReadContext, cursor: Any, limit: int) -> Page:
        at = msgspec.convert(cursor, _Cursor)
        table = at.table()
        with self._opened(context) as file:
            self._check_unchanged(file, at)
            file.seek(int(at.position))
            records = self._records(file, at)
            for _ in islice(records, at.skip):
                at.row += 1
            at.position = str(file.tell())
            found = list(islice(table.filled(records), limit))
            end = str(file.tell())

        def cursor_after(count: int) -> Any:
            following = found[count - 1][0] + 1
            if count == limit:
                after = msgspec.structs.replace(at, position=end, row=following, skip=0)
            else:  # `tell` is too slow to ask after every row
                after = msgspec.structs.replace(at, skip=following - at.row)
            return msgspec.to_builtins(after)

        size = len(table.keys)
        return Page(
            [table.row(cells) if len(cells) <= size else _wide(table, cells) for _, cells in found],
            lambda index: found[index][0],
            cursor_after,
            file=SourceFile(
                storable(self._path.name), tuple(table.header), at.delimiter, self._encoding
            ),
            cells=lambda index: found[index][1],
        )

    @contextmanager
    def _opened(self, context: ReadContext) -> Iterator[TextIO]:
        with files.opened(context.folder, self._path) as binary:
            try:
                with io.TextIOWrapper(binary, self._encoding, "queue_service.mark", "") as file:
                    yield file
            except UnicodeError:  # such as UTF-16 without its byte order mark
                raise self._wrong_encoding(1) from None

    def _skip_preamble(self, file: TextIO) -> str | None:
        """Pass a byte order mark and Excel's `sep=` line, and return the separator it names."""
        file.seek(0)
        if file.read(1) != "\ufeff":
            file.seek(0)
        top = file.tell()
        if named := _SEPARATOR_LINE.fullmatch(file.readline(LONGEST_ROW)):
            return named[1]
        file.seek(top)
        return None

    def _records(self, file: TextIO, at: _Cursor) -> Iterator[Record]:
        row, room = at.row, LONGEST_ROW

        def lines() -> Iterable[str]:
            nonlocal room
            while line := file.readline(room + 1):  # iterating over the file would disable `tell`
                if (room := room - len(line)) < 0:
                    raise FileFault(
                        f"has over {LONGEST_ROW:,} characters. Check that it is a CSV file, with a"
                        " line for each row.",
                        row=row,
                    )
                if _UNDECODABLE in line:
                    raise self._wrong_encoding(row)
                yield line

        try:
            for cells in split(lines(), at.delimiter, spaced=at.spaced, strict=True):
                yield row, cells
                row, room = row + 1, LONGEST_ROW
        except csv.Error:
            raise FileFault(
                "has an unclosed quote, text after a closing quote, or a cell of over"
                f" {csv.field_size_limit():,} characters. Close the quote, and write a quote within"
                ' a quoted cell as "".',
                row=row,
            ) from None

    def _check_unchanged(self, file: TextIO, at: _Cursor) -> None:
        if (stamp := _stamp(file)) != at.stamp and _digest(file) != at.digest:
            raise SourceError(
                f"{self._path} has changed since the batch began. Put the old file back and"
                f" resume, or start a new batch with the rows from row {at.row + at.skip} on."
            )
        at.stamp = stamp

    def _wrong_encoding(self, row: int) -> FileFault:
        name = self._encoding.removesuffix("-sig").upper()
        return FileFault(
            f"is not {name} text. Save it as CSV with the encoding {name}.",
            row=row,
            option="Or give its own as encoding=, such as 'cp1252' or 'utf-16'.",
        )


def _refuse_other_formats(file: TextIO) -> None:
    kind = files.kind_of(os.pread(file.fileno(), 8, 0))
    if kind and kind != files.UTF_16:
        option = "If this is a workbook, use XlsxRows." * (kind == files.ZIP)
        raise FileFault(f"is {kind}, and not CSV text. Save its rows as CSV.", option=option)


def _wide(table: Table, cells: list[str]) -> FileRow | BadRow:
    """A row that is longer than the header has been shifted, unless its last cells are blank."""
    named = width(table.keys)
    if width(cells) <= named:
        return table.row(cells)
    return BadRow(
        f"The row has extra cells: {width(cells)}, where the header has {named}. Put quotes around"
        " a value that holds the separator."
    )


def _stamp(file: TextIO) -> str:
    status = os.fstat(file.fileno())
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest(file: TextIO) -> str:
    """The caller must seek afterwards."""
    file.seek(0)
    binary: Any = file.buffer
    return hashlib.file_digest(binary, "sha256").hexdigest()
