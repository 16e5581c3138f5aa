"""Results counted by the minute, and when each kind of run was last seen."""

import os
import socket
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence

from sqlalchemy import bindparam, delete, func, select

from queue_service.backends.records import (
    HOOK_QUEUES,
    KEPT_MINUTES,
    RESERVED,
    Action,
    Change,
    Totals,
)
from queue_service.backends.sql import hooks, keys
from queue_service.backends.sql.expressions import NOW, number, upsert
from queue_service.backends.sql.tables import counts, runs
from queue_service.backends.sql.transaction import Transaction
from queue_service.times import MINUTE, micros

_HOST = zlib.crc32(socket.gethostname().encode()) << 30
_COLUMNS = {
    Action.DONE: "processed",
    Action.COMMITTED: "processed",
    Action.RETRY: "retried",
    Action.FAIL: "failed",
}

_c = counts.c
_SUMS = [func.sum(_c[name]) for name in Totals._fields]
_SINCE = _c.minute >= number("since")

_COUNT = upsert(counts, add=Totals._fields, minute=NOW - NOW % MINUTE)
_BY_QUEUE = select(_c.queue, *_SUMS).where(_SINCE).group_by(_c.queue)
_BY_MINUTE = select(_c.minute, *_SUMS).where(_SINCE).group_by(_c.minute)
_BY_MINUTE_OF_QUEUE = _BY_MINUTE.where(_c.queue == bindparam("name"))
_PRUNE = delete(counts).where(_c.minute < number("before"))
_NOTE_RUN = upsert(runs, replace=["moment"])
_RUNS = select(runs.c.kind, runs.c.moment)


def record(tx: Transaction, changes: Sequence[Change], matched: list[int]) -> None:
    """Keep what runners have done: each queue's totals, and each hook's last run."""
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for change, count in zip(changes, matched, strict=True):
        queue, outcome = change.queue, change.outcome
        if not count or outcome.action not in _COLUMNS:
            continue
        if queue.startswith(HOOK_QUEUES):
            name = queue.removeprefix(HOOK_QUEUES)
            hooks.note_run(tx, name, micros(change.duration), outcome.error or None)
        elif not queue.startswith(RESERVED):
            totals[queue][_COLUMNS[outcome.action]] += count
    for queue, more in totals.items():
        tx.run(_COUNT, queue=queue, shard=_HOST | os.getpid(), **Totals(**more)._asdict())


def by_queue(tx: Transaction, since: int) -> dict[str, Totals]:
    return {queue: Totals(*map(int, sums)) for queue, *sums in tx.rows(_BY_QUEUE, since=since)}


def by_minute(tx: Transaction, since: int, queue: str | None = None) -> dict[int, Totals]:
    rows = tx.rows(_BY_MINUTE if queue is None else _BY_MINUTE_OF_QUEUE, since=since, name=queue)
    return {minute: Totals(*map(int, sums)) for minute, *sums in rows}


def note_run(tx: Transaction, kinds: list[str]) -> None:
    """Note that these kinds of run are alive, and prune what is old."""
    now = tx.now()
    for kind in sorted(kinds):
        tx.run(_NOTE_RUN, kind=kind, moment=now)
    tx.run(_PRUNE, before=now - KEPT_MINUTES * MINUTE)
    keys.prune(tx)


def last_runs(tx: Transaction) -> dict[str, int]:
    return tx.mapping(_RUNS)
