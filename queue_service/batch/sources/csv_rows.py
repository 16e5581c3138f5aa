"""The rows of a CSV file, read from any point without going over the earlier ones."""

import codecs
import csv
import hashlib
import io
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import msgspec

from queue_service.batch.sources.base import BadRow, Page, ReadContext, Source, SourceError
from queue_service.batch.sources.csv_layout import find_layout, fold, width
from queue_service.errors import UsageError

_DELIMITERS = ",;\t"
_LONGEST_ROW = 2**22
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\s]*', re.IGNORECASE)
#: Text is decoded in blocks. To tell in which row bad bytes are, they are marked with this.
_UNDECODABLE = "\ud800"
codecs.register_error("queue_service.mark", lambda error: (_UNDECODABLE, error.end))


class CsvRow(dict[str, str]):
    """A row's text by column. A name may be given in any case."""

    __slots__ = ()

    def __missing__(self, name: str) -> str:
        for key, value in self.items():
            if fold(key) == fold(str(name)):
                return value
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return dict.__contains__(self, name) or fold(str(name)) in map(fold, self)

    def get(self, name: str, default: Any = None, /) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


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


class CsvRows(Source[CsvRow]):
    """For `context.each`. A relative path is taken from where the batch was started."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        columns: Sequence[str] | None = None,
        encoding: str = "utf-8-sig",
        delimiter: str | None = None,
    ) -> None:
        if isinstance(columns, str):
            raise UsageError(f"columns is {columns!r}: give a list of names.")
        if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
            raise UsageError(f"delimiter is {delimiter!r}: give one character, such as ';'.")
        try:
            "".encode(encoding)
        except LookupError:
            raise UsageError(f"encoding is {encoding!r}: give one such as 'cp1252'.") from None
        self._path, self._encoding, self._delimiter = Path(path), encoding, delimiter
        self._columns = {fold(column): column for column in columns or ()}

    def start(self, context: ReadContext) -> tuple[Any, int]:
        """Goes through the whole file, so that a broken one is refused before any row is used."""
        with self._opened(context) as file:
            stamp = _stamp(file)
            named = self._skip_preamble(file)
            top = file.tell()
            sample = file.read(csv.field_size_limit())
            delimiters = self._delimiter or named or _DELIMITERS
            layout = find_layout(list(io.StringIO(sample, newline="")), delimiters, self._columns)
            if "\0" in "".join(layout.names):
                raise self._wrong_encoding(layout.row)
            file.seek(top)
            records = self._records(file, layout.delimiter, 1)
            total = sum(1 for cells in islice(records, layout.row, None) if width(cells))
            digest = _digest(file)
            if _stamp(file) != stamp:
                raise SourceError(f"{self._path} changed while it was read. Resume the batch.")
        if layout.doubt and not (layout.names and self._missing(layout.names)):
            raise SourceError(f"{self._path} cannot be read: {layout.doubt}.")
        keys = self._keys(layout.names, layout.row)
        cursor = _Cursor(stamp, digest, layout.delimiter, keys, str(top), 1, layout.row)
        return msgspec.to_builtins(cursor), total

    def read(self, context: ReadContext, cursor: Any, limit: int) -> Page:
        at = msgspec.convert(cursor, _Cursor)
        rows: list[CsvRow | BadRow] = []
        numbers: list[int] = []
        with self._opened(context) as file:
            self._check_unchanged(file, at)
            file.seek(int(at.position))
            records = self._records(file, at.delimiter, at.row)
            for _ in islice(records, at.skip):
                at.row += 1
            at.position, keys, size = str(file.tell()), at.keys, len(at.keys)
            for number, cells in enumerate(records, at.row):
                if filled := width(cells):
                    numbers.append(number)
                    rows.append(_row(keys, cells) if filled <= size else _too_wide(filled, size))
                    if len(rows) == limit:
                        break
            end = str(file.tell())

        def cursor_after(count: int) -> Any:
            following = numbers[count - 1] + 1
            if count == limit:
                after = msgspec.structs.replace(at, position=end, row=following, skip=0)
            else:  # `tell` is too slow to ask after every row
                after = msgspec.structs.replace(at, skip=following - at.row)
            return msgspec.to_builtins(after)

        return Page(rows, numbers.__getitem__, cursor_after)

    @contextmanager
    def _opened(self, context: ReadContext) -> Iterator[TextIO]:
        path = context.folder / self._path
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise SourceError(f"{path} is not a file that can be read twice. Save it first.")
            with open(
                path, encoding=self._encoding, errors="queue_service.mark", newline=""
            ) as file:
                yield file
        except OSError as error:
            raise SourceError(
                f"Cannot read {path}: {error.strerror}. Every host that runs the batch needs it."
            ) from None
        except UnicodeError:  # such as UTF-16 without its byte order mark
            raise self._wrong_encoding(1) from None

    def _skip_preamble(self, file: TextIO) -> str | None:
        """Pass a byte order mark and Excel's `sep=` line, and return the separator it names."""
        file.seek(0)
        if file.read(1) != "\ufeff":
            file.seek(0)
        top = file.tell()
        if named := _SEPARATOR_LINE.fullmatch(file.readline(_LONGEST_ROW)):
            return named[1]
        file.seek(top)
        return None

    def _records(self, file: TextIO, delimiter: str, row: int) -> Iterator[list[str]]:
        """`row` is the number that a spreadsheet shows for the next one."""
        room = _LONGEST_ROW

        def lines() -> Iterable[str]:
            nonlocal room
            while line := file.readline(room + 1):  # iterating over the file would disable `tell`
                if (room := room - len(line)) < 0:
                    raise SourceError(
                        f"{self._path}, row {row}, has over {_LONGEST_ROW:,} characters. Check"
                        " that it is a CSV file, with a line for each row."
                    )
                if _UNDECODABLE in line:
                    raise self._wrong_encoding(row)
                yield line

        try:
            for cells in csv.reader(lines(), delimiter=delimiter, strict=True):
                yield cells
                row, room = row + 1, _LONGEST_ROW
        except csv.Error:
            raise SourceError(
                f"{self._path}, row {row}, has an unclosed quote, text after a closing quote, or a"
                f" cell of over {csv.field_size_limit():,} characters. Close the quote, and write"
                ' a quote within a quoted cell as "".'
            ) from None

    def _missing(self, names: list[str]) -> list[str]:
        return [column for name, column in self._columns.items() if name not in names]

    def _keys(self, names: list[str], row: int) -> list[str]:
        if missing := self._missing(names):
            raise SourceError(
                f"{self._path} is missing the column {', '.join(map(repr, missing))}. Its header,"
                f" in row {row}, has: {', '.join(filter(None, names)):.500}. Add or rename it."
            )
        for name, count in Counter(filter(None, names)).items():
            if count > 1:
                raise SourceError(
                    f"{self._path} has the column {name!r} repeated in its header, in row {row}."
                    " Rename or remove one."
                )
        return [self._columns.get(name, name) for name in names]

    def _check_unchanged(self, file: TextIO, at: _Cursor) -> None:
        if (stamp := _stamp(file)) != at.stamp and _digest(file) != at.digest:
            raise SourceError(
                f"{self._path} has changed since the batch began. Put the old file back and"
                f" resume, or start a new batch with the rows from row {at.row + at.skip} on."
            )
        at.stamp = stamp

    def _wrong_encoding(self, row: int) -> SourceError:
        name = self._encoding.removesuffix("-sig").upper()
        return SourceError(
            f"{self._path}, row {row}, is not {name} text. Save the file as CSV in that encoding,"
            " or give its own as encoding=, such as 'cp1252' or 'utf-16'."
        )


def _row(keys: list[str], cells: list[str]) -> CsvRow:
    if len(cells) < len(keys):
        cells += [""] * (len(keys) - len(cells))
    row = CsvRow(zip(keys, cells, strict=False))
    row.pop("", None)  # columns without a name
    return row


def _too_wide(cells: int, columns: int) -> BadRow:
    return BadRow(
        f"The row has extra cells: {cells}, where the header has {columns}. Put quotes around a"
        " value that holds the separator."
    )


def _stamp(file: TextIO) -> str:
    status = os.fstat(file.fileno())
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _digest(file: TextIO) -> str:
    """The caller must seek afterwards."""
    file.seek(0)
    binary: Any = file.buffer
    return hashlib.file_digest(binary, "sha256").hexdigest()
