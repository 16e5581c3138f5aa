"""Every exception of the library, under one root class."""


class QueueServiceError(Exception):
    """The root of everything that queue-service raises."""


class UsageError(QueueServiceError, ValueError):
    """An argument cannot be used. Nothing was changed."""


class PayloadError(UsageError):
    """A payload would not reach its worker as it was given."""


class NotFoundError(UsageError, LookupError):
    """No item, hook or batch has that id or name."""


class SetupError(UsageError):
    """The app, its URL, its driver or its schema needs attention."""


class DatabaseError(QueueServiceError):
    """The database refused a statement."""


class DatabaseUnavailable(DatabaseError):
    """The database cannot be reached or written now. Trying later may work."""


class DatabaseBusy(DatabaseUnavailable):
    """Another transaction held a lock for too long."""


class CommitUnknown(DatabaseUnavailable):
    """The connection broke during a commit, which may or may not have happened."""


class ItemFailed(QueueServiceError):
    """An item has no result, because it failed, expired or was cancelled."""

    def __init__(self, message: str, state: str = "failed", error: str | None = None) -> None:
        super().__init__(message)
        self.state = state
        #: The traceback of its last failed attempt, if it had one.
        self.error = error


class ItemCancelled(QueueServiceError):
    """The item was cancelled while it ran, so its worker's writes were rolled back."""


class LeaseLost(QueueServiceError):
    """The item is now someone else's, so its worker's writes were rolled back."""
