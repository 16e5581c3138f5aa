"""What an operation is handed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from queue_service.batch import builder
from queue_service.batch.catalog import Named
from queue_service.batch.chunk import Chunk
from queue_service.batch.results import Results
from queue_service.batch.sources import Source, as_source
from queue_service.errors import UsageError
from queue_service.queues.functions import signature_of
from queue_service.queues.names import check_integer

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.orm import Session

    from queue_service.batch.step import Step

T = TypeVar("T")


class Context:
    """One call of an operation. Its writes, its sandbox and its results commit together."""

    __slots__ = ("_step", "finished", "message", "sandbox")

    def __init__(self, step: Step) -> None:
        self._step = step
        #: Kept between the calls of one operation, as JSON.
        self.sandbox: dict[str, Any] = msgspec.json.decode(step.course.sandbox)
        #: Set it below 1 to be called again. It is the share of the operation that is done.
        self.finished: float = 1
        #: Shown with the batch's progress.
        self.message: str = step.course.position.message

    @property
    def batch_id(self) -> int:
        return self._step.course.batch.id

    @property
    def results(self) -> Results:
        """Append to it. Later operations and the finished callback can read it."""
        return self._step.results

    @results.setter
    def results(self, results: Results) -> None:
        if results is not self._step.results:  # as it is after +=
            raise UsageError("context.results cannot be replaced. Append to it.")

    @property
    def session(self) -> Session:
        return self._step.savepoints.session

    @property
    def connection(self) -> Connection:
        return self._step.lent.connection

    def add_operation(self, operation: Named, /, *args: Any, **kwargs: Any) -> None:
        """Add an operation at the end of this batch."""
        call = self._step.catalog.operation(operation).call_with(args, kwargs)
        self._step.calls.append(msgspec.json.encode(call))

    def add_batch(self, batch: builder.Batch) -> None:
        """Have a batch run after this one and those that it added before, ahead of the chain."""
        self._step.drafts += builder.checked(batch).drafts()

    def each(
        self,
        source: Sequence[T] | Source[T],
        function: Callable[[T], object],
        *,
        max_errors: int | None = 0,
    ) -> bool:
        """Call `function` for the next chunk of rows, and return whether that was the last.

        The operation is called again until it was. A row that raises is rolled back alone and
        recorded. Past `max_errors` such rows, the operation fails.
        """
        walk = self._step.course.position.walk
        if self._step.chunk or (walk and walk.complete):
            raise UsageError("context.each was called twice. Give each source its own operation.")
        if max_errors is not None:
            check_integer(max_errors, "max_errors", 0)
        try:
            with suppress(ValueError):  # some built-in functions have no signature
                signature_of(function, follow_wrapped=False).bind(None)
        except TypeError as error:
            raise UsageError(f"context.each needs a function of one row: {error}.") from None
        self._step.chunk = chunk = Chunk(self._step, as_source(source), max_errors)
        try:
            chunk.run(function)
        except Exception as error:
            chunk.breakdown = error
            raise
        self.finished = chunk.fraction
        return chunk.is_last
