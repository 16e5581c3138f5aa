"""How far a batch is, in numbers and in words."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Decimal
from math import ceil
from typing import Any, Self

import msgspec

from queue_service.backends.sql.batches import State, StoredBatch
from queue_service.batch.checkpoint import PROGRESS_MESSAGE, Checkpoint
from queue_service.batch.sources.base import SourceFile
from queue_service.times import from_stamp, spoken

_NAMES = "current|total|remaining|percentage|elapsed|estimate"
_PLACEHOLDER = re.compile(rf"\{{({_NAMES})\}}|@({_NAMES})\b")
#: All the work is counted, but a last step or the callback is still to come.
_NEARLY = 99.99
_LONGEST_ESTIMATE = 1e9
_FEW_SECONDS = 5


class RowError(msgspec.Struct, frozen=True, omit_defaults=True):
    """A row that `context.each` rolled back."""

    #: Its number in a spreadsheet, its key in a query, or its index in a sequence.
    row: Any
    #: For operators.
    error: str
    #: For the batch's own user: the text of a `Fail`, a fault in their file, or nothing.
    reason: str = ""
    #: A row of a file has these two.
    file: SourceFile | None = None
    cells: tuple[str, ...] = ()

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
    #: What to tell the batch's own user once it has failed. It never holds an exception's text.
    error_message: str
    #: The traceback, for operators.
    error: str | None
    redirect: str | None
    created: datetime
    #: Whether any process has taken the batch up.
    started: bool = True
    #: Why it failed, if its own user may know: the text of a `Fail`, or a fault in their file.
    reason: str = ""

    @property
    def status(self) -> str:
        """The state as pages and commands show it, where a batch that has not started waits."""
        return self.state if self.started or self.done else "waiting"

    @property
    def time_left(self) -> str:
        """The estimate as a sentence, which claims no more precision than it has."""
        if self.done or self.estimate is None:
            return ""
        is_short = self.estimate.total_seconds() < _FEW_SECONDS
        return "A few seconds left." if is_short else f"About {spoken(self.estimate)} left."

    @property
    def done(self) -> bool:
        return self.state != "running"

    @property
    def success(self) -> bool:
        return self.state == "succeeded"

    @classmethod
    def of(cls, batch: StoredBatch, pending: int | None = None) -> Self:
        """`pending` is a fresh count of the items that it has fanned out and still waits for."""
        at = msgspec.json.decode(batch.checkpoint, type=Checkpoint)
        current, total = at.operations_done, at.operations
        reported, message = msgspec.json.decode(batch.report or b'[0, ""]')
        if at.rows and at.fan_out:
            at.rows.current -= at.fan_out.pending if pending is None else pending
            at.fraction = at.rows.current / (at.rows.total or 1)
        share = (current + max(at.fraction, reported)) / (total or 1)
        if at.rows:
            current, total = at.rows.current, at.rows.total
        percentage, estimate = _percentage(share), None
        if batch.state == "succeeded":
            percentage, estimate = 100, timedelta(0)
        elif batch.state == "running":
            estimate = _estimate(at)
        elapsed = timedelta(seconds=at.elapsed)
        words = {
            "current": current,
            "total": total,
            "remaining": total - current,
            "percentage": percentage,
            "elapsed": spoken(elapsed),
            "estimate": "-" if estimate is None else _in_whole_seconds(estimate),
        }

        def render(template: str) -> str:
            return _PLACEHOLDER.sub(lambda match: str(words[match[1] or match[2]]), template)

        begun = reported or at.elapsed > at.elapsed_before or batch.state == "succeeded"
        text = render(at.part.progress_message if begun else at.part.init_message)
        is_default = at.part.progress_message == PROGRESS_MESSAGE
        if begun and is_default and not at.rows and (current, total) == (0, 1):
            text = "Working." if batch.state == "running" else ""  # There is nothing to count.
        has_failed = batch.state == "failed"
        reason = at.rows.reason if at.rows and at.rows.stopped else at.reason
        return cls(
            batch_id=batch.id,
            title=at.part.title,
            state=batch.state,
            current=current,
            total=total,
            percentage=percentage,
            text=text,
            message=message or at.message,
            elapsed=elapsed,
            estimate=estimate,
            error_count=at.errors,
            error_message=render(at.part.error_message) if has_failed else "",
            error=None if batch.error is None else bytes(batch.error).decode(errors="replace"),
            redirect=at.redirect,
            created=from_stamp(batch.created),
            started=bool(begun or at.elapsed or batch.token),
            reason=reason if has_failed else "",
        )


def _estimate(at: Checkpoint) -> timedelta | None:
    """It goes by committed steps alone, because the time of a running one is not stored yet."""
    share = (at.operations_done + at.fraction) / (at.operations or 1)
    worked = max(0, at.elapsed - (at.rows.opening_time if at.rows else 0))
    return timedelta(seconds=min(worked * (1 / share - 1), _LONGEST_ESTIMATE)) if share else None


def _in_whole_seconds(length: timedelta) -> str:
    seconds = ceil(length.total_seconds())
    return spoken(timedelta(seconds=seconds)) if seconds else "0 s"


def _percentage(share: float) -> float:
    """Round it to as few decimals as keep it below 100."""
    exact = Decimal(f"{100 * share:.10f}")
    for decimals in range(10):
        rounded = exact.quantize(Decimal(10) ** -decimals, ROUND_HALF_UP)
        if rounded < 100:
            return float(rounded) if decimals else int(rounded)
    return _NEARLY
