"""Our connections to PostgreSQL, with any driver. Each worker gets one as its engine made it."""

import re
from time import monotonic
from typing import Any

from queue_service.backends.sql.dialects import statements
from queue_service.backends.sql.dialects.base import ABANDONED_AFTER, LOCK_TIMEOUT
from queue_service.backends.sql.dialects.connection import Mode, OwnConnection, Row
from queue_service.backends.sql.engines import customisations
from queue_service.backends.sql.errors import NO_TRANSACTION_CONTROL
from queue_service.errors import UsageError

BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
# A queue swings between empty and huge faster than its statistics do. Left to them, the planner
# would sometimes sort a million rows to claim ten. Held to the indexes, one plan always serves.
_BY_INDEX = {"plan_cache_mode": "force_generic_plan"} | dict.fromkeys(
    ("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit"), "off"
)
_PLAN_BY_INDEX = "".join(f"SET {name} = {value}; " for name, value in _BY_INDEX.items())
_PLAN_BY_INDEX += "SET default_transaction_isolation = 'read committed'"
#: Outside our own transactions, a plan kept from a small queue would scan a large one.
PLAN_EACH_TIME = "SET plan_cache_mode = force_custom_plan"
_PLAN_BY_STATISTICS = "".join(f"RESET {name}; " for name in _BY_INDEX) + PLAN_EACH_TIME
_OWN_SETTINGS = _BY_INDEX | {"idle_in_transaction_session_timeout": f"{ABANDONED_AFTER}s"}
SET_OWN = "SELECT set_config('lock_timeout', %s, true)" + "".join(
    f", set_config('{name}', '{value}', true)" for name, value in _OWN_SETTINGS.items()
)
_LOCK_TIMEOUT, _SHORT_LOCK_TIMEOUT = f"{LOCK_TIMEOUT}s", "100ms"
#: This is in milliseconds.
_LONGEST_TIMEOUT = 2**31 - 1
#: A transaction that was begun in advance is used within so many seconds, or `now()` would be old.
_CHAIN_TIME = 0.02
ENDS_TRANSACTION = re.compile(
    r"(commit|end|abort|rollback(?!(\s+work|\s+transaction)?\s+to\b)|prepare\s+transaction)\b"
)
_LOCKS = re.compile(r"\sfor\s+(update|share|no|key)\b")
_SCHEMA = "SELECT current_setting('role'), current_setting('search_path')"
WRITE_CHECK = f"{_SCHEMA}, txid_current_if_assigned()"
#: This fails if the transaction has written, and the rest of its message is then skipped.
UNLESS_WRITTEN = "SAVEPOINT qs_check; SELECT 1 / (txid_current_if_assigned() IS NULL)::int"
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


class PostgreSQLConnection(OwnConnection):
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
        self.execute(f"{BEGIN}; {SET_OWN % repr(lock_timeout)}")

    def in_transaction(self) -> bool:
        return not hasattr(self.raw, "info") or bool(self.raw.info.transaction_status != 0)

    def begin_worker(self, timeout: float, label: int) -> None:
        if not self._own_schema:
            self._read_settings()
        self.may_have_switched, self._seems_read_only = False, not self._has_hidden_writes
        idle = min((timeout + ABANDONED_AFTER) * 1000, _LONGEST_TIMEOUT)
        busy = min(max(timeout * 1000, 1), self._statement_timeout or _LONGEST_TIMEOUT)
        sql = (
            f"{BEGIN}; SET LOCAL idle_in_transaction_session_timeout = {round(idle)}"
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
            if ENDS_TRANSACTION.match(statement):
                raise UsageError(NO_TRANSACTION_CONTROL)
            self.may_have_switched = True
            is_undone = self._can_reset or statement.startswith(("set local", "lock"))
            self.is_tainted |= not is_undone or statement.startswith(("prepare", "load"))

    def adopt_cursor(self, cursor: Any) -> None:
        # psycopg2 does not know of a transaction begun in SQL, and allows only this kind outside.
        if self.engine.driver != "psycopg" and getattr(cursor, "name", None):
            cursor.withhold = True

    def awaits_rollback(self, error: Exception) -> bool:
        return sql_state(error) == "25P02"

    def switch_schema(self, to: Any = None) -> Any:
        sql = f"{_SCHEMA}, set_config('role', %s, true), set_config('search_path', %s, true)"
        return tuple(self.execute(sql, to or self._own_schema)[0][:2])

    def may_have_written(self) -> bool:
        [(role, path, transaction)] = self.execute(WRITE_CHECK)
        self.may_have_switched = (role, path) != self._own_schema
        return transaction is not None

    def commit_if_only_read(self, *, chain: bool) -> bool:
        if not self._seems_read_only:
            return False
        try:
            self._end(f"{UNLESS_WRITTEN}; CLOSE ALL; COMMIT", chain)
        except self.engine.dialect.loaded_dbapi.Error as error:
            if sql_state(error) != "22012":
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


def sql_state(error: BaseException) -> str | None:
    if error.args and isinstance(error.args[0], dict):  # pg8000 gives the server's fields.
        return error.args[0].get("C")
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
