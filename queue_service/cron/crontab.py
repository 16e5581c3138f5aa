"""The hooks of one service. Firing a tick is a transaction, so only one host ever wins it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from functools import partial
from typing import Any

from queue_service.backends.sql import enqueue, failures, finish, hooks
from queue_service.backends.sql.backend import SQLBackend
from queue_service.backends.sql.database import RUNNER_TIMEOUT
from queue_service.backends.sql.hooks import HookState
from queue_service.backends.sql.transaction import Transaction
from queue_service.cron.hook import Hook
from queue_service.cron.schedule import Schedule, zone_of
from queue_service.cron.timetables import EachRun, Every, Scheduled, Timetable
from queue_service.errors import NotFoundError, UsageError
from queue_service.queues.functions import TRANSACTIONAL, examine
from queue_service.queues.names import check_name
from queue_service.queues.workers import HookKeywords, WorkerOptions
from queue_service.times import SECOND, Duration, from_stamp, seconds

_DEFAULTS: HookKeywords = {"max_attempts": 3}
_ALL = 1000  # more ticks than a hook's queue ever holds


@dataclass(frozen=True)
class HookStatus:
    name: str
    schedule: str
    timezone: str
    last_run: datetime | None
    duration: timedelta | None
    #: Of the last run, if it failed.
    last_error: str | None
    #: In the hook's zone. It is in the past if no cron has come by to fire it.
    next_tick: datetime
    #: Whether it runs on each main cron run, so that `next_tick` holds only for a daemon.
    each_run: bool


class Crontab:
    def __init__(self, backend: SQLBackend, timezone: str | tzinfo) -> None:
        self._backend, self._database = backend, backend.database
        self._zone = zone_of(timezone)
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
        if name in self.hooks:
            raise UsageError(f"There is already a hook called {name!r}. Give one of them name=.")
        zone = self._zone if timezone is None else zone_of(timezone)
        if isinstance(schedule, Schedule):
            zone, schedule = schedule.timezone, schedule.expression
        timetable = _timetable(schedule, every, zone)
        self.hooks[name] = Hook(name, function, timetable, zone, options, self._backend)
        if function.transactional:
            self._backend.expect_sessions()

    def named(self, names: Sequence[str]) -> list[Hook]:
        """These hooks, or all of them if no names are given."""
        for name in names:
            if name not in self.hooks:
                known = ", ".join(map(repr, self.hooks)) or "none"
                raise NotFoundError(f"No hook is called {name!r}. The app has: {known}.")
        return [hook for hook in self.hooks.values() if not names or hook.name in names]

    def fire_due(self, chosen: Sequence[Hook], *, main_run: bool) -> float:
        """Queue each tick that has come, and return the seconds until the next.

        It writes nothing unless a tick is due or a timetable is new.
        """
        now, states = self._read()
        upcoming = []
        for hook in chosen:
            last = _last_tick(hook, states.get(hook.name), now)
            always = main_run and isinstance(hook.timetable, EachRun)
            if always or last is None or hook.timetable.next_after(last, now) <= now:
                fire = partial(_fire_if_due, hook=hook, always=always)
                last = self._database.write(fire, timeout=RUNNER_TIMEOUT)
            upcoming.append(hook.timetable.next_after(last, now))
        return (min(upcoming) - self._database.read(Transaction.now)) / SECOND if upcoming else 3600

    def force(self, chosen: Sequence[Hook]) -> None:
        """Queue a tick for this moment. The hooks' own ticks stay as they are."""

        def queue_ticks(tx: Transaction) -> None:
            for hook in sorted(chosen, key=lambda hook: hook.name):
                hooks.lock(tx, hook.name)
                _queue_tick(tx, hook, tx.now())

        self._database.write(queue_ticks)

    def statuses(self) -> list[HookStatus]:
        now, states = self._read()
        return [_status(hook, states.get(name), now) for name, hook in self.hooks.items()]

    def states(self) -> dict[str, HookState]:
        """What is stored of each hook, including those that this app does not register."""
        return self._database.read(hooks.states)

    def _read(self) -> tuple[int, dict[str, HookState]]:
        return self._database.read(lambda tx: (tx.now(), hooks.states(tx)), timeout=RUNNER_TIMEOUT)


def _timetable(schedule: str | None, every: Duration | None, zone: tzinfo) -> Timetable:
    if schedule is not None and every is not None:
        raise UsageError("A hook has both a schedule and every. Give one of them.")
    if schedule is not None:
        return Scheduled(Schedule(schedule, zone))
    return EachRun() if every is None else Every(seconds(every, "every", positive=True))


def _last_tick(hook: Hook, state: HookState | None, now: int) -> int | None:
    if not state or state.timetable != hook.timetable.fingerprint:
        return None
    return None if hook.timetable.starts_anew(state.last_tick, now) else state.last_tick


def _fire_if_due(tx: Transaction, hook: Hook, always: bool) -> int:
    state, now = hooks.lock(tx, hook.name), tx.now()
    last = _last_tick(hook, state, now)
    if hook.timetable.starts_anew(state.last_tick, now):
        state = HookState()
    tick = now if always else hook.timetable.due(last, now)
    # During a rolling deploy two timetables take turns at being new. Neither may repeat a tick.
    spent = last is None and tick is not None and tick <= state.last_tick
    if tick is not None and not spent:
        _queue_tick(tx, hook, tick)
    latest = tick or last or now
    hooks.set_tick(tx, hook.name, hook.timetable.fingerprint, max(latest, state.last_tick))
    return max(latest, state.last_tick)


def _queue_tick(tx: Transaction, hook: Hook, tick: int) -> None:
    """It replaces any earlier tick that nobody holds: of missed ticks, only the latest runs."""
    queue = hook.queue.name
    finish.end_some(tx, queue, _ALL, spare_leased=True)
    failures.discard(tx, queue, failures.next_ids(tx, queue, 0, _ALL))
    enqueue.add_ready(tx, queue, b"%d" % tick)


def _status(hook: Hook, state: HookState | None, now: int) -> HookStatus:
    next_tick = hook.timetable.next_after(_last_tick(hook, state, now), now)
    state = state or HookState()
    return HookStatus(
        name=hook.name,
        schedule=hook.timetable.text,
        timezone=str(hook.zone),
        last_run=from_stamp(state.last_run).astimezone(hook.zone) if state.last_run else None,
        duration=timedelta(microseconds=state.duration) if state.last_run else None,
        last_error=state.error,
        next_tick=from_stamp(next_tick).astimezone(hook.zone),
        each_run=isinstance(hook.timetable, EachRun),
    )
