"""The `Backend` protocol on a SQL database. It chooses transactions; the queries are elsewhere."""

import itertools
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing, suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any, TypeVar

from queue_service.backends import greenlets
from queue_service.backends.base import Backend, Feature, Pieces
from queue_service.backends.records import (
    DONE,
    FOREVER,
    Added,
    Change,
    ClaimedItem,
    ClaimRequest,
    ClaimResult,
    Filter,
    Found,
    HeldGroup,
    Placement,
    QueueCounts,
    Recorded,
    Retried,
    State,
    StoredItem,
    Totals,
)
from queue_service.backends.sql import (
    claim,
    ended,
    enqueue,
    failures,
    finding,
    finish,
    groups,
    history,
    listings,
    plain_claim,
    queues,
    twins,
)
from queue_service.backends.sql.database import RUNNER_TIMEOUT, Database
from queue_service.backends.sql.dialects.connection import Mode
from queue_service.backends.sql.dialects.sqlite.dialect import SQLite
from queue_service.backends.sql.finish import Mark, OnLock
from queue_service.backends.sql.transaction import Transaction
from queue_service.backends.sql.worker.transaction import SQLWorkerTransaction
from queue_service.errors import ItemCancelled, LeaseLost, SetupError
from queue_service.times import micros

T = TypeVar("T")

#: One transaction of a purge deletes this many items, so that other writers get their turn.
_PURGE_STEP = 5000
_RECONNECT_AFTER = 1.0
#: A worker's commit waits so many seconds for a caller who is cancelling or replacing its item.
_WAIT_FOR_CANCEL = 2.0


class SQLBackend(Backend):
    features = frozenset(Feature)

    def __init__(self, database: Database) -> None:
        self.database, self.covers_orm = database, database.covers_orm
        self._prune_at, self._is_pruning = 0.0, False

    def __str__(self) -> str:
        return str(self.database)

    @property
    def key(self) -> Hashable:
        return self.database.key

    def now(self) -> int:
        return self.database.read(Transaction.now)

    def migrate(self) -> None:
        self.database.migrate()

    def refuse_new_relative_file(self) -> None:
        dialect = self.database.dialect
        if isinstance(dialect, SQLite) and dialect.relative and not os.path.exists(dialect.path):
            raise SetupError(
                f"{self} is a relative path, and there is no {dialect.path}. Use an absolute"
                " path or --chdir, or create the file with: queue-service migrate"
            )

    def close(self) -> None:
        self.database.close()

    def needs_one_thread(self) -> bool:
        return self.database.needs_one_thread()

    async def in_thread(self, call: Callable[[], T]) -> T:
        return await self.database.in_thread(call)

    async def call_from_async(self, call: Callable[..., T], connection: Any) -> T:
        return await self.database.call_from_async(call, connection)

    def add(self, queue: str, new: Pieces, placement: Placement, connection: Any) -> Added:
        several = len(new) > 1 or placement.replace
        has_twins = placement.replace or placement.repeat
        caller = self.database.running_label(connection) if has_twins else None
        work = partial(enqueue.add, queue=queue, new=new, placement=placement, caller=caller)
        return self.database.write(work, connection=connection, several_writes=several)

    def add_ready(self, queue: str, payload: bytes, priority: int, connection: Any) -> int | None:
        tries = itertools.count()  # A notification may be what failed, and it is only a hint.
        return self.database.write(
            lambda tx: enqueue.add_ready(tx, queue, payload, priority, notify=not next(tries)),
            connection=connection,
            mode=Mode.ONE_WRITE,
        )

    def cancel(self, queue: str, target: int | str, keep: float, connection: Any) -> int:
        caller = self.database.running_label(connection)
        work = partial(twins.cancel, queue=queue, target=target, keep=keep, caller=caller)
        return self.database.write(work, connection=connection, several_writes=True)

    def claim(self, request: ClaimRequest) -> ClaimResult:
        if not (self.database.dialect.updates_return_rows and plain_claim.is_possible(request)):
            return self.database.write(partial(_claim, request=request))
        plain = partial(plain_claim.attempt, request=request)
        result = self.database.write(plain, mode=Mode.ONE_CLAIM)
        return result or self.database.write(partial(claim.claim, request=request))

    def record(self, changes: Sequence[Change]) -> list[Recorded]:
        first, *others = changes
        if not first.by_hand:
            return self.record_and_claim(changes, [])[0]
        if first.outcome is DONE and not (first.keep or others) and len(first.ids) == 1:
            delete = partial(finish.end_items, ids=first.ids, token=first.token)
            if self.database.write(delete, mode=Mode.ONE_WRITE):
                return [Recorded(1)]
        return self.database.write(lambda tx: finish.record(tx, changes, OnLock.WAIT))

    def record_and_claim(
        self, changes: Sequence[Change], requests: Sequence[ClaimRequest]
    ) -> tuple[list[Recorded], list[ClaimResult]]:
        tries = itertools.count()
        kept = sum(len(change.ids) for change in changes if change.keep)

        def work(tx: Transaction) -> tuple[list[Recorded], list[ClaimResult]]:
            on_lock = OnLock.SKIP if next(tries) else OnLock.WAIT_BRIEFLY
            recorded = finish.record(tx, changes, on_lock)
            history.record(tx, changes, [each.applied for each in recorded])
            # Every runner locks the rows of queues in the same order, to avoid deadlocks.
            in_order = sorted(requests, key=lambda request: request.queue)
            results = {request.queue: _claim(tx, request) for request in in_order}
            if kept:
                self._prune_in_step(tx, kept)
            return recorded, [results[request.queue] for request in requests]

        self.database.yield_to_app()
        return self.database.write(work, timeout=RUNNER_TIMEOUT, mode=Mode.SHORT_LOCK_TIMEOUT)

    @property
    def has_parallel_writers(self) -> bool:
        return not self.database.dialect.single_writer

    def unwanted(self, token: int, ids: list[int]) -> dict[int, bool]:
        marks = self._read_for_runner(lambda tx: finish.marks(tx, token, ids))
        return {n: n in marks for n in ids if marks.get(n, Mark.CANCELLED) == Mark.CANCELLED}

    def held_items(
        self, queue: str, token: int, running: list[int], lease_time: float
    ) -> list[ClaimedItem]:
        return self._read_for_runner(
            lambda tx: claim.held_items(tx, queue, token, running, lease_time)
        )

    def expect_sessions(self) -> None:
        self.database.dialect.expect_app()

    def begin(self, timeout: float, label: int) -> SQLWorkerTransaction:
        return self.database.worker_transaction(timeout, label)

    def begin_async(self, timeout: float, label: int) -> SQLWorkerTransaction:
        return self.database.async_worker_transaction(timeout, label)

    def commit(self, transaction: SQLWorkerTransaction, changes: list[Change]) -> bool:
        def end_items(tx: Transaction) -> None:
            # Whoever has locked an item may be waiting for the worker's rows. If we waited in the
            # database too, it would see a deadlock, and might roll their transaction back.
            give_up_at, left = monotonic() + _WAIT_FOR_CANCEL, changes
            while left := _record_in_worker(tx, left):
                if monotonic() > give_up_at:
                    raise ItemCancelled
                greenlets.sleep(0.01)

        # An ordered item's end must not be stored after that of the next, which may write.
        return transaction.commit(end_items, only_if_written=not changes[-1].ordered)

    def terminate(self, label: int) -> None:
        self.database.terminate(label)

    @property
    def poll_interval(self) -> float:
        return self.database.dialect.poll_interval

    def open_queues(self, names: list[str]) -> dict[str, int]:
        served = self._read_for_runner(lambda tx: queues.last_served(tx, names))
        if new := set(names).difference(served):
            self.database.write(lambda tx: queues.create(tx, new), timeout=RUNNER_TIMEOUT)
        return served

    def poll(self, names: list[str]) -> dict[str, float]:
        return self._read_for_runner(lambda tx: queues.poll(tx, names))

    def listen(self, notify: Callable[[list[str]], None], stopped: threading.Event) -> None:
        while not stopped.is_set():
            # The runner reports outages, and finds items by polling.
            with suppress(Exception), closing(self.database.listen()) as notifications:
                can_notify = False
                for names in notifications:
                    can_notify = True
                    if stopped.is_set():
                        break
                    if names is not None:
                        notify(names)
                if not can_notify:
                    return
            stopped.wait(_RECONNECT_AFTER)

    def counts(self, queue: str | None = None, since: int | None = None) -> dict[str, QueueCounts]:
        return self.database.read(lambda tx: listings.counts(tx, queue, since))

    def number_of_items(self, queue: str) -> int:
        return self.database.read(lambda tx: listings.count(tx, queue))

    def totals_by_minute(self, since: int, queue: str | None) -> dict[int, Totals]:
        return self.database.read(lambda tx: history.by_minute(tx, since, queue))

    def list_ids(self, queue: str, state: State, limit: int, offset: int) -> list[int]:
        return self._read_by_index(lambda tx: listings.page(tx, queue, state, limit, offset))

    def find(self, queues: list[str] | None, wanted: Filter, limit: int) -> list[Found]:
        read = self.database.read if wanted.key or wanted.group else self._read_by_index
        return read(lambda tx: finding.find(tx, queues, wanted, limit))

    def held_groups(self, queue: str, limit: int) -> list[HeldGroup]:
        return self.database.read(lambda tx: groups.held(tx, queue, limit))

    def failed_ids(self, queue: str, after: int, limit: int) -> list[int]:
        return self.database.read(lambda tx: failures.next_ids(tx, queue, after, limit))

    def get_items(self, ids: list[int], cut: int | None = None) -> list[StoredItem]:
        return self.database.read(lambda tx: listings.fetch(tx, ids, cut)) if ids else []

    def retry_failed(self, queue: str, ids: list[int]) -> Retried:
        return self._write_in_background(lambda tx: failures.retry(tx, queue, ids))

    def delete(self, queue: str, ids: list[int], *, only_failed: bool = False) -> int:
        def delete(tx: Transaction) -> int:
            # After a TRUNCATE, a queued item can have a failed one's id. The failed one is meant.
            failed = {n for portion in failures.portions(tx, queue, ids) for n in portion}
            queued = [] if only_failed else [n for n in ids if n not in failed]
            kept = ended.discard(tx, queued) if queued else 0
            groups.free(tx, list(failed))
            return kept + finish.end_items(tx, queued) + failures.discard(tx, queue, ids)

        return self._write_in_background(delete)

    def purge(self, queue: str) -> int:
        def delete_some(tx: Transaction) -> int:
            return finish.end_some(tx, queue, _PURGE_STEP) or ended.discard_some(tx, queue)

        return sum(iter(lambda: self._write_in_background(delete_some), 0))

    def prune(self) -> bool:
        def prune(tx: Transaction) -> int:
            removed = ended.prune(tx)
            ended.add_up_counts(tx)
            return removed

        if not self._read_for_runner(ended.needs_pruning):
            return False
        self.database.yield_to_app()
        return bool(self.database.write(prune, timeout=RUNNER_TIMEOUT))

    def pause(self, queue: str, duration: float) -> None:
        def pause(tx: Transaction) -> None:
            until = FOREVER if duration == inf else duration and tx.now() + micros(duration)
            queues.pause(tx, queue, int(until))

        self.database.write(pause)

    def create_queue(self, queue: str) -> None:
        self.database.write(lambda tx: queues.create(tx, [queue]))

    def reset_queue(self, queue: str) -> None:
        self.database.write(lambda tx: queues.reset(tx, queue))

    # These are not part of the protocol, because only the service's own database is asked.

    def note_run(self, kinds: list[str]) -> None:
        self.database.write(lambda tx: history.note_run(tx, kinds), timeout=RUNNER_TIMEOUT)

    def last_runs(self) -> dict[str, int]:
        return self.database.read(history.last_runs)

    def clear(self) -> None:
        self.database.write(queues.clear_all_tables)

    def _prune_in_step(self, tx: Transaction, kept: int) -> None:
        """A runner prunes as fast as it keeps, so the tables stay bounded at any rate of work."""
        is_due = monotonic() >= self._prune_at
        if is_due or self._is_pruning:
            self._is_pruning = ended.prune(tx, ended.PRUNE_STEP if is_due else 2 * kept) > 0
        if is_due:
            self._prune_at = monotonic() + 1
            ended.add_up_counts(tx)

    def _read_by_index(self, work: Callable[[Transaction], T]) -> T:
        """Only our transactions keep PostgreSQL from sorting a whole queue on stale statistics."""
        run = self.database.read if self.database.dialect.single_writer else self.database.write
        return run(work)

    def _read_for_runner(self, work: Callable[[Transaction], T]) -> T:
        return self.database.read(work, timeout=RUNNER_TIMEOUT)

    def _write_in_background(self, work: Callable[[Transaction], T]) -> T:
        self.database.yield_to_app()
        return self.database.write(work)


def _claim(tx: Transaction, request: ClaimRequest) -> ClaimResult:
    plain = plain_claim.is_possible(request) and plain_claim.attempt(tx, request)
    result = plain or claim.claim(tx, request)
    plain_claim.claim_followers(tx, request, result)
    return result


def _record_in_worker(tx: Transaction, changes: list[Change]) -> list[Change]:
    """Return the changes to those items that are locked for now."""
    recorded, left = finish.record(tx, changes, OnLock.SKIP), []
    for change, (applied, cancelled, locked) in zip(changes, recorded, strict=True):
        if cancelled:
            raise ItemCancelled
        if applied + len(locked) < len(change.ids):
            raise LeaseLost
        left += [change._replace(ids=list(locked))] if locked else []
    return left
