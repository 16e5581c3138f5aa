"""The hooks of one service. Firing a tick is a transaction, so only one host ever wins it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from functools import partial
from typing import Any

from queue_service.backends import greenlets
from queue_service.backends.records import HOOK_QUEUES, ClaimedItem, Outcome
from queue_service.backends.sql import enqueue, failures, finish, hooks
from queue_service.backends.sql.backend import SQLBackend
from queue_service.backends.sql.database import RUNNER_TIMEOUT
from queue_service.backends.sql.hooks import HookState
from queue_service.backends.sql.transaction import Transaction
from queue_service.cron.triggers import CronTrigger, IntervalTrigger, Trigger
from queue_service.errors import NotFoundError, UsageError
from queue_service.queues.functions import TRANSACTIONAL, Function, examine
from queue_service.queues.names import check_name
from queue_service.queues.workers import HookKeywords, WorkerOptions, make_atomic
from queue_service.runner.around import AroundCalls
from queue_service.runner.calls import await_user
from queue_service.runner.dispatcher import Pool, QueueSpec
from queue_service.runner.executor import Executor
from queue_service.runner.report import Report
from queue_service.runner.slot_claim import ServedQueue, SlotClaim
from queue_service.schedule import Schedule, zone_of
from queue_service.times import SECOND, Duration, from_stamp, seconds
from queue_service.tracebacks import headline

_DEFAULTS: HookKeywords = {"max_attempts": 3}
_ALL = 1000  # A hook's queue never holds this many ticks.


@dataclass(frozen=True)
class HookStatus:
    name: str
    schedule: str
    timezone: str
    last_run: datetime | None
    duration: timedelta | None
    #: Of the last run, if it failed.
    last_error: str | None
    #: In the hook's zone. It is in the past if no cron has run since it fell due.
    next_tick: datetime
    #: Whether it runs on each main cron run, so that `next_tick` holds only for a daemon.
    each_run: bool


class Hook(Executor):
    """Its tick runs as the one item of a reserved queue, under the usual lease."""

    def __init__(
        self,
        name: str,
        function: Function,
        trigger: Trigger,
        zone: tzinfo,
        options: WorkerOptions,
        backend: SQLBackend,
        around_calls: AroundCalls,
    ) -> None:
        queue = ServedQueue(HOOK_QUEUES + name, backend, options, function.is_async)
        super().__init__(queue, QueueSpec(queue.name, Pool.HOOKS, largest_claim=1, counted=False))
        self.name, self.trigger, self._zone = name, trigger, zone
        self._function, self._around_calls = function, around_calls

    def call(self, claim: SlotClaim, item: ClaimedItem) -> Outcome:
        with self._around_calls.held(lambda: claim.committed_id == item.id):
            return self.call_function(self._function, claim, item, **self._arguments(item))

    async def call_async(self, claim: SlotClaim, item: ClaimedItem) -> Outcome:
        if self._function.transactional:
            return await greenlets.run_sync(self.call, claim, item)
        with self._around_calls.held(lambda: False):
            return self.done(await await_user(self._function.call, **self._arguments(item)))

    def count(self, report: Report, outcome: Outcome, items: Sequence[ClaimedItem]) -> None:
        if outcome.succeeded:
            report.add(Report(hooks_run=len(items)))
        else:
            problem = f"hook {self.name!r} failed: {headline(outcome.error)}"
            report.add(Report(hooks_failed=1, problems=[problem]))

    def last_tick(self, state: HookState, now: int) -> int | None:
        is_same = state.timetable == self.trigger.fingerprint
        is_valid = is_same and not self.trigger.starts_anew(state.last_tick, now)
        return state.last_tick if is_valid else None

    def fire_if_due(self, tx: Transaction, *, always: bool) -> int:
        """Return the last tick as it is now stored."""
        state, now = hooks.lock(tx, self.name), tx.now()
        last = self.last_tick(state, now)
        stored = 0 if self.trigger.starts_anew(state.last_tick, now) else state.last_tick
        tick = now if always else self.trigger.due(last, now)
        # During a rolling deploy, each release finds the other's schedule stored and so has no
        # `last`. It must still not fire a tick that the other has fired.
        if tick is not None and (last is not None or tick > stored):
            self.queue_tick(tx, tick)
        latest = max(tick or last or now, stored)
        hooks.set_tick(tx, self.name, self.trigger.fingerprint, latest)
        return latest

    def queue_tick(self, tx: Transaction, tick: int) -> None:
        """It replaces any earlier tick that nobody holds: of missed ticks, only the latest runs."""
        queue = self.queue.name
        finish.end_some(tx, queue, _ALL, spare_leased=True)
        failures.discard(tx, queue, failures.next_ids(tx, queue, 0, _ALL))
        enqueue.add_ready(tx, queue, b"%d" % tick)

    def status(self, state: HookState, now: int) -> HookStatus:
        next_tick = self.trigger.next_after(self.last_tick(state, now), now)
        return HookStatus(
            name=self.name,
            schedule=self.trigger.text,
            timezone=str(self._zone),
            last_run=self._local(state.last_run) if state.last_run else None,
            duration=timedelta(microseconds=state.duration) if state.last_run else None,
            last_error=state.error,
            next_tick=self._local(next_tick),
            each_run=self.trigger.each_run,
        )

    def _local(self, moment: int) -> datetime:
        return from_stamp(moment).astimezone(self._zone)

    def _arguments(self, item: ClaimedItem) -> dict[str, Any]:
        return {"tick": self._local(int(item.payload))} if "tick" in self._function.wants else {}


class Crontab:
    def __init__(self, backend: SQLBackend, zone: tzinfo, around_calls: AroundCalls) -> None:
        self._backend, self._database = backend, backend.database
        self._zone, self._around_calls = zone, around_calls
        self.hooks: dict[str, Hook] = {}

    def add(
        self,
        call: Callable[..., Any],
        schedule: str | Schedule | None,
        every: Duration | None,
        name: str | None,
        timezone: str | tzinfo | None,
        keywords: HookKeywords,
    ) -> None:
        for keyword in keywords.keys() - HookKeywords.__annotations__:
            raise TypeError(f"cron() got an unexpected keyword argument {keyword!r}")
        options = WorkerOptions(concurrency=1, **(_DEFAULTS | keywords))
        function = examine(call, ("tick", *TRANSACTIONAL), takes_data=False)
        name = check_name(function.name if name is None else name, "The hook's name")
        if options.atomic:
            make_atomic(function, self._backend)
        if name in self.hooks:
            raise UsageError(f"There is already a hook called {name!r}. Give one of them name=.")
        zone = self._zone if timezone is None else zone_of(timezone)
        if isinstance(schedule, Schedule):
            zone, schedule = schedule.timezone, schedule.expression
        trigger = _trigger(schedule, every, zone)
        self.hooks[name] = Hook(
            name, function, trigger, zone, options, self._backend, self._around_calls
        )
        if function.transactional:
            self._backend.expect_sessions()

    def named(self, names: Sequence[str]) -> list[Hook]:
        """Return these hooks, or all of them if no names are given."""
        for name in names:
            if name not in self.hooks:
                known = ", ".join(map(repr, self.hooks)) or "none"
                raise NotFoundError(f"No hook is called {name!r}. The app has: {known}.")
        return [hook for hook in self.hooks.values() if not names or hook.name in names]

    def fire_due(self, chosen: Sequence[Hook], *, main_run: bool) -> float:
        """Queue each tick that has come, and return the seconds until the next.

        It writes nothing unless a tick is due or a trigger is new.
        """
        now, states = self._read()
        upcoming = []
        for hook in chosen:
            last = hook.last_tick(states.get(hook.name, HookState()), now)
            always = main_run and hook.trigger.each_run
            if always or last is None or hook.trigger.next_after(last, now) <= now:
                fire = partial(hook.fire_if_due, always=always)
                last = self._database.write(fire, timeout=RUNNER_TIMEOUT)
            upcoming.append(hook.trigger.next_after(last, now))
        return (min(upcoming) - self._database.read(Transaction.now)) / SECOND if upcoming else 3600

    def force(self, chosen: Sequence[Hook]) -> None:
        """Queue a tick for this moment. The hooks' own ticks stay as they are."""

        def queue_ticks(tx: Transaction) -> None:
            for hook in sorted(chosen, key=lambda hook: hook.name):
                hooks.lock(tx, hook.name)
                hook.queue_tick(tx, tx.now())

        self._database.write(queue_ticks)

    def statuses(self) -> list[HookStatus]:
        now, states = self._read()
        return [
            hook.status(states.get(name, HookState()), now) for name, hook in self.hooks.items()
        ]

    def states(self) -> dict[str, HookState]:
        """What is stored of each hook, including those that this app does not register."""
        return self._database.read(hooks.states)

    def _read(self) -> tuple[int, dict[str, HookState]]:
        return self._database.read(lambda tx: (tx.now(), hooks.states(tx)), timeout=RUNNER_TIMEOUT)


def _trigger(schedule: str | None, every: Duration | None, zone: tzinfo) -> Trigger:
    if schedule is not None and every is not None:
        raise UsageError("A hook has both a schedule and every. Give one of them.")
    if schedule is not None:
        return CronTrigger(Schedule(schedule, zone))
    return IntervalTrigger(None if every is None else seconds(every, "every", positive=True))
