"""MySQL 8 and MariaDB 10.6, or later."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from math import ceil, inf
from typing import Any

from sqlalchemy import URL, Connection, Table

from queue_service.backends.sql.dialects import statements
from queue_service.backends.sql.dialects.base import (
    ABANDONED_AFTER,
    CONNECT_TIMEOUT,
    LOCK_TIMEOUT,
    NO_TRANSACTION_CONTROL,
    Dialect,
)
from queue_service.backends.sql.errors import ErrorKind
from queue_service.backends.sql.links import Link
from queue_service.backends.sql.transaction import Result, Transaction
from queue_service.errors import DatabaseBusy, DatabaseError, PayloadError, SetupError, UsageError

_TROUBLES = {
    **dict.fromkeys((1020, 1205, 1213), ErrorKind.CONTENDED),
    **dict.fromkeys((3, 28, 1021, 1114), ErrorKind.FULL),
    **dict.fromkeys((2002, 2003, 2006, 2013, 2055), ErrorKind.LOST),  # as the client sees it
    **dict.fromkeys((1040, 1053, 1317, 1927, 4031), ErrorKind.LOST),  # as the server says it
    **dict.fromkeys((1290, 1792, 1836), ErrorKind.READ_ONLY),
}
_OWN = (
    f"SET autocommit = 1, wait_timeout = {ABANDONED_AFTER},"
    f" innodb_lock_wait_timeout = {LOCK_TIMEOUT},"
    f" sql_safe_updates = 0, sql_big_selects = 1, sql_select_limit = {2**64 - 1}"
)
_LIST = re.compile(r"<<(\w+)>>")
_LOCK_NAME = "CONCAT('qs_schema_', LEFT(DATABASE(), 50))"
#: In seconds: what fits in MySQL's `max_execution_time`, and `wait_timeout` takes more.
_LONGEST_TIMEOUT = 4_000_000
_FOUND_ROWS = 2
#: Bytes of a packet that are kept for the SQL around the values.
_PACKET_SLACK = 4096
_ENDS_TRANSACTION = re.compile(
    r"(commit|rollback(?!(\s+work)?\s+to\b)|begin(\s+work)?$|start\s+transaction|xa"
    r"|set\s.*\bautocommit)\b",
    re.DOTALL,
)
_METHODS_THAT_END = {"begin", "start_transaction", "autocommit", "connect", "reconnect", "ping"}
_METHODS_THAT_SET = ("execute", "callproc", "select_db", "set_", "cmd_", "reset_")
_ASSIGNMENT = re.compile(r"\s*(?:session\s+|@@session\.|@@)?(@?\w+)\s*:?=[^(]*")
#: Variables that would not be as they were if they got their old values back.
_CANNOT_RESTORE = re.compile(r"(?!@).*(timestamp|_id|identity|seed|gtid|character_set)")
#: Statements that run other statements, which we do not see.
_RUNS_OTHERS = ("call", "execute", "begin", "if")


@dataclass
class _Baseline:
    """A connection as it was before its first borrower."""

    database: str
    #: The variable that limits a statement, its units in a second, and its value or 0.
    timeout: tuple[str, int, float]
    #: How many times ROLLBACK had run, once the borrower has called a stored procedure.
    rollbacks: str | None = None
    #: The variables that the borrower has set. The old value of the nth is in `@qs_n`.
    variables: list[str] = field(default_factory=list)


class MySQL(Dialect):
    default_driver = "mysql+pymysql"
    extra = "mysql"
    locks_gaps = replaces_savepoints = True
    poll_interval = 0.1
    identity = "SELECT DATABASE(), @@hostname, @@port, @@datadir"
    has_schema = (
        "SELECT count(*) FROM information_schema.tables"
        " WHERE table_schema = DATABASE() AND table_name = 'qs_alembic_version'"
    )

    def __init__(self, url: URL, *, own_engine: bool) -> None:
        super().__init__(url, own_engine=own_engine)
        # As the server had them at our latest connection.
        self._largest_packet = 2**30
        self._rolls_back_on_timeout = False

    def connect_args(self, driver: str) -> dict[str, Any]:
        # connect_timeout alone does not cover a server that accepts and then says nothing.
        greeting = {"read_timeout": CONNECT_TIMEOUT} if driver == "pymysql" else {}
        return {"connect_timeout": CONNECT_TIMEOUT, "charset": "utf8mb4", **greeting}

    def fileno(self, raw: Any) -> int | None:
        holder = getattr(raw, "_sock", None) or getattr(getattr(raw, "_socket", None), "sock", raw)
        return holder.fileno() if hasattr(holder, "fileno") else None

    def prepare(self, link: Link) -> None:
        driver: Any = link.driver
        if driver.server_version_info < ((10, 6) if driver.is_mariadb else (8, 0, 17)):
            raise SetupError("This server is too old. Use MySQL 8.0.17 or MariaDB 10.6, or later.")
        if not _counts_matched_rows(link.raw):
            raise SetupError(
                "This engine's connections count changed rows, not matched ones. In its creator or"
                " connect_args, add CLIENT.FOUND_ROWS to client_flag, as SQLAlchemy does."
            )
        if self.own_engine:
            link.raw._read_timeout = None  # from here on, the watchdog keeps time
        link.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        if driver.is_mariadb:  # it would turn a long list of ids into a join that scans
            link.execute("SET in_predicate_conversion_threshold = 0")
        variable = ("max_statement_time", 1) if driver.is_mariadb else ("max_execution_time", 1000)
        database, timeout, packet, self._rolls_back_on_timeout, logs_statements = link.execute(
            f"SELECT DATABASE(), @@{variable[0]}, @@max_allowed_packet,"
            " @@innodb_rollback_on_timeout,"
            " @@log_bin AND @@sql_log_bin AND @@binlog_format = 'STATEMENT' LIMIT 1"
        ).fetchall()[0]
        if logs_statements:
            raise SetupError(
                "This server has binlog_format=STATEMENT, which cannot log writes under READ"
                " COMMITTED. Set it to ROW or MIXED."
            )
        link.baseline, self._largest_packet = _Baseline(database, (*variable, timeout)), packet

    def classify(self, error: Exception) -> ErrorKind:
        code = _code(error)
        if code <= 0 and type(error).__name__ in ("OperationalError", "InterfaceError"):
            return ErrorKind.LOST
        return _TROUBLES.get(code, ErrorKind.OTHER)

    def stand_alone(self, link: Link) -> None:
        _set(link, _OWN)

    def begin(self, link: Link) -> None:
        self.stand_alone(link)
        link.execute("BEGIN")

    def begin_lent(self, link: Link, longest: float) -> None:
        longest = min(longest, _LONGEST_TIMEOUT)
        variable, units, theirs = link.baseline.timeout
        busy = min(ceil(longest * units), theirs or inf)
        # Not BEGIN: after DDL has committed, the writes that follow must not autocommit.
        idle = ceil(longest) + ABANDONED_AFTER
        _set(link, f"SET autocommit = 0, wait_timeout = {idle}, {variable} = {busy}")
        name = _label_lock(link.label, "CONNECTION_ID()")
        link.execute(f"DO RELEASE_ALL_LOCKS(), GET_LOCK({name}, 0)")

    def terminate(self, tx: Transaction, label: int) -> None:
        holder = f"IS_USED_LOCK({_label_lock(label, 'id')})"
        sessions = tx.send(f"SELECT id FROM information_schema.processlist WHERE {holder}").rows
        for (session,) in sessions:  # asked again, in case it has been lent to another by now
            with suppress(tx.driver.loaded_dbapi.Error):
                tx.send(f"KILL IS_USED_LOCK({_label_lock(label, str(session))})")

    def check_call(self, link: Link, method: str, sql: str) -> None:
        if method in _METHODS_THAT_END:
            raise UsageError(NO_TRANSACTION_CONTROL)
        if not (sql or method.startswith(_METHODS_THAT_SET)):
            return
        for statement in statements.split(sql, statements.MYSQL):
            if _ENDS_TRANSACTION.match(statement):
                raise UsageError(NO_TRANSACTION_CONTROL)
            if statements.may_outlast_transaction(statement):
                is_restorable = statement.startswith("use") or _save_variables(link, statement)
                link.may_have_moved |= not is_restorable or statement.startswith("use")
                link.is_spoiled |= not is_restorable
            if method == "callproc" or statement.startswith(_RUNS_OTHERS):
                link.baseline.rollbacks = link.baseline.rollbacks or _count_rollbacks(link)

    def ends_transaction(self, error: Exception) -> bool:
        code = _code(error)
        return code in (1020, 1206, 1213) or (code == 1205 and self._rolls_back_on_timeout)

    def move_home(self, link: Link) -> Callable[[], object]:
        def use(database: str) -> None:
            if theirs != link.baseline.database:
                link.execute(f"USE `{database.replace('`', '``')}`")

        theirs = link.execute("SELECT DATABASE()").fetchall()[0][0]
        use(link.baseline.database)
        return lambda: use(theirs)

    def end_lent(self, link: Link, *, commit: bool) -> bool:
        if commit and (before := link.baseline.rollbacks) and before != _count_rollbacks(link):
            raise DatabaseError(
                "A stored procedure rolled the worker's transaction back, so nothing more is"
                " written. Let it raise its error instead."
            )
        link.execute("COMMIT" if commit else "ROLLBACK")
        with suppress(Exception):  # the commit stands, whatever happens now
            return not link.is_spoiled and self._restore(link)
        return False

    def _restore(self, link: Link) -> bool:
        if link.may_have_moved:
            self.move_home(link)
        if names := link.baseline.variables:
            link.execute("SET " + ", ".join(f"{name} = @qs_{n}" for n, name in enumerate(names)))
            names.clear()
        return True

    @contextmanager
    def schema_lock(self, connection: Connection) -> Iterator[None]:
        # A connection that took a lock is closed after its commit, and that frees the lock.
        if not connection.exec_driver_sql(f"SELECT GET_LOCK({_LOCK_NAME}, 600)").scalar():
            raise DatabaseBusy("Another process is still upgrading the schema. Try again later.")
        connection.exec_driver_sql("SET sql_safe_updates = 0")
        yield

    def bind(self, sql: str, values: list[Any], given: Mapping[str, Any]) -> tuple[str, list[Any]]:
        sql = _LIST.sub(lambda name: ",".join(map(_literal, given[name[1]])), sql)
        self._require_room(
            len(sql) + sum(2 * len(value) for value in values if type(value) is bytes)
        )
        return sql, [value.hex() if type(value) is bytes else value for value in values]

    def load(
        self,
        tx: Transaction,
        table: Table,
        shared: Mapping[str, Any],
        columns: Mapping[str, Sequence[Any]],
        merge: bool,
    ) -> Result:
        count = len(next(iter(columns.values())))
        cells = [[_literal(value)] * count for value in shared.values()]
        cells += [list(map(_literal, values)) for values in columns.values()]
        rows = "),(".join(map(",".join, zip(*cells, strict=True)))
        sql = f"INSERT INTO {table.name} ({', '.join([*shared, *columns])}) VALUES ({rows})"
        if count > 1 and len(sql) + _PACKET_SLACK > self._largest_packet:
            added = 0
            for half in (slice(count // 2), slice(count // 2, None)):
                part = {name: values[half] for name, values in columns.items()}
                added += self.load(tx, table, shared, part, merge).changed
            return Result([], added, None)
        self._require_room(len(sql))
        return tx.send(f"{sql} ON DUPLICATE KEY UPDATE used = VALUES(used)" if merge else sql)

    def _require_room(self, size: int) -> None:
        """The server would hang up on a larger statement, without saying whether it ran."""
        if (needed := size + _PACKET_SLACK) > self._largest_packet:
            raise PayloadError(
                f"This needs a max_allowed_packet of {needed:,} bytes, and the server's is"
                f" {self._largest_packet:,}. Raise that, or store less."
            )


def _save_variables(link: Link, statement: str) -> bool:
    """If this is a simple SET, keep the values that it is about to replace. Return whether so."""
    assignments = [_ASSIGNMENT.fullmatch(part) for part in statement[3:].split(",")]
    names = [found[1] for found in assignments if found and not _CANNOT_RESTORE.match(found[1])]
    if not statement.startswith("set") or len(names) < len(assignments):
        return False
    saved = link.baseline.variables
    try:
        for name in (name if name.startswith("@") else f"@@session.{name}" for name in names):
            if name not in saved:
                link.execute(f"SET @qs_{len(saved)} = {name}")
                saved.append(name)
    except link.driver.loaded_dbapi.Error:
        return False  # the worker's own statement will say why
    return True


def _counts_matched_rows(raw: Any) -> bool:
    if hasattr(raw, "isset_client_flag"):  # mysql-connector
        return bool(raw.isset_client_flag(_FOUND_ROWS))
    return bool(getattr(raw, "client_flag", _FOUND_ROWS) & _FOUND_ROWS)


def _label_lock(label: int, session: str) -> str:
    """The name of the lock that a lent connection holds, so that others can find it."""
    return f"CONCAT('qs_{label:x}_', {session})"


def _count_rollbacks(link: Link) -> str:
    return str(link.execute("SHOW SESSION STATUS LIKE 'Com_rollback'").fetchall()[0][1])


def _code(error: BaseException) -> int:
    return error.args[0] if error.args and isinstance(error.args[0], int) else 0


def _literal(value: int | str | bytes | None) -> str:
    """Digits alone: nothing needs escaping, which the driver does slowly, in any SQL mode."""
    if isinstance(value, str):
        return f"_utf8mb4 X'{value.encode().hex()}'"
    if isinstance(value, bytes):
        return f"X'{value.hex()}'"
    return "NULL" if value is None else f"{value:d}"


def _set(link: Link, settings: str) -> None:
    if link.settings != settings:
        link.execute(settings)
        link.settings = settings
