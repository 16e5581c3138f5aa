"""A worker's transaction that Django's ORM writes in.

While it lasts, Django's `default` connection is in an `atomic` block, and holds our guarded
connection in place of the driver's. So it begins at the first query, and every rule in
`backends/sql/worker/guard.py` holds for the ORM too.
"""

import logging
import re
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, Self

from django.db import DEFAULT_DB_ALIAS, connections, transaction

from queue_service.backends.sql.connector import Work
from queue_service.backends.sql.dialects import statements
from queue_service.backends.sql.worker.transaction import SQLWorkerTransaction
from queue_service.contrib.django.wrappers import override
from queue_service.errors import DatabaseError, SetupError, UsageError
from queue_service.runner.calls import call_user
from queue_service.tracebacks import describe

log = logging.getLogger("queue_service")

NOT_ASYNC = "Django's transactions do not work in async code, so make it a plain def."
_WRITES = re.compile(
    r"(insert|update|delete|replace|merge|truncate|create|alter|drop|call)\b"
    r"|with\b.*[()]\s*(insert|update|delete|merge)\b",
    re.DOTALL,
)


class AtomicTransaction(SQLWorkerTransaction):
    #: How many `on_commit` callbacks there were at the latest savepoint.
    _callbacks_kept = 0
    _has_committed = False
    #: If an error ends the transaction, this gets it after the rollback.
    on_error: Callable[[BaseException], object] | None = None

    def __enter__(self) -> Self:
        self._wrapper: Any = connections[DEFAULT_DB_ALIAS]
        proxy: Any = self._new_proxy()
        proxy.autocommit = False  # The driver's is on, because we begin in SQL.
        proxy._pool = SimpleNamespace(putconn=lambda _: None)  # It is not from Django's pool.
        with ExitStack() as undo:
            for alias in connections:
                if alias != DEFAULT_DB_ALIAS:
                    undo.enter_context(connections[alias].execute_wrapper(_refuse_writes))
            undo.callback(
                override(
                    self._wrapper,
                    connection=proxy,
                    autocommit=False,
                    in_atomic_block=True,
                    atomic_blocks=[transaction.atomic()],
                )
            )
            self._undo = undo.pop_all()
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        callbacks = self._wrapper.run_on_commit
        with self._undo:
            super().__exit__(*details)
        for _, callback, _ in callbacks if self._has_committed else ():
            _call_after_commit(callback)
        if self.on_error and details[1] is not None:
            self.on_error(details[1])

    @property
    def begun(self) -> bool:
        """A callback counts as a write, because it too must be undone or committed."""
        return super().begun or (not self.ended and bool(self._wrapper.run_on_commit))

    def commit(self, last_write: Work[object], *, only_if_written: bool = False) -> bool:
        self._raise_if_broken()
        only_if_written = only_if_written and not self._wrapper.run_on_commit
        self._has_committed = super().commit(last_write, only_if_written=only_if_written)
        return self._has_committed

    def flush(self) -> None:
        super().flush()
        self._raise_if_broken()

    def rollback(self) -> None:
        if self.is_open:
            del self._wrapper.run_on_commit[self._callbacks_kept :]
            self._wrapper.needs_rollback = self._wrapper.closed_in_transaction
        super().rollback()

    def _set_savepoint(self) -> None:
        self._raise_if_broken()
        super()._set_savepoint()
        self._callbacks_kept = len(self._wrapper.run_on_commit)

    def _raise_if_broken(self) -> None:
        """Django would roll back silently here, and the item would count as done."""
        wrapper = self._wrapper
        if wrapper.closed_in_transaction:
            self._fail("Django's connection was closed. Leave it open.")
        self._raise_if_failed()
        if wrapper.needs_rollback:
            raise DatabaseError(
                "Django marked the transaction for rollback, so its writes are not stored. To catch"
                " a database error or to use set_rollback, do so around an inner atomic() block."
            ) from wrapper.rollback_exc
        if wrapper.savepoint_ids:
            raise UsageError(
                "An inner atomic() block is still open, and could undo work that counts as done."
                " The function is atomic already: call context.each outside that block."
            )


def _call_after_commit(callback: Callable[[], object]) -> None:
    try:
        call_user(callback)
    except (Exception, SystemExit) as error:
        log.error("An on_commit callback failed, but its item is done:\n%s", describe(error))


def _refuse_writes(execute: Any, sql: Any, params: Any, many: bool, context: Any) -> Any:
    if any(_WRITES.match(one) for one, _ in statements.split(str(sql), statements.POSTGRESQL)):
        raise SetupError(
            f"This writes to the database {context['connection'].alias!r}, which cannot commit"
            " together with the item in 'default'. Write there in transaction.on_commit, or in a"
            " worker without atomic=True."
        )
    return execute(sql, params, many, context)
