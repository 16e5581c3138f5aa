"""Describes a batch before it starts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import msgspec

from queue_service.backends.sql.database import Database
from queue_service.batch.catalog import Catalog, Named
from queue_service.batch.course import Course, Draft
from queue_service.batch.position import Part
from queue_service.errors import UsageError
from queue_service.times import Duration, seconds
from queue_service.tracebacks import storable

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.orm import Session

INIT_MESSAGE = "Starting."
PROGRESS_MESSAGE = "Completed {current} of {total}."
ERROR_MESSAGE = "An error stopped this job."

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
        call = self._catalog.operation(operation).call_with(args, kwargs)
        self._calls.append(msgspec.json.encode(call))
        return self

    def then(self, batch: Batch) -> Self:
        """Have `batch` run once this one, and those chained before, have succeeded."""
        if self in checked(batch)._chain():
            raise UsageError("A batch cannot follow itself. Build a second one.")
        self._followers.append(batch)
        return self

    def start(self, *, connection: Connection | Session | None = None) -> int:
        """Store the batch, where any runner will find it, and return its id."""
        drafts = self.drafts()
        return self._database.write(
            lambda tx: Course.begin(tx, drafts, self._lease_time).batch.id,
            connection=connection,
            several_writes=True,
        )

    def drafts(self) -> list[Draft]:
        return [Draft(batch._part, batch._calls.copy()) for batch in self._chain()]

    def _chain(self) -> list[Batch]:
        chain, waiting = [], [self]
        while waiting:
            chain.append(waiting.pop())
            waiting += reversed(chain[-1]._followers)
        return chain


def checked(batch: object) -> Batch:
    if not isinstance(batch, Batch):
        raise UsageError(f"{batch!r:.80} is not a batch. Give a service.batch(...), not started.")
    return batch
