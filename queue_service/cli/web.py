"""The command `web`."""

import logging
import signal
from contextlib import suppress

import click

from queue_service.cli.app import Locator
from queue_service.cli.common import with_app
from queue_service.cli.output import complain, log_to_stderr, say
from queue_service.cli.status import health_options
from queue_service.errors import UsageError
from queue_service.runner.signals import handling


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8750, show_default=True, help="0: any free."
)
@click.option(
    "--token",
    envvar="QUEUE_SERVICE_TOKEN",
    show_envvar=True,
    help="What visitors sign in with. Without it, one is made and printed.",
)
@click.option(
    "--cron-key",
    envvar="QUEUE_SERVICE_CRON_KEY",
    show_envvar=True,
    help="Turn on /cron/KEY and /queue-cron/KEY.",
)
@health_options
@with_app
def web(
    locator: Locator,
    host: str,
    port: int,
    token: str | None,
    cron_key: str | None,
    max_silence: float,
    max_wait: float,
) -> None:
    """Serve the dashboard, the batch progress page, /health and /metrics."""
    from queue_service.web import create_app
    from queue_service.web.standalone import Server, new_token

    if cron_key and not locator.has_app:
        raise UsageError("The cron URLs run workers and hooks, so --cron-key needs --app.")
    secret = token or new_token()
    app = create_app(
        locator.service(),
        token=secret,
        cron_key=cron_key,
        max_silence=max_silence,
        max_wait=max_wait,
        has_app=locator.has_app,
    )
    log_to_stderr(logging.WARNING)
    server = Server(app, host, port)
    with handling([signal.SIGTERM], signal.default_int_handler), suppress(KeyboardInterrupt):
        say(f"The dashboard is at {server.url}{'' if token else f'?token={secret}'}")
        if not server.is_private:
            complain("Note: other hosts can reach it over plain HTTP. Put it behind HTTPS.")
        server.run()
