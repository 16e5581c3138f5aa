"""The few SQL expressions that each database spells its own way."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from sqlalchemy import (
    BigInteger,
    BindParameter,
    Boolean,
    ClauseElement,
    ColumnElement,
    Delete,
    LargeBinary,
    Select,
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
T = TypeVar("T")
_Select = TypeVar("_Select", bound=HasHints)


def number(name: str) -> BindParameter[int]:
    return bindparam(name, type_=BigInteger)


def values_of(table: Table, *names: str) -> dict[str, BindParameter[Any]]:
    """A parameter for each of these columns, under the column's own name."""
    return {name: bindparam(name, type_=table.c[name].type) for name in names}


class _Spelled(FunctionElement[T]):
    """A function that each database spells its own way, with its argument in place of `{}`."""

    sqlite = postgresql = mysql = "{}"
    inherit_cache = True


@compiles(_Spelled)
def _spelled(element: _Spelled[Any], compiler: Any, **options: Any) -> str:
    name = "mysql" if compiler.dialect.name in _MYSQL else compiler.dialect.name
    return str(getattr(element, name).format(compiler.process(element.clauses, **options)))


class _Clock(_Spelled[int]):
    type, inherit_cache = BigInteger(), True
    sqlite = "(CAST((julianday('now') - 2440587.5) * 86400000 + 0.5 AS INTEGER) * 1000)"
    postgresql = "CAST(date_part('epoch', statement_timestamp()) * 1000000 AS BIGINT)"
    mysql = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"


#: The one clock. It stands still within a statement, and tests move it with `clock_offset`.
NOW = _Clock() + number("clock_offset")


class _Among(FunctionElement[bool]):
    type = Boolean()
    inherit_cache = True


class _AmongIds(_Among):
    inherit_cache = True


def among(column: ColumnElement[Any], name: str) -> ColumnElement[bool]:
    """`column IN (...)` for a non-empty list of any length, passed as the one parameter `name`."""
    return _Among(column, bindparam(name, type_=String)).as_comparison(1, 2)


def among_ids(table: Table) -> ColumnElement[bool]:
    """The same for the parameter `ids`. If they are consecutive, SQLite reads them as a range.

    That is quicker, but it would prefer an index, so no other condition may have one.
    """
    return _AmongIds(table.c.id, bindparam("ids", type_=String)).as_comparison(1, 2)


@compiles(_Among)
def _among(element: _Among, compiler: Any, **options: Any) -> str:
    left, right = element.clauses
    column = compiler.process(left, **options)
    if compiler.dialect.name in _MYSQL:
        return f"{column} IN (<<{right.key}>>)"  # The dialect writes the values in.
    values = compiler.process(right, **options)
    if compiler.dialect.name == "sqlite":
        alias = " AS ids" if isinstance(element, _AmongIds) else ""  # The dialect looks for it.
        return f"{column} IN (SELECT value FROM json_each({values}){alias})"
    kind = "TEXT[]" if isinstance(left.type, String) else "BIGINT[]"
    # In a subquery, PostgreSQL's planner does not spend time on each element.
    return f"{column} = ANY(CAST((SELECT CAST({values} AS {kind})) AS {kind}))"


class _IsAnyOf(FunctionElement[bool]):
    type = Boolean()
    inherit_cache = True


@compiles(_IsAnyOf)
def _is_any_of(element: _IsAnyOf, compiler: Any, **options: Any) -> str:
    column, ids = (compiler.process(clause, **options) for clause in element.clauses)
    is_postgresql = compiler.dialect.name == "postgresql"
    return f"{column} = ANY(ARRAY{ids})" if is_postgresql else f"{column} IN {ids}"


def is_any_of(column: ColumnElement[int], ids: Select[Any]) -> ColumnElement[bool]:
    """`column IN (ids)`, in a form that PostgreSQL cannot plan as a join with the whole table."""
    return _IsAnyOf(column, ids.scalar_subquery()).as_comparison(1, 2)


class tiebreak(_Spelled[int]):
    """The id as the claim index holds it.

    On PostgreSQL that is an expression. Otherwise the planner, believing a queue that was just
    vacuumed to be empty, may look ids up by reading the whole of that index.
    """

    type, inherit_cache, postgresql = BigInteger(), True, "({} + 0)"


class as_bytes(_Spelled[bytes]):
    """A column's bytes. SQLite lets text into any column, and its driver chokes on bad text."""

    type, inherit_cache, sqlite = LargeBinary(), True, "CAST({} AS BLOB)"


class ascii_text(FunctionElement[str]):
    """A column of text or bytes, for LIKE. Its ASCII is in lower case, and the rest is anything."""

    type = String()
    inherit_cache = True


@compiles(ascii_text)
def _ascii_text(element: ascii_text, compiler: Any, **options: Any) -> str:
    [clause] = element.clauses
    column = compiler.process(clause, **options)
    if isinstance(clause.type, LargeBinary):
        casts = {"sqlite": "CAST({} AS TEXT)", "postgresql": "encode({}, 'escape')"}
        column = casts.get(compiler.dialect.name, "CONVERT({} USING latin1)").format(column)
    return f"lower({column})"


class has_bytes(FunctionElement[bool]):
    """Whether a column of text or bytes holds these bytes."""

    type = Boolean()
    inherit_cache = True


@compiles(has_bytes)
def _has_bytes(element: has_bytes, compiler: Any, **options: Any) -> str:
    column, wanted = (compiler.process(clause, **options) for clause in element.clauses)
    if compiler.dialect.name != "postgresql":
        kind = "BLOB" if compiler.dialect.name == "sqlite" else "BINARY"
        return f"instr(CAST({column} AS {kind}), {wanted}) > 0"
    if isinstance(next(iter(element.clauses)).type, String):
        column = f"convert_to({column}, 'UTF8')"
    return f"position({wanted} IN {column}) > 0"


class upsert(ClauseElement):
    """Insert a row or, if its primary key is taken, `replace` and `add` to those columns.

    Columns that `values` lacks are parameters. It compiles as the database's own `insert`.
    """

    def __init__(
        self, table: Table, *, replace: Sequence[str] = (), add: Sequence[str] = (), **values: Any
    ):
        self.table, self.replace, self.add, self.values = table, replace, add, values

    def compile(self, bind: Any = None, dialect: Any = None, **options: Any) -> Any:
        table, mysql = self.table, dialect.name in _MYSQL
        key = table.primary_key.columns.keys()
        module = import_module(f"sqlalchemy.dialects.{'mysql' if mysql else dialect.name}")
        values = values_of(table, *key, *self.replace, *self.add) | self.values
        insert = module.insert(table).values(values).inline()
        new = insert.inserted if mysql else insert.excluded
        changes = {name: new[name] for name in self.replace}
        changes |= {name: table.c[name] + new[name] for name in self.add}
        changes = changes or {key[0]: table.c[key[0]]}  # This changes nothing, but locks the row.
        if mysql:
            return insert.on_duplicate_key_update(changes).compile(dialect=dialect)
        insert = insert.on_conflict_do_update(index_elements=key, set_=changes)
        return insert.compile(dialect=dialect)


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


@cache
def delete_listed(table: Table) -> Delete:
    """Delete the rows with `ids`. If they are most of a table, MariaDB would ignore a hint."""
    statement = delete(table).where(among(table.c.id, "ids"))
    listed = "JSON_TABLE('[<<ids>>]', '$[*]' COLUMNS (n BIGINT PATH '$')) AS listed"
    for dialect in _MYSQL:
        join = f"USING {listed} STRAIGHT_JOIN {table.name} ON {table.name}.id = listed.n"
        statement = statement.with_hint(join, dialect_name=dialect)
    return statement
