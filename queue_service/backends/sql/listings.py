"""Read-only views of items: counts by state, and pages of rows."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import msgspec
from sqlalchemy import Integer, Select, Table, bindparam, case, func, literal_column, null, select

from queue_service.backends.records import KEPT_STATES, QueueCounts, State, StoredItem
from queue_service.backends.sql import ended as ended_items
from queue_service.backends.sql import groups, history, series
from queue_service.backends.sql.expressions import (
    NOW,
    among,
    as_bytes,
    number,
    tiebreak,
    using_index,
)
from queue_service.backends.sql.failures import read_errors
from queue_service.backends.sql.finish import Mark
from queue_service.backends.sql.tables import ended, failures, items, queues, results
from queue_service.backends.sql.transaction import Transaction

_i, _f, _e = items.c, failures.c, ended.c
_NAME = bindparam("name", type_=_i.queue.type)
IS_IN_STATE = {
    "waiting": _i.expire <= NOW,
    "delayed": (_i.expire > NOW) & _i.token.is_(None),
    "leased": (_i.expire > NOW) & _i.token.is_not(None),
}

_COUNT = select(func.count()).where(_i.queue == _NAME)
_SUMS = (
    func.count(),
    func.count(case((IS_IN_STATE["waiting"], _i.due))),
    func.count(case((_i.expire > NOW, _i.token))),
    func.min(case((IS_IN_STATE["waiting"], _i.due))),
)
_FAILED = select(_f.queue, func.count()).group_by(_f.queue)
_PAUSES = select(queues.c.name, queues.c.paused_until)
_COUNTS = (select(_i.queue, *_SUMS).group_by(_i.queue), _FAILED, _PAUSES)
_COUNTS_OF_ONE = (
    select(_NAME, *_SUMS).where(_i.queue == _NAME),  # grouped, MariaDB takes twice as long
    _FAILED.where(_f.queue == _NAME),
    _PAUSES.where(queues.c.name == _NAME),
)


def _names(conditions: Mapping[Any, Any]) -> Any:
    return case(*((test, literal_column(f"'{state}'")) for state, test in conditions.items()))


STATE_OF = {
    items: _names(IS_IN_STATE),
    failures: literal_column("'failed'"),
    ended: _names({name: _e.state == literal_column(str(n)) for n, name in enumerate(KEPT_STATES)}),
}
#: See `StoredItem.since`. A failed item that is retried keeps its errors, and gets a new position.
SINCE = {
    items: case((_i.errors.is_(None), _i.created), else_=_i.position),
    failures: _f.failed,
    ended: _e.ended,
}


def _cut(column: Any) -> Any:
    return func.substr(as_bytes(column), literal_column("1"), bindparam("cut", type_=Integer))


def _stored(table: Table, moment: Any, **others: Any) -> Select[Any]:
    """The arguments of `_stored_item`. `others` are those that only some tables have."""
    c = table.c
    optional = ("deadline", "series", "result", "result_size", "runner", "mark")
    return select(
        *(c.id, c.queue, STATE_OF[table], -c.precedence, c.attempts, c.item_key, c.created, moment),
        *(func.length(c.data), _cut(c.data), as_bytes(c.errors), c.due, c.item_group),
        *(as_bytes(c.progress), *(others.get(name, null()) for name in optional), SINCE[table]),
    ).where(among(c.id, "ids"))


def _of_result(value: Any) -> Any:
    return select(value).where(results.c.id == _e.id).scalar_subquery()


_QUEUED = _stored(
    items,
    case((IS_IN_STATE["waiting"], _i.due), else_=_i.expire),
    deadline=_i.deadline,
    series=as_bytes(_i.series),
    runner=case((IS_IN_STATE["leased"], as_bytes(_i.slack))),
    mark=_i.mark,
)
_FAILED_ITEMS = _stored(failures, _f.failed)
_KEPT = _stored(
    ended,
    _e.ended,
    result=_of_result(_cut(results.c.data)),
    result_size=_of_result(func.length(results.c.data)),
).where(_e.kept_until + literal_column("0") > NOW)


def _page(ids: Select[Any]) -> Select[Any]:
    return ids.limit(number("limit")).offset(number("offset"))


_PAGES = {
    state: _page(
        using_index(select(_i.id), items, "qs_items_claim")
        .where(_i.queue == _NAME, condition)
        .order_by(_i.expire, _i.precedence, _i.position, tiebreak(_i.id))
    )
    for state, condition in IS_IN_STATE.items()
}
_PAGES["failed"] = _page(
    select(_f.id).where(_f.queue == _NAME).order_by(_f.failed.desc(), _f.id.desc())
)
for _code, _state in enumerate(KEPT_STATES):
    _PAGES[_state] = _page(
        using_index(select(_e.id), ended, "qs_ended_queue")
        .where(_e.queue == _NAME, _e.state == literal_column(str(_code)))
        .order_by(_e.id.desc())
    )


def count(tx: Transaction, queue: str) -> int:
    total: int = tx.column(_COUNT, name=queue)[0]
    return total


def counts(tx: Transaction, queue: str | None, since: int | None) -> dict[str, QueueCounts]:
    """Exact counts for one queue, or for every queue that has a trace in this database."""
    of_items, of_failures, of_pauses = _COUNTS if queue is None else _COUNTS_OF_ONE
    found: dict[str, QueueCounts] = defaultdict(QueueCounts)
    for name, total, waiting, leased, oldest in tx.rows(of_items, name=queue):
        found[name] = QueueCounts(waiting, total - waiting - leased, leased, oldest_due=oldest)
    for name, failed in tx.rows(of_failures, name=queue):
        found[name].failed = failed
    for name, paused_until in tx.rows(of_pauses, name=queue):
        found[name].paused_until = paused_until
    for name, held in groups.count_held(tx).items():
        found[name].held_groups = held
    for name, state, amount in ended_items.counts(tx):
        setattr(found[name], state, amount)
    for name, totals in history.by_queue(tx, since).items() if since else ():
        found[name].recent = totals
    return found


def page(tx: Transaction, queue: str, state: State, limit: int, offset: int) -> list[int]:
    """Queued items in about the order in which they will run, the latest failures first, and kept
    items by descending id."""
    return tx.column(_PAGES[state], name=queue, limit=limit, offset=offset)


def fetch(tx: Transaction, ids: list[int], cut: int | None) -> list[StoredItem]:
    """An item may move between the tables while we read, so a missing one is looked for again."""
    found: dict[int, StoredItem] = {}
    for query in (_FAILED_ITEMS, _QUEUED, _KEPT, _FAILED_ITEMS, _QUEUED):
        if missing := [item_id for item_id in ids if item_id not in found]:
            rows = tx.rows(query, ids=missing, cut=2**30 if cut is None else cut)
            found |= {row[0]: _stored_item(*row) for row in rows}
    return [found[item_id] for item_id in ids if item_id in found]


def _stored_item(*row: Any) -> StoredItem:
    *start, payload, errors, due, group, progress, deadline, stored_series = row[:-5]
    result, result_size, runner, mark, since = row[-5:]
    each = series.read(stored_series)
    return StoredItem._make(
        [
            *(*start, bytes(payload or b""), read_errors(errors), due, group, deadline),
            each and each.repeat,
            progress and tuple(msgspec.json.decode(progress)),
            *(result and bytes(result), result_size or 0),
            runner and bytes(runner).decode(errors="replace"),
            *(mark == Mark.CANCELLED, since),
        ]
    )
