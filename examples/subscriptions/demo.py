"""Run the subscription job through the real commands, on SQLite in a temporary folder."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import click
from models import Subscriber
from settings import HERE
from sqlalchemy import create_engine, func, select


@click.command(help=__doc__)
@click.argument("count", type=click.IntRange(1), default=10_000)
def main(count: int) -> None:
    with TemporaryDirectory() as folder:
        url, outbox = f"sqlite:///{folder}/site.db", Path(folder, "outbox")
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
        os.environ.update(SITE_DATABASE_URL=url, SITE_OUTBOX=str(outbox), PATH=path)

        step("A site with subscribers", f"python seed.py {count}")
        step(
            "The main cron starts a round of checks, here without waiting for the tick",
            "queue-service --app jobs.py cron --only enqueue_subscribers --force -v",
            "queue-service --app jobs.py batch list",
        )
        step(
            "queue-cron runs the checks in chunks of 500, their notices, and then the summary",
            "queue-cron --app jobs.py --time-limit 5m -v",
            "queue-service --app jobs.py status",
        )

        with create_engine(url).connect() as connection:
            revoked = connection.scalar(select(func.count()).where(~Subscriber.has_access))
        notices = len(list(outbox.glob("*.txt")))
        for summary in outbox.glob("admin/*.txt"):
            click.echo(f"The summary: {summary.read_text('utf-8')}", nl=False)
        click.echo(f"Of {count:,} subscribers, {revoked:,} lost access; {notices:,} notices sent.")


def step(title: str, *commands: str) -> None:
    click.secho(f"# {title}", bold=True)
    for command in commands:
        click.secho(f"$ {command}", fg="cyan")
        if code := subprocess.call(command.split(), cwd=HERE):
            sys.exit(code)
    click.echo()


if __name__ == "__main__":
    main()
