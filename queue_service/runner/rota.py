"""Decides whose turn it is, and when there is nothing left to wait for."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from math import ceil, inf
from time import monotonic
from typing import NamedTuple

from queue_service.runner.claim import Claim
from queue_service.runner.lane import DEFAULT_BUDGET, LARGEST_CLAIM, Lane, Pace, Pool
from queue_service.runner.shift import HOOK_SLOTS, Milestone, Shift
from queue_service.runner.source import Haul
from queue_service.runner.worker import Worker

#: Seconds for which a suspect waits for the process to fall idle. After that it runs beside the
#: others, uncharged: if it kills them all, it is first in line in the next process.
_CLEARING_TIME = 2.0


class Share(NamedTuple):
    """How many slots a lane gets, and how many items it asks for."""

    slots: int
    limit: int


class Rota:
    def __init__(self, workers: Sequence[Worker], shift: Shift) -> None:
        paces: dict[int, Pace] = defaultdict(Pace)
        self.lanes = [Lane(worker, shift, paces[worker.function.identity]) for worker in workers]
        #: For each pool its lanes, the least recently served first.
        self._lines = {
            pool: dict.fromkeys(lane for lane in self.lanes if lane.pool is pool) for pool in Pool
        }
        self._served: dict[str, int] = {}
        self._served_at = 0
        self._shift = shift
        #: How many more items may start.
        self.room = inf if shift.items_limit is None else shift.items_limit - shift.report.started
        now = monotonic()
        # Hooks go first, one by one, but only for half of the time. Then everything runs at once.
        head_start = DEFAULT_BUDGET if shift.deadline == inf else (shift.deadline - now) / 2
        self._hooks_first_until = now if shift.forever or shift.relief else now + head_start
        self._open = False
        self._turn: tuple[Lane, float] | None = None
        self._clearing: tuple[Lane, float] | None = None
        #: The lane that was served last.
        self.latest: Lane | None = None

    def plan(self, running: Sequence[Claim], now: float) -> dict[Lane, Share]:
        """Share out the free slots."""
        if self._shift.board.stopping or any(claim.alone for claim in running):
            return {}
        busy = Counter(claim.lane.pool for claim in running)
        plan, room, places = {}, self.room, self._shift.board.room
        for pool, total in self._capacity(running, now).items():
            free = max(0, min(total - busy[pool], places))
            places -= free
            lanes = list(islice(self._contenders(pool, running, now), free))
            for place, lane in enumerate(lanes):
                slots = 1 if pool is Pool.HOOKS else ceil(free / (len(lanes) - place))
                limit = min(slots * lane.size, max(LARGEST_CLAIM, slots))
                if pool is not Pool.HOOKS:
                    limit = int(min(limit, room))
                    room -= limit if lane.worker.counted else 0
                if limit > 0:
                    plan[lane] = Share(slots, limit)
                free -= slots
        return plan

    def is_impatient(self, now: float) -> bool:
        return self._clearing is not None and now >= self._clearing[1]

    def serve(self, lane: Lane, moment: int) -> int:
        """Send the lane to the back. Return `moment`, on the database's clock, made unique."""
        self.send_back([lane])
        self.latest, self._served_at = lane, max(moment, self._served_at + 1)
        return self._served_at

    def send_back(self, lanes: Iterable[Lane]) -> None:
        for lane in lanes:
            line = self._lines[lane.pool]
            line[lane] = line.pop(lane)

    def recall(self, served: Mapping[str, int]) -> None:
        """Line the queues up by when earlier runs last served them."""
        self._served |= served
        if self.latest is None:
            for pool in (Pool.THREADS, Pool.TASKS):
                order = sorted(self._lines[pool], key=lambda lane: self._served.get(lane.name, 0))
                self._lines[pool] = dict.fromkeys(order)

    def took(self, lane: Lane, haul: Haul, now: float) -> None:
        if haul.suspect and not haul.rows:
            self._clearing = self._clearing or (lane, now + _CLEARING_TIME)
        elif self._clearing and self._clearing[0] is lane:
            self._clearing = None
        if not haul.rows:
            return
        if lane.worker.counted:
            self.room -= len(haul.rows)
        in_turn = self._turn and self._turn[0] is lane and now < self._turn[1]
        if self._shift.forever and lane.policy.budget and not in_turn:
            self._turn = lane, now + lane.policy.budget

    def wants_items(self, lane: Lane, now: float) -> bool:
        """Whether the lane could still start an item in this run."""
        allowed = self.room > 0 or lane.pool is Pool.HOOKS
        return allowed and now < lane.end(now) and not self._shift.board.stopping

    def moments(self) -> Iterable[float]:
        """When the plan may change without anything else happening."""
        yield from (lane.resting_until for lane in self.lanes if lane.hopeful)
        yield self._hooks_first_until
        yield self._shift.deadline
        if self._clearing:
            yield self._clearing[1]

    def _capacity(self, running: Sequence[Claim], now: float) -> dict[Pool, int]:
        if not self._open:
            hooks_left = running or any(lane.is_eager(now) for lane in self._lines[Pool.HOOKS])
            if hooks_left and now < self._hooks_first_until:
                return {Pool.HOOKS: 1}
            self._open = True
            self._shift.tell(Milestone.QUEUES_OPEN)
        shift = self._shift
        return {Pool.HOOKS: HOOK_SLOTS, Pool.THREADS: shift.threads, Pool.TASKS: shift.tasks}

    def _contenders(self, pool: Pool, running: Sequence[Claim], now: float) -> Iterable[Lane]:
        if self._clearing and (lane := self._clearing[0]).is_eager(now):
            ready = lane.pool is pool and (not running or self.is_impatient(now))
            return [lane] if ready else []
        # In a daemon, a queue with a budget keeps its slots for that long.
        if self._turn and now < self._turn[1]:
            lane = self._turn[0]
            if lane.pool is pool and lane.is_eager(now):
                return [lane]
        return (lane for lane in self._lines[pool] if lane.hopeful and lane.is_eager(now))
