"""Pages through the user's own query by key, so that each page costs the same.

Keys go to and from the driver untouched. Through its Python type, a value may not compare equal to
the stored one: SQLite, for one, holds a datetime as text in whatever form it was written.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from sqlalchemy import ColumnElement, Select, type_coerce
from sqlalchemy.sql import visitors
from sqlalchemy.types import UserDefinedType

from queue_service.errors import UsageError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

Key = tuple[Any, ...]
_Page = tuple[list[Any], list[Key]]


class _Untouched(UserDefinedType[Any]):
    cache_ok = True


class Keyset:
    def __init__(self, query: Select[Any], key: Sequence[Any]) -> None:
        if not isinstance(query, Select):
            raise UsageError(f"QueryRows needs a select(), not a {type(query).__name__}.")
        if not query.compare(query.limit(None).offset(None)):
            raise UsageError("QueryRows sets its own LIMIT. Narrow the query with where().")
        if any(isinstance(e, sa.Over) for c in query.selected_columns for e in visitors.iterate(c)):
            raise UsageError(
                "A window function would see only one page of rows. Select from the query's"
                " subquery() instead."
            )
        self._ordered = query
        self._query = query = query.order_by(None)
        one: ColumnElement[int] = sa.literal_column("1")
        self._bare = query.with_only_columns(one, maintain_column_froms=True)
        tables = self._bare.get_final_froms()
        merges_rows = query.compare(query.distinct()) or not query.compare(query.group_by(None))
        self._is_unique = not merges_rows and bool(tables) and all(map(_has_keys, tables))
        self._is_join = len(tables) > 1 or any(hasattr(table, "left") for table in tables)
        self._is_eager = False
        self._key = [self._column(part, tables) for part in key]
        self._complete_key(tables if self._is_unique else [])

    def _complete_key(self, tables: Sequence[Any]) -> None:
        """Add the primary keys of these tables to the user's key."""
        columns = self._key.copy()
        self._primary: list[int] = []
        for column in (c for table in tables for c in table.primary_key):
            if not any(column.compare(other) for other in columns):
                columns.append(column)
            self._primary.append([column.compare(other) for other in columns].index(True))
        if not columns:
            raise UsageError("This query's rows have no primary key. Give QueryRows a unique key=.")
        # MySQL sorts an enum by its number, but compares it as text.
        self._columns = [
            sa.cast(c, sa.String) if isinstance(c.type, sa.Enum) else c for c in columns
        ]
        # A single-precision float is rounded on its way to us.
        wide = [sa.cast(c, sa.Double) if isinstance(c.type, sa.Float) else c for c in self._columns]
        self._values = [type_coerce(column, _Untouched).label(None) for column in wide]

    def identity(self, key: Key) -> Key | None:
        """The primary key within a key. None if it has none, or nothing else."""
        return tuple(key[n] for n in self._primary) if 0 < len(self._primary) < len(key) else None

    def loads_collections(self, session: Session) -> bool:
        """Whether the ORM makes one entity of several joined rows, which no page may split."""
        if self._is_join and not self._is_eager:
            # SQLAlchemy's only public sign is an error at the first row, and there may be none.
            with session.execute(self._query.limit(0)) as result:
                self._is_eager = result._unique_filter_state is not None
            if self._is_eager:
                self._complete_key(self._query.columns_clause_froms)
        return self._is_eager

    def count(self, session: Session) -> int:
        if self.loads_collections(session):
            total = _count(session, self._only(self._values).distinct())
            primary = [self._values[n] for n in self._primary]
            if _count(session, self._only(primary).distinct()) != total:
                raise UsageError("The key differs within one entity. Use its own columns as key=.")
            return total
        keys = self._only(self._values)
        if self._is_unique:
            return _count(session, keys)
        total = _count(session, self._query)
        if _count(session, keys.distinct()) != total:
            raise UsageError(
                "The key repeats, and no primary key tells those rows apart. Give QueryRows more"
                " columns as key=[...]."
            )
        return total

    def page(self, session: Session, after: Key | None, limit: int) -> _Page:
        """The rows that follow a key, and their keys. A row of one ORM entity is that entity."""
        is_eager = self.loads_collections(session)
        if is_eager:
            query = self._only(self._values).distinct().order_by(*self._values)
        else:
            query = self._query.add_columns(*self._values).order_by(*self._columns)
        nulls_last = session.get_bind().dialect.name == "postgresql"
        rows: list[Any] = []
        keys: list[Key] = []
        for conditions in [[]] if after is None else self._ranges(after, nulls_last):
            part = query.where(*conditions).limit(limit - len(keys))
            if is_eager:
                keys += map(tuple, session.execute(part))
            else:
                for key, row in self._keyed_rows(session, part):
                    keys.append(key)
                    rows.append(row)
            if len(keys) == limit:
                break
        return self._entities(session, keys, limit) if is_eager and keys else (rows, keys)

    def _entities(self, session: Session, keys: list[Key], limit: int) -> _Page:
        """Load them with all of their joined rows, which keep the query's own order."""
        primary = sa.tuple_(*(type_coerce(self._columns[n], _Untouched) for n in self._primary))
        wanted = primary.in_([[key[n] for n in self._primary] for key in keys])
        query = self._ordered.add_columns(*self._values).where(wanted)
        found = {repr(key): row for key, row in self._keyed_rows(session, query)}
        kept = [key for key in keys if repr(key) in found]
        rows = [found[repr(key)] for key in kept]
        # Some rows were deleted just now. Fill the page, because a short one would mean the end.
        if len(kept) < len(keys) == limit:
            more_rows, more_keys = self.page(session, keys[-1], limit - len(kept))
            return rows + more_rows, kept + more_keys
        return rows, kept

    def _keyed_rows(self, session: Session, query: Select[Any]) -> Iterator[tuple[Key, Any]]:
        first, *others = self._query.column_descriptions
        is_entity = not others and first["expr"] is first.get("entity")
        own = -len(self._values)
        result = session.execute(query)
        places = range(len(result.keys()) + own)
        found = result.unique(lambda row: repr(row[own:])).freeze()  # as eager joins need
        rows = found().scalars() if is_entity else found().columns(*places)
        return zip((row[own:] for row in found()), rows, strict=True)

    def _only(self, columns: Sequence[Any]) -> Select[Any]:
        return self._bare.with_only_columns(*columns, maintain_column_froms=True)

    def _ranges(self, after: Key, nulls_last: bool) -> Iterator[list[ColumnElement[bool]]]:
        """What follows a key, in order. Each is one range of an index, which an OR would not be."""
        columns = [type_coerce(column, _Untouched) for column in self._columns]
        values = [None if value is None else sa.literal(value, _Untouched) for value in after]
        pairs = list(zip(columns, values, strict=True))
        while pairs:
            column, value = pairs.pop()
            same = [earlier == its_value for earlier, its_value in pairs]
            if value is not None:
                yield [*same, column > value]
                if nulls_last:
                    yield [*same, column.is_(None)]
            elif not nulls_last:
                yield [*same, column.is_not(None)]

    def _column(self, key: Any, tables: Sequence[Any]) -> ColumnElement[Any]:
        column = key
        if isinstance(key, str):
            named = [c for table in tables for c in table.c if c.key == key]
            column = self._query.selected_columns.get(key, named[0] if len(named) == 1 else None)
        column = getattr(column, "expression", None)
        if not isinstance(column, ColumnElement) or getattr(column, "modifier", None):
            raise UsageError(f"key is {str(key)!r}: give a column of the query, without desc().")
        return column


def _has_keys(table: Any) -> bool:
    if hasattr(table, "left"):
        return _has_keys(table.left) and _has_keys(table.right)
    # A subquery passes on its tables' primary keys, though it may repeat their rows.
    return hasattr(getattr(table, "element", table), "metadata") and bool(table.primary_key)


def _count(session: Session, query: Select[Any]) -> int:
    return session.execute(sa.select(sa.func.count()).select_from(query.subquery())).scalar_one()
