"""Runs Core statements as text that is compiled once.

`Connection.execute` would cost a third of a durable insert, and puts bound values in its errors.
Values go to the driver and come back as they are: integers, strings and bytes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import ClauseElement, Connection, Table, select
from sqlalchemy.engine import Dialect as Driver

from queue_service.backends.sql.expressions import NOW

if TYPE_CHECKING:
    from queue_service.backends.sql.database import Database
    from queue_service.backends.sql.links import Link

Row = tuple[Any, ...]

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


class Transaction(ABC):
    """Statements in one transaction, whoever owns it. A list is a parameter for `among`."""

    def __init__(self, database: Database, driver: Driver) -> None:
        self.database = database
        self.driver, self.dialect = driver, database.dialect

    def announce(self, queue: str | None = None) -> None:
        self.dialect.announce(self, queue)

    def read_uncommitted(self, query: Callable[[Transaction], list[Any]]) -> list[Any]:
        joined = isinstance(self, JoinedTransaction)
        return self.database.read_uncommitted(query) if joined else query(self)

    @abstractmethod
    def send(self, sql: str, parameters: Any = None) -> Result:
        """Run SQL that is written for this driver."""

    def run(self, statement: ClauseElement, /, **values: Any) -> Result:
        return self.send(*self.render(statement, values))

    def render(self, statement: ClauseElement, values: Mapping[str, Any]) -> tuple[str, Any]:
        sql, constants, names = _compile(statement, self.driver)
        given = {**constants, "clock_offset": self.database.clock_offset, **values}
        sql, bound = self.database.dialect.bind(sql, [given[name] for name in names], given)
        return sql, tuple(bound) if self.driver.positional else dict(zip(names, bound, strict=True))

    def rows(self, statement: ClauseElement, /, **values: Any) -> list[Row]:
        return self.run(statement, **values).rows

    def column(self, statement: ClauseElement, /, **values: Any) -> list[Any]:
        return [row[0] for row in self.rows(statement, **values)]

    def mapping(self, statement: ClauseElement, /, **values: Any) -> dict[Any, Any]:
        """The second column of each row, under the first."""
        return {row[0]: row[1] for row in self.rows(statement, **values)}

    def first(self, statement: ClauseElement, /, **values: Any) -> Row | None:
        return next(iter(self.rows(statement, **values)), None)

    def change(self, statement: ClauseElement, /, **values: Any) -> int:
        """Run an INSERT, UPDATE or DELETE, and return how many rows it matched."""
        return self.run(statement, **values).changed

    def now(self) -> int:
        now: int = self.rows(_NOW)[0][0]
        return now

    def load(
        self,
        table: Table,
        shared: Mapping[str, Any],
        columns: Mapping[str, Sequence[Any]],
        *,
        merge: bool = False,
    ) -> Result:
        """Insert rows in order: each has the `shared` values and its own from `columns`.

        With `merge`, for `keys` only, a row that is there already is locked instead.
        When one row was given and inserted, `last_id` is its id.
        """
        return self.database.dialect.load(self, table, shared, columns, merge)


class OwnTransaction(Transaction):
    """On one of our own connections."""

    def __init__(self, database: Database, link: Link, *, autocommit: bool = False) -> None:
        super().__init__(database, link.driver)
        self.link, self.autocommit = link, autocommit

    def send(self, sql: str, parameters: Any = None) -> Result:
        cursor = self.link.execute(sql, parameters)
        rows = self.database.dialect.fetch(cursor)
        return Result(rows, cursor.rowcount, getattr(cursor, "lastrowid", None))


class JoinedTransaction(Transaction):
    """On a caller's connection, with its driver, its events and its kind of errors."""

    def __init__(self, database: Database, connection: Connection) -> None:
        super().__init__(database, connection.dialect)
        self.connection = connection

    def send(self, sql: str, parameters: Any = None) -> Result:
        result = self.connection.exec_driver_sql(sql, parameters)
        if result.returns_rows:
            return Result([tuple(row) for row in result], result.rowcount, None)
        last_id = result.lastrowid if self.database.dialect.has_last_id else None
        return Result([], result.rowcount, last_id)
