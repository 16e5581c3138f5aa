"""Read-only views of items: counts by state, and pages of rows."""

from collections import defaultdict
from typing import Any

from sqlalchemy import Integer, Select, Table, bindparam, case, func, literal_column, select

from queue_service.backends.records import QueueCounts, State, StoredItem
from queue_service.backends.sql import history
from queue_service.backends.sql.expressions import among, as_bytes, number, tiebreak, using_index
from queue_service.backends.sql.failures import read_errors
from queue_service.backends.sql.tables import failures, items, queues
from queue_service.backends.sql.transaction import Transaction

_i, _f = items.c, failures.c
_NAME = bindparam("name", type_=_i.queue.type)
_IS = {
    "waiting": _i.expire <= number("now"),
    "delayed": (_i.expire > number("now")) & _i.token.is_(None),
    "leased": (_i.expire > number("now")) & _i.token.is_not(None),
}

_COUNT = select(func.count()).where(_i.queue == _NAME)
_SUMS = (
    func.count(),
    func.count(case((_IS["waiting"], _i.due))),
    func.count(case((_i.expire > number("now"), _i.token))),
    func.min(case((_IS["waiting"], _i.due))),
)
_FAILED = select(_f.queue, func.count()).group_by(_f.queue)
_PAUSES = select(queues.c.name, queues.c.paused_until)
_COUNTS = (select(_i.queue, *_SUMS).group_by(_i.queue), _FAILED, _PAUSES)
_COUNTS_OF_ONE = (
    select(_NAME, *_SUMS).where(_i.queue == _NAME),  # grouped, MariaDB takes twice as long
    _FAILED.where(_f.queue == _NAME),
    _PAUSES.where(queues.c.name == _NAME),
)


def _stored(table: Table, state: Any, moment: Any) -> Select[Any]:
    c = table.c
    return select(
        *(c.id, c.queue, state, -c.precedence, c.attempts, c.item_key, c.created, moment),
        func.length(c.data),
        func.substr(as_bytes(c.data), literal_column("1"), bindparam("cut", type_=Integer)),
        as_bytes(c.errors),
    ).where(among(c.id, "ids"))


_QUEUED = _stored(
    items,
    case(*((condition, literal_column(f"'{state}'")) for state, condition in _IS.items())),
    case((_IS["waiting"], _i.due), else_=_i.expire),
)
_KEPT = _stored(failures, literal_column("'failed'"), _f.failed)


def _page(ids: Select[Any]) -> Select[Any]:
    return ids.limit(number("limit")).offset(number("offset"))


_PAGES = {
    state: _page(
        using_index(select(_i.id), items, "qs_items_claim")
        .where(_i.queue == _NAME, condition)
        .order_by(_i.expire, _i.precedence, _i.position, tiebreak(_i.id))
    )
    for state, condition in _IS.items()
}
_PAGES["failed"] = _page(select(_f.id).where(_f.queue == _NAME).order_by(_f.id.desc()))


def count(tx: Transaction, queue: str) -> int:
    total: int = tx.column(_COUNT, name=queue)[0]
    return total


def counts(tx: Transaction, queue: str | None, since: int | None) -> dict[str, QueueCounts]:
    """Exact counts for one queue, or for every queue that has a trace in this database."""
    of_items, of_failures, of_pauses = _COUNTS if queue is None else _COUNTS_OF_ONE
    found: dict[str, QueueCounts] = defaultdict(QueueCounts)
    for name, total, waiting, leased, oldest in tx.rows(of_items, name=queue, now=tx.now()):
        found[name] = QueueCounts(waiting, total - waiting - leased, leased, oldest_due=oldest)
    for name, failed in tx.rows(of_failures, name=queue):
        found[name].failed = failed
    for name, paused_until in tx.rows(of_pauses, name=queue):
        found[name].paused_until = paused_until
    for name, totals in history.by_queue(tx, since).items() if since else ():
        found[name].recent = totals
    return found


def page(tx: Transaction, queue: str, state: State, limit: int, offset: int) -> list[int]:
    """Queued items in about the order in which they will run; failed ones, newest first."""
    return tx.column(_PAGES[state], name=queue, now=tx.now(), limit=limit, offset=offset)


def fetch(tx: Transaction, ids: list[int], cut: int | None) -> list[StoredItem]:
    values = {"ids": ids, "now": tx.now(), "cut": 2**30 if cut is None else cut}
    found = {
        row[0]: StoredItem._make([*row, bytes(payload or b""), read_errors(errors)])
        for query in (_QUEUED, _KEPT)
        for *row, payload, errors in tx.rows(query, **values)
    }
    return [found[item_id] for item_id in ids if item_id in found]
