"""The few SQL expressions that each database spells its own way."""

from collections.abc import Sequence
from typing import Any, TypeVar

from sqlalchemy import (
    BigInteger,
    BindParameter,
    Boolean,
    ColumnElement,
    Delete,
    Insert,
    LargeBinary,
    String,
    Table,
    Update,
    bindparam,
    delete,
    update,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement
from sqlalchemy.sql.selectable import HasHints

_MYSQL = ("mysql", "mariadb")
_Select = TypeVar("_Select", bound=HasHints)


def number(name: str) -> BindParameter[int]:
    return bindparam(name, type_=BigInteger)


def values_of(table: Table, *names: str) -> dict[str, BindParameter[Any]]:
    """A parameter for each of these columns, under the column's own name."""
    return {name: bindparam(name, type_=table.c[name].type) for name in names}


class _Clock(FunctionElement[int]):
    type = BigInteger()
    inherit_cache = True


@compiles(_Clock)
def _clock(_: _Clock, compiler: Any, **__: Any) -> str:
    return {
        "sqlite": "(CAST((julianday('now') - 2440587.5) * 86400000 + 0.5 AS INTEGER) * 1000)",
        "postgresql": "CAST(date_part('epoch', statement_timestamp()) * 1000000 AS BIGINT)",
    }.get(compiler.dialect.name, "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))")


#: The one clock. It stands still within a statement, and tests move it with `clock_offset`.
NOW = _Clock() + number("clock_offset")


class _Among(FunctionElement[bool]):
    type = Boolean()
    inherit_cache = True


def among(column: ColumnElement[Any], name: str) -> ColumnElement[bool]:
    """`column IN (...)` for a non-empty list of any length, passed as the one parameter `name`."""
    return _Among(column, bindparam(name, type_=String)).as_comparison(1, 2)


@compiles(_Among)
def _among(element: _Among, compiler: Any, **options: Any) -> str:
    left, right = element.clauses
    column = compiler.process(left, **options)
    if compiler.dialect.name in _MYSQL:
        return f"{column} IN (<<{right.key}>>)"  # the dialect writes the values in
    values = compiler.process(right, **options)
    if compiler.dialect.name == "sqlite":
        return f"{column} IN (SELECT value FROM json_each({values}))"
    kind = "TEXT[]" if isinstance(left.type, String) else "BIGINT[]"
    # In a subquery, PostgreSQL's planner does not spend time on each element.
    return f"{column} = ANY(CAST((SELECT CAST({values} AS {kind})) AS {kind}))"


class tiebreak(FunctionElement[int]):
    """The id as the claim index holds it.

    On PostgreSQL that is an expression. Otherwise the planner, believing a queue that was just
    vacuumed to be empty, may look ids up by reading the whole of that index.
    """

    type = BigInteger()
    inherit_cache = True


@compiles(tiebreak)
def _tiebreak(element: tiebreak, compiler: Any, **options: Any) -> str:
    column: str = compiler.process(element.clauses, **options)
    return f"({column} + 0)" if compiler.dialect.name == "postgresql" else column


class as_bytes(FunctionElement[bytes]):
    """A column's bytes. SQLite lets text into any column, and its driver chokes on bad text."""

    type = LargeBinary()
    inherit_cache = True


@compiles(as_bytes)
def _as_bytes(element: as_bytes, compiler: Any, **options: Any) -> str:
    column: str = compiler.process(element.clauses, **options)
    return f"CAST({column} AS BLOB)" if compiler.dialect.name == "sqlite" else column


class Upsert(Insert):
    """Insert a row or, if its primary key is taken, `replace` and `add` to those columns."""

    inherit_cache = False

    def __init__(
        self, table: Table, *, replace: Sequence[str] = (), add: Sequence[str] = ()
    ) -> None:
        super().__init__(table)
        self.key = [column.name for column in table.primary_key]
        self.replace, self.add = replace, add


def upsert(table: Table, *, replace: Sequence[str] = (), add: Sequence[str] = ()) -> Insert:
    """An `Upsert` whose parameters are named after the key and the changed columns."""
    statement = Upsert(table, replace=replace, add=add)
    return statement.values(values_of(table, *statement.key, *replace, *add)).inline()


@compiles(Upsert)
def _upsert(element: Upsert, compiler: Any, **options: Any) -> str:
    mysql = compiler.dialect.name in _MYSQL
    table, new = element.table.name, "VALUES({})" if mysql else "excluded.{}"
    changes = [f"{name} = {new.format(name)}" for name in element.replace]
    changes += [f"{name} = {table}.{name} + {new.format(name)}" for name in element.add]
    # With nothing to change, the row is still locked.
    changed = ", ".join(changes) or f"{element.key[0]} = {table}.{element.key[0]}"
    clause = (
        "DUPLICATE KEY UPDATE" if mysql else f"CONFLICT ({', '.join(element.key)}) DO UPDATE SET"
    )
    return f"{compiler.visit_insert(element, **options)} ON {clause} {changed}"


# MySQL locks every row that it reads, so a scan would wait for other people's rows.


def using_index(statement: _Select, table: Table, index: str = "PRIMARY") -> _Select:
    for dialect in _MYSQL:
        statement = statement.with_hint(table, f"FORCE INDEX (`{index}`)", dialect)
    return statement


def update_by_id(table: Table) -> Update:
    statement = update(table)
    for dialect in _MYSQL:
        statement = statement.with_hint("FORCE INDEX (PRIMARY)", dialect_name=dialect)
    return statement


def delete_by_id(table: Table) -> Delete:
    statement = delete(table)
    for dialect in _MYSQL:
        statement = statement.prefix_with(table.name, dialect=dialect)
        statement = statement.with_hint("FORCE INDEX (PRIMARY)", dialect_name=dialect)
    return statement
