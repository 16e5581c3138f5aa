"""What is kept of an exception in a batch: one text for operators, and one for its own user."""

from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy.exc import DataError, IntegrityError

from queue_service.batch.progress import RowError
from queue_service.batch.sources.base import SourceError, SourceFile
from queue_service.outcomes import REASON_IS_AN_EXCEPTION, Fail
from queue_service.tracebacks import describe, headline, storable

_LONGEST_REASON = 1000
#: In bytes. The cells of a longer row are not kept.
_LONGEST_CELLS = 2**18
_NOT_KEPT = "This row is too long to be kept: copy it from the original file."


def explain(error: BaseException) -> str:
    """Return the reason that a `Fail` or a source gives, and otherwise the traceback."""
    match error:
        case SourceError(args=[str(reason)]) | Fail(reason=str(reason)) if reason:
            return storable(reason)
    return describe(error)


def reason_for_user(error: BaseException) -> str:
    """Return what the batch's own user may be told, which for most exceptions is nothing."""
    match error:
        case SourceError(reason=str(reason)) | Fail(reason=str(reason)):
            return storable(reason, _LONGEST_REASON)
    return ""


def reason_for_cells(error: BaseException) -> str:
    """Like `reason_for_user`, with words of our own for a row that the database has refused."""
    match error:
        case IntegrityError():
            return "It may be a duplicate, or have a value that is missing or not allowed."
        case DataError():
            return "A value is too long, or of the wrong kind."
    return reason_for_user(error)


def reason_in(stored_error: str) -> str:
    """Like `reason_for_user`, for the error of an item, of which only the text is left."""
    kind, _, reason = headline(stored_error).partition(": ")
    is_fail = kind == f"{Fail.__module__}.{Fail.__name__}"
    return reason if is_fail and REASON_IS_AN_EXCEPTION not in stored_error else ""


def stopped_at(text: str, label: Any, earlier_errors: int, max_errors: int | None) -> str:
    """The error of a batch that one row too many has failed."""
    excess = f", which is more than max_errors={max_errors} allows" * bool(earlier_errors)
    return storable(f"{text}\nStopped at row {label!r}{excess}.")


def encode_row_error(
    label: Any, cells: Sequence[str], file: SourceFile | None, text: str, reason: str
) -> bytes:
    """`text` comes from `explain`. Of a traceback, only the last exception is kept."""
    error = storable(text[text.rfind(headline(text)) :].partition("\n[SQL: ")[0], _LONGEST_REASON)
    if len(msgspec.json.encode(cells)) > _LONGEST_CELLS:
        cells, error, reason = (), f"{error} {_NOT_KEPT}", f"{reason} {_NOT_KEPT}".lstrip()
    return msgspec.json.encode(RowError(label, error, reason, file, tuple(cells)))
