"""The command `web`."""

import ipaddress
import logging
import secrets
import signal
import socket
from contextlib import suppress
from typing import Any

import click

from queue_service.cli.app import Locator
from queue_service.cli.common import with_app
from queue_service.cli.output import complain, log_to_stderr, say
from queue_service.cli.status import health_options
from queue_service.errors import SetupError, UsageError
from queue_service.runner.signals import handling

#: A progress page keeps one busy, and a cron URL another.
_THREADS = 16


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
def web(locator: Locator, host: str, port: int, token: str | None, **options: Any) -> None:
    """Serve the dashboard, the batch progress page, /health and /metrics."""
    from queue_service.web import create_app

    if options["cron_key"] and not locator.has_app:
        raise UsageError("The cron URLs run workers and hooks, so --cron-key needs --app.")
    secret = token or secrets.token_urlsafe(24)
    app = create_app(locator.service(), token=secret, has_app=locator.has_app, **options)
    log_to_stderr(logging.WARNING)
    server = _listen(app, host, port)
    address, port = server.socket.getsockname()[:2]
    url = f"http://{f'[{address}]' if ':' in address else address}:{port}/"
    with handling([signal.SIGTERM], signal.default_int_handler), suppress(KeyboardInterrupt):
        say(f"The dashboard is at {url}{'' if token else f'?token={secret}'}")
        if not ipaddress.ip_address(address).is_loopback:
            complain("Note: other hosts can reach it over plain HTTP. Put it behind HTTPS.")
        server.run()


def _listen(app: Any, host: str, port: int) -> Any:
    """Return a server that listens already, so that its URL can be used at once."""
    from waitress.server import create_server

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        raise SetupError(
            f"Cannot listen on {host}, port {port}: {error}. Give another --host or --port."
        ) from None
    # A proxy's headers must reach the app, which learns from them that the browser uses HTTPS.
    return create_server(
        app, sockets=[listener], threads=_THREADS, clear_untrusted_proxy_headers=False
    )
