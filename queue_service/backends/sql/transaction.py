"""Runs Core statements as text that SQLAlchemy compiles once.

`Connection.execute` puts bound values in its errors, and `python -m benchmarks plumbing` shows what
it costs. Values go to the driver and come back as they are: integers, strings and bytes.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from time import time_ns
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import ClauseElement, Connection, Engine, Table, TwoPhaseTransaction, select
from sqlalchemy.engine import Dialect as Driver

from queue_service.backends.sql.dialects.base import Dialect, NewRows
from queue_service.backends.sql.dialects.connection import OwnConnection
from queue_service.backends.sql.dialects.connection import Row as Row
from queue_service.backends.sql.expressions import NOW, delete_listed

T = TypeVar("T")

_NOW = select(NOW)


class Result(NamedTuple):
    rows: list[Row]
    changed: int
    last_id: int | None


@lru_cache(maxsize=1024)
def _compile(statement: ClauseElement, driver: Driver) -> tuple[str, dict[str, Any], list[str]]:
    compiled: Any = statement.compile(dialect=driver)
    constants = {
        name: bind.value for bind, name in compiled.bind_names.items() if not bind.required
    }
    return compiled.string, constants, compiled.positiontup or list(compiled.bind_names.values())


class Transaction:
    """Statements in one transaction, whoever owns it. A list is a parameter for `among`."""

    dialect: Dialect
    _clock_offset: int
    _engine: Engine
    _raw: Any

    def send(self, sql: str, parameters: Any = None) -> Result:
        """Run SQL that is written for this driver."""
        raise NotImplementedError

    def announce(self, queue: str | None = None) -> None:
        """Tell idle daemons, at commit, that there are new items."""
        if notification := self.notification(queue):
            self.send(f"SELECT {notification}")

    def notification(self, queue: str | None) -> str | None:
        """The SQL expression that does so, if one is due."""
        return self.dialect.notification(queue)

    def read_uncommitted(self, query: Callable[["Transaction"], T]) -> T:
        """Run one query that sees the latest rows, however old a caller's snapshot is."""
        return query(self)

    def run(self, statement: ClauseElement, /, **values: Any) -> None:
        """It gives no answer, so it may be sent with the next statement, and fail only then."""
        self.send(*self.render(statement, values))

    def render(self, statement: ClauseElement, values: Mapping[str, Any]) -> tuple[str, Any]:
        driver = self._engine.dialect
        sql, constants, names = _compile(statement, driver)
        given = {**constants, "clock_offset": self._clock_offset, **values}
        sql, bound = self.dialect.bind(sql, [given[name] for name in names], given)
        return sql, tuple(bound) if driver.positional else dict(zip(names, bound, strict=True))

    def rows(self, statement: ClauseElement, /, **values: Any) -> list[Row]:
        return self.send(*self.render(statement, values)).rows

    def column(self, statement: ClauseElement, /, **values: Any) -> list[Any]:
        return [row[0] for row in self.rows(statement, **values)]

    def mapping(self, statement: ClauseElement, /, **values: Any) -> dict[Any, Any]:
        """Return the second column of each row, under the first."""
        return {row[0]: row[1] for row in self.rows(statement, **values)}

    def first(self, statement: ClauseElement, /, **values: Any) -> Row | None:
        return next(iter(self.rows(statement, **values)), None)

    def change(self, statement: ClauseElement, /, **values: Any) -> int:
        """Run an INSERT, UPDATE or DELETE, and return how many rows it matched."""
        return self.send(*self.render(statement, values)).changed

    def delete_ids(self, table: Table, ids: list[int]) -> int:
        """Delete these rows without waiting for a lock on any other. Return how many there were."""
        if not ids:
            return 0
        sql, values = self.render(delete_listed(table), {"ids": ids})
        return self.send(self.dialect.allowing_join(sql), values).changed

    def now(self) -> int:
        now: int = self.rows(_NOW)[0][0]
        return now

    def refine(self, now: int) -> int:
        """The same moment in microseconds. SQLite counts milliseconds, on this host's clock."""
        return time_ns() // 1000 + self._clock_offset if self.dialect.single_writer else now

    def load(
        self,
        table: Table,
        shared: Mapping[str, Any],
        columns: Mapping[str, Sequence[Any]],
        *,
        merge: bool = False,
    ) -> Result:
        """Insert rows in order: each has the `shared` values and its own from `columns`.

        With `merge`, a row that is there already is left out. If it has a key, it is locked.
        When one row was given and inserted, `last_id` is its id.
        """
        added, last_id, new = 0, None, NewRows(table, shared, columns, merge)
        for sql, parameters in self.dialect.inserts(new, self._engine, self._raw):
            rows, changed, last_id = self.send(sql, parameters)
            added, last_id = added + (len(rows) or changed), rows[0][0] if rows else last_id
        return Result([], added, last_id)


class OwnTransaction(Transaction):
    """It runs on one of our own connections."""

    def __init__(self, dialect: Dialect, clock_offset: int, own: OwnConnection) -> None:
        self.dialect, self._clock_offset = dialect, clock_offset
        self._engine, self._raw = own.engine, own.raw
        self.own = own

    def send(self, sql: str, parameters: Any = None) -> Result:
        rows, cursor = self.own.execute(sql, parameters), self.own.cursor
        return Result(rows, cursor.rowcount, cursor.lastrowid if self.dialect.has_last_id else None)

    def run(self, statement: ClauseElement, /, **values: Any) -> None:
        self.own.execute_soon(*self.render(statement, values))


class CallersTransaction(Transaction):
    """It runs on a caller's connection, with its driver, its events and its kind of errors."""

    def __init__(
        self,
        dialect: Dialect,
        clock_offset: int,
        engine: Engine,
        read: Callable[..., Any] | None,
        schema: str | None,
    ) -> None:
        """Our tables are named with their `schema`, because the caller may have switched away.

        `read` runs a query on another connection. It is None if this one sees all that it needs.
        """
        self._schema = schema and engine.dialect.identifier_preparer.quote_identifier(schema)
        self.dialect, self._clock_offset, self._engine = dialect, clock_offset, engine
        self._read_elsewhere = read if dialect.locks_gaps else None

    def send(self, sql: str, parameters: Any = None) -> Result:
        for word in ("INTO", "FROM", "UPDATE", "DELETE", "JOIN") if self._schema else ():
            sql = sql.replace(f"{word} qs_", f"{word} {self._schema}.qs_")
        return self._execute(sql, parameters)

    def read_uncommitted(self, query: Callable[[Transaction], T]) -> T:
        def dirty(tx: Transaction) -> T:
            tx.send("SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
            return query(tx)

        result: T = self._read_elsewhere(dirty) if self._read_elsewhere else query(self)
        return result

    def _execute(self, sql: str, parameters: Any) -> Result:
        raise NotImplementedError


class JoinedTransaction(CallersTransaction):
    """The caller's connection is SQLAlchemy's."""

    def __init__(
        self,
        dialect: Dialect,
        clock_offset: int,
        connection: Connection,
        read: Callable[..., Any] | None,
        schema: str | None,
    ) -> None:
        super().__init__(dialect, clock_offset, connection.engine, read, schema)
        self._connection, self._raw = connection, connection.connection.driver_connection

    def notification(self, queue: str | None) -> str | None:
        # A transaction that has sent NOTIFY cannot be prepared.
        is_two_phase = isinstance(self._connection.get_transaction(), TwoPhaseTransaction)
        return None if is_two_phase else super().notification(queue)

    def _execute(self, sql: str, parameters: Any) -> Result:
        result = self._connection.exec_driver_sql(sql, parameters)
        if result.returns_rows:
            return Result([tuple(row) for row in result], result.rowcount, None)
        return Result([], result.rowcount, result.lastrowid if self.dialect.has_last_id else None)
