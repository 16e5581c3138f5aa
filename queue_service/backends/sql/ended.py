"""Done, cancelled and expired items, which are kept for a while, and their results.

Counting a million rows takes long, so every change also inserts its amount into a small table of
counts. Those inserts never wait for each other, and `prune` adds them up.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate

from sqlalchemy import bindparam, func, insert, select

from queue_service.backends.records import ADD_BYTES, CLAIM_BYTES, KEPT_STATES, State
from queue_service.backends.sql.expressions import NOW, among, delete_by_id, number, using_index
from queue_service.backends.sql.tables import ended, ended_counts, items, results
from queue_service.backends.sql.transaction import Row, Transaction

#: One transaction removes at most this many items, so that it holds its locks only briefly.
PRUNE_STEP = 1000

_e, _i, _n = ended.c, items.c, ended_counts.c
_COPIED = ["id", "queue", "precedence", "created", "due", "item_key", "item_group"]
_COPIED += ["progress", "errors", "data"]
_KEEP = insert(ended).from_select(
    [*_COPIED, "attempts", "state", "ended", "kept_until"],
    using_index(
        select(
            *(_i[name] for name in _COPIED),
            *(_i.attempts + number("attempt"), number("state"), NOW, NOW + number("keep")),
        ).where(among(_i.id, "ids")),
        items,
    ),
)
_RESULT_SIZE = select(func.length(results.c.data)).where(results.c.id == _e.id).scalar_subquery()
_REMOVABLE = select(_e.id, _e.queue, _e.state, func.length(_e.data), _RESULT_SIZE)
_BY_ID = using_index(_REMOVABLE.where(among(_e.id, "ids")), ended)
_SOME = _REMOVABLE.limit(number("limit")).with_for_update(skip_locked=True)
_OF_QUEUE = using_index(_SOME.where(_e.queue == bindparam("queue")), ended, "qs_ended_queue")
_TOO_OLD = using_index(
    _SOME.where(_e.kept_until <= NOW).order_by(_e.kept_until), ended, "qs_ended_kept_until"
)
_LOCKED_BY_ID = _BY_ID.with_for_update()
_DELETE = delete_by_id(ended).where(among(_e.id, "ids"))
_DELETE_RESULTS = delete_by_id(results).where(among(results.c.id, "ids"))

_SUMS = select(_n.queue, _n.state, func.sum(_n.amount)).group_by(_n.queue, _n.state)
_AMOUNTS = select(_n.id, _n.queue, _n.state, _n.amount).order_by(_n.id.desc()).limit(5000)
_AMOUNTS = _AMOUNTS.with_for_update(skip_locked=True)
_DELETE_AMOUNTS = delete_by_id(ended_counts).where(among(_n.id, "ids"))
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


def store_results(tx: Transaction, values: Mapping[int, bytes]) -> None:
    piece: dict[int, bytes] = {}
    size = 0
    for place, (item_id, value) in enumerate(values.items(), 1):
        piece[item_id], size = value, size + len(value)
        if size >= ADD_BYTES or place == len(values):
            tx.load(results, {}, {"id": list(piece), "data": list(piece.values())})
            piece, size = {}, 0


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
        tx.run(_DELETE_AMOUNTS, ids=[row[0] for row in rows])
        _count(tx, sums)


def _within_limit(rows: list[Row]) -> list[Row]:
    sizes = accumulate(size + (result_size or 0) for *_, size, result_size in rows)
    return rows[: max(1, sum(total <= CLAIM_BYTES for total in sizes))]


def _remove(tx: Transaction, rows: list[Row]) -> int:
    if rows:
        tx.run(_DELETE, ids=[row[0] for row in rows])
        if with_results := [row[0] for row in rows if row[-1] is not None]:
            tx.run(_DELETE_RESULTS, ids=with_results)
        removed = Counter((queue, code) for _, queue, code, *_ in rows)
        _count(tx, {kind: -amount for kind, amount in removed.items()})
    return len(rows)


def _count(tx: Transaction, amounts: Mapping[tuple[str, int], int]) -> None:
    if rows := [(*kind, amount) for kind, amount in amounts.items() if amount]:
        columns = zip(("queue", "state", "amount"), zip(*rows, strict=True), strict=True)
        tx.load(ended_counts, {}, dict(columns))
