"""Updates run once for each database, in order, each as a batch that no runner takes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from math import inf
from typing import Any, Literal

from queue_service.backends.sql import batches
from queue_service.backends.sql.transaction import Transaction
from queue_service.batch.checkpoint import Part
from queue_service.batch.manager import BatchManager, Watcher
from queue_service.batch.progress import Progress
from queue_service.batch.record import BatchRecord, NewPart
from queue_service.errors import NotFoundError, UsageError
from queue_service.queues.names import check_integer, check_name
from queue_service.queues.queue import DEFAULT_LEASE_TIME
from queue_service.times import from_stamp


@dataclass(frozen=True)
class Update:
    module: str
    #: The number of an update, or the name of a post-update.
    id: int | str
    type: Literal["update", "post-update"]
    #: The first line of its docstring.
    description: str
    applied: datetime | None = None

    @property
    def name(self) -> str:
        return f"{self.module}:{self.id}"


class Updates:
    def __init__(self, manager: BatchManager) -> None:
        self._manager, self._database = manager, manager.database
        self._registered: dict[str, Update] = {}

    def add_update(self, function: Callable[..., Any], module: str, number: int) -> None:
        check_integer(number, "An update's number", 0)
        self._add(function, module, number)

    def add_post_update(self, function: Callable[..., Any], module: str, name: str | None) -> None:
        name = check_name(name or getattr(function, "__name__", None), "A post-update's name")
        self._add(function, module, name)

    def all(self) -> list[Update]:
        """List them in the order in which they run."""
        stamps = self._database.read(batches.applied_updates)
        applied = {name: from_stamp(stamp) for name, stamp in stamps.items()}
        known = (replace(u, applied=applied.get(u.name)) for u in self._registered.values())
        return sorted(known, key=lambda u: (u.type == "post-update", u.module, u.id))

    def pending(self) -> list[Update]:
        return [update for update in self.all() if not update.applied]

    def apply(self, update: Update, watch: Watcher | None = None) -> Progress | None:
        """Run it to its end, or wait while another host does. None if it was applied already."""
        batch_id = self._database.write(lambda tx: self._begin(tx, update.name))
        return None if batch_id is None else self._manager.run(batch_id, inf, watch)

    def mark_applied(self) -> list[Update]:
        """Record every pending update without running it, as a fresh install needs."""
        pending = self.pending()

        def work(tx: Transaction) -> None:
            for update in pending:
                _set_applied(tx, update.name, tx.now())

        self._database.write(work)
        return pending

    def reset(self, name: str) -> None:
        """Make an update pending, with an empty sandbox."""
        self._database.write(lambda tx: _set_applied(tx, self.named(name).name, 0))

    def named(self, name: str) -> Update:
        if name not in self._registered:
            known = ", ".join(self._registered) or "none"
            raise NotFoundError(f"There is no update {name!r}. The app has: {known}.")
        return self._registered[name]

    def _add(self, function: Callable[..., Any], module: str, id: int | str) -> None:
        check_name(module, "An update's module")
        description = (inspect.getdoc(function) or "").partition("\n")[0]
        update = Update(module, id, "update" if isinstance(id, int) else "post-update", description)
        name = check_name(update.name, "An update's name")
        if name in self._registered:
            raise UsageError(f"There are two updates called {name}. Give each its own.")
        self._manager.catalog.add_update(function, name)
        self._registered[name] = update

    def _begin(self, tx: Transaction, name: str) -> int | None:
        applied, batch_id = batches.lock_update(tx, name)
        if applied:
            return None
        if not batch_id:
            parts = [NewPart(Part(name), [self._manager.catalog.updates[name].encode_call((), {})])]
            batch_id = BatchRecord.create(tx, parts, DEFAULT_LEASE_TIME, name)
            batches.save_update(tx, name, batch_id=batch_id)
        elif (record := BatchRecord.load(tx, batch_id)).stored.state == "failed":
            record.resume(tx)
        return batch_id


def _set_applied(tx: Transaction, name: str, applied: int) -> None:
    """Set an update's record, and stop any run of it."""
    _, batch_id = batches.lock_update(tx, name)
    if batches.find(tx, batch_id):
        BatchRecord.cancel(tx, batch_id)
    batches.save_update(tx, name, applied=applied)
