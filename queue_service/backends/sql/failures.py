"""The items that are kept as failed, which live in a table of their own."""

from collections.abc import Sequence
from typing import Any

import msgspec
from sqlalchemy import bindparam, func, insert, select, update

from queue_service.backends.records import ADD_BYTES, Retried, StoredError
from queue_service.backends.sql import groups, keys
from queue_service.backends.sql.ended import COPIED
from queue_service.backends.sql.expressions import (
    NOW,
    among,
    as_bytes,
    delete_by_id,
    number,
    using_index,
)
from queue_service.backends.sql.tables import failures, items
from queue_service.backends.sql.transaction import Row, Transaction

_f, _i = failures.c, items.c
_CARRIED = [*COPIED, "attempts"]

_KEEP = insert(failures).from_select(
    [*_CARRIED, "failed"],
    using_index(select(*(_i[name] for name in _CARRIED), NOW).where(among(_i.id, "ids")), items),
)
_FAILED_IDS = using_index(select(_f.id).where(among(_f.id, "ids")), failures)
_QUEUED_IDS = using_index(select(_i.id).where(among(_i.id, "ids")), items)
_HIGHEST_ID = select(func.max(_f.id))
_RENUMBER = update(failures).where(_f.id == number("old")).values(id=_f.id + number("offset"))
_LAST_SERIAL = "SELECT pg_sequence_last_value(pg_get_serial_sequence('qs_items', 'id')::regclass)"
_OF_QUEUE = (_f.queue == bindparam("queue")) & among(_f.id, "ids")
_TO_RETRY = using_index(
    select(_f.id, _f.precedence, _f.created, _f.item_key, as_bytes(_f.errors), as_bytes(_f.data))
    .add_columns(_f.item_group)
    .where(_OF_QUEUE)
    .order_by(_f.id)
    .with_for_update(),
    failures,
)
_LOCK = _TO_RETRY.with_only_columns(_f.id)
_DISCARD = delete_by_id(failures).where(_OF_QUEUE)
_NEXT = (
    select(_f.id)
    .where(_f.queue == bindparam("queue"), _f.id > number("after"))
    .order_by(_f.id)
    .limit(number("limit"))
)
_SIZES = (
    select(_f.id, func.length(_f.data) + func.coalesce(func.length(_f.errors), 0))
    .where(_OF_QUEUE)
    .order_by(_f.id)
)


def read_errors(stored: bytes | None) -> list[StoredError]:
    try:
        return msgspec.json.decode(stored or b"[]", type=list[StoredError])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return [StoredError(0, 0, "The stored errors of this item cannot be read.")]


def encode_errors(errors: list[StoredError]) -> bytes:
    return msgspec.json.encode(errors)


def keep(tx: Transaction, ids: list[int]) -> None:
    """Copy these queued items to the table of failures."""
    # After a TRUNCATE, ids are used again. An older failure then gets one that is free.
    for old in tx.column(_FAILED_IDS, ids=ids):
        tx.run(_RENUMBER, old=old, offset=max(*ids, *tx.column(_HIGHEST_ID)))
    tx.run(_KEEP, ids=ids)


def retry(tx: Transaction, queue: str, ids: list[int]) -> Retried:
    """Queue failed items afresh under their own ids if those are free. Twins merge by key."""
    added = 0
    for portion in portions(tx, queue, ids):
        added += _restore(tx, queue, tx.rows(_TO_RETRY, queue=queue, ids=portion))
    tx.announce()
    retried = discard(tx, queue, ids)
    return Retried(retried, merged=retried - added)


def _restore(tx: Transaction, queue: str, rows: list[Row]) -> int:
    now, added = tx.now(), 0
    shared = {"queue": queue, "position": now, "due": now}
    names: tuple[str, ...] = (
        "id",
        "precedence",
        "created",
        "item_key",
        "errors",
        "data",
        "item_group",
    )
    names += ("group_hash", "expire")
    hashes = {item_id: groups.hash_of(group) for item_id, *_, group in rows if group}
    heads = {item_id for item_id, _, _ in groups.heads_among(tx, list(hashes))}
    rows = [(*row, hashes.get(row[0]), groups.DUE * (row[0] in hashes)) for row in rows]
    plain = [row for row in rows if row[3] is None or row[0] in heads]
    merging = (row for row in reversed(rows) if not (row[3] is None or row[0] in heads))
    keyed = sorted({row[3]: row for row in merging}.values())
    taken = _taken_ids(tx, [row[0] for row in rows])
    for renumbered in (False, True):
        for kind in (plain, keyed):
            if chosen := [row for row in kind if (row[0] in taken) == renumbered]:
                columns = _as_columns(names, chosen)
                if renumbered:
                    del columns["id"]
                if kind is plain:
                    added += tx.load(items, shared, columns).changed
                else:
                    added += keys.add(tx, shared, columns).changed
    return added


def _taken_ids(tx: Transaction, ids: list[int]) -> set[int]:
    """Those that another item has, or will get, because ids have started anew."""
    taken = set(tx.column(_QUEUED_IDS, ids=ids)) if ids else set()
    if not tx.dialect.has_last_id:  # Only a sequence does not move past an id that is given.
        last = tx.send(_LAST_SERIAL).rows[0][0] or 0
        taken.update(item_id for item_id in ids if item_id > last)
    return taken


def discard(tx: Transaction, queue: str, ids: list[int]) -> int:
    return tx.change(_DISCARD, queue=queue, ids=ids) if ids else 0


def take(tx: Transaction, queue: str, ids: list[int]) -> list[int]:
    """Discard those of `ids` that are failed items of the queue, and return their ids."""
    found = tx.column(_LOCK, queue=queue, ids=ids) if ids else []
    discard(tx, queue, found)
    return found


def next_ids(tx: Transaction, queue: str, after: int, limit: int) -> list[int]:
    return tx.column(_NEXT, queue=queue, after=after, limit=limit)


def portions(tx: Transaction, queue: str, ids: list[int]) -> list[list[int]]:
    """Those of `ids` that are failed items of the queue, in lists small enough to read whole."""
    found: list[list[int]] = []
    room = 0
    for item_id, size in tx.rows(_SIZES, queue=queue, ids=ids):
        if size > room:
            found.append([])
            room = ADD_BYTES
        found[-1].append(item_id)
        room -= size
    return found


def _as_columns(names: Sequence[str], rows: list[Row]) -> dict[str, list[Any]]:
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))
