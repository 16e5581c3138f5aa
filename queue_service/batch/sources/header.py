"""Finds the header among the first rows of a CSV file or a sheet."""

import unicodedata
from collections.abc import Collection, Iterable, Sequence
from itertools import dropwhile, pairwise
from typing import NamedTuple

from queue_service.batch.sources.files import LONGEST_ROW, FileFault
from queue_service.batch.sources.formulas import unescape

#: The columns that we put in front of the user's own in a file of failed rows.
ADDED_COLUMNS = ("Row in the original file", "Why this row failed")
_SAMPLED_ROWS = 200

#: A row's number as a spreadsheet shows it, and its cells.
Record = tuple[int, list[str]]


def fold(name: str) -> str:
    """A column's name, whatever its case, its spacing and the way its accents are stored."""
    return unicodedata.normalize("NFC", " ".join(name.split()).lower())


def width(cells: Sequence[str]) -> int:
    """How many cells there are, without the blank ones at the end."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


ADDED_NAMES = frozenset(map(fold, ADDED_COLUMNS))


class Header(NamedTuple):
    row: int
    cells: list[str]
    #: How well it fits: the wanted columns that it has, the rows that it splits, and its width.
    fit: tuple[int, int, int]
    #: Why it is no more than a guess.
    doubt: FileFault | None = None

    @property
    def names(self) -> list[str]:
        names = list(map(fold, self.cells))
        return names if ADDED_NAMES.isdisjoint(names) else [fold(unescape(c)) for c in self.cells]


class _Row(NamedTuple):
    number: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def is_words(self) -> bool:
        """Whether it could be a header: it has no number, date or label such as "Account:"."""
        texts = [cell.strip() for cell in self.cells if cell.strip()]
        is_label = texts[0].endswith(":") and not texts[-1].endswith(":")
        return not is_label and all(any(map(str.isalpha, text)) for text in texts)


def find_header(records: Iterable[Record], columns: Collection[str]) -> Header:
    """`columns` are the folded names that are wanted. The header of an empty file has no cells."""
    rows = _sample(records)
    if not rows:
        return Header(0, [], (0, 0, 0), FileFault("cannot be read: it is empty. Add a header row."))
    wanted = {*columns, *ADDED_NAMES}

    def found(row: _Row) -> int:
        return len(wanted.intersection(map(fold, row.cells)))

    # A title may be the name of a column, but it stands alone in its row.
    header = max(rows, key=lambda row: (found(row), row.filled > 1))
    header, is_clear = (header, True) if found(header) else _guess_header(rows)
    # A doubtful header must not lose to a separator that splits nothing, and so raises no doubt.
    fitting = [
        row
        for row in rows[rows.index(header) :]
        if width(row.cells) <= len(header.cells) or not is_clear
    ]
    doubt = None
    if not is_clear:
        doubt = FileFault(
            f"cannot be read: row {header.number} could be a title or the header. Put the header"
            " in the first row, with a name for each column.",
            option="Or give columns=.",
        )
    elif found(header) == 1 and any(_could_continue(above, header) for above in rows):
        doubt = FileFault(
            f"cannot be read: row {header.number} has a column's name, but could be data below a"
            " header that lacks that column. Add or rename the column, or leave an empty row below"
            " the title."
        )
    split = sum(len(row.cells) > 1 for row in fitting)
    return Header(*header, (found(header), split, width(header.cells)), doubt)


def _sample(records: Iterable[Record]) -> list[_Row]:
    rows, room = [], LONGEST_ROW
    for number, cells in records:
        if width(cells):
            rows.append(_Row(number, cells))
            room -= sum(map(len, cells))
        if len(rows) == _SAMPLED_ROWS or room < 0:
            break
    return rows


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
        # A header that names only its first column looks like a title, but has data right below it.
        is_data = table[0].number == rows[0].number + 1 and not table[0].is_words
        if is_prose or is_data or not _most(row.filled > 1 for row in table):
            return rows[0], False
    if gap := _only_gap(table):
        above, below = table[:gap], table[gap:]
        if len(below) > 1 and max(width(row.cells) for row in above) < below[0].filled:
            return below[0], True
    header, *others = table
    if _has_rival(table):
        return header, False
    size = width(header.cells)
    if header.is_words and others and not others[0].is_words:
        size = len(header.cells)  # Its blank cells at the end are columns without a name.
    return header, len(others) < 2 or any(width(row.cells) <= size for row in others)


def _has_rival(table: list[_Row]) -> bool:
    """Whether a later row could be the header, below a preamble or the names of column groups."""
    first = table[0]
    size = width(first.cells)
    for place, (above, row) in enumerate(pairwise(table), 2):
        if row.filled < 2 or not row.is_words:
            continue
        below = table[place:]
        is_set_off = row.number > above.number + 1 or above.filled == 1
        is_wider = row.filled > size
        if is_wider and (is_set_off or _most(width(other.cells) > size for other in below)):
            return True
        fills_gaps = above is first and row.filled > first.filled
        is_last_of_words = not any(other.is_words for other in below)
        if below and is_last_of_words and (is_wider or fills_gaps or not first.is_words):
            return True
    return False


def _only_gap(rows: list[_Row]) -> int | None:
    """How many rows are above the empty ones, if those are all in one place."""
    gaps = [n for n in range(1, len(rows)) if rows[n].number > rows[n - 1].number + 1]
    return gaps[0] if len(gaps) == 1 else None


def _most(answers: Iterable[bool]) -> bool:
    return sum(1 if answer else -1 for answer in answers) > 0
