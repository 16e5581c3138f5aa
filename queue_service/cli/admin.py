"""The commands `migrate`, `schedules` and `updatedb`."""

from collections.abc import Sequence
from dataclasses import asdict

import click

from queue_service.backends.sql.backend import SQLBackend
from queue_service.batch.updates import Update
from queue_service.cli.app import Locator
from queue_service.cli.common import FAILED, json_option, with_app, yes_option
from queue_service.cli.output import complain, plain, print_json, print_table, say
from queue_service.cli.progress import INTERRUPTED, watching
from queue_service.cron.crontab import HookStatus
from queue_service.errors import UsageError
from queue_service.service import QueueService
from queue_service.tracebacks import headline


@click.command()
@with_app
def migrate(locator: Locator) -> None:
    """Create or upgrade the schema."""
    service = locator.service(may_create=True)
    service.migrate()
    for backend in service.registry.backends:
        if isinstance(backend, SQLBackend):
            say(f"The schema in {backend} is up to date.")


@click.command()
@json_option
@with_app
def schedules(locator: Locator, as_json: bool) -> None:
    """List the hooks, with their last run and next tick."""
    hooks = locator.service(needs_app=True).schedules()
    if as_json:
        print_json(hooks)
    elif not hooks:
        say("The app has no hooks.")
    else:
        headers = "HOOK", "SCHEDULE", "ZONE", "LAST RUN", "TOOK", "NEXT TICK", "LAST ERROR"
        print_table(headers, map(_hook_row, hooks))


@click.command()
@click.option("--status", is_flag=True, help="List every update, and change nothing.")
@click.option("--mark-applied", is_flag=True, help="Record what is pending without running it.")
@click.option("--reset", metavar="MODULE:ID", help="Make this update pending again.")
@json_option
@yes_option
@with_app
def updatedb(
    locator: Locator, status: bool, mark_applied: bool, reset: str | None, as_json: bool, yes: bool
) -> int:
    """Run the pending updates, each once."""
    if status + mark_applied + (reset is not None) > 1 or (as_json and not status):
        raise UsageError("Give one of --status, --mark-applied and --reset. --json needs --status.")
    service = locator.service(needs_app=True)
    updates = service.updates
    if reset is not None:
        name = updates.named(reset).name
        _confirm(f"Make {name} run again from its start?", yes)
        updates.reset(name)
        say(f"{name} is pending.")
        return 0
    found = updates.all() if status else updates.pending()
    if as_json:
        print_json([asdict(update) | {"name": update.name} for update in found])
        return 0
    if found:
        rows = [(u.module, str(u.id), u.type, u.applied or "pending", u.description) for u in found]
        print_table(("MODULE", "ID", "TYPE", "APPLIED", "DESCRIPTION"), rows)
    if all(update.applied for update in found):
        say("No updates are pending.")
    elif mark_applied:
        _confirm("Record these as applied, without running them?", yes)
        say(f"Marked as applied: {len(updates.mark_applied())}.")
    elif not status:
        _confirm("Run these updates?", yes)
        return _apply(service, found)
    return 0


def _confirm(question: str, yes: bool) -> None:
    if not yes:
        click.confirm(question, abort=True)


def _apply(service: QueueService, pending: Sequence[Update]) -> int:
    again = "It is still pending: queue-service updatedb goes on where it stopped."
    for update in pending:
        say(f"Running {update.name}.")
        try:
            with watching(every_message=True) as watch:
                progress = service.updates.apply(update, watch)
        except KeyboardInterrupt:
            complain(f"Interrupted {update.name}. {again}")
            return INTERRUPTED
        for error in service.batch_manager.errors(progress) if progress else ():
            complain(plain(error, one_line=True))
        if progress and not progress.success:
            complain(progress.error or "It was reset or marked as applied from elsewhere.")
            complain(f"{update.name} failed. {again}")
            return FAILED
        say(f"Applied {update.name}." if progress else f"Another process applied {update.name}.")
    return 0


def _hook_row(hook: HookStatus) -> tuple[object, ...]:
    next_tick = "next cron run" if hook.each_run else hook.next_tick
    error = hook.last_error and headline(hook.last_error)
    return hook.name, hook.schedule, hook.timezone, hook.last_run, hook.duration, next_tick, error
