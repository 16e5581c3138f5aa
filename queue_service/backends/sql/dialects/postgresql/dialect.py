"""PostgreSQL's statements and errors."""

import re
from collections.abc import Iterator, Mapping
from time import monotonic
from typing import Any

import msgspec
from sqlalchemy import Connection, Engine

from queue_service.backends.sql.dialects import statements
from queue_service.backends.sql.dialects.base import Dialect, NewRows
from queue_service.backends.sql.dialects.connection import OwnConnection
from queue_service.backends.sql.dialects.postgresql.connection import (
    ENDS_TRANSACTION,
    PostgreSQLConnection,
    sql_state,
)
from queue_service.backends.sql.dialects.postgresql.psycopg import PsycopgConnection
from queue_service.backends.sql.errors import ErrorKind

_KINDS = {
    **dict.fromkeys(("40001", "40P01", "55P03"), ErrorKind.CONTENDED),
    "53100": ErrorKind.FULL,
    "25006": ErrorKind.READ_ONLY,
}
_BAD_VALUE = re.compile("parameter|not mapped|not supported|cursor", re.IGNORECASE)
_TYPES = {int: "bigint", str: "text", bytes: "bytea"}
_SCHEMA_LOCK = 0x71735F736368656D
#: NOTIFY takes a cluster-wide lock at commit, so a process sends one at most this often.
#: A daemon looks again several times after each, which finds the items in between.
_NOTIFY_INTERVAL = 0.02


class PostgreSQL(Dialect):
    default_driver = "postgresql+psycopg"
    has_last_id = False
    has_writable_cte = updates_return_rows = True
    poll_interval = 0.25
    identity = (
        "SELECT (SELECT nspname::text FROM pg_namespace n, pg_class c WHERE n.oid = relnamespace"
        " AND c.oid = to_regclass('qs_items')), current_database()::text,"
        " date_part('epoch', pg_postmaster_start_time()),"
        " to_regclass('qs_items')::oid::bigint"
    )
    has_schema = (
        "SELECT count(*) FROM pg_tables"
        " WHERE tablename = 'qs_alembic_version' AND schemaname = ANY(current_schemas(false))"
    )
    _notified_at = 0.0

    def connect_args(self, driver: str) -> dict[str, Any]:
        if not driver.startswith("psycopg"):
            return {}
        return {
            "connect_timeout": self.connect_timeout,
            "keepalives_idle": 10,
            "keepalives_interval": 5,
            "keepalives_count": 3,
            "tcp_user_timeout": 25_000,
            "client_encoding": "utf8",
        }

    def connect(self, engine: Engine) -> OwnConnection:
        return (PsycopgConnection if engine.driver == "psycopg" else PostgreSQLConnection)(engine)

    def can_await(self, engine: Engine) -> bool:
        return engine.driver == "psycopg"

    def is_bad_option(self, error: Exception) -> bool:
        is_refused = type(error).__name__ == "ProgrammingError" and not sql_state(error)
        return is_refused or super().is_bad_option(error)

    def classify(self, error: Exception) -> ErrorKind:
        if state := sql_state(error):
            lost = state.startswith(("08", "53", "57P", "25P03"))
        else:  # It is the driver's own error, and some bad values have these classes too.
            lost = type(error).__name__ in ("OperationalError", "InterfaceError")
            lost = lost and not _BAD_VALUE.search(str(error))
        return _KINDS.get(state or "", ErrorKind.LOST if lost else ErrorKind.OTHER)

    def bind(self, sql: str, values: list[Any], given: Mapping[str, Any]) -> tuple[str, list[Any]]:
        return sql, [_array(value) if type(value) is list else value for value in values]

    def inserts(self, new: NewRows, engine: Engine, raw: Any) -> Iterator[tuple[str, Any]]:
        table, shared, columns, merge = new
        mark = "${}" if engine.dialect.paramstyle == "numeric_dollar" else "%s"
        # A cursor that has `mogrify` writes the values into the SQL, so they cannot be binary.
        if engine.driver == "psycopg" and not hasattr(raw.cursor_factory, "mogrify"):
            mark = "%b"
        kinds = [_TYPES[table.c[name].type.python_type] for name in (*shared, *columns)]
        marks = [f"{mark.format(place)}::{kind}" for place, kind in enumerate(kinds, 1)]
        arrays = ", ".join(f"{mark}[]" for mark in marks[len(shared) :])
        selected = ", ".join([*marks[: len(shared)], "*"])
        sql = f"{new.insert_into} SELECT {selected} FROM unnest({arrays})"
        if merge and "item_key" not in columns:
            sql += " ON CONFLICT DO NOTHING"
        elif merge:  # An update that never happens still locks the row that has the same key.
            sql += (
                " ON CONFLICT (item_key, queue, fresh) WHERE item_key IS NOT NULL"
                " DO UPDATE SET fresh = 1 WHERE false"
            )
        values = (*shared.values(), *map(list, columns.values()))
        yield f"{sql} RETURNING id" if len(values[-1]) == 1 and "id" in table.c else sql, values

    def notification(self, queue: str | None) -> str | None:
        if monotonic() - self._notified_at <= _NOTIFY_INTERVAL:
            return None
        self._notified_at = monotonic()
        return f"pg_notify('qs_items', '{(queue or '').encode().hex()}')"

    def ends_transaction(self, sql: str) -> bool:
        found = statements.split(sql, statements.POSTGRESQL)
        return any(ENDS_TRANSACTION.match(statement) for statement, _ in found)

    def lock_schema(self, connection: Connection) -> None:
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")


def _array(values: list[Any]) -> str:
    """Every driver takes an array as text, which is quicker to make than psycopg's arrays."""
    if type(values[0]) is int:
        return "{" + msgspec.json.encode(values).decode()[1:-1] + "}"
    escaped = (value.replace("\\", "\\\\").replace('"', '\\"') for value in values)
    return '{"' + '","'.join(escaped) + '"}'
