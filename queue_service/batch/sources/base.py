"""What `context.each` needs of a source of rows, and the simplest one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from queue_service.errors import UsageError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

T = TypeVar("T")


class SourceError(UsageError):
    """A file, a query or a sequence cannot be read row by row."""


class ReadContext(NamedTuple):
    #: The working directory in which the batch was started.
    folder: Path
    session: Callable[[], Session]


class BadRow(NamedTuple):
    """Replaces a row that cannot be handed to the function."""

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


def as_source(source: Sequence[T] | Source[T]) -> Source[T]:
    if isinstance(source, Source):
        return source
    if isinstance(source, str | bytes) or not isinstance(source, Sequence):
        raise UsageError(
            f"context.each cannot resume a {type(source).__name__}. Give it a list, a range,"
            " CsvRows or QueryRows."
        )
    return _SequenceRows(source)
