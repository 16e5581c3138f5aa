"""The lists of a batch. An entry is a row, so appending costs the same however long a list is."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import delete, select

from queue_service.backends.records import ADD_BYTES, ADD_ITEMS
from queue_service.backends.sql.expressions import among, as_bytes, number
from queue_service.backends.sql.tables import batch_entries
from queue_service.backends.sql.transaction import Transaction

#: The numbers of a batch's series. From 0 on, a series holds the operations of that part.
PARTS, RESULTS, ERRORS, VISITED = -1, -2, -3, -4

_c = batch_entries.c
_OF_BATCH = _c.batch_id == number("batch")
_SPAN = (
    _OF_BATCH,
    _c.series == number("list"),
    _c.place >= number("start"),
    _c.place < number("stop"),
)
_READ = select(as_bytes(_c.data)).where(*_SPAN).order_by(_c.place)
_REMOVE = delete(batch_entries).where(*_SPAN)
_AMONG = select(as_bytes(_c.data)).where(*_SPAN[:2], among(_c.place, "places"))
_FIRST = select(_c.series, _c.place).where(_OF_BATCH).order_by(_c.series, _c.place).limit(ADD_ITEMS)


class Series(NamedTuple):
    """One list of one batch."""

    batch_id: int
    number: int

    def read(self, tx: Transaction, start: int, stop: int) -> list[bytes]:
        return tx.column(_READ, batch=self.batch_id, list=self.number, start=start, stop=stop)

    def write(self, tx: Transaction, start: int, entries: Sequence[bytes]) -> int:
        """Store the entries from the place `start` on, and return the place after them."""
        shared = {"batch_id": self.batch_id, "series": self.number}
        first = size = 0
        for stop, entry in enumerate(entries, 1):
            size += len(entry)
            if size >= ADD_BYTES or stop in (first + ADD_ITEMS, len(entries)):
                places = range(start + first, start + stop)
                tx.load(batch_entries, shared, {"place": places, "data": entries[first:stop]})
                first, size = stop, 0
        return start + len(entries)

    def add_to_set(self, tx: Transaction, entries: Sequence[bytes]) -> None:
        """Use the series as a set of short entries, each of which is placed by its digest."""
        shared = {"batch_id": self.batch_id, "series": self.number}
        for start in range(0, len(entries), ADD_ITEMS):
            part = entries[start : start + ADD_ITEMS]
            tx.load(batch_entries, shared, {"place": list(map(_digest, part)), "data": part})

    def find_in_set(self, tx: Transaction, entries: Sequence[bytes]) -> set[bytes]:
        places = list(map(_digest, entries))
        found = tx.column(_AMONG, batch=self.batch_id, list=self.number, places=places)
        return set(map(bytes, found))

    def remove(self, tx: Transaction, start: int, stop: int) -> None:
        tx.run(_REMOVE, batch=self.batch_id, list=self.number, start=start, stop=stop)


def remove_some(tx: Transaction, batch_id: int) -> bool:
    """Delete as many entries as one short transaction can. False if there were none."""
    if first := tx.rows(_FIRST, batch=batch_id):
        series, start = first[0]
        last = max(place for number, place in first if number == series)
        Series(batch_id, series).remove(tx, start, last + 1)
    return bool(first)


def _digest(entry: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(entry, digest_size=8).digest(), signed=True)
