"""Where the items of groups wait, which group is next, and which item holds an ordered group.

An item that has a group is never in the ready range of the claim index. While it is due, its
`expire` is its group's hash, which is negative. So each group has a *backlog* of its own, which
costs the claims of other items nothing.

A row in `qs_group_turns` says that a backlog may have items. Whoever adds to a backlog inserts one
in the same transaction, and locks nothing. A claim deletes only those that it saw before it read
the backlog, so it cannot lose the turn of an item that is committed in between.

A row in `qs_group_heads` names the started item of an ordered group that did not succeed. It counts
only for as long as that item is queued or failed, so nothing is left held if an item just vanishes.
"""

import hashlib
from collections.abc import Mapping

from sqlalchemy import bindparam, func, select

from queue_service.backends.records import HeldGroup
from queue_service.backends.sql.expressions import (
    among,
    number,
    update_by_id,
    using_index,
)
from queue_service.backends.sql.tables import failures, group_heads, group_turns, items
from queue_service.backends.sql.transaction import Row, Transaction

#: An `expire` that has always passed. The next claim moves an item that has it to its backlog.
DUE = 1
#: A precedence before any other. A claim corrects a turn that has it.
EARLIEST = -(2**62)
#: The token of a lapsed lease that its holder may no longer use.
_NO_HOLDER = 1

_h = group_heads.c
_HEADS = using_index(select(_h.id, _h.queue, _h.group_hash).where(among(_h.id, "ids")), group_heads)
_TAKE_FROM_HOLDER = update_by_id(items).where(among(items.c.id, "ids")).values(token=_NO_HOLDER)
_FAILED = group_heads.join(failures, (failures.c.id == _h.id) & (failures.c.queue == _h.queue))
_COUNT_HELD = select(_h.queue, func.count()).select_from(_FAILED).group_by(_h.queue)
_HELD = (
    select(failures.c.item_group, _h.id)
    .select_from(_FAILED)
    .where(_h.queue == bindparam("queue"))
    .order_by(_h.id)
    .limit(number("limit"))
)


def hash_of(group: str) -> int:
    """Two groups that have the same 62 bits would merely share their turns and their limits."""
    return -1 - (int.from_bytes(hashlib.blake2b(group.encode(), digest_size=8).digest()) >> 2)


def add_turns(tx: Transaction, queue: str, precedences: Mapping[int, int], now: int) -> None:
    """Put these groups, given by their hashes, at the back of the line of their precedence."""
    if precedences:
        columns = {"group_hash": list(precedences), "precedence": list(precedences.values())}
        tx.load(group_turns, {"queue": queue, "position": now}, columns)


def note_due(tx: Transaction, queue: str, rows: list[Row], now: int, *, ordered: bool) -> None:
    """These items have joined their backlogs. A row has position, id, hash, precedence, token."""
    precedences: dict[int, int] = {}
    lapsed: dict[int, list[int]] = {}
    for _, item_id, group, precedence, token in sorted(rows):
        precedences[group] = min(precedence, precedences.setdefault(group, precedence))
        if ordered and token:
            lapsed.setdefault(group, []).append(item_id)
    add_turns(tx, queue, precedences, now)
    set_heads(tx, queue, {ids[0]: group for group, ids in lapsed.items()})
    # A holder that was only frozen must not end these while someone else runs the first again.
    if followers := [item_id for ids in lapsed.values() for item_id in ids[1:]]:
        tx.run(_TAKE_FROM_HOLDER, ids=followers)


def set_heads(tx: Transaction, queue: str, groups: Mapping[int, int]) -> None:
    """Have these locked items hold their groups. `groups` has the hash for each item's id."""
    if groups:
        tx.delete_ids(group_heads, list(groups))
        columns = {"id": list(groups), "group_hash": list(groups.values())}
        tx.load(group_heads, {"queue": queue}, columns)


def heads_among(tx: Transaction, ids: list[int]) -> list[Row]:
    return tx.read_uncommitted(lambda latest: latest.rows(_HEADS, ids=ids)) if ids else []


def free(tx: Transaction, ids: list[int]) -> None:
    """These items will never run, so any groups that they held go on."""
    if heads := heads_among(tx, ids):
        tx.delete_ids(group_heads, [item_id for item_id, _, _ in heads])
        for queue in {queue for _, queue, _ in heads}:
            own = [group for _, its_queue, group in heads if its_queue == queue]
            add_turns(tx, queue, dict.fromkeys(own, EARLIEST), tx.now())
        tx.announce()


def count_held(tx: Transaction) -> dict[str, int]:
    return tx.mapping(_COUNT_HELD)


def held(tx: Transaction, queue: str, limit: int) -> list[HeldGroup]:
    return [HeldGroup(queue, *row) for row in tx.rows(_HELD, queue=queue, limit=limit)]
