"""Turns pending writes into as few changes as possible, and reports on them once they are made."""

import logging
from collections.abc import Mapping, Sequence

from queue_service.backends.records import DONE, Action, Change, ClaimedItem, Outcome
from queue_service.runner.claim import PendingWrites
from queue_service.runner.executor import Executor
from queue_service.runner.report import Report

log = logging.getLogger("queue_service")

_UNSTARTED = Outcome(Action.RELEASE)
_LOGGED = {
    Action.DONE: (logging.DEBUG, "done"),
    Action.COMMITTED: (logging.DEBUG, "done"),
    Action.RETRY: (logging.WARNING, "will be retried\n"),
    Action.FAIL: (logging.ERROR, "failed for good\n"),
    Action.LOST: (logging.WARNING, "its lease was lost"),
}


class Recording:
    def __init__(self, writes: Sequence[PendingWrites]) -> None:
        self._writes = writes
        # Items of one token that have the very same outcome share a change.
        self._items: dict[tuple[str, int, Outcome], list[ClaimedItem]] = {}
        durations = {}
        for pending in writes:
            durations[pending.token] = pending.duration
            if pending.outcomes.count(DONE) == len(pending.outcomes):
                self._add(pending, DONE, pending.items)
            else:
                for item, outcome in zip(pending.items, pending.outcomes, strict=True):
                    self._add(pending, outcome, [item])
            self._add(pending, _UNSTARTED, pending.unstarted)
            if pending.running:
                self._add(pending, Outcome(Action.RENEW, pending.lease_time), [pending.running])
        self.changes = [
            Change(queue, token, [item.id for item in items], outcome, durations[token])
            for (queue, token, outcome), items in self._items.items()
        ]

    def renewed(self, matched: list[int]) -> set[int]:
        """The ids of the items whose leases were renewed, given what `Backend.record` returned."""
        made = zip(self.changes, matched, strict=True)
        return {c.ids[0] for c, count in made if count and c.outcome.action is Action.RENEW}

    def report(self, matched: list[int], executors: Mapping[str, Executor]) -> Report:
        """Count the outcomes that were stored, and log them."""
        counted = (pending for pending in self._writes if executors[pending.queue].spec.counted)
        report = Report(started=sum(len(pending.items) for pending in counted))
        for ((queue, _, outcome), items), count in zip(self._items.items(), matched, strict=True):
            if outcome.action not in _LOGGED:
                continue
            if count:
                executors[queue].count(report, outcome, items[:count])
            level, text = _LOGGED[outcome.action if count else Action.LOST]
            for item in items if log.isEnabledFor(level) else ():
                about = {"queue": queue, "item_id": item.id, "attempt": item.attempts + 1}
                detail = text + outcome.error * text.endswith("\n")
                log.log(level, "%r item %s attempt %s: %s", *about.values(), detail, extra=about)
        return report

    def _add(self, pending: PendingWrites, outcome: Outcome, items: list[ClaimedItem]) -> None:
        if items:
            self._items.setdefault((pending.queue, pending.token, outcome), []).extend(items)
