"""Finds the rows for which the database refused to commit a step.

A deferred constraint names no row, and a row that breaks one alone may be sound together with a
later row. So rows are tried in groups, and those that fail are tried again after the others.
"""

from collections.abc import Callable
from math import ceil

#: Runs the rows at these indexes. If that gives an error, it undoes them all and returns it.
Attempt = Callable[[list[int]], Exception | None]

#: A group that fails is split into this many.
_GROUPS = 8
#: Among more failing rows than this, looking for those that need each other takes too long.
_MOST_COMPARED = 32


def find_bad_rows(count: int, attempt: Attempt) -> dict[int, Exception]:
    """Return the error of each row without which the others can be stored, by its index."""
    errors: dict[int, Exception] = {}

    def failing(rows: list[int]) -> list[int]:
        if not rows or (error := attempt(rows)) is None:
            return []
        if len(rows) == 1:
            errors[rows[0]] = error
            return rows
        size = ceil(len(rows) / _GROUPS)
        return [row for at in range(0, len(rows), size) for row in failing(rows[at : at + size])]

    bad = failing(list(range(count)))
    while len(fewer := failing(bad[::-1])) < len(bad):
        bad = fewer

    # Rows that refer to each other fail alone too. A row is bad if its error stays among them.
    doubtful = sorted(bad)
    while 1 < len(doubtful) <= _MOST_COMPARED:
        if (error := attempt(doubtful)) is None:
            bad = [row for row in bad if row not in doubtful]
            break
        others = [row for row in doubtful if _message(errors[row]) != _message(error)]
        doubtful = [] if others == doubtful else others
    return {row: errors[row] for row in bad}


def _message(error: Exception) -> str:
    return repr(getattr(error, "orig", error))
