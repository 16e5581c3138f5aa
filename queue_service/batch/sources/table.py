"""Turns the cells below a header into rows, for CSV files and workbooks alike."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from queue_service.batch.sources.base import SourceError
from queue_service.batch.sources.files import FileFault
from queue_service.batch.sources.header import ADDED_NAMES, Header, Record, fold, width
from queue_service.errors import UsageError

#: In characters. The header is stored with each step.
_LONGEST_HEADER = 100_000


class FileRow(dict[str, str]):
    """A row's text by column. A name may be given in any case."""

    __slots__ = ("_ambiguous", "cells")

    #: Every cell by position, also those of columns that have no name or share one.
    cells: list[str]
    #: The folded names that the header repeats, and for which this row has different values.
    _ambiguous: tuple[str, ...]

    def __missing__(self, name: str) -> str:
        for key, value in self.items():
            if fold(key) == fold(str(name)):
                return value
        if fold(str(name)) in self._ambiguous:
            reason = f"The header repeats {name!r}, and this row's values differ. Rename one."
            raise SourceError(reason, reason=reason)
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        names = chain(map(fold, self), self._ambiguous)
        return dict.__contains__(self, name) or fold(str(name)) in names

    def get(self, name: str, default: Any = None, /) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


class Columns:
    """The columns that a file must have."""

    def __init__(self, columns: Sequence[str] | None) -> None:
        if isinstance(columns, str):
            raise UsageError(f"columns is {columns!r}: give a list of names.")
        #: Each name as the caller spells it, under its folded form.
        self.wanted = {fold(column): column for column in columns or ()}

    def missing(self, header: Header) -> list[str]:
        names = header.names
        return [column for name, column in self.wanted.items() if name not in names]

    def keys(self, header: Header) -> list[str]:
        """Check the header, and return the key in a row for each of its cells."""
        names, missing = header.names, self.missing(header)
        if header.doubt and not (names and missing):
            raise header.doubt
        if missing:
            noun, pronoun = ("columns", "them") if len(missing) > 1 else ("column", "it")
            raise FileFault(
                f"is missing the {noun} {', '.join(map(repr, missing))}. Its header, in row"
                f" {header.row}, has: {', '.join(filter(None, names)):.500}. Add or rename"
                f" {pronoun}."
            )
        if sum(map(len, header.cells)) > _LONGEST_HEADER:
            raise FileFault(
                f"is a header of over {_LONGEST_HEADER:,} characters. Shorten its names.",
                row=header.row,
            )
        for name in _repeated(names):
            if name in self.wanted or not self.wanted:
                raise FileFault(
                    f"has the column {name!r} repeated in its header, in row {header.row}. Rename"
                    " or remove one.",
                    option="" if self.wanted else "Or give columns=, without that one.",
                )
        return [self.wanted.get(name, name) for name in names]


class Table:
    """A file of failed rows reads like the original: our columns and escapes are taken out."""

    def __init__(
        self, keys: list[str], header: list[str], unescape: Callable[[str], str] = str
    ) -> None:
        self._added = [place for place, key in enumerate(keys) if key in ADDED_NAMES]
        self._unescape = unescape
        self.header = self._original(header)
        self.keys = [key for key in keys if key not in ADDED_NAMES]
        self._repeated = _repeated(self.keys)

    def filled(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yield the records that are not empty."""
        if self._added:
            records = ((number, self._original(cells)) for number, cells in records)
        return (record for record in records if width(record[1]))

    def row(self, cells: list[str]) -> FileRow:
        padded = cells + [""] * (len(self.keys) - len(cells))
        row = FileRow(zip(self.keys, padded, strict=False))
        row.cells, row._ambiguous = padded, ()
        row.pop("", None)  # These are the columns without a name.
        for name in self._repeated:
            values = {cell for key, cell in zip(self.keys, padded, strict=False) if key == name}
            if len(values := values - {""}) > 1:
                del row[name]
                row._ambiguous += (name,)
            else:
                row[name] = "".join(values)
        return row

    def _original(self, cells: list[str]) -> list[str]:
        if not self._added:
            return cells
        return [self._unescape(c) for place, c in enumerate(cells) if place not in self._added]


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(filter(None, names)).items() if count > 1]
