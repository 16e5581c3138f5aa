"""SQLite: one writer at a time, on a file that the app may share."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import chain
from time import sleep
from typing import Any

import msgspec
from sqlalchemy import URL, Connection, Table

from queue_service.errors import DatabaseBusy, SetupError
from queue_service.storage.dialects.base import Dialect, Trouble
from queue_service.storage.dialects.turns import Turns
from queue_service.storage.links import Link
from queue_service.storage.transaction import Result, Row, Transaction

_OTHER_TABLES = (
    "SELECT count(*) FROM sqlite_master WHERE type = 'table'"
    " AND name NOT GLOB 'qs_*' AND name NOT GLOB 'sqlite_*'"
)
_TROUBLES = {
    "BUSY": Trouble.CONTENDED,
    "LOCKED": Trouble.CONTENDED,
    "PROTOCOL": Trouble.CONTENDED,
    "FULL": Trouble.FULL,
    "IOERR": Trouble.FULL,
    "CANTOPEN": Trouble.LOST,
}
_ROWS_PER_INSERT = 500
_LISTEN_INTERVAL = 0.01


class SQLite(Dialect):
    default_driver = "sqlite+pysqlite"
    single_writer = True
    poll_interval = 0.5
    identity = "PRAGMA database_list"
    has_schema = "SELECT count(*) FROM sqlite_master WHERE name = 'qs_alembic_version'"

    def __init__(self, url: URL, *, own_engine: bool, durable: bool = True) -> None:
        super().__init__(url, own_engine=own_engine)
        name = (url.database or "").removeprefix("file:" if url.query.get("uri") else "")
        if name in ("", ":memory:") or url.query.get("mode") == "memory":
            raise SetupError(
                "An in-memory SQLite database cannot be shared between threads. Name a file, as"
                " in sqlite:////srv/site/site.db, or use memory:// for a queue that does not last."
            )
        self.relative = not os.path.isabs(name)
        self.path = os.path.realpath(name)
        self._durable = durable
        self._shared = not own_engine
        self._turns = Turns(self.path)

    def connect_args(self, driver: str) -> dict[str, Any]:
        return {}

    def fetch(self, cursor: Any) -> list[Row]:
        rows: list[Row] = cursor.fetchall()
        return rows

    def fileno(self, raw: Any) -> None:
        return None

    def prepare(self, link: Link) -> None:
        if hasattr(link.raw, "autocommit"):  # Python 3.12 can hold a transaction open for good
            link.raw.autocommit = True
        link.execute("PRAGMA busy_timeout = 4000").fetchall()
        link.execute(f"PRAGMA synchronous = {'EXTRA' if self._durable else 'OFF'}")
        link.execute("PRAGMA fullfsync = ON")  # macOS's fsync stops at the drive's cache
        if not self._is_shared(link):
            self._use_wal(link)

    def checkout(self, link: Link, idle_for: float) -> bool:
        return True

    def _is_shared(self, link: Link) -> bool:
        self._shared = self._shared or link.execute(_OTHER_TABLES).fetchall()[0][0] > 0
        return self._shared

    def _use_wal(self, link: Link) -> None:
        """Only for a file that is ours alone, because only our writers take turns.

        Before SQLite 3.51.3, a checkpoint that races another connection's write can lose commits.
        """
        if link.execute("PRAGMA journal_mode").fetchall() != [("wal",)]:
            with self._turns.taken(link.patience):
                link.execute("PRAGMA journal_mode = WAL").fetchall()
        # A short log is soon overwritten in place, which syncs faster than a growing file.
        link.execute("PRAGMA wal_autocheckpoint = 250").fetchall()
        # Debian's build would otherwise write zeros over every payload that is deleted.
        link.execute("PRAGMA secure_delete = FAST").fetchall()
        link.execute("PRAGMA journal_size_limit = 16777216").fetchall()

    def classify(self, error: Exception) -> Trouble:
        code = getattr(error, "sqlite_errorname", "SQLITE_ERROR").split("_")[1]
        return _TROUBLES.get(code, Trouble.OTHER)

    def expect_app(self) -> None:
        self._shared = self._shared or self._durable

    def after_fork(self) -> None:
        self._turns.close()
        self._turns = Turns(self.path)

    def take_turn(self, link: Link, patience: float) -> None:
        self._turns.take(patience)

    def end_turn(self, link: Link) -> None:
        self._turns.end()

    def make_way(self, expected: float = 0) -> None:
        if self._shared:
            with suppress(DatabaseBusy):
                self._turns.make_way(expected)

    def just_stalled(self) -> bool:
        return self._turns.just_stalled()

    def begin(self, link: Link) -> None:
        link.execute("BEGIN IMMEDIATE")
        self._turns.note_wait()

    def begin_lent(self, link: Link, longest: float) -> None:
        self.begin(link)
        self._is_shared(link)  # the app may have added its tables since we connected
        link.settings = _change_marks(link)

    def may_have_written(self, link: Link) -> bool:
        return link.settings != _change_marks(link)

    def is_intact(self, link: Link) -> bool:
        return bool(link.raw.in_transaction)

    def is_same(self, theirs: Transaction) -> bool:
        path: str = theirs.send(self.identity).rows[0][2]
        return os.path.realpath(path) == self.path

    def can_join(self, connection: Connection) -> bool:
        raw: Any = connection.connection.driver_connection
        autocommit = getattr(raw, "autocommit", None) is True
        return bool(raw.in_transaction) or (not autocommit and super().can_join(connection))

    def join(self, connection: Connection) -> bool:
        # The driver begins only before plain writes, and a read cannot wait to become a write.
        self.expect_app()
        raw: Any = connection.connection.driver_connection
        if raw.in_transaction:
            return False
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        return True

    def schema_lock(self, connection: Connection) -> AbstractContextManager[object]:
        return nullcontext()  # the write lock is enough

    def bind(self, sql: str, values: list[Any], given: Mapping[str, Any]) -> tuple[str, list[Any]]:
        return sql, [msgspec.json.encode(v).decode() if type(v) is list else v for v in values]

    def load(
        self,
        tx: Transaction,
        table: Table,
        shared: Mapping[str, Any],
        columns: Mapping[str, Sequence[Any]],
        merge: bool,
    ) -> Result:
        head = (
            f"INSERT INTO {table.name} ({', '.join([*shared, *columns])})"
            f" SELECT {'?, ' * len(shared)}* FROM (VALUES "
        )
        row = f"({', '.join('?' * len(columns))})"
        tail = ") WHERE true ON CONFLICT DO NOTHING" if merge else ")"
        added, last_id = 0, None
        for start in range(0, len(next(iter(columns.values()))), _ROWS_PER_INSERT):
            part = [column[start : start + _ROWS_PER_INSERT] for column in columns.values()]
            values = (*shared.values(), *chain.from_iterable(zip(*part, strict=True)))
            _, changed, last_id = tx.send(head + ",".join([row] * len(part[0])) + tail, values)
            added += changed
        return Result([], added, last_id)

    def listen(self, link: Link) -> Iterator[list[str] | None]:
        seen = None
        while True:
            version = link.execute("PRAGMA data_version").fetchall()
            yield None if version == seen else []
            seen = version
            sleep(_LISTEN_INTERVAL)


def _change_marks(link: Link) -> tuple[int, list[Row]]:
    return link.raw.total_changes, link.execute("PRAGMA schema_version").fetchall()
