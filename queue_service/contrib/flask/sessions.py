"""Makes `db.session` the session of the running call's transaction, if it has one.

In a call without one, `db.session` is Flask's own, which drops what was not committed. That would
lose writes silently, so the call fails instead.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, SessionTransaction
from sqlalchemy.util import ScopedRegistry

from queue_service.backends.sql.worker.transaction import CURRENT, SQLWorkerTransaction
from queue_service.outcomes import Fail

_WRITES = re.compile(
    r"(?:\s|--[^\n]*|/\*.*?\*/)*+(?:with\b.*[()]\s*)?(?:insert|update|delete|replace|merge)\s",
    re.IGNORECASE | re.DOTALL,
)
_HAS_WRITTEN = "queue_service_has_written"


@dataclass
class _Call:
    db: SQLAlchemy
    has_lost_writes: bool = False


_CALL: ContextVar[_Call | None] = ContextVar("flask_call", default=None)


def install(app: Flask, db: SQLAlchemy) -> None:
    if not isinstance(db.session.registry, _Registry):
        db.session.registry = _Registry(db)
        event.listen(db.session, "after_begin", _watch_statements)
        event.listen(db.session, "after_transaction_end", _forget_writes)
    # Flask calls the last one first, so this sees the session before Flask-SQLAlchemy closes it.
    app.teardown_appcontext(partial(_note_lost_writes, db))


@contextmanager
def watching(db: SQLAlchemy) -> Iterator[None]:
    """Hold it around a call's app context."""
    reset = _CALL.set(call := _Call(db))
    try:
        yield
    finally:
        _CALL.reset(reset)
    if call.has_lost_writes:  # Another attempt would only repeat the call's other effects.
        raise Fail(
            "The function ended with uncommitted writes in db.session, and they were rolled back."
            " Declare a parameter named session, so that they commit with the item, or call"
            " db.session.commit()."
        )


class _Registry(ScopedRegistry[Any]):
    def __init__(self, db: SQLAlchemy) -> None:
        theirs = db.session.registry
        super().__init__(theirs.createfunc, theirs.scopefunc)
        self.registry, self._db = theirs.registry, db

    def __call__(self) -> Any:
        transaction = self._transaction()
        return transaction.session if transaction else super().__call__()

    def has(self) -> bool:
        """The end of an app context that the user's code has pushed must not close our session."""
        return not self._transaction() and super().has()

    def _transaction(self) -> SQLWorkerTransaction | None:
        call, transaction = _CALL.get(), CURRENT.get()
        is_ours = call and call.db is self._db and transaction and transaction.is_open
        return transaction if is_ours else None


def _watch_statements(session: Session, _: SessionTransaction, connection: Connection) -> None:
    def note(_connection: Connection, _cursor: Any, statement: str, *_rest: Any) -> None:
        if _WRITES.match(statement):
            session.info[_HAS_WRITTEN] = True

    if _CALL.get() and not CURRENT.get():
        event.listen(connection, "after_cursor_execute", note)


def _forget_writes(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:
        session.info.pop(_HAS_WRITTEN, None)


def _note_lost_writes(db: SQLAlchemy, error: BaseException | None) -> None:
    if (call := _CALL.get()) and error is None and db.session.registry.has():
        session = db.session()
        is_pending = session.new or session.deleted or any(map(session.is_modified, session.dirty))
        call.has_lost_writes |= bool(is_pending or session.info.get(_HAS_WRITTEN))
