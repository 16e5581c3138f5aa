"""PostgreSQL, directly or through PgBouncer in transaction mode."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from time import monotonic
from typing import Any

import msgspec
from sqlalchemy import Connection, Engine

from queue_service.backends import greenlets
from queue_service.backends.sql.dialects import statements
from queue_service.backends.sql.dialects.base import ABANDONED_AFTER, LOCK_TIMEOUT, Dialect, NewRows
from queue_service.backends.sql.dialects.connection import Mode, OwnConnection, Row
from queue_service.backends.sql.engines import customisations
from queue_service.backends.sql.errors import NO_TRANSACTION_CONTROL, ErrorKind
from queue_service.errors import UsageError

_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
# A queue swings between empty and huge faster than its statistics do. Left to them, the planner
# would sometimes sort a million rows to claim ten. Held to the indexes, one plan always serves.
_BY_INDEX = {"plan_cache_mode": "force_generic_plan"} | dict.fromkeys(
    ("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit"), "off"
)
_PLAN_BY_INDEX = "".join(f"SET {name} = {value}; " for name, value in _BY_INDEX.items())
_PLAN_BY_INDEX += "SET default_transaction_isolation = 'read committed'"
#: Outside our own transactions, a plan kept from a small queue would scan a large one.
_PLAN_EACH_TIME = "SET plan_cache_mode = force_custom_plan"
_PLAN_BY_STATISTICS = "".join(f"RESET {name}; " for name in _BY_INDEX) + _PLAN_EACH_TIME
_OWN_SETTINGS = _BY_INDEX | {"idle_in_transaction_session_timeout": f"{ABANDONED_AFTER}s"}
_SET_OWN = "SELECT set_config('lock_timeout', %s, true)" + "".join(
    f", set_config('{name}', '{value}', true)" for name, value in _OWN_SETTINGS.items()
)
_LOCK_TIMEOUT, _SHORT_LOCK_TIMEOUT = f"{LOCK_TIMEOUT}s", "100ms"
#: This is in milliseconds.
_LONGEST_TIMEOUT = 2**31 - 1
#: A transaction that was begun in advance is used within so many seconds, or `now()` would be old.
_CHAIN_TIME = 0.02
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
_ENDS_TRANSACTION = re.compile(
    r"(commit|end|abort|rollback(?!(\s+work|\s+transaction)?\s+to\b)|prepare\s+transaction)\b"
)
_LOCKS = re.compile(r"\sfor\s+(update|share|no|key)\b")
_SCHEMA = "SELECT current_setting('role'), current_setting('search_path')"
_WRITE_CHECK = f"{_SCHEMA}, txid_current_if_assigned()"
#: This fails if the transaction has written, and the rest of its message is then skipped.
_UNLESS_WRITTEN = "SAVEPOINT qs_check; SELECT 1 / (txid_current_if_assigned() IS NULL)::int"
_SETTINGS = (
    f"{_SCHEMA}, current_setting('application_name'),"
    " (SELECT setting::bigint FROM pg_settings WHERE name = 'statement_timeout'),"
    " current_setting('server_version_num')::int >= 140000 AND version() ~ 'linux',"
    " array_to_string(ARRAY(SELECT format('; SELECT set_config(%L, %L, false)', name, setting)"
    " FROM pg_settings WHERE source = 'session' AND name !~ '^transaction_'), ''),"
    " format('; SET role = %L', current_setting('role'))"
)
_RESET = (
    "; RESET SESSION AUTHORIZATION; RESET ALL; UNLISTEN *; DISCARD TEMP;"
    " SELECT pg_advisory_unlock_all()"
)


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
        return (_Psycopg if engine.driver == "psycopg" else _Connection)(engine)

    def can_await(self, engine: Engine) -> bool:
        return engine.driver == "psycopg"

    def is_bad_option(self, error: Exception) -> bool:
        is_refused = type(error).__name__ == "ProgrammingError" and not _state(error)
        return is_refused or super().is_bad_option(error)

    def classify(self, error: Exception) -> ErrorKind:
        if state := _state(error):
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
        return any(_ENDS_TRANSACTION.match(statement) for statement, _ in found)

    def lock_schema(self, connection: Connection) -> None:
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_SCHEMA_LOCK})")


class _Connection(OwnConnection):
    #: The role and the search path, as they were before the first worker.
    _own_schema: Row = ()
    #: Whether the worker has sent only plain queries, and whether such ones have ever written.
    _seems_read_only = _has_hidden_writes = False
    #: Whether the settings of `_BY_INDEX` apply to the whole session.
    _plans_by_index = False
    _last_mode = Mode.READ
    #: The SQL that began the latest worker's transaction, and when the next one was chained to it.
    _beginning, _chained_at = "", 0.0

    def _find_socket(self) -> int:
        fileno: int = getattr(self.raw, "_usock", self.raw).fileno()  # pg8000 has no public way.
        return fileno

    def prepare(self) -> None:
        # A pooler makes up the process id that it gives its clients.
        [(backend,)] = self.execute("SELECT pg_backend_pid()")
        self._is_direct = hasattr(self.raw, "info") and backend == self.raw.info.backend_pid

    def begin(self, mode: Mode) -> bool:
        # Single writes are quicker with a kept plan too, but switching costs a round trip.
        is_repeated = mode is Mode.ONE_WRITE and self._last_mode is Mode.ONE_WRITE
        self._last_mode = mode
        if self._is_direct and (mode is Mode.ONE_CLAIM or is_repeated):
            if not self._plans_by_index:
                self.execute(_PLAN_BY_INDEX)
            self._plans_by_index = True
        elif mode is Mode.READ and self._plans_by_index:
            self.execute(_PLAN_BY_STATISTICS)
            self._plans_by_index = False
        elif mode not in (Mode.READ, Mode.ONE_WRITE):
            self._begin(_SHORT_LOCK_TIMEOUT if mode is Mode.SHORT_LOCK_TIMEOUT else _LOCK_TIMEOUT)
            return True
        return False

    def _begin(self, lock_timeout: str) -> None:
        self.execute(f"{_BEGIN}; {_SET_OWN % repr(lock_timeout)}")

    def in_transaction(self) -> bool:
        return not hasattr(self.raw, "info") or bool(self.raw.info.transaction_status != 0)

    def begin_worker(self, timeout: float, label: int) -> None:
        if not self._own_schema:
            self._read_settings()
        self.may_have_switched, self._seems_read_only = False, not self._has_hidden_writes
        idle = min((timeout + ABANDONED_AFTER) * 1000, _LONGEST_TIMEOUT)
        busy = min(max(timeout * 1000, 1), self._statement_timeout or _LONGEST_TIMEOUT)
        sql = (
            f"{_BEGIN}; SET LOCAL idle_in_transaction_session_timeout = {round(idle)}"
            f"; SET LOCAL statement_timeout = {round(busy)}"
            f"; SET LOCAL application_name = '{self._application} qs:{label:x}'"
            + ("; SET LOCAL client_connection_check_interval = 1000" if self._checks_client else "")
        )
        is_chained, self.is_chained = self.is_chained, False
        if not is_chained:
            self.execute(sql)
        elif sql != self._beginning or monotonic() > self._chained_at + _CHAIN_TIME:
            self.execute(f"COMMIT; {sql}")
        self._beginning = sql

    def _read_settings(self) -> None:
        """Note how the connection was set up, so that each worker can get it that way."""
        [row] = self.execute(_SETTINGS)
        role, path, name, self._statement_timeout, self._checks_client, settings, set_role = row
        self._own_schema = role, path
        self._application = re.sub(r"[^\w .:/-]", "?", name, flags=re.ASCII)[:40]
        self._reset = _RESET + settings + (set_role if role != "none" else "")
        # A reset would lose the custom settings that an app's listener or creator made, which we
        # cannot list. Through a pooler, it may reach another connection each time.
        has_hooks = set(customisations(self.engine)) - {"connect_args"}
        self._can_reset = self._is_direct and not has_hooks

    def check_call(self, method: str, sql: str, may_commit_early: bool) -> None:
        self.is_tainted |= method.startswith(("set_", "add_"))  # These configure the driver.
        if not (sql or method.startswith(("execute", "callproc"))):
            return
        for statement, is_unusual in statements.split(sql, statements.POSTGRESQL):
            if is_unusual or not statement.startswith("select") or _LOCKS.search(statement):
                self._seems_read_only = False
            if not is_unusual:
                continue
            if _ENDS_TRANSACTION.match(statement):
                raise UsageError(NO_TRANSACTION_CONTROL)
            self.may_have_switched = True
            is_undone = self._can_reset or statement.startswith(("set local", "lock"))
            self.is_tainted |= not is_undone or statement.startswith(("prepare", "load"))

    def adopt_cursor(self, cursor: Any) -> None:
        # psycopg2 does not know of a transaction begun in SQL, and allows only this kind outside.
        if self.engine.driver != "psycopg" and getattr(cursor, "name", None):
            cursor.withhold = True

    def awaits_rollback(self, error: Exception) -> bool:
        return _state(error) == "25P02"

    def switch_schema(self, to: Any = None) -> Any:
        sql = f"{_SCHEMA}, set_config('role', %s, true), set_config('search_path', %s, true)"
        return tuple(self.execute(sql, to or self._own_schema)[0][:2])

    def may_have_written(self) -> bool:
        [(role, path, transaction)] = self.execute(_WRITE_CHECK)
        self.may_have_switched = (role, path) != self._own_schema
        return transaction is not None

    def commit_if_only_read(self, *, chain: bool) -> bool:
        if not self._seems_read_only:
            return False
        try:
            self._end(f"{_UNLESS_WRITTEN}; CLOSE ALL; COMMIT", chain)
        except self.engine.dialect.loaded_dbapi.Error as error:
            if _state(error) != "22012":
                raise
            self.execute("ROLLBACK TO SAVEPOINT qs_check")
            self._has_hidden_writes = True  # The server logs that error, so we cause it only once.
            return False
        return True

    def end_worker(self, *, commit: bool, chain: bool = False) -> bool:
        self._end("CLOSE ALL; COMMIT" if commit else "ROLLBACK", chain)
        return not self.is_tainted

    def _end(self, sql: str, chain: bool) -> None:
        """It is one message, which a pooler sends to the connection that had the transaction."""
        reset = self._reset if self._can_reset or self.is_tainted else ""
        if not chain or not self._is_direct or self.is_tainted:
            self.execute(sql + reset)
            return
        if reset:  # It needs a transaction of its own, or the next worker's rollback would undo it.
            sql += f"; BEGIN{reset}; COMMIT"
        self._chained_at = monotonic()
        self.execute(f"{sql}; {self._beginning}")
        self.is_chained = True

    def terminate(self, label: int) -> None:
        self.execute(
            "SET LOCAL ROLE NONE; SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            f" WHERE datname = current_database() AND application_name ~ ' qs:{label:x}$'"
        )


class _Psycopg(_Connection):
    #: Within one of our own transactions, the statements that will go with the next one.
    _unsent: list[tuple[str, Any]] | None = None

    def prepare(self) -> None:
        self._psycopg: Any = self.engine.dialect.loaded_dbapi
        self.cursor = self._psycopg.Cursor(self.raw)  # The app may have chosen another kind.
        super().prepare()
        if self._is_direct:
            self.execute(_PLAN_EACH_TIME)
        else:
            self.raw.prepare_threshold = None

    def begin_worker(self, timeout: float, label: int) -> None:
        if "wait" not in vars(self.raw):
            self.raw.wait = partial(_wait, self.raw.wait, self.raw.fileno())
        super().begin_worker(timeout, label)

    def _begin(self, lock_timeout: str) -> None:
        if self._is_direct and self._psycopg.Pipeline.is_supported():
            self._unsent = [(_BEGIN, None), (_SET_OWN, [lock_timeout])]
        else:
            super()._begin(lock_timeout)

    def commit(self, in_transaction: bool = True) -> None:
        super().commit(in_transaction)
        self._unsent = None

    def rollback(self) -> None:
        self._unsent = None
        super().rollback()

    def execute_soon(self, sql: str, parameters: Any) -> None:
        if self._unsent is None:
            self.execute(sql, parameters)
        else:
            self._unsent.append((sql, parameters))

    def _execute(self, sql: str, parameters: Any) -> list[Row]:
        if self._unsent:
            statements, self._unsent = [*self._unsent, (sql, parameters)], []
            self._send_together(statements)
        elif parameters is None and sql.startswith(
            ("BEGIN", "COMMIT", "CLOSE ALL", _WRITE_CHECK, _UNLESS_WRITTEN)
        ):
            return self._execute_as_text(sql)
        else:
            self._send(sql, parameters)
        return [] if self.cursor.rownumber is None else self.cursor.fetchall()

    def _send_together(self, statements: list[tuple[str, Any]]) -> None:
        """If an error left the pipeline's block, psycopg would log a warning about the next."""
        first: Exception | None = None
        try:
            with self.raw.pipeline():
                try:
                    for each in statements:
                        self._send(*each)
                except self._psycopg.Error as error:
                    first = error
        except self._psycopg.Error as error:
            first = first or error
        if first:
            raise first

    def _send(self, sql: str, parameters: Any) -> None:
        if parameters is None:  # It may be several statements, which cannot be prepared.
            self.cursor.execute(sql, prepare=False)
        else:  # In binary, payloads do not travel as hexadecimal text.
            self.cursor.execute(sql, parameters, binary=True)

    def _execute_as_text(self, sql: str) -> list[Row]:
        """For what every transaction sends, over which a cursor takes longer than the server."""
        raw, psycopg = self.raw, self._psycopg
        encoding = raw.info.encoding
        with raw.lock:
            raw.pgconn.send_query(sql.encode(encoding))
            last = raw.wait(psycopg.generators.execute(raw.pgconn))[-1]
        if last.status == psycopg.pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(last, encoding)
        values = [last.get_value(0, column) for column in range(last.nfields)]
        return [tuple(None if value is None else value.decode(encoding) for value in values)]

    def in_transaction(self) -> bool:
        return bool(self.raw.pgconn.transaction_status)

    def listen(self) -> Iterator[list[str] | None]:
        if not self._is_direct:
            return
        self.execute("LISTEN qs_items")
        yield []
        while True:
            notices = list(self.raw.notifies(timeout=0)) if self._poller.poll(500) else []
            yield [bytes.fromhex(notice.payload).decode() for notice in notices] or None


def _wait(blocking: Callable[..., Any], fileno: int, steps: Any, *args: Any, **kw: Any) -> Any:
    """psycopg does each exchange as a generator, which yields what it needs of the socket."""
    if not greenlets.can_await():
        return blocking(steps, *args, **kw)
    try:
        wanted = next(steps)
        while True:
            wanted = steps.send(greenlets.wait_for_socket(fileno, wanted))
    except StopIteration as end:
        return end.value


def _array(values: list[Any]) -> str:
    """Every driver takes an array as text, which is quicker to make than psycopg's arrays."""
    if type(values[0]) is int:
        return "{" + msgspec.json.encode(values).decode()[1:-1] + "}"
    escaped = (value.replace("\\", "\\\\").replace('"', '\\"') for value in values)
    return '{"' + '","'.join(escaped) + '"}'


def _state(error: BaseException) -> str | None:
    if error.args and isinstance(error.args[0], dict):  # pg8000 gives the server's fields.
        return error.args[0].get("C")
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
