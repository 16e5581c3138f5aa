"""Data that a source stores with the batch in its first step, and reads in later ones."""

from queue_service.backends.sql.batches import BLOCKS
from queue_service.backends.sql.database import Database
from queue_service.backends.sql.savepoints import Savepoints
from queue_service.batch.record import BatchRecord

#: Each operation has this many places in the list.
_PLACES = 2**24


class StoredBlocks:
    """New blocks wait in memory until the step ends, so that making them takes no lock."""

    def __init__(self, database: Database, record: BatchRecord) -> None:
        self._database, self._list = database, record.stored_list(BLOCKS)
        self._first = record.checkpoint.operations_done * _PLACES
        self._new: list[bytes] = []
        self._were_read = False

    def add(self, block: bytes) -> None:
        self._new.append(block)

    def get(self, number: int) -> bytes:
        if self._new:
            return self._new[number]
        place, self._were_read = self._first + number, True
        [block] = self._database.read(lambda tx: self._list.read(tx, place, place + 1))
        return bytes(block)

    def end_step(self, savepoints: Savepoints, *, is_last: bool) -> None:
        """Store the new blocks or, after the last row, delete the stored ones."""
        run, first = savepoints.transaction.run, self._first
        if self._new and not is_last:
            run(lambda tx: self._list.write(tx, first, self._new))
            savepoints.keep()
        elif self._were_read and is_last:
            run(lambda tx: self._list.remove(tx, first, first + _PLACES))
