"""Done, cancelled and expired items, which are kept for a while, and their results.

Counting a million rows takes long, so every change also inserts its amount into a small table of
counts. Those inserts never wait for each other, and `prune` adds them up.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

from sqlalchemy import FromClause, Insert, bindparam, func, insert, select

from queue_service.backends.records import ADD_BYTES, CLAIM_BYTES, KEPT_STATES, State
from queue_service.backends.sql.expressions import NOW, among, number, using_index
from queue_service.backends.sql.tables import ended, ended_counts, items, results
from queue_service.backends.sql.transaction import Row, Transaction

#: One transaction removes at most this many items, so that it holds its locks only briefly.
PRUNE_STEP = 1000

_e, _n = ended.c, ended_counts.c
COPIED = ["id", "queue", "precedence", "created", "due", "item_key", "item_group"]
COPIED += ["progress", "errors", "data"]


def copying_from(source: FromClause) -> Insert:
    """A statement that copies the items with `ids`, or all that another statement returns."""
    c = source.c
    rows = select(
        *(c[name] for name in COPIED),
        *(c.attempts + number("attempt"), number("state"), NOW, NOW + number("keep")),
    )
    if source is items:
        rows = using_index(rows.where(among(c.id, "ids")), items)
    return insert(ended).from_select([*COPIED, "attempts", "state", "ended", "kept_until"], rows)


_KEEP = copying_from(items)
_RESULT_SIZE = select(func.length(results.c.data)).where(results.c.id == _e.id).scalar_subquery()
_REMOVABLE = select(_e.id, _e.queue, _e.state, func.length(_e.data), _RESULT_SIZE)
_BY_ID = using_index(_REMOVABLE.where(among(_e.id, "ids")), ended)
_SOME = _REMOVABLE.limit(number("limit")).with_for_update(skip_locked=True)
_OF_QUEUE = using_index(_SOME.where(_e.queue == bindparam("queue")), ended, "qs_ended_queue")
_TOO_OLD = using_index(
    _SOME.where(_e.kept_until <= NOW).order_by(_e.kept_until), ended, "qs_ended_kept_until"
)
_LOCKED_BY_ID = _BY_ID.with_for_update()

_SUMS = select(_n.queue, _n.state, func.sum(_n.amount)).group_by(_n.queue, _n.state)
_AMOUNTS = select(_n.id, _n.queue, _n.state, _n.amount).order_by(_n.id.desc()).limit(5000)
_AMOUNTS = _AMOUNTS.with_for_update(skip_locked=True)
_NEEDS_PRUNING = select(
    select(_e.id).where(_e.kept_until <= NOW).order_by(_e.kept_until).limit(1).scalar_subquery(),
    select(func.count()).select_from(ended_counts).scalar_subquery(),
)


def keep(
    tx: Transaction, queue: str, ids: list[int], state: State, length: int, *, attempt: bool
) -> None:
    """Copy these locked items, to keep them for `length`. `attempt` counts one more for each."""
    if reused := tx.rows(_BY_ID, ids=ids):  # After a TRUNCATE, ids are used again.
        _remove(tx, reused)
    code = KEPT_STATES.index(state)
    tx.run(_KEEP, ids=ids, state=code, keep=length, attempt=int(attempt))
    _count(tx, {(queue, code): len(ids)})


def move(tx: Transaction, statement: Insert, queue: str, length: int, **values: Any) -> list[int]:
    """Keep as done the items that `statement` deletes and copies, and return their ids."""
    if tx.rows(_BY_ID, ids=values["ids"]):  # Only `keep` can make room for an id that is reused.
        return []
    moved = tx.column(statement, state=0, keep=length, attempt=1, **values)
    _count(tx, {(queue, 0): len(moved)})
    return moved


def store_results(tx: Transaction, ids: list[int], values: Mapping[int, bytes]) -> None:
    ids = [item_id for item_id in ids if item_id in values]
    payloads = [values[item_id] for item_id in ids]
    step = max(1, ADD_BYTES // max(map(len, payloads), default=1))
    for start in range(0, len(ids), step):
        piece = slice(start, start + step)
        tx.load(results, {}, {"id": ids[piece], "data": payloads[piece]})


def counts(tx: Transaction) -> Iterable[tuple[str, State, int]]:
    return ((queue, KEPT_STATES[code], int(sum_)) for queue, code, sum_ in tx.rows(_SUMS) if sum_)


def discard(tx: Transaction, ids: list[int]) -> int:
    return _remove(tx, tx.rows(_LOCKED_BY_ID, ids=ids))


def discard_some(tx: Transaction, queue: str) -> int:
    return _remove(tx, _within_limit(tx.rows(_OF_QUEUE, queue=queue, limit=PRUNE_STEP)))


def prune(tx: Transaction, limit: int = PRUNE_STEP) -> int:
    """Remove some of the items whose time is over, and return how many."""
    return _remove(tx, _within_limit(tx.rows(_TOO_OLD, limit=min(limit, PRUNE_STEP))))


def needs_pruning(tx: Transaction) -> bool:
    """A run with nothing to prune should not have to write."""
    too_old, spare_counts = tx.rows(_NEEDS_PRUNING)[0]
    return too_old is not None or spare_counts > 100


def add_up_counts(tx: Transaction) -> None:
    rows, sums = tx.rows(_AMOUNTS), Counter[tuple[str, int]]()
    for _, queue, code, amount in rows:
        sums[queue, code] += amount
    if len(sums) < len(rows):
        tx.delete_ids(ended_counts, [row[0] for row in rows])
        _count(tx, sums)


def _within_limit(rows: list[Row]) -> list[Row]:
    sizes = accumulate(size + (result_size or 0) for *_, size, result_size in rows)
    return rows[: max(1, sum(total <= CLAIM_BYTES for total in sizes))]


def _remove(tx: Transaction, rows: list[Row]) -> int:
    if rows:
        tx.delete_ids(ended, [row[0] for row in rows])
        tx.delete_ids(results, [row[0] for row in rows if row[-1] is not None])
        removed = Counter((queue, code) for _, queue, code, *_ in rows)
        _count(tx, {kind: -amount for kind, amount in removed.items()})
    return len(rows)


def _count(tx: Transaction, amounts: Mapping[tuple[str, int], int]) -> None:
    if rows := [(*kind, amount) for kind, amount in amounts.items() if amount]:
        columns = zip(("queue", "state", "amount"), zip(*rows, strict=True), strict=True)
        tx.load(ended_counts, {}, dict(columns))
