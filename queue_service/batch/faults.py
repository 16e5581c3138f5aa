"""What to make of an exception in a step."""

from queue_service.backends.sql.database import Database
from queue_service.backends.sql.errors import ErrorKind
from queue_service.batch.sources import SourceError
from queue_service.errors import DatabaseUnavailable
from queue_service.outcomes import Fail
from queue_service.tracebacks import describe, related, storable


def explain(error: BaseException) -> str:
    """A refusal speaks for itself. Anything else needs its traceback."""
    match error:
        case SourceError(args=[str(reason)]) | Fail(reason=str(reason)) if reason:
            return storable(reason)
    return describe(error)


def is_passing(database: Database, error: BaseException) -> bool:
    """Whether a deadlock or an outage lies behind the error, so that the step is worth a retry."""
    return any(
        isinstance(one, DatabaseUnavailable) or database.error_kind(one) is not ErrorKind.OTHER
        for one in related(error)
    )
