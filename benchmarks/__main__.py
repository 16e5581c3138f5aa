"""Runs the scenarios, and prints each result as it comes."""

import importlib
import json
import pkgutil
import traceback
from dataclasses import asdict
from pathlib import Path
from time import monotonic

import click

import benchmarks
from benchmarks import machine
from benchmarks.harness import SCENARIOS, TITLES, Bench
from benchmarks.results import Result

# Scenarios run in the order of their import, and the headline goes first.
for module in sorted(
    pkgutil.iter_modules(benchmarks.__path__), key=lambda m: m.name != "throughput"
):
    if not module.name.startswith("_"):
        importlib.import_module(f"benchmarks.{module.name}")

_LISTING = "\n".join(f"{name:15} {function.__doc__}" for name, function in SCENARIOS.items())


@click.command(epilog=f"\b\n{_LISTING}", context_settings={"max_content_width": 120})
@click.argument("names", nargs=-1, type=click.Choice(list(SCENARIOS)), metavar="[SCENARIO]...")
@click.option("--quick", is_flag=True, help="Small inputs, once: a check, not a measurement.")
@click.option(
    "--json",
    "file",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Save the results, for: python -m benchmarks.publish FILE",
)
@click.option("--database", type=click.Choice(list(TITLES)), help="Leave the others out.")
def main(names: tuple[str, ...], quick: bool, file: Path | None, database: str | None) -> None:
    """Time the named scenarios, or all, on throwaway databases with durable commits.

    They are kept under $TMPDIR, which should be on a real disk.
    """
    if file and not file.parent.is_dir():
        raise click.BadParameter(f"There is no folder {file.parent}.", param_hint="--json")
    results: list[Result] = []
    broken = []
    with Bench(quick=quick) as bench:
        for name in TITLES.keys() - bench.databases:
            click.echo(f"Skipping {TITLES[name]}: its server program is not installed.")
        bench.databases = [name for name in bench.databases if database in (None, name)]
        for name in names or SCENARIOS:
            click.secho(f"{name}: {SCENARIOS[name].__doc__}", bold=True)
            began = monotonic()
            try:
                with bench.scope():
                    for result in SCENARIOS[name](bench):
                        results.append(result)
                        click.echo(_line(result))
            except Exception:  # the other scenarios' figures are still worth having
                traceback.print_exc()
                broken.append(name)
            click.echo(f"  ({monotonic() - began:.0f} s)\n")
        facts = machine.describe(bench)
    for fact in facts.items():
        click.echo(": ".join(fact))
    verdicts = [result.met for result in results]
    click.echo(f"Targets: {verdicts.count(True)} met, {verdicts.count(False)} missed.")
    if quick:
        click.echo("These were quick runs, too short to judge by.")
    if file:
        saved = {"quick": quick, "machine": facts, "results": list(map(asdict, results))}
        file.write_text(json.dumps(saved, indent=1) + "\n")
    if broken:
        raise click.ClickException(f"These scenarios broke: {', '.join(broken)}.")


def _line(result: Result) -> str:
    path, ours, peer, ratio, target, verdict = result.cells()
    outcome = f"{ratio} ({peer})" if ratio else ""
    if target:
        outcome += f"; target {target}: {click.style(verdict, fg='green' if result.met else 'red')}"
    return f"  {path:62} {ours:>12}  {outcome.removeprefix('; ')}"


main(prog_name="python -m benchmarks")
