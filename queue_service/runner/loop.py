"""The one loop behind `queue-cron`, `cron`, `run` and `process_batch`.

It has a thread of its own, and is the only part of a runner that talks to backends. Each time round
it polls, asks the dispatcher for a plan, records outcomes and claims items in one call to each
backend, and hands the new claims to the slots.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, takewhile
from math import inf
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from queue_service.backends.base import Backend
from queue_service.backends.records import (
    NOT_STARTED,
    Action,
    ClaimedItem,
    ClaimRequest,
    ClaimResult,
    Recorded,
)
from queue_service.errors import DatabaseBusy, DatabaseError, SetupError
from queue_service.runner import watchdog
from queue_service.runner.dispatcher import Dispatcher, Grant
from queue_service.runner.executor import Executor
from queue_service.runner.inline import InlineSlots
from queue_service.runner.options import HOOK_SLOTS, RunOptions
from queue_service.runner.outage import WAIT_FOR_LOCK
from queue_service.runner.poller import SHORTEST_INTERVAL
from queue_service.runner.process_health import ProcessHealth
from queue_service.runner.queue_set import QueueSet
from queue_service.runner.recording import Recording
from queue_service.runner.recovery import Milestone, Supervision, recover, statuses_of
from queue_service.runner.report import Report
from queue_service.runner.slot_claim import PendingWrites, SlotClaim, running_here
from queue_service.runner.slot_table import SlotTable
from queue_service.runner.slot_work import ClaimToRun, SlotWork
from queue_service.runner.slots import Slots

log = logging.getLogger("queue_service")

#: The order to stop is a flag in shared memory, so the loop never sleeps for longer than this.
_LONGEST_SLEEP = 0.2
_SLOW_POLL_INTERVAL = 0.5
#: These put items back in their places, so the next claim must not resume beyond them.
_BACK_AT_THE_HEAD = (Action.RELEASE, Action.SPLIT, Action.SUSPEND)


class Runner:
    def __init__(
        self,
        executors: Sequence[Executor],
        options: RunOptions,
        supervision: Supervision | None = None,
        *,
        listen: bool = False,
        find_more: Callable[[], bool] | None = None,
    ) -> None:
        """With `listen`, it polls often, and at once when a backend says that it has new items.

        `find_more` is called before the run ends, and returns whether it has made items ready.
        """
        self._find_more, self._started_when_asked = find_more, -1
        supervision = supervision or Supervision(SlotTable(options.slots, supervised=False))
        self._executors = {executor.queue.name: executor for executor in executors}
        self._forever, self._listen = options.forever, listen
        self._slot_table, self._send = supervision.table, supervision.send
        self._orphans = supervision.orphans_of(self._executors)
        self._dispatcher = Dispatcher(
            [executor.spec for executor in executors],
            supervision.remaining(options),
            monotonic,
            spent=supervision.spent(self._orphans),
            hooks_first=not (options.forever or supervision.earlier),
        )
        names: dict[Backend, list[str]] = {}
        for executor in executors:
            names.setdefault(executor.queue.backend, []).append(executor.queue.name)
        self._queue_sets = [
            QueueSet(backend, own, backend.poll_interval if listen else _SLOW_POLL_INTERVAL)
            for backend, own in names.items()
        ]
        #: Other threads wake the loop through this, with something for it to call or with None.
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._slots = Slots(options.threads + HOOK_SLOTS, partial(self._inbox.put, None))
        if any(backend.needs_one_thread() for backend in names):
            self._slots = InlineSlots()
        self._unsent = {Milestone.RECOVERED, Milestone.QUEUES_OPEN}
        self._ended = threading.Event()
        self._report = Report()
        self._locked_since = 0.0
        self._error: BaseException | None = None

    def run(self) -> Report:
        """Run items on the calling thread, and on others if the options allow more at once."""
        self._health = ProcessHealth(self._slot_table)
        self._health.check()
        try:
            self._loop() if isinstance(self._slots, InlineSlots) else self._run_on_threads()
        finally:
            self._health.close()
        if problem := self._health.problem:
            if not self._slot_table.supervised:
                raise SetupError(f"This process {problem}. Find the leak, and restart it.")
            log.warning("A runner process %s, and is being replaced.", problem)
        if self._error:
            raise self._error
        return self._report

    def stop(self) -> None:
        """Let running items finish, and give back the rest. Any thread may call this."""
        self._slot_table.close()
        self._inbox.put(None)

    def notify(self, names: Sequence[str] = ()) -> None:
        """There may be new items, perhaps in these queues. Any thread may call this."""

        def take_note() -> None:
            self._dispatcher.found_items(names)
            for queues in self._queue_sets:
                queues.poller.poll_soon(wait=SHORTEST_INTERVAL * any(names))

        self._inbox.put(take_note)

    def _run_on_threads(self) -> None:
        loop = _start_thread("loop", self._loop)
        try:
            _start_thread("watchdog", self._watch)
            self._slots.serve()
        except BaseException:
            self._slot_table.close(stopping=True)
            self._slots.drop_caller()
            self._inbox.put(None)
            raise
        finally:
            loop.join()

    def _watch(self) -> None:
        timeouts = watchdog.Watchdog()
        while not self._ended.wait(watchdog.INTERVAL):
            claims = self._claims()
            timeouts.check(claims, sum(queues.busy_slots for queues in list(self._queue_sets)))
            self._health.check()
            if any(claim.write_at == 0 for claim in claims):
                self._inbox.put(None)

    def _loop(self) -> None:
        try:
            for queues in self._queue_sets if self._listen else ():
                _start_thread("listener", queues.backend.listen, self.notify, self._ended)
            while True:
                asked_for_items = self._step()
                if self._is_over() and not self._found_more():
                    break
                self._wait(0 if asked_for_items else self._idle_time())
        except BaseException as error:
            self._error = error
            self._slot_table.close()
        finally:
            self._slots.close()
            self._ended.set()

    def _step(self) -> bool:
        for queues in self._queue_sets:
            for claim in queues.free_slots():
                self._note_finished(queues, claim)
        for queues in self._reachable():
            if monotonic() >= queues.poller.due_at:
                with self._handling_outage(queues, writing=False):
                    self._poll(queues)
            with self._handling_outage(queues, writing=False):
                queues.check_for_cancels()
        grants = [] if self._slot_table.closed else self._dispatcher.plan(self._slot_table.room)
        asked_for_items = False
        for queues in self._reachable():
            with self._handling_outage(queues, writing=True):
                own = [grant for grant in grants if grant.queue in queues.names]
                self._record_and_claim(queues, own)
                asked_for_items = asked_for_items or bool(own)
        self._slot_table.note_requests([])
        self._reached(Milestone.RECOVERED, not self._orphans)
        self._reached(Milestone.QUEUES_OPEN, self._dispatcher.queues_open)
        return asked_for_items

    def _note_finished(self, queues: QueueSet, claim: SlotClaim) -> None:
        outcomes = self._executors[name := claim.queue.name].outcomes_of(claim)
        slot = queues.shared.get(claim)
        self._dispatcher.finished(name, outcomes, claim.duration, is_shared=slot is not None)
        if slot and slot.count_out():
            self._dispatcher.free_shared_slot()
        if outcomes and not outcomes[-1].succeeded:
            queues.give_back_ahead([name])

    def _poll(self, queues: QueueSet) -> None:
        names = [] if self._slot_table.closed else self._dispatcher.worth_polling(queues.names)
        # A poll tells nothing about one particular item, so that is simply claimed.
        particular = [name for name in names if self._executors[name].item_id]
        self._dispatcher.found_items(queues.poller.poll([] if particular else names) + particular)
        self._dispatcher.order_by(
            {n: t for s in self._queue_sets for n, t in s.poller.last_served.items()}
        )
        if names:
            queues.outage.end(writing=False)

    def _record_and_claim(self, queues: QueueSet, grants: list[Grant]) -> None:
        began = monotonic()
        due = queues.due_writes(began, is_closing=self._slot_table.closed)
        writes = [self._executors[each.queue.name].expand_chunks(each) for each in due.values()]
        for name in self._orphans.keys() & queues.names.keys():
            writes += recover(self._executors[name], self._orphans[name])
        retried = queues.due_retries(began, writes)
        if writes and queues.outage.is_lock:
            grants = []  # A lock on one queue must not hold up outcomes and renewals.
        if not (writes or retried or grants):
            return
        recording = Recording(writes + retried)
        for change in recording.changes:
            if change.outcome.action in _BACK_AT_THE_HEAD:
                queues.resume_points.pop(change.queue, None)
        requests = [self._request(queues, g) for g in grants if g.queue not in queues.ahead]
        if self._slot_table.supervised:
            self._slot_table.note_requests(statuses_of(requests))
        try:
            recorded, results = queues.backend.record_and_claim(recording.changes, requests)
        except DatabaseError as error:
            if type(error) is not DatabaseError or len(queues.names) == 1:
                raise
            # The backend refused a statement for one of these queues, so each goes on by itself.
            names = {change.queue for change in recording.changes} | {g.queue for g in grants}
            self._queue_sets += map(queues.split_off, names)
            return
        queues.outage.end(writing=True)
        answers = {request.queue: result for request, result in zip(requests, results, strict=True)}
        to_start = {g.queue: self._to_start(queues, g, answers.get(g.queue), began) for g in grants}
        followers = {g.queue: self._followers(queues, g, answers.get(g.queue)) for g in grants}
        queues.postpone(recording.postponed(recorded), began, were_retried=bool(retried))
        if writes or retried:
            self._note_written(queues, due, recording.renewals(recorded), began)
            report = recording.report(recorded, self._executors)
            self._count(writes, report)
            # The supervisor takes a report as a sign of progress, which giving items back is not.
            if any(each.items or each.running for each in writes + retried):
                self._send(report)
            for each in self._queue_sets:
                each.poller.poll_soon(busy=any(to_start.values()))
        for name in filter(to_start.get, to_start):
            if followers[name]:
                slot = SlotWork((self._executors[name], to_start[name][0]), followers[name])
                queues.shared |= dict.fromkeys(slot.claims, slot)
                self._slots.start_on_thread(slot)
            else:
                self._slots.start(self._executors[name], to_start[name])

    def _to_start(
        self, queues: QueueSet, grant: Grant, result: ClaimResult | None, began: float
    ) -> list[SlotClaim]:
        """The claims for the grant's slots. There is no `result` if a chunk was claimed ahead."""
        name = grant.queue
        if result is None:
            if not grant.slots:
                return []
            result, claim = queues.ahead.pop(name)
            self._dispatcher.claimed(grant, result, began)
            return [claim]
        shares = self._dispatcher.claimed(grant, result, began) if grant.slots else [result.items]
        claims = self._hold(queues, name, result, shares)
        if claims and not grant.slots:
            queues.ahead[name] = result, claims.pop()
        return claims

    def _followers(
        self, queues: QueueSet, grant: Grant, result: ClaimResult | None
    ) -> list[ClaimToRun]:
        answered = zip(grant.followers, result.followers if result else (), strict=False)
        return [
            (self._executors[follower.queue], claim)
            for follower, own in answered
            for claim in self._hold(queues, follower.queue, own, [own.items])
        ]

    def _hold(
        self, queues: QueueSet, name: str, result: ClaimResult, shares: list[list[ClaimedItem]]
    ) -> list[SlotClaim]:
        """Make a claim of each share of the result's items, and look after it from now on."""
        executor = self._executors[name]
        queues.resume_points[name] = result.resume_point
        context = self._dispatcher.budget_end(name), self._slot_table, self._health
        calls = filter(None, map(executor.calls_for, shares))
        claims = [SlotClaim(executor.queue, result, each, *context) for each in calls]
        queues.claims |= dict.fromkeys(claims, False)
        return claims

    def _request(self, queues: QueueSet, grant: Grant) -> ClaimRequest:
        executor = self._executors[grant.queue]
        here, options = running_here(executor.queue), executor.queue.options
        limits, limit = options.limits, grant.limit
        if limits.concurrency:
            # A timed-out call runs on without a lease. It may lose that while we are claiming.
            free, unleased = limits.concurrency - len(here), sum(c.is_unleased for c in here)
            limits = limits._replace(concurrency=limits.concurrency - unleased if free > 0 else 0)
            limit = limit if options.chunk_size else max(1, min(limit, free))
        running = (claim.running_ids for claim in here)
        return ClaimRequest(
            grant.queue,
            limit,
            executor.lease_time(),
            limits,
            grant.slots or 1,
            is_chunk=bool(options.chunk_size),
            max_wait=options.max_wait if self._forever else 0,
            batch=executor.batch,
            suspects=grant.suspects,
            running=frozenset(chain(queues.postponed_ids(grant.queue), *running)),
            item_id=executor.item_id,
            starts_turn=grant.starts_turn,
            resume_point=queues.resume_points.get(grant.queue),
            keep=options.keep,
            followers=[
                self._request(queues, follower)
                for follower in takewhile(lambda each: each.queue in queues.names, grant.followers)
            ],
        )

    def _note_written(
        self,
        queues: QueueSet,
        due: dict[SlotClaim, PendingWrites],
        renewals: dict[int, Recorded],
        began: float,
    ) -> None:
        for claim, pending in due.items():
            renewal = renewals[pending.running[0].id] if pending.running else Recorded(0)
            renewed_at = began if renewal.applied else None
            claim.written(pending, renewed_at=renewed_at, is_locked=bool(renewal.locked))
            returned = sum(len(item.ids) for item in pending.unstarted)
            if returned := returned + pending.outcomes.count(NOT_STARTED):
                self._dispatcher.returned(pending.queue.name, returned)
            if pending.is_final:
                queues.forget(claim)

    def _count(self, writes: list[PendingWrites], report: Report) -> None:
        for pending in writes:
            self._orphans.pop(name := pending.queue.name, None)
            started = len(pending.items) - pending.outcomes.count(NOT_STARTED)
            started *= self._executors[name].spec.counted
            report.add(Report(started=started, spent={name: self._dispatcher.spent(name)}))
        self._report.add(report)

    @contextmanager
    def _handling_outage(self, queues: QueueSet, *, writing: bool) -> Iterator[None]:
        """Keep outcomes until the backend is back. A run with an end soon gives it up instead."""
        began = monotonic()
        try:
            yield
        except DatabaseError as error:
            shared = any(other.backend is not queues.backend for other in self._queue_sets)
            queues.outage.extend(error, began, writing=writing, shared=shared)
            queues.give_back_ahead(queues.names)
            is_ending, running = not self._forever or self._slot_table.closed, queues.running
            gives_up = is_ending and queues.outage.is_too_long(has_outcomes=bool(queues.claims))
            for claim in running if not isinstance(error, DatabaseBusy) else ():
                if gives_up or monotonic() > claim.lapses_at:
                    claim.abort_transaction()
            gives_up = gives_up and not running
            self._dispatcher.hold_back(queues.names, inf if gives_up else queues.outage.retry_at)
            if gives_up:
                self._error = self._error or error
                self._queue_sets.remove(queues)
                self._orphans = {n: o for n, o in self._orphans.items() if n not in queues.names}
                self._unsent.discard(Milestone.RECOVERED)

    def _claims(self) -> list[SlotClaim]:
        """Any thread may call this."""
        return [claim for queues in list(self._queue_sets) for claim in list(queues.claims)]

    def _reachable(self) -> list[QueueSet]:
        return [queues for queues in self._queue_sets if queues.outage.retry_at <= monotonic()]

    def _reached(self, milestone: Milestone, is_reached: bool) -> None:
        if is_reached and milestone in self._unsent:
            self._unsent.remove(milestone)
            self._send(milestone)

    def _is_over(self) -> bool:
        if self._claims() or self._orphans:
            return False
        if locked := sum(
            len(each.items) for queues in self._queue_sets for each in queues.postponed
        ):
            self._locked_since = self._locked_since or monotonic()
            if monotonic() < self._locked_since + WAIT_FOR_LOCK:
                return False
            if not self._forever or self._slot_table.closed:
                log.warning("%s finished items stayed locked, and may run again.", locked)
        else:
            self._locked_since = 0
        unpolled = any(queues.poller.is_stale for queues in self._queue_sets)
        return self._slot_table.closed or not self._dispatcher.has_work(unpolled=unpolled)

    def _found_more(self) -> bool:
        """It asks again only after more items have run, so that the run does end."""
        started, self._started_when_asked = self._started_when_asked, self._report.started
        can_go_on = self._dispatcher.has_work(unpolled=True) and not self._slot_table.closed
        if not (self._find_more and can_go_on and started < self._report.started):
            return False
        with suppress(DatabaseError):  # The next run goes on with them.
            if self._find_more():
                for queues in self._queue_sets:
                    queues.poller.poll_soon()
                return True
        return False

    def _idle_time(self) -> float:
        moments = [self._dispatcher.changes_at(), *(queues.due_at for queues in self._queue_sets)]
        return max(0, min(min(moments) - monotonic(), _LONGEST_SLEEP))

    def _wait(self, timeout: float) -> None:
        with suppress(Empty):
            while True:
                if call := self._inbox.get(timeout=timeout):
                    call()
                timeout = 0


def _start_thread(name: str, target: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name=f"queue-service-{name}", daemon=True)
    thread.start()
    return thread
