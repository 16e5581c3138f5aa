"""The JSON that is stored for a batch. The stored names of its fields must never change."""

from enum import StrEnum, auto
from typing import Any

from msgspec import Raw, Struct

from queue_service.batch.sources.base import SourceFile

INIT_MESSAGE = "Starting."
PROGRESS_MESSAGE = "Completed {current} of {total}."
ERROR_MESSAGE = "An error stopped this job."


class Call(Struct, omit_defaults=True):
    """A registered function's name, and its arguments as JSON."""

    name: str
    args: list[Raw] = []
    kwargs: dict[str, Raw] = {}


class Part(Struct):
    """What one `service.batch()` describes. A chain of batches is stored as one, in parts."""

    title: str
    init_message: str = INIT_MESSAGE
    progress_message: str = PROGRESS_MESSAGE
    error_message: str = ERROR_MESSAGE
    redirect: str | None = None
    callback: str | None = None
    #: How many operations it has.
    size: int = 0


class RowCursor(Struct, rename={"after": "cursor", "page_size": "chunk", "commits": "careful"}):
    """How far `context.each` has come."""

    #: The source's own cursor, after which the next step reads `page_size` rows.
    after: Any
    total: int
    page_size: int
    current: int = 0
    errors: int = 0
    #: The seconds that it took to open the source. They say nothing of how long the rest will take.
    opening_time: float = 0
    #: The seconds that the next page should take, at the pace of the last. 0 is for not known.
    page_time: float = 0
    #: The row's function commits or rolls back, so each row needs a savepoint.
    commits: bool = False
    #: The next row has failed the operation, and its error is the batch's last row error.
    stopped: bool = False
    #: What the batch's own user is told about that.
    reason: str = ""
    complete: bool = False

    @property
    def fraction(self) -> float:
        return 1 if self.complete else min(self.current / (self.total or 1), 1 - 1e-15)


class Phase(StrEnum):
    """See `fan_out.py`."""

    ENQUEUING = auto()
    WAITING = auto()
    ENDED = auto()  # Every item has ended.
    STOPPING = auto()  # It cancels the items and waits for those that run. Then the batch fails.
    RESTARTING = auto()  # It does the same after the batch was resumed.
    RERUNNING = auto()  # It enqueues the cancelled and failed items again.


class FanOut(Struct):
    """How far the items of `context.fan_out` have come. The `RowCursor` says which are enqueued."""

    queue: str
    #: The ids of the items that have not ended lie between these.
    first_id: int
    last_id: int
    phase: Phase = Phase.ENQUEUING
    max_errors: int | None = 0
    file: SourceFile | None = None
    #: How many had not ended at the last count, when that was, and the seconds until the next.
    pending: int = 0
    counted_at: int = 0
    wait: float = 0
    #: How many of the batch's latest row errors are those of items.
    errors: int = 0
    #: While it stops, the batch's error and what its own user may be told.
    failure: str = ""
    reason: str = ""

    @property
    def is_active(self) -> bool:
        """Whether its items are meant to run."""
        return self.phase in (Phase.ENQUEUING, Phase.WAITING, Phase.RERUNNING)

    @property
    def calls_operation(self) -> bool:
        return self.phase in (Phase.ENQUEUING, Phase.ENDED)

    def is_over_limit(self, errors: int) -> bool:
        return self.max_errors is not None and errors > self.max_errors

    def stop(self, failure: str, reason: str = "") -> None:
        self.phase, self.failure, self.reason = Phase.STOPPING, failure, reason
        self.wait = 0


class Checkpoint(Struct, rename={"part_number": "number", "rows": "walk"}):
    """How far a batch has come. Each step stores all of it, so nothing in it may grow."""

    part: Part
    lease_time: float
    #: The working directory in which the batch was started.
    folder: bytes
    redirect: str | None = None
    elapsed: float = 0
    message: str = ""
    #: What the batch's own user may be told about the exception that failed it.
    reason: str = ""

    # The lengths of the batch's stored lists, and the operations of all parts.
    parts: int = 0
    results: int = 0
    errors: int = 0
    operations: int = 0
    operations_done: int = 0

    #: A stack of the ranges of parts that wait. Parts that a part adds go before all others.
    waiting: list[tuple[int, int]] = []

    # The current part, the counts above as they were when it began, and its next operation.
    part_number: int = 0
    parts_before: int = 0
    results_before: int = 0
    errors_before: int = 0
    elapsed_before: float = 0
    place: int = 0
    called_back: bool = False

    # The current operation. Its idleness grows with each step that shows no progress.
    fraction: float = 0
    rows: RowCursor | None = None
    idleness: int = 0
    fan_out: FanOut | None = None

    def take_next_part(self) -> int | None:
        if self.parts > self.parts_before:
            self.waiting.append((self.parts_before, self.parts))
        if not self.waiting:
            return None
        number, stop = self.waiting.pop()
        if number + 1 < stop:
            self.waiting.append((number + 1, stop))
        return number

    def enter_part(self, number: int, part: Part) -> None:
        self.part_number, self.part, self.place, self.called_back = number, part, 0, False
        self.parts_before, self.elapsed_before = self.parts, self.elapsed
        self.results_before, self.errors_before = self.results, self.errors
        self.redirect = part.redirect or self.redirect

    def finish_operation(self) -> None:
        self.place += 1
        self.operations_done += 1
        self.fraction, self.idleness, self.fan_out = 0, 0, None
        if self.operations_done < self.operations:  # The progress still shows the last one's rows.
            self.rows = None
