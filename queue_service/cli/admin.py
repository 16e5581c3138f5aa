"""The commands `migrate` and `schedules`."""

import click

from queue_service.cli.app import Locator
from queue_service.cli.common import json_option, with_app
from queue_service.cli.output import print_json, print_table, say
from queue_service.tracebacks import headline


@click.command()
@with_app
def migrate(locator: Locator) -> None:
    """Create or upgrade the schema."""
    service = locator.service(may_create=True)
    service.migrate()
    for backend in service.registry.backends:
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
        print_table(
            ("HOOK", "SCHEDULE", "ZONE", "LAST RUN", "TOOK", "NEXT TICK", "LAST ERROR"),
            [
                (
                    *(hook.name, hook.schedule, hook.timezone, hook.last_run, hook.duration),
                    "next cron run" if hook.each_run else hook.next_tick,
                    hook.last_error and headline(hook.last_error),
                )
                for hook in hooks
            ],
        )
