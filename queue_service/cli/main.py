"""`queue-service` and the commands under it."""

import click

from queue_service.cli import admin, batch, items, repair, run, status, web
from queue_service.cli.common import SETTINGS, locator_options


@click.group(
    "queue-service",
    context_settings=SETTINGS,
    commands=[
        *(run.cron, run.run, admin.migrate, admin.schedules, admin.updatedb, batch.batch),
        *(status.status, status.health, web.web, items.enqueue, items.items, items.show),
        *(repair.retry, repair.cancel, repair.delete, repair.purge, repair.pause, repair.resume),
    ],
)
@click.version_option(package_name="queue-service")
@locator_options
def main() -> None:
    """Run, inspect and repair the queues, hooks and batches of an app."""
