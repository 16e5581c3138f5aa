"""What needs an operator: silent runs, late or failing hooks, held groups and old backlogs."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from queue_service.operations.overview import Status, held_groups, status
from queue_service.operations.wording import counted
from queue_service.service import QueueService
from queue_service.times import Duration, from_stamp, seconds, spoken
from queue_service.tracebacks import headline

#: Long enough for a site whose only crontab line is hourly.
DEFAULT_LIMIT = timedelta(minutes=90)
#: Without the app, a failure this old may be that of a hook which has since been removed.
_FORGOTTEN_AFTER = timedelta(days=1)
_GROUPS_NAMED = 3


@dataclass(frozen=True)
class Problem:
    kind: Literal[
        "silent",
        "hook-overdue",
        "hook-failing",
        "backlog",
        "held-groups",
        "stranded",
        "unreachable",
    ]
    #: The name of the command, hook or queue.
    subject: str
    message: str


@dataclass(frozen=True)
class Health:
    ok: bool
    problems: list[Problem]
    #: What the verdict rests on.
    status: Status


def health(
    service: QueueService,
    *,
    max_silence: Duration = DEFAULT_LIMIT,
    max_wait: Duration = DEFAULT_LIMIT,
    has_app: bool = True,
) -> Health:
    """`max_silence` is how late a run or a tick may be, and `max_wait` how long an item waits."""
    silence = timedelta(seconds=seconds(max_silence, "max_silence"))
    wait = timedelta(seconds=seconds(max_wait, "max_wait"))
    seen = status(service, has_app=has_app)
    errors = _last_errors(service, seen, has_app)
    problems = [
        *(Problem("unreachable", *outage) for outage in seen.unreachable.items()),
        *_silence(seen, silence, has_hooks=bool(errors)),
        *_overdue(service, seen, silence),
        *(
            Problem("hook-failing", name, f"The hook {name!r} is failing: {headline(error)}")
            for name, error in errors.items()
            if error is not None
        ),
        *_held(service, seen),
        *_backlogs(seen, wait),
    ]
    return Health(not problems, problems, seen)


def _last_errors(service: QueueService, seen: Status, has_app: bool) -> dict[str, str | None]:
    """Each hook, with the error of its last run."""
    states = service.crontab.states()
    recent = (n for n in states if seen.now - from_stamp(states[n].last_run) < _FORGOTTEN_AFTER)
    names = service.crontab.hooks if has_app else recent
    return {name: states[name].error if name in states else None for name in names}


def _silence(seen: Status, limit: timedelta, *, has_hooks: bool) -> Iterator[Problem]:
    """Hooks need the main cron. Queues are served by either command."""
    runs = {"cron": seen.last_cron} | ({} if has_hooks else {"queue-cron": seen.last_queue_cron})
    silences = [(seen.now - moment, name) for name, moment in runs.items() if moment]
    remedy = "Check the crontab, or that `queue-service run` is up."
    if has_hooks and not silences:
        yield Problem("silent", "cron", f"The app has hooks, but cron has never run. {remedy}")
    elif silences and min(silences)[0] > limit:
        silence, name = min(silences)
        yield Problem("silent", name, f"{name} last ran {spoken(silence)} ago. {remedy}")


def _overdue(service: QueueService, seen: Status, limit: timedelta) -> Iterator[Problem]:
    for hook in service.schedules():
        late = max(seen.now - hook.next_tick, seen.waiting_ticks.get(hook.name, timedelta()))
        if late > limit:
            message = f"The hook {hook.name!r} is overdue by {spoken(late)}."
            yield Problem("hook-overdue", hook.name, message)


def _held(service: QueueService, seen: Status) -> Iterator[Problem]:
    for queue in (queue for queue in seen.queues if queue.held_groups):
        first = held_groups(service, queue.name, _GROUPS_NAMED)
        named = ", ".join(f"{each.group!r} by item {each.item_id}" for each in first)
        yield Problem(
            "held-groups",
            queue.name,
            f"The queue {queue.name!r} has {counted(queue.held_groups, 'group')} held by a failed"
            f" item: {named}{', ...' * (queue.held_groups > len(first))}. To let a group go on,"
            " retry or delete its item.",
        )


def _backlogs(seen: Status, limit: timedelta) -> Iterator[Problem]:
    for queue in seen.queues:
        if queue.oldest_wait is None or queue.oldest_wait <= limit:
            continue
        if queue.missing_worker:
            cause = "It has no worker."
        elif queue.paused:
            cause = "It is paused."
        elif queue.held_groups:
            cause = "Some may be in its held groups."
        elif queue.processed_per_minute or queue.leased:
            cause = "Its runners are behind."
        else:
            cause = "Nothing is draining it."
        backlog = f"{queue.waiting:,} waiting, the oldest for {spoken(queue.oldest_wait)}"
        yield Problem("backlog", queue.name, f"The queue {queue.name!r} has {backlog}. {cause}")
    for left in seen.stranded:
        yield Problem(
            "stranded",
            left.queue,
            f"The queue {left.queue!r} has {left.items:,} left in {left.database}, but backends"
            " keeps it in another database. Drain them with the earlier setting.",
        )
