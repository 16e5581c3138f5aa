"""What a worker can say about an item, and what becomes of the item."""

from dataclasses import dataclass
from enum import Enum, auto

from queue_service.errors import QueueServiceError
from queue_service.times import Duration, seconds


class Requeue(QueueServiceError):
    """Raise it to send the item to the back of its queue. It uses no attempt."""

    delay = 0.0

    def __init__(self, delay: Duration = 0) -> None:
        self.delay = seconds(delay, "Requeue's delay")
        super().__init__(self.delay)


class SuspendQueue(QueueServiceError):
    """Raise it to rest the whole queue: for this run, or for `delay` on every runner."""

    delay: float | None = None

    def __init__(self, delay: Duration | None = None) -> None:
        self.delay = None if delay is None else seconds(delay, "SuspendQueue's delay")
        super().__init__(self.delay)


class Fail(QueueServiceError):
    """Raise it to keep the item as failed at once, with no retry."""

    __module__ = "queue_service"  # as stored errors name it

    def __init__(self, reason: object = "") -> None:
        self.reason = reason
        super().__init__(reason)


class Verdict(Enum):
    DELETE = auto()
    COMMITTED = auto()  # deleted already, in the worker's own transaction
    RETRY = auto()
    FAIL = auto()
    REQUEUE = auto()
    SUSPEND = auto()
    RELEASE = auto()  # given back as it was
    LAPSE = auto()  # given back under suspicion
    LOST = auto()  # it is someone else's now


@dataclass(frozen=True, slots=True, eq=False)
class Outcome:
    verdict: Verdict
    delay: float | None = None
    error: str = ""
    #: It ended its process, so its next attempt must run alone too.
    killer: bool = False
    #: For long work that goes on as another queue's item.
    move_to: str | None = None


DONE = Outcome(Verdict.DELETE)
COMMITTED = Outcome(Verdict.COMMITTED)
RELEASED = Outcome(Verdict.RELEASE)
LAPSED = Outcome(Verdict.LAPSE)
LOST = Outcome(Verdict.LOST)
