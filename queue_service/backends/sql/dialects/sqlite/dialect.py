"""SQLite's statements, and how we join a caller's transaction."""

import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import msgspec
from sqlalchemy import URL, Connection, Engine

from queue_service.backends.memory import MemoryFolder
from queue_service.backends.sql.dialects.base import Dialect, NewRows
from queue_service.backends.sql.dialects.connection import OwnConnection, Row
from queue_service.backends.sql.dialects.sqlite.byte_locks import file_id
from queue_service.backends.sql.dialects.sqlite.connection import ENDS_TRANSACTION, SQLiteConnection
from queue_service.backends.sql.dialects.sqlite.location import IN_MEMORY, Location
from queue_service.backends.sql.errors import ErrorKind
from queue_service.errors import DatabaseBusy, DatabaseUnavailable, SetupError

_KINDS = {
    **dict.fromkeys(("BUSY", "LOCKED", "PROTOCOL"), ErrorKind.CONTENDED),
    **dict.fromkeys(("FULL", "IOERR"), ErrorKind.FULL),
    "CANTOPEN": ErrorKind.LOST,
}
_ROWS_PER_INSERT = 500
#: What `among_ids` compiles to. Such a statement has no other list.
_AMONG_IDS = "IN (SELECT value FROM json_each(?) AS ids)"


class SQLite(Dialect):
    default_driver = "sqlite+pysqlite"
    single_writer = True
    updates_return_rows = sqlite3.sqlite_version_info >= (3, 35)
    poll_interval = 0.5
    identity = "PRAGMA database_list"
    has_schema = "SELECT count(*) FROM sqlite_master WHERE name = 'qs_alembic_version'"

    def __init__(self, url: URL, *, own_engine: bool, folder: MemoryFolder | None = None) -> None:
        super().__init__(url, own_engine=own_engine)
        name = (url.database or "").removeprefix("file:" if url.query.get("uri") else "")
        self.is_in_memory = name in ("", ":memory:") or url.query.get("mode") == "memory"
        self.relative = not os.path.isabs(name)
        self._location = Location(os.path.abspath(name), not own_engine, folder)

    @property
    def path(self) -> str:
        return self._location.path

    def connect(self, engine: Engine) -> OwnConnection:
        if self.is_in_memory:
            raise SetupError(IN_MEMORY)
        return SQLiteConnection(engine, self._location)

    def classify(self, error: Exception) -> ErrorKind:
        name = getattr(error, "sqlite_errorname", "SQLITE_ERROR")
        if name in ("SQLITE_READONLY_DBMOVED", "SQLITE_IOERR_DELETE_NOENT"):  # It was replaced.
            return ErrorKind.LOST
        return _KINDS.get(name.split("_")[1], ErrorKind.OTHER)

    def bind(self, sql: str, values: list[Any], given: Mapping[str, Any]) -> tuple[str, list[Any]]:
        if _AMONG_IDS in sql and _is_range(ids := given["ids"]):
            place = values.index(ids)
            values[place : place + 1] = ids[0], ids[-1]
            return sql.replace(_AMONG_IDS, "BETWEEN ? AND ?"), values
        return sql, [msgspec.json.encode(v).decode() if type(v) is list else v for v in values]

    def inserts(self, new: NewRows, engine: Engine, raw: Any) -> Iterator[tuple[str, Any]]:
        head = f"{new.insert_into} SELECT {'?, ' * len(new.shared)}* FROM (VALUES "
        row = f"({', '.join('?' * len(new.columns))})"
        tail = ") WHERE true ON CONFLICT DO NOTHING" if new.merge else ")"
        columns = list(new.columns.values())
        for start in range(0, len(columns[0]), _ROWS_PER_INSERT):
            part = [column[start : start + _ROWS_PER_INSERT] for column in columns]
            values = (*new.shared.values(), *chain.from_iterable(zip(*part, strict=True)))
            yield head + ",".join([row] * len(part[0])) + tail, values

    def is_same(self, theirs: Row, ours: Callable[[], Row]) -> bool:
        path: str = theirs[2]
        return os.path.realpath(path) == os.path.realpath(self.path)

    def ends_transaction(self, sql: str) -> bool:
        return bool(ENDS_TRANSACTION.match(sql))

    def can_join(self, connection: Connection) -> bool:
        raw: Any = connection.connection.driver_connection
        autocommit = getattr(raw, "autocommit", None) is True
        return bool(raw.in_transaction) or (not autocommit and super().can_join(connection))

    def join(self, connection: Connection) -> bool:
        self.expect_app()
        current = file_id(self.path)
        if connection.info.setdefault("queue_service_file", current) != current:
            connection.invalidate()
            raise DatabaseUnavailable(
                f"{self.path} was deleted or replaced, and this connection still had the old file"
                " open. It is closed now: roll back, and begin the transaction again."
            )
        raw: Any = connection.connection.driver_connection
        if raw.in_transaction:
            return False
        # The driver begins only before plain writes, and a read cannot wait to become a write.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        return True

    def has_moved(self) -> bool:
        return self._location.has_moved()

    def expect_app(self) -> None:
        self._location.expect_app()

    def yield_to_app(self, expected: float) -> None:
        if self._location.is_shared and (file := self._location.file):
            with suppress(DatabaseBusy):
                file.write_lock.pause_if_due(expected)

    def just_stalled(self) -> bool:
        file = self._location.file
        return file is not None and file.write_lock.just_stalled()


def _is_range(ids: list[int]) -> bool:
    return ids[-1] - ids[0] == len(ids) - 1 and ids == list(range(ids[0], ids[-1] + 1))
