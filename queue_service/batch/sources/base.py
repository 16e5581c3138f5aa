"""What `context.each` needs of a source of rows, and the simplest one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import singledispatch
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from queue_service.errors import UsageError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

T = TypeVar("T")


class SourceError(UsageError):
    """A file, a query or a sequence cannot be read row by row."""

    def __init__(self, *args: object, reason: str = "") -> None:
        super().__init__(*args)
        #: If the fault lies in a file's content, this tells its owner, without a path or an option.
        self.reason = reason


class SourceFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """What it takes to write some of a file's rows so that they can be read in the same way."""

    name: str
    header: tuple[str, ...]
    #: A workbook has neither of these.
    delimiter: str | None = None
    encoding: str | None = None
    #: The sheet of a workbook, if one was asked for.
    sheet: str | int | None = None


class Blocks(Protocol):
    """A source may add blocks in `start`. In `read`, it gets them by their number from 0."""

    def add(self, block: bytes) -> None: ...

    def get(self, number: int) -> bytes: ...


class ReadContext(NamedTuple):
    #: The working directory in which the batch was started.
    folder: Path
    session: Callable[[], Session]
    blocks: Blocks


class BadRow(NamedTuple):
    """Replaces a row that cannot be handed to the function. The file's owner sees the reason."""

    reason: str


class Page(NamedTuple):
    rows: Sequence[Any]
    #: Gives the row's number, key or index by which errors name it.
    label: Callable[[int], Any]
    #: Gives the cursor, as JSON values, that follows the first one or more rows.
    cursor_after: Callable[[int], Any]
    #: What each row is known by even if it changes its place, where that can happen.
    identities: Sequence[Any] = ()
    #: Whether the rows must be read again after a rollback.
    expires: bool = False
    #: The file that the rows come from, and a function that gives a row's cells as it has them.
    file: SourceFile | None = None
    cells: Callable[[int], Sequence[str]] = lambda index: ()


class Source(ABC, Generic[T]):
    @abstractmethod
    def start(self, context: ReadContext) -> tuple[Any, int]:
        """Return the cursor before the first row, and the number of rows."""

    @abstractmethod
    def read(self, context: ReadContext, cursor: Any, limit: int) -> Page:
        """Return the rows after the cursor. Fewer than `limit` means that there are no more."""


class _SequenceRows(Source[T]):
    def __init__(self, rows: Sequence[T]) -> None:
        self._rows = rows

    def start(self, context: ReadContext) -> tuple[Any, int]:
        return (0, len(self._rows)), len(self._rows)

    def read(self, context: ReadContext, cursor: Any, limit: int) -> Page:
        first, length = cursor
        if length != len(self._rows):
            raise SourceError(
                f"The sequence had {length:,} rows and now has {len(self._rows):,}, so rows would"
                " be skipped or repeated. Give the same one in every call, or use QueryRows."
            )
        rows = [self._rows[index] for index in range(first, min(first + limit, length))]
        return Page(rows, lambda index: first + index, lambda count: (first + count, length))


@singledispatch
def as_source(source: Sequence[T] | Source[T]) -> Source[T]:
    """A framework's adapter registers its own kind of query here."""
    if isinstance(source, Source):
        return source
    if isinstance(source, str | bytes) or not isinstance(source, Sequence):
        raise UsageError(
            f"context.each cannot resume a {type(source).__name__}. Give it a list, a range,"
            " CsvRows, XlsxRows or QueryRows."
        )
    return _SequenceRows(source)
