"""Finds the running worker's transaction, and holds the engine through which workers use it."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sqlalchemy import Engine, NullPool

from queue_service.backends.sql.stand_ins import StandInConnection
from queue_service.errors import UsageError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from queue_service.backends.sql.database import Database
    from queue_service.backends.sql.worker.transaction import SQLWorkerTransaction

NOT_YOURS = "This connection was lent to a worker that has finished, or is in another process."
CURRENT: ContextVar[SQLWorkerTransaction | None] = ContextVar("lent_transaction", default=None)


class Lender:
    """What the lent transactions of one database share."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.session_factory: Callable[..., Session] | None = None

    @cached_property
    def engine(self) -> Engine:
        theirs = self._database.engine
        options = dict(theirs.get_execution_options())
        options.pop("isolation_level", None)
        pool = NullPool(self._stand_in, reset_on_return=None)
        return Engine(
            pool,
            theirs.dialect,
            theirs.url,
            logging_name=theirs.logging_name,
            echo=theirs.echo,
            execution_options=options,
            hide_parameters=theirs.hide_parameters,
        )

    def current(self) -> SQLWorkerTransaction | None:
        """The transaction on this database that the running code was lent, if any."""
        lent = CURRENT.get()
        return lent if lent and lent.is_open and self._database.is_same(lent.database) else None

    def _stand_in(self) -> Any:
        lent = self.current()
        if lent is None:
            raise UsageError(NOT_YOURS)
        if lent.has_stand_in:  # closing a second connection would roll back the first one's work
            raise UsageError(
                "A worker has one connection. Use the session or connection that it was given,"
                " as in inspect(connection), rather than their engine."
            )
        lent.has_stand_in = True
        return StandInConnection(lent)
