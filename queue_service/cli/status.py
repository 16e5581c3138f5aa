"""The commands `status` and `health`."""

from datetime import datetime
from functools import partial

import click

from queue_service import operations
from queue_service.backends.records import KEPT_STATES, STATES
from queue_service.cli.app import Locator
from queue_service.cli.common import FAILED, UNREACHABLE, duration, json_option, options, with_app
from queue_service.cli.output import complain, plain, print_json, print_table, say, shown
from queue_service.operations.health_checks import DEFAULT_LIMIT
from queue_service.operations.wording import counted

_limit_option = partial(
    click.option,
    type=duration,
    default=f"{DEFAULT_LIMIT.total_seconds() / 60:g}m",
    show_default=True,
)
health_options = options(
    _limit_option("--max-silence", help="How late a cron run or a hook may be."),
    _limit_option("--max-wait", help="How long an item may wait."),
)


@click.command()
@json_option
@with_app
def status(locator: Locator, as_json: bool) -> int:
    """Show each queue's counts, oldest wait and rate, and when cron last ran."""
    seen = operations.status(locator.service(), has_app=locator.has_app)
    for error in seen.unreachable.values():
        complain(f"Error: {error}")
    code = UNREACHABLE if seen.unreachable else 0
    if as_json:
        print_json(seen)
        return code
    kept = [state for state in KEPT_STATES if any(getattr(q, state) for q in seen.queues)]
    states = [state for state in STATES if state in kept or state not in KEPT_STATES]
    if seen.queues:
        print_table(
            ("QUEUE", *map(str.upper, states), "OLDEST WAIT", "DONE/MIN", "NOTE"),
            [
                (
                    *(queue.name, *(getattr(queue, state) for state in states)),
                    *(queue.oldest_wait, queue.processed_per_minute, _note(queue)),
                )
                for queue in seen.queues
            ],
        )
    else:
        say("There are no queues yet.")
    say()
    for left in seen.stranded:
        say(f"Out of the runners' sight: {left.items:,} of {left.queue!r} in {left.database}")
    say(f"Last cron:        {_last(seen.last_cron, seen.now)}")
    say(f"Last queue-cron:  {_last(seen.last_queue_cron, seen.now)}")
    return code


@click.command()
@health_options
@json_option
@with_app
def health(locator: Locator, max_silence: float, max_wait: float, as_json: bool) -> int:
    """Exit with 1 if cron is silent, a hook is late or failing, a group is held, or items age."""
    found = operations.health(
        locator.service(), max_silence=max_silence, max_wait=max_wait, has_app=locator.has_app
    )
    if as_json:
        print_json({"ok": found.ok, "problems": found.problems})
    else:
        say("\n".join(plain(p.message, one_line=True) for p in found.problems) or "Healthy.")
    return UNREACHABLE if found.status.unreachable else 0 if found.ok else FAILED


def _note(queue: operations.QueueStatus) -> str:
    until = f" until {shown(queue.paused_until)}" if queue.paused_until else ""
    notes = {f"paused{until}": queue.paused, "no worker": queue.missing_worker}
    notes[counted(queue.held_groups, "held group")] = bool(queue.held_groups)
    return ", ".join(note for note, holds in notes.items() if holds)


def _last(moment: datetime | None, now: datetime) -> str:
    return f"{shown(now - moment)} ago ({shown(moment)})" if moment else "never"
