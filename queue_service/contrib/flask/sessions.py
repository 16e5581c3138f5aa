"""Decides what `db.session` is during a call of the user's code.

It is the session of the call's transaction, if there is one. Otherwise it is Flask's own, which
works under a savepoint if the harness is inside a test's transaction.
"""

import sys
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, NamedTuple

from flask import Flask
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import Connection, Engine
from sqlalchemy.orm import Session
from sqlalchemy.util import ScopedRegistry

from queue_service.backends.sql.database import Database
from queue_service.backends.sql.worker.transaction import CURRENT, SQLWorkerTransaction
from queue_service.contrib.flask import lost_writes


class _Call(NamedTuple):
    db: SQLAlchemy
    database: Database
    #: What Flask-SQLAlchemy calls the app context that we have pushed.
    scope: object


_CALL: ContextVar[_Call | None] = ContextVar("flask_call", default=None)


def install(db: SQLAlchemy) -> None:
    if not isinstance(db.session.registry, _Registry):
        db.session.registry = registry = _Registry(db)
        db.session.remove = registry.remove  # type: ignore[method-assign]
        lost_writes.install(db)


def push_app_context(stack: ExitStack, app: Flask, db: SQLAlchemy, database: Database) -> None:
    """Give a call its app context, until the stack is closed."""
    registry = db.session.registry
    lost_writes.refuse(stack)
    stack.callback(_CALL.set, _CALL.get())  # The teardown still belongs to the call.
    stack.enter_context(app.app_context())
    _CALL.set(_Call(db, database, registry.scopefunc()))

    @stack.callback
    def check_before_teardown() -> None:
        """The app's own teardown may close the session."""
        if registry.has():
            lost_writes.check(registry())


class _Registry(ScopedRegistry[Any]):
    def __init__(self, db: SQLAlchemy) -> None:
        theirs = db.session.registry
        super().__init__(self._new_session, theirs.scopefunc)
        self.registry, self._db, self._factory = theirs.registry, db, theirs.createfunc

    def __call__(self) -> Any:
        transaction = self._transaction()
        return transaction.session if transaction else super().__call__()

    def remove(self) -> None:
        """It stands in for `db.session.remove`, which the end of each app context calls too."""
        call = self._call()
        if call and (transaction := self._transaction()):
            # The end of an app context that the user's code has pushed must not undo our writes.
            if self.scopefunc() == call.scope:
                transaction.session.close()
            return
        if self.has():
            session = self()
            if call and sys.exception() is None:
                lost_writes.check(session)
            is_joined = call and call.database.test_connection
            if is_joined and session.is_active and not lost_writes.has_writes(session):
                session.commit()  # Rolling back its savepoint would undo what was enqueued since.
            session.close()
        self.clear()

    def _new_session(self) -> Session:
        session: Session = self._factory()
        if (call := self._call()) and call.database.test_connection:
            _join(session, call.database.test_connection())
        return session

    def _call(self) -> _Call | None:
        call = _CALL.get()
        return call if call and call.db is self._db else None

    def _transaction(self) -> SQLWorkerTransaction | None:
        transaction = CURRENT.get()
        return transaction if self._call() and transaction and transaction.is_open else None


def _join(session: Session, connection: Connection) -> None:
    """Have the session use this connection, under a savepoint, in place of its engine."""
    their_bind = session.get_bind

    def get_bind(*arguments: Any, **options: Any) -> Engine | Connection:
        bind = their_bind(*arguments, **options)
        return connection if bind is connection.engine else bind

    session.get_bind = get_bind  # type: ignore[method-assign]
    session.join_transaction_mode = "create_savepoint"
