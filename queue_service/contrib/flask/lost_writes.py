"""Fails a call that ends with uncommitted writes in Flask's own `db.session`.

Flask-SQLAlchemy would drop them silently, while the item counts as done.
"""

import re
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from typing import Any

from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import Connection, event
from sqlalchemy.orm import Session, SessionTransaction

from queue_service.backends.sql.worker.transaction import CURRENT
from queue_service.outcomes import Fail

_WRITES = re.compile(
    r"(?:\s|--[^\n]*|/\*.*?\*/)*+(?:with\b.*[()]\s*)?"
    r"(?:insert|update|delete|replace|merge|call|(?P<ddl>truncate|create|alter|drop|refresh))\s",
    re.IGNORECASE | re.DOTALL,
)
_HAS_WRITTEN = "queue_service_has_written"
#: The sessions that the running call has left with writes, and that nothing has committed since.
_UNCOMMITTED: ContextVar[set[Session] | None] = ContextVar("uncommitted_sessions", default=None)


def install(db: SQLAlchemy) -> None:
    event.listen(db.session, "after_begin", _watch_statements)
    event.listen(db.session, "after_commit", _forget_session)
    event.listen(db.session, "after_transaction_end", _forget_writes)


def refuse(stack: ExitStack) -> None:
    """Call it before pushing the app context, because the app may commit as that is torn down."""
    reset = _UNCOMMITTED.set(uncommitted := set[Session]())

    @stack.push
    def end(error_class: type[BaseException] | None, *_: object) -> None:
        _UNCOMMITTED.reset(reset)
        if uncommitted and not error_class:  # A retry would only repeat the call's other effects.
            raise Fail(
                "The function ended with uncommitted writes in db.session, and they were rolled"
                " back. Declare a parameter named session, so that they commit with the item, or"
                " call db.session.commit()."
            )


def check(session: Session) -> None:
    """The user's code has finished with this session."""
    if (uncommitted := _UNCOMMITTED.get()) is not None and has_writes(session):
        uncommitted.add(session)


def has_writes(session: Session) -> bool:
    is_pending = session.new or session.deleted or any(map(session.is_modified, session.dirty))
    return bool(is_pending or session.info.get(_HAS_WRITTEN))


def _watch_statements(session: Session, _: SessionTransaction, connection: Connection) -> None:
    def note(_connection: Connection, _cursor: Any, statement: str, *_rest: Any) -> None:
        write = _WRITES.match(statement)
        if write and _awaits_commit(connection, is_ddl=bool(write["ddl"])):
            session.info[_HAS_WRITTEN] = True

    if _UNCOMMITTED.get() is not None and not CURRENT.get():
        event.listen(connection, "after_cursor_execute", note)


def _awaits_commit(connection: Connection, *, is_ddl: bool) -> bool:
    """Whether the write that has just been sent would be undone by a rollback."""
    dialect, pooled = connection.dialect, connection.connection
    if dialect.name == "sqlite":
        return bool(getattr(pooled.driver_connection, "in_transaction", True))
    if is_ddl and dialect.name in ("mysql", "mariadb"):
        return False
    with suppress(NotImplementedError):  # A bind may lead to any kind of database.
        return not dialect.detect_autocommit_setting(pooled)
    return True


def _forget_session(session: Session) -> None:
    if (uncommitted := _UNCOMMITTED.get()) and not session.in_nested_transaction():
        uncommitted.discard(session)


def _forget_writes(session: Session, transaction: SessionTransaction) -> None:
    if transaction.parent is None:
        session.info.pop(_HAS_WRITTEN, None)
