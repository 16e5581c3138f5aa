"""What a queue hands out and tells about its items."""

from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any, Generic, Protocol, Self, TypeVar, runtime_checkable

from queue_service.backends.records import (
    FOREVER,
    QUEUED_STATES,
    ClaimedItem,
    Progress,
    QueueCounts,
    State,
    StoredItem,
)
from queue_service.errors import PayloadError, UsageError
from queue_service.queues.payloads import Codec
from queue_service.times import from_stamp

T = TypeVar("T")

#: A report is stored, and a cancel is noticed, about this many seconds after it is made at most.
CHECK_INTERVAL = 0.4
#: A stored result that starts with this is the reason why the value could not be stored.
NOT_STORED = b"!"
_ANY_JSON = Codec()


class Lease(Protocol):
    """Whoever holds a running item: a runner's claim, or a claim by hand."""

    def report(self, item_id: int, progress: Progress) -> None: ...

    def is_cancelled(self, item_id: int) -> bool: ...


@runtime_checkable
class ChunkLease(Lease, Protocol):
    def reject(self, item_id: int, error: BaseException) -> None: ...


def checked_progress(progress: float, message: object) -> Progress:
    """A sum of fractions may come to a little over 1, which is no mistake."""
    try:
        if 0 <= progress <= 1.000001:
            return min(float(progress), 1.0), str(message)
    except TypeError:
        pass
    raise UsageError(f"progress is {progress!r:.80}: give a number from 0 to 1.")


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
    lease: Lease | None = field(default=None, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as one that is sent to another process, does without the lease's holder."""
        return vars(self) | {"lease": None}

    @property
    def cancelled(self) -> bool:
        """Whether the work should stop, because the item was cancelled or is no longer ours."""
        return self.lease is not None and self.lease.is_cancelled(self.item_id)

    def report(self, progress: float, message: str = "") -> None:
        """Show how far the work is, from 0 to 1. It is cheap enough to call in a tight loop."""
        if self.lease is None:
            raise UsageError("This item is not leased from a backend that supports item.report.")
        self.lease.report(self.item_id, checked_progress(progress, message))

    def reject(self, error: BaseException) -> None:
        """In a chunk, give this item the outcome of having raised `error`. No write is undone."""
        if not isinstance(self.lease, ChunkLease):
            raise UsageError("item.reject is for the items of a chunk. Raise the error instead.")
        if isinstance(error, type) and issubclass(error, BaseException):
            error = error()
        if not isinstance(error, BaseException):
            raise UsageError(f"error is {error!r:.80}: give an exception, such as Fail(reason).")
        self.lease.reject(self.item_id, error)

    @classmethod
    def of(
        cls, item: ClaimedItem, data: T, queue: str, token: int, expire: int, lease: Lease
    ) -> Self:
        moments = from_stamp(item.created), from_stamp(expire)
        return cls(item.id, data, *moments, item.attempts + 1, item.key, queue, token, lease)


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
    #: When it fell due, will be due, loses its lease or ended, according to its state.
    moment: datetime
    errors: list[AttemptError]
    due: datetime | None = None
    ended: datetime | None = None
    group: str | None = None
    deadline: datetime | None = None
    #: The crontab expression of a repeating item.
    repeat: str | None = None
    #: The latest `item.report`. A done item's progress is 1.
    progress: float = 0
    message: str = ""
    #: What the worker returned or, if that could not be stored or read, the reason.
    result: Any = None
    result_error: str | None = None
    #: The result's JSON text. If it was cut, it ends in an ellipsis, and `result` is None.
    result_json: str | None = None
    #: The host and process id of a leased item's runner, once it has run for a quarter of a second.
    runner: str | None = None
    #: Whether it is still leased, but will end as cancelled.
    cancelling: bool = False
    #: The time zone of `repeat`.
    repeat_zone: str | None = None

    @property
    def error(self) -> str | None:
        """The latest error."""
        return self.errors[-1].text if self.errors else None

    @classmethod
    def of(cls, stored: StoredItem, codec: Codec = _ANY_JSON, results: Codec = _ANY_JSON) -> Self:
        progress, message = stored.progress or (0.0, "")
        result, result_error, result_json = _read_result(stored, results)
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
            due=from_stamp(stored.due or stored.created),
            ended=None if stored.state in QUEUED_STATES else from_stamp(stored.moment),
            group=stored.group,
            deadline=None if stored.deadline is None else from_stamp(stored.deadline),
            repeat=stored.repeat.expression if stored.repeat else None,
            progress=1.0 if stored.state == "done" else progress,
            message=message,
            result=result,
            result_error=result_error,
            result_json=result_json,
            runner=stored.runner,
            cancelling=stored.cancelling,
            repeat_zone=stored.repeat and _zone_name(stored.repeat.zone),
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
    _: KW_ONLY
    #: The items that have ended so, and are still kept.
    done: int = 0
    cancelled: int = 0
    expired: int = 0
    #: The ordered groups that wait until someone retries or discards a failed item.
    held_groups: int = 0

    @classmethod
    def of(cls, counts: QueueCounts, now: int) -> Self:
        due, until = counts.oldest_due, counts.paused_until
        return cls(
            *(counts.waiting, counts.delayed, counts.leased, counts.failed),
            oldest_wait=None if due is None else timedelta(microseconds=max(0, now - due)),
            paused=until > now,
            paused_until=from_stamp(until) if now < until < FOREVER else None,
            done=counts.done,
            cancelled=counts.cancelled,
            expired=counts.expired,
            held_groups=counts.held_groups,
        )


def _read_result(item: StoredItem, codec: Codec) -> tuple[Any, str | None, str | None]:
    """Return the value, the reason why there is none, and its text."""
    if (stored := item.result) is None:
        return None, None, None
    is_cut = len(stored) < item.result_size
    text = stored.removeprefix(NOT_STORED).decode(errors="replace") + "…" * is_cut
    if stored.startswith(NOT_STORED):
        return None, text, None
    try:
        return None if is_cut else codec.decode(stored, "The result"), None, text
    except PayloadError as error:
        return None, str(error), None


def _zone_name(zone: str | int) -> str:
    return zone if isinstance(zone, str) else str(timezone(timedelta(seconds=zone)))


def _best_reading(payload: bytes, codec: Codec, text: str) -> Any:
    for reader in (codec, _ANY_JSON):
        try:
            return reader.decode(payload)
        except PayloadError:
            continue
    return text
