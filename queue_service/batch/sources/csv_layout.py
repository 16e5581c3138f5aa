"""Finds the separator and the header in the first lines of a CSV file."""

import csv
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from itertools import dropwhile, islice
from typing import NamedTuple

_SAMPLED_ROWS = 200


def fold(name: str) -> str:
    """A column's name, whatever its case, its spacing and the way its accents are stored."""
    return unicodedata.normalize("NFC", " ".join(name.split()).lower())


def width(cells: Sequence[str]) -> int:
    """How many cells there are, without the blank ones at the end."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


class Layout(NamedTuple):
    delimiter: str
    #: The header's row number, and its folded names.
    row: int
    names: list[str]
    #: How well it fits: the wanted columns that it has, the rows that it splits, and its width.
    fit: tuple[int, int, int]
    #: Why it is no more than a guess.
    doubt: str | None = None


class _Row(NamedTuple):
    number: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_layout(lines: list[str], delimiters: str, wanted: Collection[str]) -> Layout:
    layouts = [_read_with(delimiter, lines, set(wanted)) for delimiter in delimiters]
    if not all(layout.names for layout in layouts):
        return Layout(",", 0, [], (0, 0, 0), "it is empty. Give it a header row")
    best, *others = sorted(layouts, key=lambda layout: layout.fit, reverse=True)
    if others and others[0].fit == best.fit and others[0].names != best.names:
        both = f"{best.delimiter!r} or {others[0].delimiter!r}"
        return best._replace(doubt=f"its separator could be {both}. Give delimiter=")
    return best


def _read_with(delimiter: str, lines: list[str], wanted: set[str]) -> Layout:
    records = enumerate(csv.reader(lines, delimiter=delimiter), 1)
    rows = list(islice((_Row(*record) for record in records if width(record[1])), _SAMPLED_ROWS))
    if not rows:
        return Layout(delimiter, 0, [], (0, 0, 0))

    def found(row: _Row) -> int:
        return len(wanted.intersection(map(fold, row.cells)))

    # A title may be the name of a column, but it stands alone in its row.
    header = max(rows, key=lambda row: (found(row), row.filled > 1))
    header, is_clear = (header, True) if found(header) else _guess_header(rows)
    size = width(header.cells)
    # A doubtful header must not lose to a separator that splits nothing, and so raises no doubt.
    fitting = [
        row for row in rows[rows.index(header) :] if width(row.cells) <= size or not is_clear
    ]
    split = sum(len(row.cells) > 1 for row in fitting)
    doubt = (
        None if is_clear else f"row {header.number} could be a title or the header. Give columns="
    )
    if found(header) == 1 and any(_could_continue(above, header) for above in rows):
        doubt = (
            f"row {header.number} has a column's name, but could be data below a header that lacks"
            " that column. Add or rename the column, or leave an empty row below the title"
        )
    names = [fold(cell) for cell in header.cells[:size]]
    return Layout(delimiter, header.number, names, (found(header), split, size), doubt)


def _could_continue(above: _Row, row: _Row) -> bool:
    """Whether a row lies right below one of the same table, rather than below a title."""
    if above.number + 1 != row.number or not 1 < row.filled <= above.filled:
        return False
    is_label = above.cells[0].rstrip().endswith(":")
    is_prose = above.cells[1].startswith(" ") and not row.cells[1].startswith(" ")
    return not (is_label or is_prose)


def _guess_header(rows: list[_Row]) -> tuple[_Row, bool]:
    """The first row below any title, and whether that is clear.

    A title is one cell above a table of several columns, or short rows above the only gap.
    """
    table = list(dropwhile(lambda row: row.filled == 1, rows))
    if table != rows:
        if len(table) < 2 or not _most(len(row.cells) > 1 for row in table):
            # One column, with a separator in few values. Words above a gap may be a title.
            return rows[0], not (" " in rows[0].cells[0].strip() and _only_gap(rows) in (1, 2, 3))
        is_prose = all(cell.startswith(" ") for row in table for cell in row.cells[1:])
        if is_prose or not _most(row.filled > 1 for row in table):
            return rows[0], False
    if gap := _only_gap(table):
        above, below = table[:gap], table[gap:]
        if len(below) > 1 and max(width(row.cells) for row in above) < below[0].filled:
            return below[0], True
    header, *others = table
    size = width(header.cells)
    return header, len(others) < 2 or any(width(row.cells) <= size for row in others)


def _only_gap(rows: list[_Row]) -> int | None:
    """How many rows are above the empty ones, if those are all in one place."""
    gaps = [n for n in range(1, len(rows)) if rows[n].number > rows[n - 1].number + 1]
    return gaps[0] if len(gaps) == 1 else None


def _most(answers: Iterable[bool]) -> bool:
    return sum(1 if answer else -1 for answer in answers) > 0
