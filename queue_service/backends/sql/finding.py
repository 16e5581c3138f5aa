"""Finds items in any state by their key, their group or their text, newest first."""

import re
from collections.abc import Iterator
from functools import cache
from heapq import merge
from itertools import islice
from typing import Any

import msgspec
from sqlalchemy import Integer, Select, Table, bindparam, literal_column, or_, select

from queue_service.backends.records import KEPT_STATES, QUEUED_STATES, Filter, State
from queue_service.backends.sql.expressions import NOW, as_bytes, ascii_text, number, using_index
from queue_service.backends.sql.failures import read_errors
from queue_service.backends.sql.listings import IS_IN_STATE
from queue_service.backends.sql.tables import ended, failures, items
from queue_service.backends.sql.transaction import Row, Transaction

#: A search reads this many candidates at a time, each with its whole payload.
_PAGE = 100
#: Characters that JSON stores as they are, that LIKE takes literally, and that SQL can lower.
_PLAIN_RUN = re.compile(r"[a-z0-9 @.:/+-]*")


def find(tx: Transaction, queue: str, wanted: Filter, limit: int) -> list[int]:
    tables: list[tuple[Table, State | None]] = [(items, None), (failures, None)]
    tables += [(ended, state) for state in KEPT_STATES]
    if state := wanted.state:
        tables = [
            (items if state in QUEUED_STATES else failures if state == "failed" else ended, state)
        ]
    found = (_matches(tx, table, state, queue, wanted, limit) for table, state in tables)
    return list(islice(dict.fromkeys(islice(merge(*found, reverse=True), limit)), limit))


def _matches(
    tx: Transaction, table: Table, state: State | None, queue: str, wanted: Filter, limit: int
) -> Iterator[int]:
    """The databases disagree about letter case, so they only narrow a search down for Python."""
    search = (wanted.search or "").lower()
    query = _query(
        table,
        state,
        wanted.key is not None,
        wanted.group is not None,
        bool(search),
        not (table is items and tx.dialect.locks_gaps),
    )
    values: dict[str, Any] = {"queue": queue, "key": wanted.key, "group": wanted.group}
    values |= {"pattern": f"%{max(_PLAIN_RUN.findall(search), key=len)}%", "before": 2**63 - 1}
    size = _PAGE if search else limit
    while True:
        rows = tx.rows(query, limit=size, **values)
        yield from (row[0] for row in rows if not search or _has_text(row, search))
        if len(rows) < size or not rows:
            return
        values["before"] = rows[-1][0]


def _has_text(row: Row, search: str) -> bool:
    _, key, payload, errors = row
    texts = [key or "", *(error.text for error in read_errors(errors))]
    json = bytes(payload).decode(errors="replace").lower()
    in_a_string = msgspec.json.encode(search).decode()[1:-1]
    return search in json or in_a_string in json or any(search in text.lower() for text in texts)


@cache
def _query(
    table: Table,
    state: State | None,
    by_key: bool,
    by_group: bool,
    by_text: bool,
    has_group_index: bool,
) -> Select[Any]:
    c = table.c
    is_indexed = by_key or (by_group and has_group_index)
    query, order = select(c.id), c.id + literal_column("0") if is_indexed else c.id
    if is_indexed:
        # Written like this, the queue and the order cannot draw the planner to another index.
        query = query.where(c.queue.concat("") == bindparam("queue"), order < number("before"))
        query = using_index(query, table, f"{table.name}_{'key' if by_key else 'group'}")
    else:
        query = query.where(c.queue == bindparam("queue"), c.id < number("before"))
    if by_key:
        query = query.where(c.item_key == bindparam("key"))
    if by_group:
        query = query.where(c.item_group == bindparam("group"))
    if table is ended and state:
        code = literal_column(str(KEPT_STATES.index(state)), Integer)
        query = query.where(c.state == code, c.kept_until + literal_column("0") > NOW)
    elif table is items and state:
        query = query.where(IS_IN_STATE[state])
    if by_text:
        texts = map(ascii_text, (c.item_key, c.data, c.errors))
        query = query.where(or_(*(text.like(bindparam("pattern")) for text in texts)))
        query = query.add_columns(c.item_key, as_bytes(c.data), as_bytes(c.errors))
    return query.order_by(order.desc()).limit(number("limit"))
