"""One queue within one run: its budget, its pace, and whether it is worth asking for items."""

from dataclasses import dataclass
from enum import Enum, auto
from math import inf

from queue_service.runner.board import fingerprint
from queue_service.runner.claim import SLICE, Claim
from queue_service.runner.custom_source import CustomSource, claims_by_itself
from queue_service.runner.outcomes import DONE, Verdict
from queue_service.runner.shift import Shift
from queue_service.runner.source import CLAIM_BYTES, Haul, TableSource
from queue_service.runner.worker import Worker
from queue_service.storage.leases import SIZE

DEFAULT_BUDGET = 15.0
LARGEST_CLAIM = 1000
#: A run waits for a resting queue only if that takes less than this, and less than its budget.
#: It is also how long `SuspendQueue()` rests a queue in a daemon, whose run has no end.
_LONGEST_REST = 30.0
#: A rest that keeps an item which only ever asks to wait from spinning.
_SHORTEST_REST = 0.05


class Pool(Enum):
    """Which slots run a lane's items."""

    THREADS = auto()
    TASKS = auto()
    HOOKS = auto()


@dataclass
class Pace:
    """How many items fill a slice. Queues that are served by the same code share one."""

    items: int = 1


class Lane:
    def __init__(self, worker: Worker, shift: Shift, pace: Pace) -> None:
        self.worker, self.policy, self.name = worker, worker.policy, worker.queue.name
        self.fingerprint = fingerprint(self.name)
        custom = claims_by_itself(worker.queue)
        self.source = CustomSource(worker) if custom else TableSource(worker)
        self.database = None if custom else worker.queue.database
        #: Lanes with one home are claimed and recorded together.
        self.home: object = self.database or worker.queue
        self.pool = Pool.TASKS if worker.function.is_async else Pool.THREADS
        if worker.is_hook:
            self.pool = Pool.HOOKS
        #: Whether a claim may find something.
        self.hopeful = False
        self.resting_until = 0.0
        self._pace = pace
        self.spent = shift.report.spent.get(self.name, 0.0)
        self._largest = 1 if self.policy.limited or custom or not worker.counted else LARGEST_CLAIM
        self._fitting = self._largest
        self._shift = shift
        self._claims = 0
        self._busy_since = 0.0
        self._drained = False
        limitless = shift.deadline == inf and worker.only_id is None
        self._budget = (
            inf if shift.forever else self.policy.budget or (DEFAULT_BUDGET if limitless else inf)
        )

    @property
    def size(self) -> int:
        """How many items one slot gets."""
        return max(1, min(self._pace.items, self._largest, self._fitting))

    def end(self, now: float) -> float:
        """When the budget runs out, if the lane stays busy."""
        if self.spent == inf:
            return -inf
        since = self._busy_since if self._claims else now
        return min(self._shift.deadline, since + self._budget - self.spent)

    def is_eager(self, now: float) -> bool:
        return self.hopeful and self.resting_until <= now < self.end(now)

    def took(self, haul: Haul, claims: int, began: float) -> None:
        """A request that was made at `began` brought this haul, for so many slots."""
        self.hopeful, self._drained = haul.more, not haul.more
        if claims and not self._claims:
            self._busy_since = began
        self._claims += claims
        if haul.suspect:
            self._fitting = 1
        elif sample := [row[SIZE] for row in haul.rows[:: len(haul.rows) // 8 + 1]]:
            self._fitting = CLAIM_BYTES * len(sample) // (sum(sample) or 1)
        if haul.wait is not None:
            self._rest(haul.wait, haul.asked_at)

    def finished(self, claim: Claim, now: float) -> None:
        """Learn from a claim that has ended."""
        self._claims -= 1
        if not self._claims:
            self.spent += now - self._busy_since
        if not claim.outcomes:
            return
        # A little under a slice, so that few items are claimed only to be given back.
        self._pace.items = int(0.8 * SLICE * len(claim.outcomes) / max(claim.length, 1e-9))
        last = claim.outcomes[-1]
        if last is DONE:
            return
        if last.verdict is Verdict.SUSPEND and last.delay is None:
            self._rest(_LONGEST_REST, now)
        elif last.verdict is Verdict.SUSPEND and not self._shift.forever:
            self._rest(max(last.delay or 0, _SHORTEST_REST), now)
        elif last.verdict in (Verdict.SUSPEND, Verdict.RELEASE) or self._is_spinning(claim):
            self._rest(_SHORTEST_REST, now)

    def _is_spinning(self, claim: Claim) -> bool:
        return self._drained and all(
            outcome.verdict is Verdict.REQUEUE and not (outcome.delay or outcome.move_to)
            for outcome in claim.outcomes
        )

    def _rest(self, length: float, now: float) -> None:
        if self._shift.forever or length < min(_LONGEST_REST, self.end(now) - now):
            self.resting_until, self.hopeful = now + length, True
            self.spent += length
        else:
            self.spent = inf
