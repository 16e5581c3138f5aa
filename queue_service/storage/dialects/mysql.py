"""MySQL 8 and MariaDB 10.6, or later."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import ceil
from typing import Any

from sqlalchemy import Connection, Table

from queue_service.errors import DatabaseBusy, SetupError
from queue_service.storage.dialects.base import (
    ABANDONED_AFTER,
    CONNECT_TIMEOUT,
    LOCK_TIMEOUT,
    Dialect,
    Trouble,
)
from queue_service.storage.links import Link
from queue_service.storage.transaction import Result, Transaction

_TROUBLES = {
    **dict.fromkeys((1020, 1205, 1213), Trouble.CONTENDED),
    **dict.fromkeys((3, 28, 1021, 1114), Trouble.FULL),
    **dict.fromkeys((2002, 2003, 2006, 2013, 2055), Trouble.LOST),  # as the client sees it
    **dict.fromkeys((1040, 1053, 1317, 1927, 4031), Trouble.LOST),  # as the server says it
    **dict.fromkeys((1290, 1792, 1836), Trouble.READ_ONLY),
}
_SETTINGS = "SET autocommit = {}, wait_timeout = {}, innodb_lock_wait_timeout = {}"
_OWN = _SETTINGS.format(1, ABANDONED_AFTER, LOCK_TIMEOUT)
_LIST = re.compile(r"<<(\w+)>>")
_LOCK_NAME = "CONCAT('qs_schema_', LEFT(DATABASE(), 50))"
_LONGEST_WAIT_TIMEOUT = 31_536_000


class MySQL(Dialect):
    default_driver = "mysql+pymysql"
    extra = "mysql"
    locks_gaps = True
    poll_interval = 0.1
    identity = "SELECT DATABASE(), @@hostname, @@port, @@datadir"
    has_schema = (
        "SELECT count(*) FROM information_schema.tables"
        " WHERE table_schema = DATABASE() AND table_name = 'qs_alembic_version'"
    )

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
        if self.own_engine:
            link.raw._read_timeout = None  # from here on, the watchdog keeps time
        link.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        if driver.is_mariadb:  # it would turn a long list of ids into a join that scans
            link.execute("SET in_predicate_conversion_threshold = 0")

    def classify(self, error: Exception) -> Trouble:
        code = _code(error)
        if code <= 0 and type(error).__name__ in ("OperationalError", "InterfaceError"):
            return Trouble.LOST
        return _TROUBLES.get(code, Trouble.OTHER)

    def stand_alone(self, link: Link) -> None:
        _set(link, _OWN)

    def begin(self, link: Link) -> None:
        self.stand_alone(link)
        link.execute("BEGIN")

    def begin_lent(self, link: Link, longest: float) -> None:
        # Not BEGIN: after a deadlock or DDL ends the transaction, writes must not autocommit.
        _set(link, _SETTINGS.format(0, min(ceil(longest), _LONGEST_WAIT_TIMEOUT), "DEFAULT"))

    @contextmanager
    def schema_lock(self, connection: Connection) -> Iterator[None]:
        if not connection.exec_driver_sql(f"SELECT GET_LOCK({_LOCK_NAME}, 600)").scalar():
            raise DatabaseBusy("Another process is still upgrading the schema. Try again later.")
        try:
            yield
            connection.exec_driver_sql("COMMIT")  # the next holder must see the new version
        finally:
            connection.exec_driver_sql(f"DO RELEASE_LOCK({_LOCK_NAME})")

    def bind(self, sql: str, values: list[Any], given: Mapping[str, Any]) -> tuple[str, list[Any]]:
        sql = _LIST.sub(lambda name: ",".join(map(_literal, given[name[1]])), sql)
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
        return tx.send(f"{sql} ON DUPLICATE KEY UPDATE used = VALUES(used)" if merge else sql)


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
