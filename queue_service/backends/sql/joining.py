"""Runs our statements in a caller's own transaction, without reconfiguring their engine."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import UnboundExecutionError

from queue_service.backends.sql import schema, urls
from queue_service.backends.sql.transaction import JoinedTransaction, Transaction
from queue_service.errors import SetupError, UsageError

if TYPE_CHECKING:
    from queue_service.backends.sql.database import Database

T = TypeVar("T")


def connection_of(given: Any) -> Connection:
    if isinstance(given, Connection):
        return given
    if hasattr(given, "run_sync"):
        raise UsageError("This connection is async: await acreate_item or acreate_items instead.")
    if not hasattr(given, "get_bind"):
        raise UsageError(
            f"connection is a {type(given).__name__}: give a SQLAlchemy Connection or Session."
        )
    try:
        connection: Connection = given.connection()
    except UnboundExecutionError:
        raise UsageError(
            "This session has no single engine. Give session.connection(bind_arguments=...)."
        ) from None
    return connection


def join(
    database: Database, connection: Connection, work: Callable[[Transaction], T], savepoint: bool
) -> T:
    dialect = database.dialect
    if not dialect.single_writer:
        database.prepare()
    if not connection.in_transaction():
        connection.begin()
    tx = JoinedTransaction(database, connection)
    _require_same_database(tx)
    if not dialect.can_join(connection):
        return database.write(work)  # under autocommit, that is the same, and all or nothing
    sees_only_committed = dialect.join(connection)
    if not database.ready:
        # The caller holds SQLite's only write lock, and may yet roll the schema back.
        if schema.is_current(tx):
            database.ready = sees_only_committed
        else:
            database.require_auto_migrate()
            require_untranslated(connection)
            schema.upgrade(connection)
    with connection.begin_nested() if savepoint else nullcontext():
        return work(tx)


def require_untranslated(connection: Connection) -> None:
    """Our queries ignore a `schema_translate_map`, so it must not move our new tables."""
    if (connection.get_execution_options().get("schema_translate_map") or {}).get(None):
        raise SetupError(
            "The engine's schema_translate_map moves tables that have no schema, but the queue's"
            " stay in the connection's default schema. To keep them there, run: queue-service"
            " --database URL migrate. To keep them elsewhere, name that schema in the URL."
        )


def require_same_engine(database: Database, engine: Engine) -> None:
    if engine not in database.known_engines:
        with engine.connect() as connection:
            _require_same_database(JoinedTransaction(database, connection))


def _require_same_database(tx: JoinedTransaction) -> None:
    """URLs cannot tell: one database has many, with other drivers, hosts and users."""
    database, engine = tx.database, tx.connection.engine
    if engine in database.known_engines:
        return
    alike = isinstance(database.dialect, urls.dialect_of(engine.url))
    if not (alike and database.dialect.is_same(tx)):
        raise UsageError(
            f"This connection or session is to {urls.display(engine.url)}, but the queue is in"
            f" {database}. One transaction cannot span both: keep them in one database."
        )
    database.known_engines.add(engine)
