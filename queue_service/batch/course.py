"""A stored batch, and every change that it can go through.

It runs as one item, in a reserved queue named after the function that it needs next. So a runner
that lacks the function has no lane for it. After a rollback, a `Course` must be loaded afresh.
"""

import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import msgspec

from queue_service.backends.records import RESERVED
from queue_service.backends.sql import batches, enqueue, finish, updates
from queue_service.backends.sql.batch_entries import ERRORS, PARTS, Series
from queue_service.backends.sql.batches import State, StoredBatch
from queue_service.backends.sql.transaction import Transaction
from queue_service.batch.position import Call, Part, Position
from queue_service.errors import NotFoundError

QUEUE_PREFIX = f"{RESERVED}batch:"
#: No runner has a lane for this one.
UPDATE_QUEUE = f"{RESERVED}update"

#: The payload of a batch's item: its id, and its lease time.
Ticket = tuple[int, float]


class Draft(NamedTuple):
    """A part that is not stored yet, with its encoded calls."""

    part: Part
    calls: list[bytes]


class Course:
    def __init__(self, batch: StoredBatch, position: Position) -> None:
        #: As it was last saved.
        self.batch = batch
        self.position = position
        self.sandbox = bytes(batch.sandbox or b"{}")
        #: Set from a failure on. The batch stays running until its callback has been told.
        self.error = batch.error
        #: The operation or the callback that comes next.
        self.call: Call | None = None

    @classmethod
    def begin(
        cls, tx: Transaction, drafts: list[Draft], lease_time: float, update: str | None = None
    ) -> Self:
        position = Position(drafts[0].part, lease_time, _working_directory())
        course = cls(batches.create(tx, secrets.token_urlsafe(24), update), position)
        course.add_parts(tx, drafts)
        course._enter_next_part(tx)
        course._launch(tx)
        return course

    @classmethod
    def load(cls, tx: Transaction, batch_id: int, *, lock: bool = False) -> Self:
        batch = batches.whole(tx, batch_id, lock=lock)
        if batch is None:
            raise not_found(batch_id)
        course = cls(batch, msgspec.json.decode(batch.position, type=Position))
        course.call = course._call_in_part(tx) if batch.state == "running" else None
        return course

    @property
    def queue(self) -> str:
        assert self.call
        return UPDATE_QUEUE if self.batch.update_name else QUEUE_PREFIX + self.call.name

    @property
    def at_operation(self) -> bool:
        return self.error is None and self.position.place < self.position.part.size

    def series(self, number: int) -> Series:
        return Series(self.batch.id, number)

    def add_calls(self, tx: Transaction, calls: Sequence[bytes]) -> None:
        at = self.position
        at.part.size = self.series(at.number).write(tx, at.part.size, calls)
        at.operations += len(calls)

    def add_parts(self, tx: Transaction, drafts: Sequence[Draft]) -> None:
        at, parts = self.position, []
        for number, (part, calls) in enumerate(drafts, at.parts):
            at.operations += self.series(number).write(tx, 0, calls)
            parts.append(msgspec.json.encode(msgspec.structs.replace(part, size=len(calls))))
        at.parts = self.series(PARTS).write(tx, at.parts, parts)

    def fail(self, error: str) -> None:
        """The current operation or callback has failed. The first error is the one that is kept."""
        self.position.called_back = not self.at_operation
        self.error = self.error or error.encode()

    def move_on(self, tx: Transaction) -> None:
        """Store what a step has changed, and find the next step or end the batch."""
        state = self._find_call(tx)
        if state != "running":
            finish.end_items(tx, [self.batch.item_id])
        self._save(tx, state)

    def resume(self, tx: Transaction) -> None:
        """Go on from where a failure or a cancellation left it."""
        at = self.position
        self.error, at.called_back, at.idleness = None, False, 0
        if at.walk and at.walk.stopped:  # that row gets another try
            at.errors, at.walk.stopped = at.errors - 1, False
            self.series(ERRORS).remove(tx, at.errors, at.errors + 1)
        self._launch(tx)

    @classmethod
    def cancel(cls, tx: Transaction, batch_id: int) -> bool:
        """Deleting the item ends its lease, so a step in flight is rolled back."""
        batches.remove_item(tx, cls.load(tx, batch_id).batch, RESERVED)
        course = cls.load(tx, batch_id, lock=True)
        if course.batch.state != "running":
            return False
        batches.remove_item(tx, course.batch, RESERVED)  # another one, if it was resumed just now
        course._save(tx, "cancelled")
        return True

    def _launch(self, tx: Transaction) -> None:
        state = self._find_call(tx)
        if state == "running":
            ticket = msgspec.json.encode((self.batch.id, self.position.lease_time))
            self.batch = self.batch._replace(item_id=enqueue.add_ready(tx, self.queue, ticket))
        self._save(tx, state)

    def _find_call(self, tx: Transaction) -> State:
        while True:
            self.call = self._call_in_part(tx)
            if self.call:
                return "running"
            if self.error:
                return "failed"
            if not self._enter_next_part(tx):
                return "succeeded"

    def _call_in_part(self, tx: Transaction) -> Call | None:
        at = self.position
        if self.at_operation:
            [call] = self.series(at.number).read(tx, at.place, at.place + 1)
            return msgspec.json.decode(call, type=Call)
        return Call(at.part.callback) if at.part.callback and not at.called_back else None

    def _enter_next_part(self, tx: Transaction) -> bool:
        number = self.position.next_part()
        if number is not None:
            [part] = self.series(PARTS).read(tx, number, number + 1)
            self.position.enter(number, msgspec.json.decode(part, type=Part))
        return number is not None

    def _save(self, tx: Transaction, state: State) -> None:
        position = msgspec.json.encode(self.position)
        self.batch = batch = self.batch._replace(
            state=state, position=position, sandbox=self.sandbox, error=self.error
        )
        batches.save(tx, batch)
        if batch.update_name and state == "succeeded":
            updates.save(tx, batch.update_name, updates.UpdateState(tx.now(), batch.id))


def not_found(batch_id: object) -> NotFoundError:
    return NotFoundError(f"There is no batch {batch_id!r}. See: queue-service batch list")


def _working_directory() -> bytes:
    with suppress(FileNotFoundError):  # a deploy has removed it
        return os.getcwdb()
    return b""
