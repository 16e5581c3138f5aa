"""PostgreSQL, directly or through PgBouncer in transaction mode."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

import msgspec
from sqlalchemy import URL, Connection, Table

from queue_service.storage.dialects.base import (
    ABANDONED_AFTER,
    CONNECT_TIMEOUT,
    LOCK_TIMEOUT,
    Dialect,
    Trouble,
)
from queue_service.storage.links import Link
from queue_service.storage.transaction import Result, Row, Transaction

_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = {}"
# A queue swings between empty and huge faster than its statistics do. Left to them, the planner
# would sometimes sort a million rows to claim ten. Held to the indexes, one plan always serves.
_BEGIN_OWN = "; SET LOCAL ".join(
    [
        _BEGIN.format(ABANDONED_AFTER * 1000),
        "plan_cache_mode = force_generic_plan",
        f"lock_timeout = {LOCK_TIMEOUT * 1000}",
        *(
            f"{name} = off"
            for name in ("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit")
        ),
    ]
)
_BAD_VALUE = re.compile("parameter|not mapped|not supported|cursor", re.IGNORECASE)
_SCHEMA_LOCK = 0x71735F736368656D
#: NOTIFY takes a cluster-wide lock at commit, so a process sends one at most this often.
#: A daemon looks again several times after each, which finds the items in between.
_ANNOUNCE_INTERVAL = 0.02


class PostgreSQL(Dialect):
    default_driver = "postgresql+psycopg"
    extra = "postgresql"
    has_last_id = False
    poll_interval = 0.25
    identity = (
        "SELECT current_database()::text, date_part('epoch', pg_postmaster_start_time()),"
        " to_regclass('qs_items')::oid::bigint"
    )
    has_schema = (
        "SELECT count(*) FROM pg_tables"
        " WHERE tablename = 'qs_alembic_version' AND schemaname = ANY(current_schemas(false))"
    )

    def __init__(self, url: URL, *, own_engine: bool) -> None:
        super().__init__(url, own_engine=own_engine)
        self._announced = 0.0

    def connect_args(self, driver: str) -> dict[str, Any]:
        if not driver.startswith("psycopg"):
            return {}
        return {
            "connect_timeout": CONNECT_TIMEOUT,
            "keepalives_idle": 10,
            "keepalives_interval": 5,
            "keepalives_count": 3,
            "tcp_user_timeout": 25_000,
            "client_encoding": "utf8",
        }

    def cursor(self, raw: Any) -> Any:
        return _BinaryCursor(raw) if _is_psycopg(raw) else raw.cursor()

    def fetch(self, cursor: Any) -> list[Row]:
        if not isinstance(cursor, _BinaryCursor):
            return super().fetch(cursor)
        return [] if cursor.rownumber is None else cursor.fetchall()

    def fileno(self, raw: Any) -> int | None:
        fileno: int = getattr(raw, "_usock", raw).fileno()  # pg8000 has no public way
        return fileno

    def prepare(self, link: Link) -> None:
        if _is_psycopg(link.raw):
            wanted, link.raw.prepare_threshold = link.raw.prepare_threshold, None
            # A pooler makes up the process id that it gives its clients.
            backend = link.execute("SELECT pg_backend_pid()").fetchall()[0][0]
            if backend == link.raw.info.backend_pid:
                link.settings, link.raw.prepare_threshold = "direct", wanted
                # Outside our own transactions, a plan kept from a small queue would scan a large.
                link.execute("SET plan_cache_mode = force_custom_plan")

    def classify(self, error: Exception) -> Trouble:
        state = _state(error)
        if state in ("40001", "40P01", "55P03"):
            return Trouble.CONTENDED
        if state == "53100":
            return Trouble.FULL
        if state == "25006":
            return Trouble.READ_ONLY
        if state is None:  # the driver's own, and it has the same classes for some bad values
            lost = type(error).__name__ in ("OperationalError", "InterfaceError")
            lost = lost and not _BAD_VALUE.search(str(error))
        else:
            lost = state.startswith(("08", "53", "57P", "25P03"))
        return Trouble.LOST if lost else Trouble.OTHER

    def begin(self, link: Link) -> None:
        link.execute(_BEGIN_OWN)

    def begin_lent(self, link: Link, longest: float) -> None:
        link.execute(_BEGIN.format(min(round(longest * 1000), 2**31 - 1)))

    def may_have_written(self, link: Link) -> bool:
        return link.execute("SELECT txid_current_if_assigned()").fetchall()[0][0] is not None

    def is_intact(self, link: Link) -> bool:
        return not hasattr(link.raw, "info") or bool(link.raw.info.transaction_status != 0)

    @contextmanager
    def schema_lock(self, connection: Connection) -> Iterator[None]:
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")
        yield

    def bind(self, sql: str, values: list[Any], given: Mapping[str, Any]) -> tuple[str, list[Any]]:
        return sql, [_array(value) if type(value) is list else value for value in values]

    def load(
        self,
        tx: Transaction,
        table: Table,
        shared: Mapping[str, Any],
        columns: Mapping[str, Sequence[Any]],
        merge: bool,
    ) -> Result:
        values = [*shared.values(), *map(list, columns.values())]
        names = [*shared, *columns]
        kinds = [_TYPES[table.c[name].type.python_type] for name in names]
        marks = [f"{_mark(tx, place)}::{kind}" for place, kind in enumerate(kinds, 1)]
        arrays = ", ".join(f"{mark}[]" for mark in marks[len(shared) :])
        sql = (
            f"INSERT INTO {table.name} ({', '.join(names)})"
            f" SELECT {', '.join([*marks[: len(shared)], '*'])} FROM unnest({arrays})"
        )
        if merge:
            # An update that never happens still locks the twin.
            sql += (
                " ON CONFLICT (item_key, queue, fresh) WHERE item_key IS NOT NULL"
                " DO UPDATE SET fresh = 1 WHERE false"
            )
        if len(values[-1]) > 1 or "id" not in table.c:
            return tx.send(sql, tuple(values))
        rows = tx.send(f"{sql} RETURNING id", tuple(values)).rows
        return Result([], len(rows), rows[0][0] if rows else None)

    def announce(self, tx: Transaction, queue: str | None = None) -> None:
        if monotonic() - self._announced > _ANNOUNCE_INTERVAL:
            self._announced = monotonic()
            tx.send(f"NOTIFY qs_items, '{(queue or '').encode().hex()}'")

    def listen(self, link: Link) -> Iterator[list[str] | None]:
        if link.settings != "direct":
            return
        link.execute("LISTEN qs_items")
        yield []
        while True:
            heard = list(link.raw.notifies(timeout=0)) if link.has_news(timeout=0.5) else []
            yield [bytes.fromhex(notice.payload).decode() for notice in heard] or None


_TYPES = {int: "bigint", str: "text", bytes: "bytea"}


def _array(values: list[Any]) -> str:
    """As text, which every driver takes, and which is quicker to make than psycopg's arrays."""
    if type(values[0]) is int:
        return "{" + msgspec.json.encode(values).decode()[1:-1] + "}"
    escaped = (value.replace("\\", "\\\\").replace('"', '\\"') for value in values)
    return '{"' + '","'.join(escaped) + '"}'


def _state(error: BaseException) -> str | None:
    if error.args and isinstance(error.args[0], dict):  # pg8000
        return error.args[0].get("C")
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)


def _is_psycopg(raw: Any) -> bool:
    return hasattr(raw, "prepare_threshold")


def _mark(tx: Transaction, place: int) -> str:
    if tx.driver.paramstyle == "numeric_dollar":
        return f"${place}"
    return "%b" if tx.driver.driver == "psycopg" else "%s"


class _BinaryCursor:
    """Asks for rows in binary, so that payloads do not travel as hexadecimal text."""

    def __init__(self, raw: Any) -> None:
        self._cursor = raw.cursor()

    def execute(self, sql: str, parameters: Any = None) -> None:
        self._cursor.execute(sql, parameters, binary=parameters is not None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)
