"""MySQL 8 and MariaDB 10.6, or later."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from math import ceil, inf
from typing import Any

from sqlalchemy import Connection, Engine

from queue_service.backends.sql.dialects import statements
from queue_service.backends.sql.dialects.base import ABANDONED_AFTER, LOCK_TIMEOUT, Dialect, NewRows
from queue_service.backends.sql.dialects.connection import Mode, OwnConnection, Row
from queue_service.backends.sql.errors import NO_TRANSACTION_CONTROL, ErrorKind
from queue_service.errors import DatabaseBusy, DatabaseError, PayloadError, SetupError, UsageError

_LOCK_WAIT_TIMEOUT, _IS_READ_ONLY = 1205, 1792
_KINDS = {
    **dict.fromkeys((1020, _LOCK_WAIT_TIMEOUT, 1213), ErrorKind.CONTENDED),
    **dict.fromkeys((3, 28, 1021, 1114), ErrorKind.FULL),
    **dict.fromkeys((1040, 1053, 1317, 1927, 2002, 2003, 2006, 2013, 2055, 4031), ErrorKind.LOST),
    **dict.fromkeys((1290, _IS_READ_ONLY, 1836), ErrorKind.READ_ONLY),
}
_OWN_SETTINGS = (
    f"SET autocommit = 1, wait_timeout = {ABANDONED_AFTER},"
    f" innodb_lock_wait_timeout = {LOCK_TIMEOUT},"
    f" sql_safe_updates = 0, sql_big_selects = 1, sql_select_limit = {2**64 - 1}"
)
_LIST = re.compile(r"<<(\w+)>>")
_SCHEMA_LOCK = "CONCAT('qs_schema_', LEFT(DATABASE(), 50))"
#: So many seconds fit in MySQL's `max_execution_time`.
_LONGEST_TIMEOUT = 4_000_000
_FOUND_ROWS = 2
#: So many bytes of a packet are kept for the SQL around the values.
_PACKET_SLACK = 4096
_ENDS_TRANSACTION = re.compile(
    r"(commit|rollback(?!(\s+work)?\s+to\b)|begin(\s+work)?$|start\s+transaction|xa"
    r"|set\s.*\bautocommit)\b",
    re.DOTALL,
)
_COMMITS_FIRST = re.compile(
    r"((create|drop)(?!(\s+or\s+replace)?\s+temporary|\s+prepare)|alter|truncate|rename|lock|grant"
    r"|revoke|flush|(analyze|check|optimize|repair)\s+(\w+\s+)?tables?)\b"
)
_WRITES = ("insert", "update", "delete", "replace", "load")
_METHODS_THAT_END = {"begin", "start_transaction", "autocommit", "connect", "reconnect", "ping"}
_METHODS_THAT_SET = ("execute", "callproc", "select_db", "set_", "cmd_", "reset_")
_ASSIGNMENT = re.compile(r"\s*(?:session\s+|@@session\.|@@)?(@?\w+)\s*:?=[^(]*")
#: These variables would not be as they were if they got their old values back.
_CANNOT_RESTORE = re.compile(r"(?!@).*(timestamp|_id|identity|seed|gtid|character_set)")
#: These statements run others, which we do not see.
_RUNS_OTHERS = ("call", "execute", "begin", "if")
#: A bracket after one of these calls no function of the app's.
_HARMLESS_BRACKETS = re.compile(
    r"(\b(count|select|from|join|on|where|and|or|not|in|exists)|[%=,])\s*\(+"
)
#: Otherwise, a query may lock rows, set variables, call a function, or hide that in a comment.
_MAY_DO_MORE = re.compile(r"\b(for\s+(update|share)|lock\s+in|into)\b|[(;@#]|/\*|--")
_LONGEST_PLAIN_QUERY = 8192
#: An item starts in read-only mode if one of the last so many on its connection only read.
_RECENT_ITEMS = 3


class MySQL(Dialect):
    default_driver = "mysql+pymysql"
    locks_gaps = ddl_commits = True
    poll_interval = 0.1
    identity = "SELECT DATABASE(), @@hostname, @@port, @@datadir"
    has_schema = (
        "SELECT count(*) FROM information_schema.tables"
        " WHERE table_schema = DATABASE() AND table_name = 'qs_alembic_version'"
    )
    largest_packet = 2**30
    #: Whether a lock timeout ends the whole transaction, and not just its statement.
    timeout_rolls_back = _is_mariadb = False

    def connect_args(self, driver: str) -> dict[str, Any]:
        # connect_timeout alone does not cover a server that accepts and then says nothing.
        greeting = {"read_timeout": self.connect_timeout} if driver == "pymysql" else {}
        return {"connect_timeout": self.connect_timeout, "charset": "utf8mb4", **greeting}

    def connect(self, engine: Engine) -> OwnConnection:
        own = _Connection(engine, self)
        self._is_mariadb = getattr(engine.dialect, "is_mariadb", False)
        if self.own_engine:  # Our pool enforces timeouts. PyMySQL has no public way to drop this.
            own.raw._read_timeout = None
        return own

    def classify(self, error: Exception) -> ErrorKind:
        code = _code(error)
        if code <= 0 and type(error).__name__ in ("OperationalError", "InterfaceError"):
            return ErrorKind.LOST
        return _KINDS.get(code, ErrorKind.OTHER)

    def ends_transaction(self, sql: str) -> bool:
        found = statements.split(sql, statements.MYSQL)
        return any(_ENDS_TRANSACTION.match(one) or _COMMITS_FIRST.match(one) for one, _ in found)

    def lock_schema(self, connection: Connection) -> None:
        # A connection that took a lock is closed after its commit, and that frees the lock.
        if not connection.exec_driver_sql(f"SELECT GET_LOCK({_SCHEMA_LOCK}, 600)").scalar():
            raise DatabaseBusy("Another process is still upgrading the schema. Try again later.")
        connection.exec_driver_sql("SET sql_safe_updates = 0")

    def bind(self, sql: str, values: list[Any], given: Mapping[str, Any]) -> tuple[str, list[Any]]:
        sql = _LIST.sub(lambda name: ",".join(map(_literal, given[name[1]])), sql)
        self._require_room(len(sql) + sum(2 * len(v) for v in values if type(v) is bytes))
        return sql, [value.hex() if type(value) is bytes else value for value in values]

    def inserts(self, new: NewRows, engine: Engine, raw: Any) -> Iterator[tuple[str, Any]]:
        shared = "".join(f"{_literal(value)}," for value in new.shared.values())
        cells = [map(_literal, values) for values in new.columns.values()]
        first = next(iter(new.shared or new.columns))
        tail = f" ON DUPLICATE KEY UPDATE {first} = VALUES({first})" if new.merge else ""

        def fitting(rows: list[str]) -> Iterator[tuple[str, Any]]:
            sql = f"{new.insert_into} VALUES ({shared}{f'),({shared}'.join(rows)}){tail}"
            if (half := len(rows) // 2) and len(sql) + _PACKET_SLACK > self.largest_packet:
                yield from fitting(rows[:half])
                yield from fitting(rows[half:])
            else:
                self._require_room(len(sql))
                yield sql, None

        return fitting(list(map(",".join, zip(*cells, strict=True))))

    def allowing_join(self, delete: str) -> str:
        if self._is_mariadb:  # Only MariaDB has SET STATEMENT, and only MySQL has this hint.
            return f"SET STATEMENT sql_safe_updates = 0 FOR {delete}"
        return delete.replace("DELETE", "DELETE /*+ SET_VAR(sql_safe_updates = OFF) */", 1)

    def change_at_once(self, sql: str, send: Callable[[str], int]) -> int | None:
        if not self._is_mariadb or self.timeout_rolls_back:  # MySQL waits for a second at least.
            return None
        try:
            return send(
                f"SET STATEMENT innodb_lock_wait_timeout = 0, sql_safe_updates = 0 FOR {sql}"
            )
        except Exception as error:
            if _code(error) != _LOCK_WAIT_TIMEOUT:
                raise
            return None

    def _require_room(self, size: int) -> None:
        """The server would hang up on a larger statement, without saying whether it ran."""
        if (needed := size + _PACKET_SLACK) > self.largest_packet:
            raise PayloadError(
                f"This needs a max_allowed_packet of {needed:,} bytes, and the server's is"
                f" {self.largest_packet:,}. Raise that, or store less."
            )


class _Connection(OwnConnection):
    """MySQL cannot say whether a transaction has written, but it can refuse writes.

    So a worker's first plain queries may run in read-only mode, and its transaction begins with its
    first other statement. Under READ COMMITTED, those queries keep no snapshot or lock anyway.
    """

    replaces_savepoints = True
    #: Whether the current worker has sent only plain queries so far.
    _seems_read_only = False
    #: How many items have begun since the last one that sent only such queries.
    _since_read_only = 0
    #: The settings under which the current worker may write.
    _for_writing = ""

    def __init__(self, engine: Engine, dialect: MySQL) -> None:
        super().__init__(engine)
        self._dialect = dialect
        #: Our latest SET statement, which need not be sent again.
        self._settings = ""
        self._label = 0
        #: How often transactions had been ended when the worker first called a stored procedure.
        self._endings: dict[str, str] = {}
        self._holds_writes = False
        #: The variables that the worker has set. The old value of the nth is in `@qs_n`.
        self._variables: list[str] = []

    def _find_socket(self) -> int | None:
        raw = self.raw  # Neither PyMySQL nor mysql-connector has a public way.
        holder = getattr(raw, "_sock", None) or getattr(getattr(raw, "_socket", None), "sock", raw)
        return holder.fileno() if hasattr(holder, "fileno") else None

    def prepare(self) -> None:
        driver: Any = self.engine.dialect
        if driver.server_version_info < ((10, 6) if driver.is_mariadb else (8, 0, 17)):
            raise SetupError("This server is too old. Use MySQL 8.0.17 or MariaDB 10.6, or later.")
        if not _counts_matched_rows(self.raw):
            raise SetupError(
                "This engine's connections count changed rows, not matched ones. In its creator or"
                " connect_args, add CLIENT.FOUND_ROWS to client_flag, as SQLAlchemy does."
            )
        self.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        #: The variable that limits a statement's time, and how many of its units make a second.
        self._limit, self._units = "max_execution_time", 1000
        if driver.is_mariadb:
            self._limit, self._units = "max_statement_time", 1
            # It would turn a long list of ids into a join that scans.
            self.execute("SET in_predicate_conversion_threshold = 0")
        is_older = driver.is_mariadb and driver.server_version_info < (11, 1)
        self._read_only = "tx_read_only" if is_older else "transaction_read_only"
        [(self._database, self._their_limit, self._their_read_only, *server)] = self.execute(
            f"SELECT DATABASE(), @@{self._limit}, @@{self._read_only} + 0,"
            " @@innodb_rollback_on_timeout, @@max_allowed_packet,"
            " @@log_bin AND @@sql_log_bin AND @@binlog_format = 'STATEMENT' LIMIT 1"
        )
        rolls_back, packet, logs_statements = server
        if logs_statements:
            raise SetupError(
                "This server has binlog_format=STATEMENT, which cannot log writes under READ"
                " COMMITTED. Set it to ROW or MIXED."
            )
        self._dialect.largest_packet, self._dialect.timeout_rolls_back = packet, bool(rolls_back)

    def execute(self, sql: str, parameters: Any = None) -> list[Row]:
        self._allow_writes()
        self._holds_writes |= sql.startswith(("INSERT", "UPDATE", "DELETE"))
        return super().execute(sql, parameters)

    def begin(self, mode: Mode) -> bool:
        self._set(_OWN_SETTINGS)
        if mode in (Mode.READ, Mode.ONE_WRITE):
            return False
        self.execute("BEGIN")
        return True

    def begin_worker(self, timeout: float, label: int) -> None:
        self.may_have_switched = self._holds_writes = False
        timeout = min(timeout, _LONGEST_TIMEOUT)
        busy = min(ceil(timeout * self._units), self._their_limit or inf)
        idle = ceil(timeout) + ABANDONED_AFTER
        limits = f"SET wait_timeout = {idle}, {self._limit} = {busy}"
        # With BEGIN in the place of `autocommit = 0`, writes after DDL would commit by themselves.
        self._for_writing = f"{limits}, autocommit = 0, {self._read_only} = {self._their_read_only}"
        for_reading = f"{limits}, autocommit = 1, {self._read_only} = 1"
        self._set(for_reading if self._since_read_only < _RECENT_ITEMS else self._for_writing)
        if label != self._label:
            lock = _label_lock(label, "CONNECTION_ID()")
            self.execute(f"DO RELEASE_ALL_LOCKS(), GET_LOCK({lock}, 0)")
            self._label = label
        self._seems_read_only, self._since_read_only = True, self._since_read_only + 1

    def terminate(self, label: int) -> None:
        holders = f"information_schema.processlist WHERE IS_USED_LOCK({_label_lock(label, 'id')})"
        for (session,) in self.execute(f"SELECT id FROM {holders}"):
            with suppress(self.engine.dialect.loaded_dbapi.Error):
                # This asks again, because another worker may have that connection by now.
                self.execute(f"KILL IS_USED_LOCK({_label_lock(label, session)})")

    def check_call(self, method: str, sql: str, may_commit_early: bool) -> None:
        if method in _METHODS_THAT_END:
            raise UsageError(NO_TRANSACTION_CONTROL)
        if self._seems_read_only and not method.startswith(("cursor", "fetch")):
            is_query = method == "execute" and len(sql) <= _LONGEST_PLAIN_QUERY
            if not (is_query and _is_plain_query(sql)):
                self._allow_writes()
        if not (sql or method.startswith(_METHODS_THAT_SET)):
            return
        for statement, is_unusual in statements.split(sql, statements.MYSQL):
            if not _COMMITS_FIRST.match(statement):
                self._holds_writes |= statement.startswith(_WRITES)
            elif self._holds_writes and not may_commit_early:
                raise UsageError(
                    f"MySQL would commit the worker's writes before {statement.split()[0].upper()}."
                    " Send that before the first write, or in an update."
                )
            if not is_unusual:
                continue
            self._allow_writes()
            if _ENDS_TRANSACTION.match(statement):
                raise UsageError(NO_TRANSACTION_CONTROL)
            if statement.startswith("use"):
                self.may_have_switched = True
            elif not self._save_variables(statement):
                self.may_have_switched = self.is_tainted = True
            if method == "callproc" or statement.startswith(_RUNS_OTHERS):
                self._endings = self._endings or self._count_endings()

    def adopt_cursor(self, cursor: Any) -> None:
        if type(cursor) is not type(self.cursor):  # It may stream rows, which need a COMMIT.
            self._allow_writes()

    def leave_read_only(self, error: Exception) -> bool:
        is_hidden_write = self._is_read_only and _code(error) == _IS_READ_ONLY
        if is_hidden_write:
            self._allow_writes()
        return is_hidden_write

    def may_have_written(self) -> bool:
        if self._seems_read_only:
            self._since_read_only = 0
        return not self._is_read_only

    def ends_transaction(self, error: Exception) -> bool:
        if (code := _code(error)) == _LOCK_WAIT_TIMEOUT:
            return self._dialect.timeout_rolls_back
        return code in (1020, 1206, 1213)

    def switch_schema(self, to: Any = None) -> Any:
        [(current,)] = self.execute("SELECT DATABASE()")
        if (wanted := to or self._database) != current:
            self.execute(f"USE `{wanted.replace('`', '``')}`")
        return current

    def end_worker(self, *, commit: bool, chain: bool = False) -> bool:
        was_read_only, self._seems_read_only = self._is_read_only, False
        if was_read_only:
            return not self.is_tainted
        endings = self._count_endings() if self._endings else {}
        ended_by = {name for name in endings if endings[name] != self._endings[name]}
        self.has_committed_early = bool(ended_by - {"Com_rollback"})
        if commit and "Com_rollback" in ended_by:
            raise DatabaseError(
                "A stored procedure rolled the worker's transaction back, so nothing more is"
                " written. Let it raise its error instead."
            )
        self.execute("COMMIT" if commit else "ROLLBACK")
        if self.is_tainted:
            return False
        try:
            if self.may_have_switched:
                self.switch_schema()
            if restores := [f"{name} = @qs_{n}" for n, name in enumerate(self._variables)]:
                self.execute(f"SET {', '.join(restores)}")
                self._variables.clear()
        except Exception:  # The commit stands, whatever happens now.
            return False
        return True

    @property
    def _is_read_only(self) -> bool:
        return self._seems_read_only and self._settings != self._for_writing

    def _allow_writes(self) -> None:
        if self._seems_read_only:
            self._seems_read_only = False
            self._set(self._for_writing)

    def _save_variables(self, statement: str) -> bool:
        """If it is a simple SET, keep the values that it will replace, and return True."""
        matches = [_ASSIGNMENT.fullmatch(part) for part in statement[3:].split(",")]
        names = [found[1] for found in matches if found and not _CANNOT_RESTORE.match(found[1])]
        if not statement.startswith("set") or len(names) < len(matches):
            return False
        try:
            for name in (name if name.startswith("@") else f"@@session.{name}" for name in names):
                if name not in self._variables:
                    self.execute(f"SET @qs_{len(self._variables)} = {name}")
                    self._variables.append(name)
        except self.engine.dialect.loaded_dbapi.Error:
            return False  # The worker's own statement will say why.
        return True

    def _count_endings(self) -> dict[str, str]:
        names = "^Com_(rollback|commit|begin|truncate|lock_tables|alter_table)$"
        return dict(self.execute(f"SHOW SESSION STATUS WHERE Variable_name RLIKE '{names}'"))

    def _set(self, settings: str) -> None:
        if self._settings != settings:
            self.execute(settings)
            self._settings = settings


@lru_cache(maxsize=512)
def _is_plain_query(sql: str) -> bool:
    sql = sql.lower().lstrip()
    return sql.startswith("select") and not _MAY_DO_MORE.search(_HARMLESS_BRACKETS.sub(" ", sql))


def _counts_matched_rows(raw: Any) -> bool:
    if hasattr(raw, "isset_client_flag"):  # This is mysql-connector.
        return bool(raw.isset_client_flag(_FOUND_ROWS))
    return bool(getattr(raw, "client_flag", _FOUND_ROWS) & _FOUND_ROWS)


def _label_lock(label: int, session: str | int) -> str:
    """The name of the lock that a worker's connection holds, so that others can find it."""
    return f"CONCAT('qs_{label:x}_', {session})"


def _code(error: BaseException) -> int:
    return error.args[0] if error.args and isinstance(error.args[0], int) else 0


def _literal(value: int | str | bytes | None) -> str:
    """Digits are safe in any SQL mode without escaping, which the driver does slowly."""
    if isinstance(value, str):
        return f"_utf8mb4 X'{value.encode().hex()}'"
    if isinstance(value, bytes):
        return f"X'{value.hex()}'"
    return "NULL" if value is None else f"{value:d}"
