"""What a supervisor tells a new runner, and how that one cleans up after a runner that died."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from queue_service.backends.records import (
    LAPSED,
    NOT_STARTED,
    RELEASED,
    ClaimedItem,
    ClaimRequest,
    Outcome,
)
from queue_service.runner.executor import Executor
from queue_service.runner.options import RunOptions
from queue_service.runner.report import Report
from queue_service.runner.retries import interrupted, killed_its_process
from queue_service.runner.slot_claim import PendingWrites, ServedQueue
from queue_service.runner.slot_table import Cause, SlotStatus, SlotTable, queue_hash
from queue_service.times import LONGEST


class Milestone(Enum):
    """What a supervised runner tells its supervisor, beside its reports."""

    IMPORTED = auto()
    RECOVERED = auto()  # It has recorded the orphaned claims that it was given.
    QUEUES_OPEN = auto()  # The hooks have had their head start.
    FINISHED = auto()


class OrphanedClaim(NamedTuple):
    """A claim whose process is gone."""

    status: SlotStatus
    cause: Cause
    #: How the process ended, as in "was killed by SIGKILL".
    ending: str
    #: The seconds for which its item had been running.
    duration: float


@dataclass(frozen=True)
class Supervision:
    table: SlotTable
    send: Callable[[Report | Milestone], None] = lambda _: None
    orphans: Sequence[OrphanedClaim] = ()
    #: What the earlier processes of this run have done, if it takes over from one.
    earlier: Report | None = None

    def orphans_of(self, queues: Iterable[str]) -> dict[str, list[OrphanedClaim]]:
        hashes = {orphan.status.queue_hash for orphan in self.orphans}
        return {
            name: [o for o in self.orphans if o.status.queue_hash == queue_hash(name)]
            for name in queues
            if hashes and queue_hash(name) in hashes
        }

    def spent(self, orphans: Mapping[str, list[OrphanedClaim]]) -> dict[str, float]:
        """The budget that each queue has used in this run, up to the death of its last runner."""
        spent = dict(self.earlier.spent if self.earlier else {})
        for name, own in orphans.items():
            spent[name] = spent.get(name, 0) + max(orphan.duration for orphan in own)
        return spent

    def remaining(self, options: RunOptions) -> RunOptions:
        if options.items_limit is None or self.earlier is None:
            return options
        return replace(options, items_limit=max(0, options.items_limit - self.earlier.started))


def statuses_of(requests: Sequence[ClaimRequest]) -> list[SlotStatus]:
    """What `recover` needs in order to find the items that these requests may lease."""
    return [
        SlotStatus(
            token=each.token,
            queue_hash=queue_hash(each.queue),
            lease_time=LONGEST if callable(each.lease_time) else each.lease_time,
        )
        for request in requests
        for each in (request, *request.followers)
    ]


def recover(executor: Executor, orphans: Sequence[OrphanedClaim]) -> list[PendingWrites]:
    """Give each item that was running its outcome, and give the other items back."""
    queue, writes = executor.queue, []
    for token in {orphan.status.token for orphan in orphans}:
        running = {o.status.item_id: o for o in orphans if o.status.token == token}
        for label in {orphan.status.label for orphan in running.values()} - {0}:
            queue.backend.terminate(label)
        lease_time = max(orphan.status.lease_time for orphan in running.values())
        held = queue.backend.held_items(queue.name, token, list(running), lease_time)
        held = executor.calls_for(sorted(held, key=lambda item: item.id not in running))
        outcomes = {n.id: _outcome(queue, running[n.id], n) for n in held if n.id in running}
        if queue.options.limits.ordered:
            outcomes |= _in_order(held, outcomes)
        items = [item for item in held if item.id in outcomes]
        unstarted = [item for item in held if item.id not in outcomes]
        duration = max(orphan.duration for orphan in running.values())
        pending = PendingWrites(
            queue, token, items, [outcomes[item.id] for item in items], unstarted, duration
        )
        writes.append(executor.expand_chunks(pending))
    return writes


def _in_order(held: list[ClaimedItem], outcomes: Mapping[int, Outcome]) -> dict[int, Outcome]:
    """Items may have run before one of their group, unrecorded. It must not get ahead of them."""
    sizes = Counter(item.group for item in held if item.group)
    by_group = {
        item.group: NOT_STARTED if outcomes[item.id] is RELEASED else LAPSED
        for item in held
        if item.id in outcomes and sizes[item.group or 0] > 1
    }
    return {item.id: by_group[item.group] for item in held if item.group in by_group}


def _outcome(queue: ServedQueue, orphan: OrphanedClaim, item: ClaimedItem) -> Outcome:
    if orphan.cause is Cause.CRASHED and orphan.status.isolated:
        return killed_its_process(queue.options, item, orphan.ending)
    return interrupted(queue.options, item, orphan.cause)
