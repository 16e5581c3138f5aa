"""The kinds of error that a driver can raise, and what we tell the user about each."""

from enum import Enum, auto

from queue_service.errors import CommitUnknown, DatabaseBusy, DatabaseError, DatabaseUnavailable

NO_TRANSACTION_CONTROL = (
    "Do not send BEGIN, COMMIT or ROLLBACK as SQL, or turn autocommit on: call commit() or"
    " rollback()."
)


class ErrorKind(Enum):
    CONTENDED = auto()  # It was a deadlock or a lock timeout, and nothing was committed.
    LOST = auto()
    READ_ONLY = auto()  # This follows a failover. Nothing was written, and another server may do.
    FULL = auto()
    OTHER = auto()


def first_line(error: BaseException) -> str:
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]


def explain(kind: ErrorKind, database: str, said: str, committing: bool = False) -> DatabaseError:
    match kind:
        case ErrorKind.CONTENDED:
            return DatabaseBusy(
                f"{database} stayed locked ({said}). If your own transaction holds the lock,"
                " pass it as connection=."
            )
        case ErrorKind.FULL:
            return DatabaseUnavailable(
                f"{database} cannot be written ({said}). Its disk may be full: make room."
            )
        case ErrorKind.READ_ONLY:
            return DatabaseUnavailable(
                f"{database} is read-only ({said}). Wait for its failover to end, or name the"
                " primary in the URL."
            )
        case ErrorKind.LOST if committing:
            return CommitUnknown(
                f"Lost {database} during a commit ({said}), which may have happened. Check before"
                " you repeat it, or enqueue with a key."
            )
        case ErrorKind.LOST:
            return DatabaseUnavailable(
                f"Cannot reach {database} ({said}). Check the URL, and that the database is there."
            )
    return DatabaseError(f"{database} refused a statement: {said}")
