"""Moves items on each database while runners, servers and connections break, and audits them."""

import sys
import time

import click

from tests.soak.run import Soak

BACKENDS = ("sqlite", "postgresql", "mysql")


def report(title, soak):
    began = time.monotonic()
    figures, broken = soak.run()
    click.echo(f"{title} ({time.monotonic() - began:.0f} s)")
    for name, number in figures.items():
        click.echo(f"  {name:<19}{number:>9,}{'  BROKEN' * (name in broken)}")
    return broken


@click.command(help=__doc__)
@click.argument("backends", nargs=-1, type=click.Choice(BACKENDS))
@click.option("--items", default=Soak.items, show_default=True)
@click.option("--faults", default=Soak.faults, show_default=True, help="Kills and freezes.")
@click.option("--crashes", default=Soak.crashes, show_default=True, help="Of the server.")
@click.option("--seed", default=Soak.seed, show_default=True)
@click.option("--control/--no-control", default=True, help="Then show that the audit can fail.")
def main(backends, control, **options):
    backends = backends or BACKENDS
    failures = [name for name in backends if report(name, Soak(name, **options))]
    if control:
        sabotaged = Soak(backends[-1], 10_000, 80, crashes=0, without_token_check=True)
        if not report(f"control: {backends[-1]} with the token check removed", sabotaged):
            failures.append("the control, which was not caught")
    click.echo(f"Failed: {', '.join(failures)}" if failures else "Every guarantee held.")
    sys.exit(bool(failures))


main()
