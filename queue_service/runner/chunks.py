"""Workers that take a list. To its slot a chunk is one item, with one call and one outcome.

Before that outcome is recorded, `expand_chunks` turns it into an outcome for each of the members.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import msgspec

from queue_service.backends.records import (
    COMMITTED,
    DONE,
    RELEASED,
    Action,
    Change,
    ClaimedItem,
    Outcome,
    Progress,
)
from queue_service.outcomes import Fail
from queue_service.queues.item import Item
from queue_service.queues.workers import Around, Worker
from queue_service.runner.around import AroundCalls
from queue_service.runner.executor import Arguments, WorkerExecutor
from queue_service.runner.recording import Recording
from queue_service.runner.retries import retry_or_fail
from queue_service.runner.slot_claim import PendingWrites, SlotClaim

_SPLIT = Outcome(Action.SPLIT)


class Chunk(ClaimedItem):
    """It has the id of its first member."""

    members: list[ClaimedItem] = []  # noqa: RUF012
    #: The outcomes of the members that were rejected, by id.
    rejected: dict[int, Outcome] = {}  # noqa: RUF012

    @property
    def ids(self) -> list[int]:
        return [member.id for member in self.members]


class ChunkExecutor(WorkerExecutor):
    def calls_for(self, items: list[ClaimedItem]) -> list[ClaimedItem]:
        return [Chunk(**msgspec.structs.asdict(items[0]), members=items)] if items else []

    def done(self, result: Any) -> Outcome:
        return DONE

    def changes_at_commit(self, claim: SlotClaim, item: ClaimedItem, done: Outcome) -> list[Change]:
        pending = PendingWrites(self.queue, claim.token, [item], [done], [], 0)
        pending.reports = claim.reports() if self.queue.options.keep else {}
        return Recording([self.expand_chunks(pending)]).changes

    def expand_chunks(self, pending: PendingWrites) -> PendingWrites:
        ended = cast(list[Chunk], pending.items)
        outcomes = map(self._outcomes, ended, pending.outcomes)
        return replace(
            pending,
            items=_members(ended),
            outcomes=[outcome for each in outcomes for outcome in each],
            unstarted=_members(pending.unstarted),
            running=_members(pending.running),
        )

    def outcomes_of(self, claim: SlotClaim) -> list[Outcome]:
        """A rejection counts if it suspends the queue, or if no item was done."""
        chunk = cast(Chunk, claim.first)
        rejections = list(chunk.rejected.values())
        suspensions = [outcome for outcome in rejections if outcome.action is Action.SUSPEND]
        is_whole = len(rejections) == len(chunk.members)
        return suspensions or (rejections if is_whole else claim.outcomes)

    def _outcomes(self, chunk: Chunk, outcome: Outcome) -> list[Outcome]:
        members, rejected = chunk.members, chunk.rejected
        same = [outcome] * len(members)
        if outcome is COMMITTED:
            rejected = {n: msgspec.structs.replace(o, is_stored=True) for n, o in rejected.items()}
        is_failure = outcome.action in (Action.RETRY, Action.FAIL)
        if outcome in (DONE, COMMITTED) or (is_failure and len(rejected) == len(members)):
            return [rejected.get(m.id, outcome) for m in members] if rejected else same
        if len(members) == 1:
            return same
        if outcome.action is Action.LOST:  # Perhaps only one was, so the others must not wait.
            return [RELEASED] * len(members)
        if not is_failure:
            return same
        if self._function.transactional:  # It has had no effect, and any item may be the cause.
            return [_SPLIT] * len(members)
        # Items that have had as many attempts share one backoff, and so come back together.
        alike = {member.attempts: member for member in members}
        options, error = self.queue.options, outcome.error
        retries = {n: retry_or_fail(options, member, error) for n, member in alike.items()}
        return [rejected.get(member.id) or retries[member.attempts] for member in members]

    def arguments(self, claim: SlotClaim, item: ClaimedItem) -> Arguments:
        """The payloads that can be decoded, and their `items` if the worker wants them."""
        chunk = cast(Chunk, item)
        lease, readable, data = _ChunkLease(self, claim, chunk), chunk.members, []
        try:
            data = [self._parse(member.payload) for member in readable]
        except Exception:
            for member in chunk.members:
                try:
                    data.append(self._data(member))
                except Fail as error:
                    chunk.rejected[member.id] = self.outcome_of(error, claim, member)
            readable = [member for member in readable if member.id not in chunk.rejected]
        if not readable:
            raise Fail("No payload of the chunk can be read.")
        wants_items, about = "items" in self._function.wants, (self.queue.name, claim.token)
        pairs = zip(readable, data, strict=True) if wants_items or self._around else ()
        items = [Item.of(member, each, *about, claim.expire, lease) for member, each in pairs]
        return (data,), {"items": items} if wants_items else {}, items


@dataclass
class _ChunkLease:
    executor: ChunkExecutor
    claim: SlotClaim
    chunk: Chunk
    _by_id: dict[int, ClaimedItem] | None = None

    def report(self, item_id: int, progress: Progress) -> None:
        self.claim.report(item_id, progress)

    def is_cancelled(self, item_id: int) -> bool:
        return self.claim.is_cancelled(item_id)

    def reject(self, item_id: int, error: BaseException) -> None:
        self._by_id = self._by_id or {member.id: member for member in self.chunk.members}
        outcome = self.executor.outcome_of(error, self.claim, self._by_id[item_id])
        self.chunk.rejected[item_id] = outcome


def executor_for(worker: Worker, around: Sequence[Around], calls: AroundCalls) -> WorkerExecutor:
    return (ChunkExecutor if worker.options.chunk_size else WorkerExecutor)(worker, around, calls)


def _members(chunks: Sequence[ClaimedItem]) -> list[ClaimedItem]:
    return [member for chunk in chunks for member in cast(Chunk, chunk).members]
