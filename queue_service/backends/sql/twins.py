"""Replacing and cancelling items. A twin is an item of the same queue with the same key.

A leased item cannot be taken from its holder, so it only gets a `Mark`, which decides its end.
"""

from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Select, bindparam, null, select

from queue_service.backends.records import Added, Placement, attempt_label
from queue_service.backends.sql import finish, groups, keys, series
from queue_service.backends.sql.expressions import (
    NOW,
    among,
    as_bytes,
    number,
    update_by_id,
    using_index,
    values_of,
)
from queue_service.backends.sql.finish import Mark
from queue_service.backends.sql.tables import items
from queue_service.backends.sql.transaction import Transaction
from queue_service.errors import UsageError


class _Twin(NamedTuple):
    id: int
    key: str
    token: int | None
    has_lapsed: bool
    mark: int | None
    due: int
    series: bytes | None


_c = items.c
_BY_ID = using_index(
    select(_c.id).where(_c.id == number("item_id"), _c.queue.concat("") == bindparam("queue")),
    items,
)
_LOCK = using_index(
    select(_c.id, _c.item_key, _c.token, _c.expire <= NOW, _c.mark, _c.due, as_bytes(_c.series))
    .where(among(_c.id, "ids"))
    .order_by(_c.id)
    .with_for_update(),
    items,
)
_LEASED = using_index(
    select(_c.id, _c.token).where(among(_c.id, "ids"), _c.token.is_not(None), _c.series.is_(None)),
    items,
)
_CONTENT = select(as_bytes(_c.data), _c.item_group).where(_c.id == number("item_id"))
_UPDATE = update_by_id(items).where(among(_c.id, "ids"))
_MARK = _UPDATE.values(values_of(items, "mark", "series"))
_STOP = _UPDATE.values(mark=number("mark"), series=null(), fresh=null())
_REPLACED = ("expire", "precedence", "position", "created", "due", "deadline", "series")
_REPLACE = _UPDATE.values(
    **values_of(items, *_REPLACED, "item_group", "group_hash", "data"),
    attempts=0,
    suspect=0,
    chunk_limit=null(),
    mark=null(),
    errors=null(),
    progress=null(),
)


def cancel(tx: Transaction, queue: str, target: int | str, keep: float, caller: int | None) -> int:
    """Cancel the item with this id, or those with this key.

    If `tx` is a worker's, `caller` is its label. That worker's item ends its series but still
    finishes, because rolling it back would undo the cancel too.
    """
    if isinstance(target, str):
        keys.lock(tx, queue, [target])
        twins = _lock(tx, caller, keys.TWINS, queue=queue, keys=[target])
    else:
        twins = _lock(tx, caller, _BY_ID, queue=queue, item_id=target)
    twins = [twin for twin in twins if twin.mark != Mark.CANCELLED]
    unleased = []
    for twin in twins:
        is_own = twin.token is not None and attempt_label(twin.token, twin.id) == caller
        tx.run(_STOP, ids=[twin.id], mark=int(Mark.REPLACED if is_own else Mark.CANCELLED))
        if twin.token is None or (twin.has_lapsed and not is_own):
            unleased.append(twin.id)
    finish.end_items(tx, unleased, finish.Ending(queue, "cancelled", keep))
    return len(twins)


def add(
    tx: Transaction,
    shared: dict[str, Any],
    columns: dict[str, list[Any]],
    placement: Placement,
    caller: int | None,
) -> Added:
    """Add items that repeat, or that replace their twins. Their keys must be distinct."""
    queue, all_keys = shared["queue"], columns["item_key"]
    places, item_id = dict(zip(all_keys, range(len(all_keys)), strict=True)), None
    fresh = series.unique_value(tx) if placement.repeat else None if tx.dialect.locks_gaps else 1
    keys.lock(tx, queue, all_keys)
    added = 0
    while places:
        by_key: dict[str, list[_Twin]] = {}
        for twin in _lock(tx, caller, keys.TWINS, queue=queue, keys=list(places)):
            if twin.series and not placement.repeat:
                raise UsageError(
                    f"The item with the key {twin.key!r} repeats. Give repeat= to edit it, or end"
                    " it with cancel_item first."
                )
            if bool(twin.series) == bool(placement.repeat):
                by_key.setdefault(twin.key, []).append(twin)
        for key, twins in by_key.items():
            if not placement.replace:
                del places[key]
                continue
            own = {"item_group": None, "group_hash": None}
            own |= {name: values[places[key]] for name, values in columns.items()}
            if item_id := _replace(tx, twins, shared | own, placement):
                del places[key]
        if not places:
            break
        new = {name: [values[n] for n in places.values()] for name, values in columns.items()}
        result = tx.load(items, shared | {"fresh": fresh}, new, merge=fresh is not None)
        added, item_id = added + result.changed, result.last_id
        # If another producer has just added one of the keys, that item must be replaced too.
        if result.changed == len(places) or not placement.replace:
            break
    total = len(all_keys) if placement.replace else added
    return Added(total, item_id if total == 1 else None)


def _replace(
    tx: Transaction, twins: list[_Twin], new: dict[str, Any], placement: Placement
) -> int | None:
    """Return the id of the twin that has become the new item, if there is one."""
    is_now = not (placement.delay or placement.at)
    for twin in twins:
        # An app may declare its series at each start. That must not touch a run or its attempts.
        if twin.series and twin.series == new["series"] and is_now:
            [(data, group)] = tx.rows(_CONTENT, item_id=twin.id)
            if (bytes(data), group) == (new["data"], new["item_group"]):
                return twin.id
    unleased = [twin for twin in twins if twin.token is None]
    for twin in twins:
        if twin.token is None or twin.mark == Mark.CANCELLED:
            continue
        if following := series.read(new["series"]):
            # A series never overlaps itself, so the edit waits on the running item for its end.
            following.edit = series.Edit(msgspec.Raw(new["data"]), new["item_group"], new["due"])
            tx.run(
                _MARK, ids=[twin.id], mark=int(Mark.REPLACED), series=msgspec.json.encode(following)
            )
            return twin.id
        tx.run(_MARK, ids=[twin.id], mark=int(Mark.REPLACED), series=None)
    if not unleased:
        return None
    *older, newest = unleased
    earlier = series.read(newest.series)
    if earlier and earlier.repeat == placement.repeat and is_now:  # A tick that is due still runs.
        due = min(newest.due, new["due"])
        new |= {"due": due, "expire": due, "deadline": placement.deadline_for(due)}
    tx.run(_REPLACE, ids=[newest.id], **new)
    groups.free(tx, [newest.id])
    ending = finish.Ending(new["queue"], "cancelled", placement.keep)
    finish.end_items(tx, [twin.id for twin in older], ending)
    return newest.id


def _lock(tx: Transaction, caller: int | None, finder: Select[Any], **values: Any) -> list[_Twin]:
    """Lock the items that `finder` finds. If one ends meanwhile, its successor may have come."""
    gone: set[int] = set()
    while True:
        ids = list(set(keys.look_up(tx, finder, **values)) - gone)
        if caller and ids:
            # A mark on the caller's own one-off would change nothing, and its lock stops renewals.
            own = [n for n, token in tx.rows(_LEASED, ids=ids) if attempt_label(token, n) == caller]
            ids = [item_id for item_id in ids if item_id not in own]
        twins = list(map(_Twin._make, tx.rows(_LOCK, ids=ids))) if ids else []
        if len(twins) == len(ids):
            return twins
        gone.update(set(ids).difference(twin.id for twin in twins))
