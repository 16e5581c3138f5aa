"""Decides which queues get the free slots, and how many items each of them claims.

It is pure: it has no threads, touches no backend, and reads the time from the clock it is given.
The loop tells it what happens, and asks it for a plan.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice, takewhile
from math import ceil, inf
from typing import NamedTuple

from queue_service.backends.records import (
    CLAIM_BYTES,
    NOT_STARTED,
    Action,
    ClaimedItem,
    ClaimResult,
    Outcome,
    Suspects,
)
from queue_service.runner.claim_sizes import LARGEST_CLAIM, ClaimSizes
from queue_service.runner.options import HOOK_SLOTS, RunOptions

#: The seconds that each queue gets in a run that has no time limit.
DEFAULT_BUDGET = 15.0
#: A slot's claim may be followed by those of so many other queues, if they all have few items.
_MOST_FOLLOWERS = 31
#: A run waits out a queue's backoff only if that takes less than this, and less than its budget.
#: It is also how long `SuspendQueue()` stops a queue in a daemon, whose run has no end.
_LONGEST_BACKOFF = 30.0
#: This backoff keeps an item that only ever asks to be run again from using a whole core.
_SHORTEST_BACKOFF = 0.05
#: A suspect waits this many seconds for the process to fall idle. Then it runs beside the others,
#: and if it kills them all, it is the first item of the next process.
_ISOLATION_WAIT = 2.0
#: A chunk is claimed ahead only if the last one took less than this many seconds.
_QUICK_CHUNK = 0.1


class Pool(Enum):
    """The kind of slot that runs a queue's items."""

    HOOKS = auto()
    THREADS = auto()
    ASYNC = auto()


class QueueSpec(NamedTuple):
    name: str
    pool: Pool = Pool.THREADS
    budget: float | None = None
    largest_claim: int = LARGEST_CLAIM
    #: Whether its items count towards `items_limit`.
    counted: bool = True
    #: Queues whose workers are the same code have the same value, and share a measured speed.
    code: Hashable = None
    #: If set, each claim is one chunk of up to so many items, for one slot.
    chunk_size: int | None = None
    #: Whether it limits the leases of each group, so that the end of one may allow another.
    limits_groups: bool = False
    #: Whether its next chunk may be claimed while the last one runs, if they are quick.
    claims_ahead: bool = False
    #: Whether its claims may follow those of other queues on one slot, and be followed.
    shares_slots: bool = False


class Grant(NamedTuple):
    """Permission for a queue to claim up to `limit` items for so many slots.

    With no slots, it is for a chunk that is claimed ahead, and that the queue's next grant starts.
    """

    queue: str
    slots: int
    limit: int
    suspects: Suspects
    starts_turn: bool
    #: The queues that come next, to fill its one slot if it has few items. They have no slots.
    followers: Sequence["Grant"] = ()


@dataclass(eq=False)
class _QueueState:
    spec: QueueSpec
    budget: float
    #: The seconds of its budget that are used, apart from the time since `busy_since`.
    spent: float
    #: How many items of its recent size fit in one claim.
    most_by_size: int = LARGEST_CLAIM
    busy_slots: int = 0
    busy_since: float = 0
    backoff_until: float = 0
    may_have_items: bool = False
    #: Whether its last claim took all that was ready, and whether this run has suspended it.
    drained: bool = False
    suspended: bool = False
    #: Whether its last chunk went well and quickly, and none has been claimed ahead since.
    may_claim_ahead: bool = False

    def note_claim(self, result: ClaimResult) -> None:
        self.may_have_items, self.drained = result.more, not result.more


class _Preference(NamedTuple):
    """A queue that goes before the others for a time."""

    queue: _QueueState
    until: float


class Dispatcher:
    def __init__(
        self,
        specs: Sequence[QueueSpec],
        options: RunOptions,
        clock: Callable[[], float],
        *,
        spent: Mapping[str, float],
        hooks_first: bool,
    ) -> None:
        """`spent` is the budget that each queue has used in earlier processes of this run."""
        self._options, self._clock = options, clock
        self._slots = {Pool.HOOKS: HOOK_SLOTS, Pool.THREADS: options.threads}
        self._slots[Pool.ASYNC] = options.tasks
        self._queues = {
            spec.name: _QueueState(spec, self._budget_of(spec), spent.get(spec.name, 0))
            for spec in specs
        }
        #: For each pool its queues, with the one that was served longest ago first.
        self._serving_order = {
            pool: dict.fromkeys(q for q in self._queues.values() if q.spec.pool is pool)
            for pool in Pool
        }
        self._claiming_ahead = [
            q for q in self._queues.values() if q.spec.chunk_size and q.spec.claims_ahead
        ]
        self._busy: Counter[Pool] = Counter()
        self._sizes = ClaimSizes()
        self._items_left = inf if options.items_limit is None else options.items_limit
        self._last_served: _QueueState | None = None
        #: In a daemon, a queue with a budget keeps its slots for that long.
        self._time_slice: _Preference | None = None
        #: The queue that has a suspect at its head, and until when that waits to run alone.
        self._suspect: _Preference | None = None
        self._is_isolating = False
        # Hooks go first, one by one, but only for half of the time. Then everything runs at once.
        now = clock()
        head_start = DEFAULT_BUDGET if options.deadline == inf else (options.deadline - now) / 2
        self._hooks_first_until = now + head_start * hooks_first
        self.queues_open = False

    # What the loop asks

    def plan(self, most_slots: int) -> list[Grant]:
        """Share out the free slots, up to `most_slots`."""
        now, grants, items_left = self._clock(), [], self._items_left
        has_room = most_slots > 0
        if self._is_isolating:
            return []
        for pool, size in self._open_pools(now).items():
            free = max(0, min(size - self._busy[pool], most_slots))
            most_slots -= free
            queues = list(islice(self._eligible_queues(pool, now), free))
            for place, queue in enumerate(queues):
                slots = 1 if pool is Pool.HOOKS else ceil(free / (len(queues) - place))
                limit = min(slots * self._claim_size(queue), max(LARGEST_CLAIM, slots))
                if queue.spec.chunk_size:
                    slots, limit = 1, queue.spec.chunk_size
                if pool is not Pool.HOOKS:
                    limit = int(min(limit, items_left))
                    items_left -= limit if queue.spec.counted else 0
                if limit:
                    grants.append(self._grant(queue, slots, limit))
                free -= slots
        # Each follower takes an entry in the slot table. Keep one for each busy slot's next claim.
        grants = self._with_followers(grants, most_slots - self._busy.total(), now)
        return grants or self._plan_ahead(now, has_room)

    def worth_polling(self, names: Iterable[str]) -> list[str]:
        now, queues = self._clock(), (self._queues[name] for name in names)
        return [q.spec.name for q in queues if not q.may_have_items and self._can_start(q, now)]

    def has_work(self, *, unpolled: bool) -> bool:
        """Whether another item may start in this run, given that a poll may yet find some."""
        now, queues = self._clock(), self._queues.values()
        if self._options.forever:
            return self._items_left > 0 and now < self._options.deadline
        return any((unpolled or q.may_have_items) and self._can_start(q, now) for q in queues)

    def changes_at(self) -> float:
        """The next time at which the plan may change although nothing has happened."""
        moments = [q.backoff_until for q in self._queues.values() if q.may_have_items]
        moments += [self._hooks_first_until, self._options.deadline]
        moments += [self._suspect.until] if self._suspect else []
        now = self._clock()
        return min((moment for moment in moments if moment > now), default=inf)

    def budget_end(self, name: str) -> float:
        return self._budget_end(self._queues[name], self._clock())

    def spent(self, name: str) -> float:
        return self._queues[name].spent

    # What the loop reports

    def found_items(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._queues:
                self._queues[name].may_have_items = True

    def order_by(self, last_served: Mapping[str, int]) -> None:
        """Until a queue is served, line the queues up by when earlier runs served them."""
        if self._last_served is None:
            for pool in (Pool.THREADS, Pool.ASYNC):
                order = sorted(
                    self._serving_order[pool], key=lambda q: last_served.get(q.spec.name, 0)
                )
                self._serving_order[pool] = dict.fromkeys(order)

    def claimed(self, grant: Grant, result: ClaimResult, began: float) -> list[list[ClaimedItem]]:
        """Take note of a claim that was sent at `began`, and split its items among the slots."""
        queue, items, now = self._queues[grant.queue], result.items, self._clock()
        size = max(ceil(len(items) / grant.slots), self._claim_size(queue) if result.more else 1)
        shares = _shares(items, len(items) if queue.spec.chunk_size else size, queue.spec)
        queue.note_claim(result)
        self._note_suspect(queue, result, now)
        if result.followers:
            self._share_slot([grant, *grant.followers], [result, *result.followers], began)
        elif items:
            self._take_slots(queue, len(shares), began)
            self._serve(queue, items, began)
            self._is_isolating = result.isolated
        if items:
            self._start_time_slice(queue, began)
        if result.wait is not None:
            self._back_off(queue, result.wait, result.asked_at)
        elif queue.suspended and result.paused_for is not None and result.paused_for < 1:
            # Our backoff began a little before the pause was stored, and so ended too soon.
            self._back_off(queue, result.paused_for + 0.001, result.asked_at)
        return shares

    def finished(
        self, name: str, outcomes: Sequence[Outcome], duration: float, *, is_shared: bool = False
    ) -> None:
        """A claim got these outcomes in so many seconds. Its slot is free, unless it is shared."""
        queue, now = self._queues[name], self._clock()
        if is_shared:
            queue.spent += duration
            if outcomes:  # A follower that never started keeps its place.
                self._move_to_end_of_line(queue)
            else:
                queue.may_have_items = True
        else:
            self._is_isolating = False
            self._busy[queue.spec.pool] -= 1
            queue.busy_slots -= 1
            queue.spent += 0 if queue.busy_slots else now - queue.busy_since
        if queue.spec.limits_groups:
            queue.may_have_items = True
            outcomes = [outcome for outcome in outcomes if outcome is not NOT_STARTED]
        if not outcomes:
            return
        spec = queue.spec
        self._sizes.note(spec.code or name, outcomes, duration, may_guess=spec.shares_slots)
        last = outcomes[-1]
        queue.may_claim_ahead = last.succeeded and duration < _QUICK_CHUNK
        if last.action is Action.SUSPEND:
            queue.suspended = True
            asked = 0 if self._options.forever else last.delay or 0  # A daemon polls for its end.
            length = _LONGEST_BACKOFF if last.delay is None else max(asked, _SHORTEST_BACKOFF)
            self._back_off(queue, length, now)
        elif last.action is Action.RELEASE or (queue.drained and all(map(_is_again, outcomes))):
            self._back_off(queue, _SHORTEST_BACKOFF, now)

    def free_shared_slot(self) -> None:
        self._busy[Pool.THREADS] -= 1

    def returned(self, name: str, count: int) -> None:
        """So many claimed items were given back without having started."""
        queue = self._queues[name]
        queue.may_have_items = True
        self._items_left += count if queue.spec.counted else 0

    def hold_back(self, names: Iterable[str], until: float) -> None:
        """Leave these queues' slots to the others until then. Infinity means for this run."""
        for queue in (self._queues[name] for name in names):
            self._move_to_end_of_line(queue)
            queue.backoff_until = max(queue.backoff_until, until)
            if until == inf:
                queue.spent = inf

    # The rules

    def _budget_of(self, spec: QueueSpec) -> float:
        if self._options.forever:
            return inf
        return spec.budget or (DEFAULT_BUDGET if self._options.deadline == inf else inf)

    def _budget_end(self, queue: _QueueState, now: float) -> float:
        """When the queue's budget runs out, if the queue stays busy."""
        if queue.spent == inf:
            return -inf
        since = queue.busy_since if queue.busy_slots else now
        return min(self._options.deadline, since + queue.budget - queue.spent)

    def _can_start(self, queue: _QueueState, now: float) -> bool:
        allowed = self._items_left > 0 or queue.spec.pool is Pool.HOOKS
        return allowed and now < self._budget_end(queue, now)

    def _is_ready(self, queue: _QueueState, now: float) -> bool:
        return queue.may_have_items and queue.backoff_until <= now < self._budget_end(queue, now)

    def _claim_size(self, queue: _QueueState) -> int:
        spec = queue.spec
        measured = self._sizes.of(spec.code or spec.name, may_guess=spec.shares_slots)
        return max(1, min(measured, spec.largest_claim, queue.most_by_size))

    def _grant(self, queue: _QueueState, slots: int, limit: int) -> Grant:
        is_new = queue is not self._last_served
        return Grant(queue.spec.name, slots, limit, self._suspects(queue), is_new)

    def _with_followers(self, grants: list[Grant], room: int, now: float) -> list[Grant]:
        """Offer the last thread to the queues that got none, so that many share one commit."""
        served = {self._queues[grant.queue]: place for place, grant in enumerate(grants)}
        last = next((queue for queue in reversed(served) if queue.spec.shares_slots), None)
        if last is None or self._suspect or self._items_left < inf:
            return grants
        grant = grants[served[last]]
        if grant.slots == 1 and grant.limit > 1:
            waiting = (q for q in self._eligible_queues(Pool.THREADS, now) if q not in served)
            sharing = takewhile(lambda queue: queue.spec.shares_slots, waiting)
            chosen = islice(sharing, max(0, min(room, _MOST_FOLLOWERS)))
            followers = [self._grant(queue, 0, self._claim_size(queue)) for queue in chosen]
            grants[served[last]] = grant._replace(followers=followers)
        return grants

    def _open_pools(self, now: float) -> dict[Pool, int]:
        if not self.queues_open:
            waiting = any(self._is_ready(queue, now) for queue in self._serving_order[Pool.HOOKS])
            if (waiting or self._busy.total()) and now < self._hooks_first_until:
                return {Pool.HOOKS: 1}
            self.queues_open = True
        return self._slots

    def _plan_ahead(self, now: float, has_room: bool) -> list[Grant]:
        """The database can lease a queue's next chunk while Python works on the last one."""
        for queue in self._claiming_ahead if has_room and self._items_left == inf else ():
            if queue.may_claim_ahead and queue.busy_slots and self._is_ready(queue, now):
                queue.may_claim_ahead = False
                return [
                    Grant(queue.spec.name, 0, queue.spec.chunk_size or 1, Suspects.LEAVE, False)
                ]
        return []

    def _eligible_queues(self, pool: Pool, now: float) -> Iterable[_QueueState]:
        if self._suspect and self._is_ready(queue := self._suspect.queue, now):
            is_idle, has_waited = not self._busy.total(), now >= self._suspect.until
            if queue.spec.pool is pool:
                return [queue] if is_idle or has_waited else []
            if is_idle or not has_waited:
                return []
        if self._time_slice and now < self._time_slice.until:
            queue = self._time_slice.queue
            if queue.spec.pool is pool and self._is_ready(queue, now):
                return [queue]
        return (q for q in self._serving_order[pool] if q.may_have_items and self._is_ready(q, now))

    def _suspects(self, queue: _QueueState) -> Suspects:
        if not (self._suspect and self._suspect.queue is queue):
            return Suspects.LEAVE
        return Suspects.TAKE if self._busy.total() else Suspects.ISOLATE

    def _note_suspect(self, queue: _QueueState, result: ClaimResult, now: float) -> None:
        waiting = self._suspect
        is_waiting = waiting is not None and waiting.queue is queue
        is_stopped = result.met_suspect and not result.items and not is_waiting
        if is_stopped or (result.isolated and result.more):
            # Suspects mostly come in a row, so an isolated one is followed by a look for the next.
            if is_waiting or not (waiting and self._is_ready(waiting.queue, now)):
                self._suspect = _Preference(queue, now + _ISOLATION_WAIT)
        elif is_waiting and (result.items or not result.met_suspect):
            self._suspect = None

    def _take_slots(self, queue: _QueueState, slots: int, at: float) -> None:
        if not queue.busy_slots:
            queue.busy_since = at
        queue.busy_slots += slots
        self._busy[queue.spec.pool] += slots
        if queue.spec.pool is not Pool.HOOKS:
            self._move_to_end_of_line(queue)

    def _share_slot(self, grants: list[Grant], results: list[ClaimResult], at: float) -> None:
        """Each queue pays a part of the time that claiming took, and later for its own items."""
        self._busy[Pool.THREADS] += 1
        part = (self._clock() - at) / len(results)
        for grant, result in zip(grants, results, strict=False):
            queue = self._queues[grant.queue]
            queue.note_claim(result)
            queue.spent += part
            self._serve(queue, result.items, at)

    def _serve(self, queue: _QueueState, items: list[ClaimedItem], at: float) -> None:
        self._items_left -= len(items) if queue.spec.counted else 0
        sizes = [item.size for item in items[:: len(items) // 8 + 1]]
        average = sum(sizes) / len(sizes) or 1
        queue.most_by_size = 1 if items[0].flags else int(CLAIM_BYTES / average)
        if queue.spec.pool is not Pool.HOOKS:
            self._last_served = queue

    def _start_time_slice(self, queue: _QueueState, at: float) -> None:
        current = self._time_slice
        has_slice = current and current.queue is queue and at < current.until
        if self._options.forever and queue.spec.budget and not has_slice:
            self._time_slice = _Preference(queue, at + queue.spec.budget)

    def _move_to_end_of_line(self, queue: _QueueState) -> None:
        line = self._serving_order[queue.spec.pool]
        line[queue] = line.pop(queue)

    def _back_off(self, queue: _QueueState, length: float, now: float) -> None:
        left = min(_LONGEST_BACKOFF, self._budget_end(queue, now) - now)
        if self._options.forever or length < left:
            queue.backoff_until, queue.may_have_items = now + length, True
            queue.spent += length
        else:
            queue.spent = inf


def _shares(items: list[ClaimedItem], size: int, spec: QueueSpec) -> list[list[ClaimedItem]]:
    """If groups are limited, the consecutive items of one are a single lease, for a single slot."""
    shares, start = [], 0
    while start < len(items):
        stop = start + size
        group = spec.limits_groups and stop < len(items) and items[stop - 1].group
        while group and stop < len(items) and items[stop].group == group:
            stop += 1
        shares.append(items[start:stop])
        start = stop
    return shares


def _is_again(outcome: Outcome) -> bool:
    return outcome.action is Action.REQUEUE and not (outcome.delay or outcome.move_to)
