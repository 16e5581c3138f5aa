"""Prints saved results as a Markdown table: `python -m benchmarks.publish FILE`."""

import json

import click

from benchmarks.results import COLUMNS, Result


def table(results: list[Result]) -> str:
    rows = [COLUMNS, ("---", "--:", "---", "--:", "--:", "---"), *map(Result.cells, results)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


@click.command()
@click.argument("file", type=click.File())
def main(file) -> None:
    """Print the table for a FILE from `python -m benchmarks --json`."""
    try:
        saved = json.load(file)
        results = [Result(**row) for row in saved["results"]]
    except (ValueError, LookupError, TypeError):
        raise click.UsageError(f"{file.name} is not from: python -m benchmarks --json") from None
    if saved["quick"]:
        click.echo("These were quick runs: do not publish them.", err=True)
    click.echo(table(results) + "\n")
    for name, fact in saved["machine"].items():
        click.echo(f"- {name}: {fact}")


if __name__ == "__main__":
    main()
