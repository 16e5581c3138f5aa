"""PostgreSQL, directly or through PgBouncer in transaction mode."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from time import monotonic
from typing import Any

import msgspec
from sqlalchemy import URL, Connection, Table, TwoPhaseTransaction

from queue_service.backends.sql.dialects import statements
from queue_service.backends.sql.dialects.base import (
    ABANDONED_AFTER,
    CONNECT_TIMEOUT,
    LOCK_TIMEOUT,
    NO_TRANSACTION_CONTROL,
    Dialect,
)
from queue_service.backends.sql.dialects.postgresql_baseline import LONGEST_TIMEOUT, read_baseline
from queue_service.backends.sql.errors import ErrorKind
from queue_service.backends.sql.links import Link
from queue_service.backends.sql.transaction import (
    JoinedTransaction,
    OwnTransaction,
    Result,
    Row,
    Transaction,
)
from queue_service.errors import UsageError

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
_ENDS_TRANSACTION = re.compile(
    r"(commit|end|abort|rollback(?!(\s+work|\s+transaction)?\s+to\b)|prepare\s+transaction)\b"
)
_MOVE = (
    "SELECT current_setting('role'), current_setting('search_path'),"
    " set_config('role', %s, true), set_config('search_path', %s, true)"
)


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
        # A pooler makes up the process id that it gives its clients.
        backend = link.execute("SELECT pg_backend_pid()").fetchall()[0][0]
        if hasattr(link.raw, "info") and backend == link.raw.info.backend_pid:
            link.settings = "direct"
        if _is_psycopg(link.raw):
            if link.settings == "direct":
                # Outside our own transactions, a plan kept from a small queue would scan a large.
                link.execute("SET plan_cache_mode = force_custom_plan")
            else:
                link.raw.prepare_threshold = None

    def classify(self, error: Exception) -> ErrorKind:
        state = _state(error)
        if state in ("40001", "40P01", "55P03"):
            return ErrorKind.CONTENDED
        if state == "53100":
            return ErrorKind.FULL
        if state == "25006":
            return ErrorKind.READ_ONLY
        if state is None:  # the driver's own, and it has the same classes for some bad values
            lost = type(error).__name__ in ("OperationalError", "InterfaceError")
            lost = lost and not _BAD_VALUE.search(str(error))
        else:
            lost = state.startswith(("08", "53", "57P", "25P03"))
        return ErrorKind.LOST if lost else ErrorKind.OTHER

    def begin(self, link: Link) -> None:
        link.execute(_BEGIN_OWN)

    def begin_lent(self, link: Link, longest: float) -> None:
        baseline = link.baseline = link.baseline or read_baseline(link)
        idle = min((longest + ABANDONED_AFTER) * 1000, LONGEST_TIMEOUT)
        busy = min(max(longest * 1000, 1), baseline.statement_timeout)
        link.execute(
            f"{_BEGIN.format(round(idle))}; SET LOCAL statement_timeout = {round(busy)}"
            f"; SET LOCAL application_name = '{baseline.application}{_tag(link.label)}'"
            + "; SET LOCAL client_connection_check_interval = 1000"
            * baseline.checks_client
        )

    def terminate(self, tx: Transaction, label: int) -> None:
        tx.send(
            "SET LOCAL ROLE NONE; SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            f" WHERE datname = current_database() AND application_name ~ '{_tag(label)}$'"
        )

    def lend_cursor(self, cursor: Any) -> None:
        # psycopg2 does not know of a transaction begun in SQL, and allows only this kind outside.
        if getattr(cursor, "name", None) and not _is_psycopg(cursor.connection):
            cursor.withhold = True

    def check_call(self, link: Link, method: str, sql: str) -> None:
        link.is_spoiled |= method.startswith(("set_", "add_"))  # the driver's own settings
        if not (sql or method.startswith(("execute", "callproc"))):
            return
        for statement in statements.split(sql, statements.POSTGRESQL):
            if _ENDS_TRANSACTION.match(statement):
                raise UsageError(NO_TRANSACTION_CONTROL)
            if statements.may_outlast_transaction(statement):
                link.may_have_moved = True
                is_undone = link.baseline.can_reset or statement.startswith(("set local", "lock"))
                link.is_spoiled |= not is_undone or statement.startswith(("prepare", "load"))

    def awaits_rollback(self, error: Exception) -> bool:
        return _state(error) == "25P02"

    def move_home(self, link: Link) -> Callable[[], object]:
        theirs = link.execute(_MOVE, link.baseline.home).fetchall()[0][:2]
        return lambda: link.execute(_MOVE, tuple(theirs))

    def end_lent(self, link: Link, *, commit: bool) -> bool:
        # In one message, which a pooler sends to the connection that had the transaction.
        reset = link.baseline.reset if link.baseline.can_reset or link.is_spoiled else ""
        link.execute(f"{'CLOSE ALL; COMMIT' if commit else 'ROLLBACK'}{reset}")
        return not link.is_spoiled

    def may_have_written(self, link: Link) -> bool:
        transaction, *place = link.execute(
            "SELECT txid_current_if_assigned(), current_setting('role'),"
            " current_setting('search_path')"
        ).fetchall()[0]
        link.may_have_moved = tuple(place) != link.baseline.home
        return transaction is not None

    def is_intact(self, link: Link) -> bool:
        info = getattr(link.raw, "info", None)
        return info is None or bool(info.transaction_status != 0)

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
        if monotonic() - self._announced <= _ANNOUNCE_INTERVAL:
            return
        if isinstance(tx, JoinedTransaction) and isinstance(
            tx.connection.get_transaction(), TwoPhaseTransaction
        ):
            return  # a transaction that has sent NOTIFY cannot be prepared
        self._announced = monotonic()
        # Under autocommit the item is stored by now, and an error would have it stored again.
        is_stored = isinstance(tx, OwnTransaction) and tx.autocommit
        with suppress(Exception) if is_stored else nullcontext():
            tx.send(f"NOTIFY qs_items, '{(queue or '').encode().hex()}'")

    def listen(self, link: Link) -> Iterator[list[str] | None]:
        if link.settings != "direct" or not _is_psycopg(link.raw):
            return
        link.execute("LISTEN qs_items")
        yield []
        while True:
            heard = list(link.raw.notifies(timeout=0)) if link.has_news(timeout=0.5) else []
            yield [bytes.fromhex(notice.payload).decode() for notice in heard] or None


_TYPES = {int: "bigint", str: "text", bytes: "bytea"}


def _tag(label: int) -> str:
    return f" qs:{label:x}"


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
    if tx.driver.driver != "psycopg":
        return "%s"
    if isinstance(tx, JoinedTransaction):  # their cursors may write the values into the SQL
        raw: Any = tx.connection.connection.driver_connection
        return "%s" if hasattr(raw.cursor_factory, "mogrify") else "%b"
    return "%b"


class _BinaryCursor:
    """Asks for rows in binary, so that payloads do not travel as hexadecimal text."""

    def __init__(self, raw: Any) -> None:
        from psycopg import Cursor

        self._cursor = Cursor(raw)  # whatever kind the app has chosen for its own

    def execute(self, sql: str, parameters: Any = None) -> None:
        if parameters is None:  # it may be several statements, which cannot be prepared
            self._cursor.execute(sql, prepare=False)
        else:
            self._cursor.execute(sql, parameters, binary=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)
