"""Queues of one backend that are recorded and claimed together, and the claims held on them.

Only the loop's thread changes a set. The watchdog reads its `claims`.
"""

from collections.abc import Iterable
from math import inf
from time import monotonic
from typing import Any

from queue_service.backends.base import Backend
from queue_service.backends.records import ClaimResult
from queue_service.queues.item import CHECK_INTERVAL
from queue_service.runner.outage import Outage
from queue_service.runner.poller import Poller
from queue_service.runner.slot_claim import RETRY_LOCKED, PendingWrites, SlotClaim
from queue_service.runner.slot_work import SlotWork

#: We ask whether an item was cancelled only once it has run for this many seconds.
_WORTH_CANCELLING = 0.05


class QueueSet:
    def __init__(self, backend: Backend, names: list[str], poll_interval: float) -> None:
        self.backend, self.names = backend, dict.fromkeys(names)
        self.poller, self.outage = Poller(backend, names, poll_interval), Outage()
        #: What the backend wants to be reminded of in each queue's next claim.
        self.resume_points: dict[str, Any] = {}
        #: The claims that are not fully recorded, each with whether its slot has been freed.
        self.claims: dict[SlotClaim, bool] = {}
        #: By queue, a chunk that is claimed ahead and has no slot yet. It is among the claims too.
        self.ahead: dict[str, tuple[ClaimResult, SlotClaim]] = {}
        #: For each of those claims that shares its slot with others, that slot.
        self.shared: dict[SlotClaim, SlotWork] = {}
        #: Outcomes whose items another transaction had locked.
        self.postponed: list[PendingWrites] = []
        self._poll_interval = poll_interval
        self._retry_locked_at = self._check_at = 0.0

    @property
    def running(self) -> list[SlotClaim]:
        return [claim for claim, is_freed in self.claims.items() if not is_freed]

    @property
    def busy_slots(self) -> int:
        """Any thread may ask. A slot counts until its outcomes are recorded."""
        return len({self.shared.get(claim, claim) for claim in list(self.claims)})

    @property
    def due_at(self) -> float:
        """When the backend must next be polled or written to."""
        moments = [0 if is_freed else claim.write_at for claim, is_freed in self.claims.items()]
        moments += [self.poller.due_at, self._retry_locked_at if self.postponed else inf]
        return max(self.outage.retry_at, min(moments))

    def free_slots(self) -> list[SlotClaim]:
        """Return the claims that have finished since the last call.

        Those that share a slot wait for each other, to share a commit too, unless one is slow.
        """
        waiting = set()
        for slot in set(self.shared.values()):
            if slot.is_slow:
                slot.skip_followers()
            elif not slot.finished:
                waiting.update(slot.claims)
        finished = [claim for claim in self.running if claim.finished and claim not in waiting]
        self.claims |= dict.fromkeys(finished, True)
        return finished

    def forget(self, claim: SlotClaim) -> None:
        del self.claims[claim]
        self.shared.pop(claim, None)

    def give_back_ahead(self, names: Iterable[str]) -> None:
        for name in self.ahead.keys() & names:
            _, claim = self.ahead.pop(name)
            claim.finish()
            self.claims[claim] = True

    def due_writes(self, now: float, *, is_closing: bool) -> dict[SlotClaim, PendingWrites]:
        stale = [n for n, (_, claim) in self.ahead.items() if is_closing or now >= claim.write_at]
        self.give_back_ahead(stale)
        return {
            claim: claim.pending_writes(is_final=is_freed)
            for claim, is_freed in self.claims.items()
            if is_freed or now >= claim.write_at
        }

    def due_retries(self, now: float, writes: list[PendingWrites]) -> list[PendingWrites]:
        """The postponed outcomes, if it is time. An ordered item's must go with those after it."""
        tokens = {each.token for each in self.postponed if each.queue.options.limits.ordered}
        is_due = now >= self._retry_locked_at or any(each.token in tokens for each in writes)
        return self.postponed if is_due else []

    def postpone(self, locked: list[PendingWrites], now: float, *, were_retried: bool) -> None:
        if locked:
            self._retry_locked_at = now + RETRY_LOCKED
        self.postponed = locked if were_retried else self.postponed + locked

    def postponed_ids(self, name: str) -> list[int]:
        return [
            item.id for each in self.postponed if each.queue.name == name for item in each.items
        ]

    def check_for_cancels(self) -> None:
        if monotonic() < self._check_at:
            return
        self._check_at = monotonic() + CHECK_INTERVAL
        slow: dict[int, dict[int, SlotClaim]] = {}
        for claim in self.running:
            for item_id in claim.running_ids if claim.running_for() > _WORTH_CANCELLING else ():
                slow.setdefault(claim.token, {})[item_id] = claim
        for token, claims in slow.items():
            for item_id, cancelled in self.backend.unwanted(token, list(claims)).items():
                claims[item_id].note_unwanted(item_id, cancelled=cancelled)

    def split_off(self, name: str) -> "QueueSet":
        """Move this queue to a set of its own, so that its trouble stops no other."""
        own = QueueSet(self.backend, [name], self._poll_interval)
        del self.names[name]
        own.claims = {c: is_freed for c, is_freed in self.claims.items() if c.queue.name == name}
        self.claims = {c: is_freed for c, is_freed in self.claims.items() if c not in own.claims}
        own.shared = self.shared  # The other claims of a slot may stay here, so both keep it.
        own.postponed = [each for each in self.postponed if each.queue.name == name]
        self.postponed = [each for each in self.postponed if each.queue.name != name]
        if name in self.ahead:
            own.ahead[name] = self.ahead.pop(name)
        return own
