"""One transaction of the drain loop: record what has finished, renew what has not, claim more."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from queue_service.runner import recovery
from queue_service.runner.claim import Claim, Settlement, running_here
from queue_service.runner.lane import Lane
from queue_service.runner.recording import Recording
from queue_service.runner.rota import Rota
from queue_service.runner.shift import Casualty
from queue_service.runner.source import Haul, Request
from queue_service.storage import queues


@dataclass
class Exchange:
    """Calling it does the work. It starts afresh each time, since a deadlock calls it again."""

    rota: Rota
    claims: Sequence[Claim]
    casualties: Mapping[Lane, Sequence[Casualty]]
    limits: Mapping[Lane, int]
    crowded: bool
    #: The lane whose statements are being run, so that a refused one is laid at its door.
    lane: Lane | None = None

    def __call__(self, tx: Any) -> None:
        # Only now, after any wait for the lock, do we ask which leases are due for renewal.
        self.asked_at = now = monotonic()
        self.recording = Recording(tx)
        self.hauls: dict[Lane, Haul] = {}
        self.settlements = {
            claim: claim.settlement(now) for claim in self.claims if claim.is_due(now)
        }
        by_lane: dict[Lane, list[Settlement]] = defaultdict(list)
        for claim, settlement in self.settlements.items():
            by_lane[claim.lane].append(settlement)
        for lane, casualties in self.casualties.items():
            by_lane[lane] += recovery.settle(tx, lane.worker, casualties)
        # In one order everywhere, so that runners cannot deadlock over the rows of two queues.
        for lane in sorted({*by_lane, *self.limits}, key=lambda lane: lane.name):
            self.lane = lane
            if lane in by_lane:
                self.recording.record(lane, by_lane[lane])
            if lane in self.limits and not any(haul.alone for haul in self.hauls.values()):
                self._claim(tx, lane)
        self.lane = None

    def _claim(self, tx: Any, lane: Lane) -> None:
        crowded = self.crowded or any(haul.rows for haul in self.hauls.values())
        here = running_here(lane)
        request = Request(
            self.limits[lane],
            crowded,
            self.rota.is_impatient(self.asked_at),
            frozenset(claim.item_id for claim in here),
            sum(claim.is_unleased for claim in here),
        )
        haul = self.hauls[lane] = lane.source.claim(tx, request)
        if haul.rows and not lane.worker.is_hook and self.rota.latest is not lane:
            moment = self.rota.serve(lane, haul.since)
            if tx and haul.more:  # a queue that is now empty can starve no other in the next run
                queues.mark_served(tx, lane.name, moment)
