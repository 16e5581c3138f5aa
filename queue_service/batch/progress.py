"""How far a batch is, in numbers and in words."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Decimal
from typing import Any, Self

import msgspec

from queue_service.backends.sql.batches import State, StoredBatch
from queue_service.batch.checkpoint import Checkpoint
from queue_service.times import from_stamp, spoken

_NAMES = "current|total|remaining|percentage|elapsed|estimate"
_PLACEHOLDER = re.compile(rf"\{{({_NAMES})\}}|@({_NAMES})\b")
#: All the work is counted, but a last step or the callback is still to come.
_NEARLY = 99.99
_LONGEST_ESTIMATE = 1e9


class RowError(msgspec.Struct, frozen=True):
    """A row that `context.each` rolled back."""

    #: Its number in a spreadsheet, its key in a query, or its index in a sequence.
    row: Any
    error: str

    def __str__(self) -> str:
        return f"row {self.row}: {self.error}"


@dataclass(frozen=True)
class Progress:
    batch_id: int
    title: str
    state: State
    #: These count rows under `context.each`, and otherwise operations.
    current: int
    total: int
    percentage: float
    #: The init message or, after the first step, the progress message.
    text: str
    #: The latest `context.message`.
    message: str
    #: Time spent working, and the guess at how much more is needed.
    elapsed: timedelta
    estimate: timedelta | None
    error_count: int
    #: What to tell the batch's own user if it fails. It never holds an exception's text.
    error_message: str
    #: The traceback, for operators.
    error: str | None
    redirect: str | None
    created: datetime

    @property
    def done(self) -> bool:
        return self.state != "running"

    @property
    def success(self) -> bool:
        return self.state == "succeeded"

    @classmethod
    def of(cls, batch: StoredBatch) -> Self:
        at = msgspec.json.decode(batch.checkpoint, type=Checkpoint)
        current, total = at.operations_done, at.operations
        reported, message = msgspec.json.decode(batch.report or b'[0, ""]')
        share = (current + max(at.fraction, reported)) / (total or 1)
        if at.rows:
            current, total = at.rows.current, at.rows.total
        percentage, estimate = _percentage(share), None
        if batch.state == "succeeded":
            percentage, estimate = 100, timedelta(0)
        elif share and batch.state == "running":
            estimate = timedelta(seconds=min(at.elapsed * (1 / share - 1), _LONGEST_ESTIMATE))
        elapsed = timedelta(seconds=at.elapsed)
        words = {
            "current": current,
            "total": total,
            "remaining": total - current,
            "percentage": percentage,
            "elapsed": spoken(elapsed),
            "estimate": "-" if estimate is None else spoken(estimate),
        }

        def render(template: str) -> str:
            return _PLACEHOLDER.sub(lambda match: str(words[match[1] or match[2]]), template)

        begun = reported or at.elapsed > at.elapsed_before or batch.state == "succeeded"
        return cls(
            batch_id=batch.id,
            title=at.part.title,
            state=batch.state,
            current=current,
            total=total,
            percentage=percentage,
            text=render(at.part.progress_message if begun else at.part.init_message),
            message=message or at.message,
            elapsed=elapsed,
            estimate=estimate,
            error_count=at.errors,
            error_message=render(at.part.error_message),
            error=None if batch.error is None else bytes(batch.error).decode(errors="replace"),
            redirect=at.redirect,
            created=from_stamp(batch.created),
        )


def _percentage(share: float) -> float:
    """Round it to as few decimals as keep it below 100."""
    exact = Decimal(f"{100 * share:.10f}")
    for decimals in range(10):
        rounded = exact.quantize(Decimal(10) ** -decimals, ROUND_HALF_UP)
        if rounded < 100:
            return float(rounded) if decimals else int(rounded)
    return _NEARLY
