"""Repeating items. Each carries its schedule, and its end adds the next item of its series."""

from datetime import timedelta, timezone
from functools import lru_cache
from typing import Any

import msgspec
from sqlalchemy import select

from queue_service.backends.records import Repeat, StoredError
from queue_service.backends.sql import failures, groups, keys
from queue_service.backends.sql.expressions import among, as_bytes, using_index
from queue_service.backends.sql.tables import items
from queue_service.backends.sql.transaction import Transaction
from queue_service.errors import UsageError
from queue_service.schedule import Schedule
from queue_service.times import from_stamp, to_stamp


class Edit(msgspec.Struct):
    """What `replace=True` gave the series while its item was running."""

    payload: msgspec.Raw
    group: str | None
    #: The next run is no sooner than this.
    due: int


class Series(msgspec.Struct, omit_defaults=True):
    """The JSON in an item's `series` column. `deadline` is in microseconds from each tick."""

    repeat: Repeat
    priority: int = 0
    deadline: int | None = None
    edit: Edit | None = None


_c = items.c
_REPEATING = using_index(
    select(
        _c.id, _c.queue, _c.item_key, _c.item_group, as_bytes(_c.series), as_bytes(_c.data)
    ).where(among(_c.id, "ids"), _c.series.is_not(None)),
    items,
)


def read(stored: bytes | None) -> Series | None:
    try:
        return msgspec.json.decode(stored or b"", type=Series)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def next_tick(repeat: Repeat, after: int) -> int:
    try:
        return to_stamp(_schedule(repeat).next_after(from_stamp(after)))
    except OverflowError:
        raise UsageError(f"{repeat.expression!r} has no tick after that. Start sooner.") from None


def unique_value(tx: Transaction) -> int | None:
    """The `fresh` of a repeating item. It keeps it when leased, so its key has only one."""
    return None if tx.dialect.locks_gaps else 2


def add_successors(tx: Transaction, ids: list[int]) -> list[int]:
    """Add the next item for those of these that repeat, before they are deleted.

    Return the ids of new items that must fail, because their schedule can no longer be read.
    """
    rows, broken = tx.rows(_REPEATING, ids=ids), []
    if not rows:
        return []
    tx.run(keys.STOP_MERGING, ids=[row[0] for row in rows])
    now = tx.now()
    for _, queue, key, group, stored, payload in rows:
        row: dict[str, Any] = {"queue": queue, "item_key": key, "item_group": group}
        row |= {"position": now, "created": now, "due": now, "expire": 0, "precedence": 0}
        try:
            series = msgspec.json.decode(stored, type=Series)
            due = next_tick(series.repeat, now)
        except (msgspec.DecodeError, ValueError, UsageError, StopIteration) as error:
            text = f"The schedule of this series cannot be read ({error}). Enqueue it again."
            row["errors"] = failures.encode_errors([StoredError(0, now, text)])
            broken.append(tx.load(items, row, {"data": [payload]}).last_id or 0)
            continue
        if series.edit:
            payload, row["item_group"] = bytes(series.edit.payload), series.edit.group
            due = max(due, series.edit.due)
        row |= {"due": due, "expire": due, "precedence": -series.priority}
        if row["item_group"] is not None:
            row |= {"group_hash": groups.hash_of(row["item_group"]), "position": due}
        row["deadline"] = None if series.deadline is None else due + series.deadline
        row["series"] = msgspec.json.encode(msgspec.structs.replace(series, edit=None))
        tx.load(items, row | {"fresh": unique_value(tx)}, {"data": [payload]})
    return broken


@lru_cache(maxsize=1024)
def _schedule(repeat: Repeat) -> Schedule:
    zone = repeat.zone
    return Schedule(
        repeat.expression, zone if isinstance(zone, str) else timezone(timedelta(0, zone))
    )
