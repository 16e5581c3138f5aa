"""What a queue hands out and tells about its items."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Generic, Self, TypeVar

from queue_service.backends.records import FOREVER, ClaimedItem, QueueCounts, State, StoredItem
from queue_service.errors import PayloadError
from queue_service.queues.payloads import Codec
from queue_service.times import from_stamp

T = TypeVar("T")

_ANY_JSON = Codec()


@dataclass
class Item(Generic[T]):
    """A claimed item. `attempts` counts this one, so it starts at 1."""

    item_id: int
    data: T
    created: datetime
    expire: datetime
    attempts: int = 1
    key: str | None = None
    queue: str = ""
    #: Proves that the lease is this holder's.
    token: int = field(default=0, repr=False)

    @classmethod
    def of(cls, item: ClaimedItem, data: T, queue: str, token: int, expire: int) -> Self:
        moments = from_stamp(item.created), from_stamp(expire)
        return cls(item.id, data, *moments, item.attempts + 1, item.key, queue, token)


@dataclass(frozen=True)
class AttemptError:
    attempt: int
    at: datetime
    #: The traceback. Its last line names the exception.
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class ItemInfo:
    """A look at an item in any state. It carries no lease."""

    item_id: int
    queue: str
    state: State
    #: The payload or, if it cannot be decoded or was cut for a list, its text.
    data: Any
    #: The payload's JSON text, which ends in an ellipsis if it was cut.
    json: str
    priority: int
    attempts: int
    key: str | None
    created: datetime
    #: When it fell due, will be due, loses its lease or failed, according to its state.
    moment: datetime
    errors: list[AttemptError]

    @property
    def error(self) -> str | None:
        """The latest error."""
        return self.errors[-1].text if self.errors else None

    @classmethod
    def of(cls, stored: StoredItem, codec: Codec = _ANY_JSON) -> Self:
        payload = stored.payload
        text = payload.decode(errors="replace") + "…" * (len(payload) < stored.size)
        return cls(
            item_id=stored.id,
            queue=stored.queue,
            state=stored.state,
            data=_best_reading(payload, codec, text) if len(payload) >= stored.size else text,
            json=text,
            priority=stored.priority,
            attempts=stored.attempts,
            key=stored.key,
            created=from_stamp(stored.created),
            moment=from_stamp(stored.moment),
            errors=[
                AttemptError(error.attempt, from_stamp(error.moment), error.text)
                for error in stored.errors
            ],
        )


@dataclass(frozen=True)
class Stats:
    waiting: int
    delayed: int
    leased: int
    failed: int
    #: How long the oldest waiting item has been due, or None if nothing waits.
    oldest_wait: timedelta | None
    paused: bool
    #: When the pause ends, or None if it has no end.
    paused_until: datetime | None

    @classmethod
    def of(cls, counts: QueueCounts, now: int) -> Self:
        due, until = counts.oldest_due, counts.paused_until
        return cls(
            *(counts.waiting, counts.delayed, counts.leased, counts.failed),
            oldest_wait=None if due is None else timedelta(microseconds=max(0, now - due)),
            paused=until > now,
            paused_until=from_stamp(until) if now < until < FOREVER else None,
        )


def _best_reading(payload: bytes, codec: Codec, text: str) -> Any:
    for reader in (codec, _ANY_JSON):
        try:
            return reader.decode(payload)
        except PayloadError:
            continue
    return text
