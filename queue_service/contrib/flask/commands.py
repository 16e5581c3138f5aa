"""`flask queue-cron` and `flask queue-service`. Their code is imported only when one is run."""

from pkgutil import resolve_name
from typing import Any

import click
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from queue_service.service import QueueService

_COMMANDS = {
    "queue-cron": ("run:queue_cron", "Drain the queues and batches."),
    "queue-service": ("main:main", "Run, inspect and repair the queues."),
}


def add(app: Flask, db: SQLAlchemy, service: QueueService) -> None:
    class Command(click.Command):
        def make_context(self, info_name: str | None, *args: Any, **kwargs: Any) -> click.Context:
            from queue_service.cli.app import Locator

            with app.app_context():
                for engine in db.engines.values():
                    engine.dispose()  # Runners are forks, which must not share a connection.
            real: click.Command = resolve_name(f"queue_service.cli.{_COMMANDS[str(self.name)][0]}")
            locator = Locator(app.name, loaded={app.name: service})
            return real.make_context(info_name, *args, **kwargs, obj=locator)

    for name, (_, summary) in _COMMANDS.items():
        app.cli.add_command(Command(name, help=summary))
