"""Splits the lines of a CSV file into cells, and finds the separator with which to do that."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from queue_service.batch.sources.files import FileFault
from queue_service.batch.sources.header import Header, find_header, width

DELIMITERS = ",;\t|"


class Layout(NamedTuple):
    delimiter: str
    header: Header

    @property
    def is_spaced(self) -> bool:
        """Whether the header has a space after each separator, which is then no part of a value."""
        later = self.header.cells[1 : width(self.header.cells)]
        return bool(later) and all(cell.startswith(" ") for cell in later)


def find_layout(lines: list[str], delimiters: str, wanted: Collection[str]) -> Layout:
    layouts = [
        Layout(delimiter, find_header(enumerate(split(lines, delimiter), 1), wanted))
        for delimiter in delimiters
    ]
    for layout in layouts:
        if not layout.header.cells:
            return layout  # The file has nothing but these separators.
    best, *others = sorted(layouts, key=lambda layout: layout.header.fit, reverse=True)
    for rival in others[:1]:
        if rival.header.fit == best.header.fit and _names(rival) != _names(best):
            doubt = FileFault(
                f"cannot be read: its separator could be {best.delimiter!r} or"
                f" {rival.delimiter!r}. Save it with quotes around the cells that hold either.",
                option="Or give delimiter=.",
            )
            return Layout(best.delimiter, best.header._replace(doubt=doubt))
    return best


def split(
    lines: Iterable[str], delimiter: str, *, spaced: bool = False, strict: bool = False
) -> Iterator[list[str]]:
    """This is `csv.reader`, except that a quoted cell may have spaces around it."""
    edge = re.escape(delimiter)
    quoted = re.compile(rf'(?<![^{edge}]) *("[^"]*(?:""[^"]*)*(?:"|\Z)) *(?![^{edge}\r\n])')
    is_within_quotes = False

    def tidied() -> Iterator[str]:
        nonlocal is_within_quotes
        for line in lines:
            if delimiter != " " and '"' in line and (' "' in line or '" ' in line):
                opening = '"' * is_within_quotes
                line = quoted.sub(r"\1", opening + line).removeprefix(opening)
            # The reader asks for another line before it yields a row only within a quoted cell.
            is_within_quotes = True
            yield line

    for cells in csv.reader(tidied(), delimiter=delimiter, skipinitialspace=spaced, strict=strict):
        is_within_quotes = False
        yield cells


def _names(layout: Layout) -> list[str]:
    return layout.header.names[: width(layout.header.cells)]
