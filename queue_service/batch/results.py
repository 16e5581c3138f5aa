"""What operations leave behind, for later operations and for the finished callback."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import msgspec

from queue_service.backends.sql.batches import ERRORS, RESULTS, StoredList
from queue_service.backends.sql.database import Database
from queue_service.batch.progress import RowError
from queue_service.batch.record import BatchRecord

_PAGE = 1000


def read(database: Database, entries: StoredList, places: range, kind: Any = Any) -> Iterator[Any]:
    """Yield the entries at these places, a page at a time."""
    decode = msgspec.json.Decoder(kind).decode
    for start in places[::_PAGE]:
        page = partial(entries.read, start=start, stop=min(start + _PAGE, places.stop))
        yield from map(decode, database.read(page))


class Results(Sequence[Any]):
    """A list that can only grow. What earlier steps appended is read when it is asked for."""

    def __init__(self, database: Database, record: BatchRecord) -> None:
        self._database, self._list = database, record.stored_list(RESULTS)
        self._stored = range(record.checkpoint.results_before, record.checkpoint.results)
        #: What this step has appended.
        self.added: list[Any] = []

    def append(self, result: Any) -> None:
        self.added.append(result)

    def extend(self, results: Iterable[Any]) -> None:
        self.added.extend(list(results))

    def __iadd__(self, results: Iterable[Any]) -> Self:
        self.extend(results)
        return self

    def __len__(self) -> int:
        return len(self._stored) + len(self.added)

    def __iter__(self) -> Iterator[Any]:
        yield from read(self._database, self._list, self._stored)
        yield from self.added

    def __getitem__(self, index: Any) -> Any:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[one] for one in place]
        if place >= len(self._stored):
            return self.added[place - len(self._stored)]
        return next(read(self._database, self._list, self._stored[place : place + 1]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Results) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))


class Remaining(NamedTuple):
    """An operation that has not finished."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]


class BatchOutcome:
    """What the finished callback is told. Its lists are read when they are first asked for."""

    def __init__(self, database: Database, record: BatchRecord) -> None:
        self._database, self._list = database, record.stored_list
        self._at = at = msgspec.structs.replace(record.checkpoint)
        self.batch_id = record.stored.id
        self.success = record.error is None
        #: The traceback of what stopped the batch.
        self.error = None if record.error is None else bytes(record.error).decode()
        self.elapsed = timedelta(seconds=at.elapsed - at.elapsed_before)

    def __repr__(self) -> str:
        return f"<BatchOutcome of batch {self.batch_id}: success={self.success}>"

    @cached_property
    def results(self) -> list[Any]:
        return self._read(RESULTS, self._at.results_before, self._at.results, Any)

    @cached_property
    def errors(self) -> list[RowError]:
        return self._read(ERRORS, self._at.errors_before, self._at.errors, RowError)

    @cached_property
    def remaining(self) -> list[Remaining]:
        """The operation that failed, and those after it."""
        calls = self._read(self._at.part_number, self._at.place, self._at.part.size, Any)
        return [Remaining(c["name"], c.get("args", []), c.get("kwargs", {})) for c in calls]

    def _read(self, number: int, start: int, stop: int, kind: Any) -> list[Any]:
        return list(read(self._database, self._list(number), range(start, stop), kind))
