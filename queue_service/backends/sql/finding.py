"""Finds items in any state by their key, their group or their text, highest id first.

The databases disagree about letter case, so they only narrow a search down, and Python decides.
"""

import re
from collections.abc import Iterator
from functools import cache
from heapq import merge
from itertools import groupby, islice, product
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, Table, bindparam, func, or_, select, true
from sqlalchemy import literal_column as literal

from queue_service.backends.records import (
    KEPT_STATES,
    QUEUED_STATES,
    RESERVED,
    Filter,
    Found,
    State,
)
from queue_service.backends.searching import TextSearch
from queue_service.backends.sql import groups
from queue_service.backends.sql.expressions import (
    NOW,
    among,
    as_bytes,
    ascii_text,
    has_bytes,
    number,
    using_index,
)
from queue_service.backends.sql.failures import read_errors
from queue_service.backends.sql.listings import IS_IN_STATE, SINCE, STATE_OF
from queue_service.backends.sql.tables import ended, failures, items
from queue_service.backends.sql.transaction import Transaction
from queue_service.storage.columns import Bytes

#: A search reads this many candidates at a time, each with its whole payload.
_PAGE = 100
#: Below so many rows, a queue or a group is read through its index and sorted. Otherwise we go
#: through the table from its end, which is quicker if the rows that we want are common.
_FEW = 10_000
#: A text is usually rare, so its first page of candidates uses the index up to this many rows.
_MANY = 100_000
#: A text that is not ASCII is looked for by a piece of it that has at most so many spellings.
_SPELLINGS = 4
#: Anything but the characters that JSON stores as they are, that LIKE finds, and SQL can lower.
_NOT_PLAIN = re.compile(r'[^ -~]|["\\%]')
_ESCAPED_IN_JSON = re.compile(r'["\\\x00-\x1f]')

_TABLES = {items: QUEUED_STATES, failures: ("failed",), ended: KEPT_STATES}
_QUEUE_INDEXES = {items: "qs_items_claim", failures: "qs_failures_queue", ended: "qs_ended_queue"}
_NEXT_QUEUE = using_index(
    select(items.c.queue)
    .where(items.c.queue > bindparam("after"))
    .order_by(items.c.queue)
    .limit(1),
    items,
    _QUEUE_INDEXES[items],
)


class _Shape(NamedTuple):
    """All that decides the text of a query."""

    table: Table
    states: tuple[State, ...]
    #: The index that finds the rows, or None to go through the table in the order of its ids.
    index_name: str | None
    #: The columns that must equal the parameter of the same name.
    exact: tuple[str, ...]
    #: The columns that are searched, and whether by spellings rather than by a pattern.
    searched: tuple[str, ...]
    by_spellings: bool
    repeating: bool
    all_queues: bool


def find(tx: Transaction, queues: list[str] | None, wanted: Filter, limit: int) -> list[Found]:
    each = (_matches(tx, table, queues, wanted, limit) for table in _TABLES)
    # An item that moves while we read may be seen in two tables.
    by_id = groupby(merge(*each, reverse=True), key=lambda found: found.id)
    return [next(sightings) for _, sightings in islice(by_id, limit)]


def _matches(
    tx: Transaction, table: Table, queues: list[str] | None, wanted: Filter, limit: int
) -> Iterator[Found]:
    if not (states := tuple(state for state in _TABLES[table] if state in wanted.states)):
        return
    given = {"item_key": wanted.key, "item_group": wanted.group}
    exact: dict[str, Any] = {column: value for column, value in given.items() if value is not None}
    index, rows_there = None, 0
    if wanted.key is not None:
        index = f"{table.name}_key"
    elif wanted.group is not None:
        index = f"{table.name}_group"
        if by_hash := table is items and tx.dialect.locks_gaps:
            index, exact["group_hash"] = _QUEUE_INDEXES[items], groups.hash_of(wanted.group)
            if not (queues := queues or _queue_names(tx)):
                return
        count = _count_group(table, by_hash=by_hash)
        [rows_there] = tx.column(count, queues=queues, limit=_FEW, **exact)
        index = index if rows_there < _FEW else None
    elif queues is not None:
        most = _MANY if wanted.search else _FEW
        [rows_there] = tx.column(_count_queues(table, states), queues=queues, limit=most)
        index = _QUEUE_INDEXES[table] if rows_there < most else None
    text = wanted.search or ""
    searched = ("data", "errors", "item_key", *["item_group"] * wanted.search_groups)
    narrowing, search = _narrowing(text), TextSearch(text)
    by_spellings = "pattern" not in narrowing
    shape = _Shape(
        *(table, states, index, tuple(exact), searched if text else (), by_spellings),
        repeating=wanted.repeating,
        all_queues=queues is None,
    )
    size, before = _PAGE if text else limit, wanted.before
    while True:
        rows = tx.rows(
            _query(shape), queues=queues, before=before, limit=size, **exact, **narrowing
        )
        for row in rows:
            if not text or _has_text(search, *row[4:]):
                yield Found._make(row[:4])
        if len(rows) < size:
            return
        before = rows[-1][0]
        if rows_there >= _FEW:  # Through the index, every page would read the whole queue again.
            shape = shape._replace(index_name=None)


def _queue_names(tx: Transaction) -> list[str]:
    """It skips from one to the next. For DISTINCT, MySQL may read the whole index."""
    names = [""]
    while following := tx.column(_NEXT_QUEUE, after=names[-1]):
        names += following
    return [name for name in names[1:] if not name.startswith(RESERVED)]


def _has_text(
    search: TextSearch, payload: bytes, errors: bytes | None, key: str, group: str | None = None
) -> bool:
    return search.excerpt(key, group, bytes(payload), read_errors(errors)) is not None


def _narrowing(text: str) -> dict[str, Any]:
    """The parameters that every row with this text passes: a LIKE pattern, or some spellings."""
    piece = max(_ESCAPED_IN_JSON.split(text), key=len)
    if len(_NOT_PLAIN.sub("", text).replace(" ", "")) >= min(3, len(piece)):
        return {"pattern": f"%{_NOT_PLAIN.sub('%', text).lower()}%"}
    spellings = [""]
    for character in piece:
        longer = list(map("".join, product(spellings, _cases(character))))
        if len(longer) > _SPELLINGS:
            break
        spellings = longer
    return {f"spelling_{n}": spellings[n % len(spellings)].encode() for n in range(_SPELLINGS)}


def _cases(character: str) -> list[str]:
    """Some letters, such as the Greek sigma, have more forms than `upper` and `lower` give."""
    forms = (character, character.lower(), character.upper(), character.title())
    others = re.findall(re.escape(character), _alphabets(), re.IGNORECASE)
    return sorted({form for form in (*forms, *others) if len(form) == 1})


@cache
def _alphabets() -> str:
    """Latin, Greek and Cyrillic."""
    return "".join(map(chr, range(0x530)))


def _in_states(table: Table, states: tuple[State, ...]) -> ColumnElement[bool]:
    if table is ended:
        return or_(*(ended.c.state == literal(str(KEPT_STATES.index(state))) for state in states))
    return true() if states == _TABLES[table] else or_(*map(IS_IN_STATE.__getitem__, states))


@cache
def _count_queues(table: Table, states: tuple[State, ...]) -> Select[Any]:
    rows = select(table.c.queue).where(among(table.c.queue, "queues"), _in_states(table, states))
    return _count(using_index(rows, table, _QUEUE_INDEXES[table]).order_by(table.c.queue))


@cache
def _count_group(table: Table, *, by_hash: bool) -> Select[Any]:
    c = table.c
    if by_hash:
        rows = select(c.queue).where(among(c.queue, "queues"), c.expire == number("group_hash"))
        return _count(using_index(rows, table, _QUEUE_INDEXES[table]))
    rows = select(c.queue).where(c.item_group == bindparam("item_group")).order_by(c.queue)
    return _count(using_index(rows, table, f"{table.name}_group"))


def _count(rows: Select[Any]) -> Select[Any]:
    """It stops counting at the parameter `limit`."""
    return select(func.count()).select_from(rows.limit(number("limit")).subquery())


@cache
def _query(shape: _Shape) -> Select[Any]:
    table, c = shape.table, shape.table.c
    # As expressions, columns cannot draw the planner to an index that we do not want.
    queue = c.queue if shape.index_name == _QUEUE_INDEXES[table] else c.queue.concat("")
    order = c.id + literal("0") if shape.index_name else c.id
    query = select(c.id, c.queue, STATE_OF[table], SINCE[table])
    if not shape.all_queues:  # It comes first, so that the text of other queues is never read.
        query = query.where(among(queue, "queues"))
    query = query.where(order < number("before"), _in_states(table, shape.states))
    for name in shape.exact:
        column = c[name].concat("") if name == "item_group" and not shape.index_name else c[name]
        query = query.where(column == bindparam(name))
    if "group_hash" in shape.exact:  # MySQL has no index by group, but has the group's backlog.
        query = query.where((c.expire == number("group_hash")) | (c.expire > literal("0")))
    if shape.repeating:
        query = query.where(c.series.is_not(None))
    if columns := [c[name] for name in shape.searched]:
        query = query.where(or_(*(_may_match(column, shape.by_spellings) for column in columns)))
        query = query.add_columns(*map(as_bytes, columns[:2]), *columns[2:])
    if table is ended:
        query = query.where(c.kept_until + literal("0") > NOW)
    if shape.all_queues:
        query = query.where(
            func.substr(queue, literal("1"), literal(str(len(RESERVED)))) != RESERVED
        )
    query = using_index(query, table, shape.index_name or "PRIMARY")
    return query.order_by(order.desc()).limit(number("limit"))


def _may_match(column: ColumnElement[Any], by_spellings: bool) -> ColumnElement[bool]:
    if by_spellings:
        spellings = (bindparam(f"spelling_{n}", type_=Bytes) for n in range(_SPELLINGS))
        test = or_(*(has_bytes(column, each).as_comparison(1, 2) for each in spellings))
    else:
        test = ascii_text(column).like(bindparam("pattern"))
    return column.is_not(None) & test
