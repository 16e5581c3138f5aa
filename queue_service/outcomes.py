"""The exceptions with which the user's code chooses what becomes of its item."""

from queue_service.errors import QueueServiceError
from queue_service.times import Duration, seconds


class _Delayed(QueueServiceError):
    """The delay is checked whenever it is set, so that a runner can always store it."""

    _delay: float | None = None

    @property
    def delay(self) -> float | None:
        return self._delay

    @delay.setter
    def delay(self, delay: Duration | None) -> None:
        self._delay = None if delay is None else seconds(delay, f"{type(self).__name__}'s delay")


class Requeue(_Delayed):
    """Raise it to send the item to the back of its queue. It uses no attempt."""

    def __init__(self, delay: Duration = 0) -> None:
        self.delay = delay
        super().__init__(self.delay)


class SuspendQueue(_Delayed):
    """Raise it to rest the whole queue: for this run, or for `delay` on every runner."""

    def __init__(self, delay: Duration | None = None) -> None:
        self.delay = delay
        super().__init__(self.delay)


#: This note marks a stored `Fail` whose text is not for the user of a batch.
REASON_IS_AN_EXCEPTION = "The reason is the text of this exception:"


class Fail(QueueServiceError):
    """Raise it to keep the item as failed at once, with no retry."""

    __module__ = "queue_service"  # as stored errors name it

    def __init__(self, reason: object = "") -> None:
        self.reason = reason
        super().__init__(reason)
        if isinstance(reason, BaseException):
            self.add_note(f"{REASON_IS_AN_EXCEPTION} {type(reason).__name__}.")


def delay_of(error: BaseException) -> float | None:
    """The delay of a `Requeue` or a `SuspendQueue`, whatever a subclass of it has overridden."""
    delay: float | None = object.__getattribute__(error, "_delay")
    return delay
