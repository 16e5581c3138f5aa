"""Describes a batch before it starts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

from queue_service.backends.sql.database import Database
from queue_service.batch.catalog import Catalog, Named
from queue_service.batch.checkpoint import Part
from queue_service.batch.record import BatchRecord, NewPart
from queue_service.errors import UsageError
from queue_service.times import Duration, seconds
from queue_service.tracebacks import storable

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.orm import Session

_LONGEST_REDIRECT = 8000


class Batch:
    """Get one from `QueueService.batch`. Nothing is stored until `start`."""

    def __init__(
        self,
        database: Database,
        catalog: Catalog,
        title: str,
        finished: Named | None,
        messages: tuple[str, str, str],
        redirect: str | None,
        lease_time: Duration,
    ) -> None:
        if redirect is not None and storable(str(redirect), _LONGEST_REDIRECT) != redirect:
            raise UsageError(f"redirect must be a URL of at most {_LONGEST_REDIRECT:,} bytes.")
        self._database, self._catalog = database, catalog
        callback = None if finished is None else catalog.callback_name(finished)
        title, init, progress, error = (storable(str(text)) for text in (title, *messages))
        self._part = Part(title, init, progress, error, redirect, callback)
        self._lease_time = seconds(lease_time, "lease_time", positive=True)
        self._calls: list[bytes] = []
        self._followers: list[Batch] = []

    def add_operation(self, operation: Named, /, *args: Any, **kwargs: Any) -> Self:
        """Have `operation(context, *args, **kwargs)` run after those added before it."""
        self._calls.append(self._catalog.operation(operation).encode_call(args, kwargs))
        return self

    def then(self, batch: Batch) -> Self:
        """Have `batch` run once this one, and those chained before, have succeeded."""
        if self in _chain(batch):
            raise UsageError("A batch cannot follow itself. Build a second one.")
        self._followers.append(batch)
        return self

    def start(self, *, connection: Connection | Session | None = None) -> int:
        """Store the batch, where any runner will find it, and return its id."""
        parts = parts_of(self)
        return self._database.write(
            lambda tx: BatchRecord.create(tx, parts, self._lease_time),
            connection=connection,
            several_writes=True,
        )


def parts_of(first: Batch) -> list[NewPart]:
    return [NewPart(batch._part, batch._calls.copy()) for batch in _chain(first)]


def _chain(first: object) -> list[Batch]:
    if not isinstance(first, Batch):
        raise UsageError(f"{first!r:.80} is not a batch. Give a service.batch(...), not started.")
    chain, waiting = [], [first]
    while waiting:
        chain.append(waiting.pop())
        waiting += reversed(chain[-1]._followers)
    return chain
