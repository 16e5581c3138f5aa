"""Turns pending writes into as few changes as possible, and reports on them once they are made."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from queue_service.backends.records import (
    DONE,
    LOST,
    NOT_STARTED,
    Action,
    Change,
    ClaimedItem,
    Outcome,
    Recorded,
)
from queue_service.runner.executor import Executor
from queue_service.runner.report import Report
from queue_service.runner.slot_claim import PendingWrites

log = logging.getLogger("queue_service")

_LOGGED = {
    Action.DONE: (logging.DEBUG, "done"),
    Action.COMMITTED: (logging.DEBUG, "done"),
    Action.RETRY: (logging.WARNING, "will be retried\n"),
    Action.FAIL: (logging.ERROR, "failed for good\n"),
    Action.LOST: (logging.WARNING, "its lease was lost"),
}


class _Group(NamedTuple):
    """Items of one token that have the same outcome, and so share a change."""

    pending: PendingWrites
    outcome: Outcome
    items: list[ClaimedItem]


class Recording:
    def __init__(self, writes: Sequence[PendingWrites]) -> None:
        self._groups: dict[tuple[int, Outcome], _Group] = {}
        self._results: dict[int, bytes] = {}
        for pending in writes:
            for item in [*pending.items, *pending.running] if pending.reports else []:
                if report := pending.reports.get(item.id):
                    self._add(pending, Outcome(Action.REPORT, progress=report), [item])
            first = pending.outcomes[0] if pending.outcomes else DONE
            if first.result is None and pending.outcomes.count(first) == len(pending.outcomes):
                self._add(pending, first, pending.items)
            else:
                self._add_each(pending)
            self._add(pending, NOT_STARTED, pending.unstarted)
            if pending.running:
                self._add(pending, Outcome(Action.RENEW, pending.lease_time), pending.running)
        self.changes = [self._change(*group) for group in self._groups.values()]

    def renewals(self, recorded: list[Recorded]) -> dict[int, Recorded]:
        """What became of the renewal of each running item, by its id."""
        made = zip(self.changes, recorded, strict=True)
        return {c.ids[0]: answer for c, answer in made if c.outcome.action is Action.RENEW}

    def postponed(self, recorded: list[Recorded]) -> list[PendingWrites]:
        """The outcomes that are still to be stored, because their items were locked."""
        later = []
        for (pending, outcome, items), answer in zip(self._groups.values(), recorded, strict=True):
            if answer.locked and outcome.action not in (Action.RENEW, Action.REPORT):
                ids = set(answer.locked)
                locked = [item for item in items if item.id in ids]
                results = (self._results.get(item.id) for item in locked)
                outcomes = [replace(outcome, result=r) if r else outcome for r in results]
                later.append(
                    PendingWrites(
                        pending.queue, pending.token, locked, outcomes, [], pending.duration
                    )
                )
        return later

    def report(self, recorded: list[Recorded], executors: Mapping[str, Executor]) -> Report:
        """Count the outcomes that were stored, and log them."""
        report = Report()
        for (pending, outcome, items), answer in zip(self._groups.values(), recorded, strict=True):
            name, executor = pending.queue.name, executors[pending.queue.name]
            if answer.locked or answer.cancelled:
                _log(name, [item for item in items if item.id in answer.cancelled], None)
                others = {*answer.locked, *answer.cancelled}
                items = [item for item in items if item.id not in others]
            if outcome.action not in _LOGGED:
                continue
            if answer.applied:
                executor.count(report, outcome, items[: answer.applied])
            _log(name, items, outcome if answer.applied else LOST)
        return report

    def _add_each(self, pending: PendingWrites) -> None:
        with_results = []
        for item, outcome in zip(pending.items, pending.outcomes, strict=True):
            if outcome.result is None:
                self._add(pending, outcome, [item])
            else:
                self._results[item.id] = outcome.result
                with_results.append(item)
        self._add(pending, DONE, with_results)

    def _add(self, pending: PendingWrites, outcome: Outcome, items: list[ClaimedItem]) -> None:
        if items:
            group = self._groups.setdefault((pending.token, outcome), _Group(pending, outcome, []))
            group.items.extend(items)

    def _change(self, pending: PendingWrites, outcome: Outcome, items: list[ClaimedItem]) -> Change:
        name, _, options, _ = pending.queue
        ids, every = [item.id for item in items], self._results
        results = {n: every[n] for n in ids if n in every} if every and outcome is DONE else {}
        return Change(
            name,
            pending.token,
            ids,
            outcome,
            duration=pending.duration,
            keep=options.keep,
            results=results,
            ordered=options.limits.ordered,
        )


def _log(queue: str, items: list[ClaimedItem], outcome: Outcome | None) -> None:
    level, text = _LOGGED[outcome.action] if outcome else (logging.INFO, "cancelled")
    text += outcome.error if outcome and text.endswith("\n") else ""
    for item in items if log.isEnabledFor(level) else ():
        about = {"queue": queue, "item_id": item.id, "attempt": item.attempts + 1}
        log.log(level, "%r item %s attempt %s: %s", *about.values(), text, extra=about)
