"""The commands under `batch`."""

import csv
import io
from dataclasses import asdict
from math import inf
from pathlib import Path
from typing import Any

import click

from queue_service.batch.failed_rows import save_failed_rows
from queue_service.batch.manager import LIST_LIMIT
from queue_service.batch.progress import Progress, RowError
from queue_service.batch.sources.formulas import escape
from queue_service.cli.app import Locator
from queue_service.cli.common import FAILED, duration, json_option, locator_options, with_app
from queue_service.cli.output import complain, plain, print_json, print_table, say, shown
from queue_service.cli.progress import INTERRUPTED, watching
from queue_service.errors import UsageError
from queue_service.queues.queue import DEFAULT_LEASE_TIME
from queue_service.service import QueueService
from queue_service.tracebacks import headline

_SHOWN_ERRORS = 10

_batch_id = click.argument("batch_id", type=int, metavar="ID")
_detach = click.option("--detach", is_flag=True, help="Leave the work to the runners.")


@click.group()
@locator_options
def batch() -> None:
    """Run, inspect, cancel and resume batches."""


@batch.command()
@click.argument("operation")
@click.argument("words", nargs=-1, metavar="[ARG]...")
@click.option("--title", help="In place of the operation's name.")
@click.option("--finished", metavar="NAME", help="The finished callback.")
@click.option(
    "--lease-time",
    type=duration,
    default=f"{DEFAULT_LEASE_TIME:g}s",
    show_default=True,
    help="How long after a kill the batch can go on.",
)
@_detach
@with_app
def run(
    locator: Locator, operation: str, words: tuple[str, ...], detach: bool, **options: Any
) -> int:
    """Start a batch of one operation, and run it here. Ctrl-C leaves it resumable."""
    service = locator.service(needs_app=True)
    arguments = service.batch_manager.catalog.operation(operation).parse(words)
    title = options.pop("title") or operation
    batch_id = service.batch(title, **options).add_operation(operation, *arguments).start()
    say(f"Started batch {batch_id}.")
    return 0 if detach else _follow(service, batch_id)


@batch.command()
@_batch_id
@_detach
@with_app
def resume(locator: Locator, batch_id: int, detach: bool) -> int:
    """Go on with an interrupted, failed or cancelled batch where it stopped."""
    service = locator.service(needs_app=not detach)
    if not service.resume_batch(batch_id) and service.batch_progress(batch_id).success:
        say(f"Batch {batch_id} has already succeeded.")
        return 0
    say(f"Resumed batch {batch_id}.")
    return 0 if detach else _follow(service, batch_id)


@batch.command()
@_batch_id
@with_app
def cancel(locator: Locator, batch_id: int) -> None:
    """Stop a batch. The steps that it has committed stay."""
    service = locator.service()
    if service.cancel_batch(batch_id):
        say(f"Cancelled batch {batch_id}.")
    else:
        say(f"Batch {batch_id} has already ended: {service.batch_progress(batch_id).state}.")


@batch.command("list")
@click.option("--limit", type=click.IntRange(1), default=LIST_LIMIT, show_default=True, metavar="N")
@json_option
@with_app
def list_(locator: Locator, limit: int, as_json: bool) -> None:
    """List the batches, newest first."""
    batches = locator.service().batches(limit)
    if as_json:
        print_json(list(map(_as_json, batches)))
    elif not batches:
        say("There are no batches.")
    else:
        rows = [
            (b.batch_id, b.status, f"{b.percentage}%", b.error_count, b.created, b.title)
            for b in batches
        ]
        print_table(("ID", "STATE", "DONE", "ROW ERRORS", "CREATED", "TITLE"), rows)


@batch.command()
@_batch_id
@json_option
@with_app
def show(locator: Locator, batch_id: int, as_json: bool) -> None:
    """Show how far a batch is, and what stopped it."""
    progress = locator.service().batch_progress(batch_id)
    if as_json:
        print_json(_as_json(progress))
        return
    facts = {
        "Title": progress.title,
        "State": progress.status,
        "Done": f"{progress.percentage}% ({progress.current} of {progress.total})",
        "Message": progress.message or progress.text or None,
        "Created": progress.created,
        "Elapsed": progress.elapsed,
        "Estimate": progress.time_left or None,
        "Row errors": progress.error_count,
    }
    for name, value in facts.items():
        say(f"{name + ':':<12}{plain(shown(value), one_line=True)}")
    if progress.error:
        say(f"\n{progress.error}")


@batch.command()
@_batch_id
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe in a spreadsheet.")
@click.option(
    "--save",
    "folder",
    type=click.Path(exists=True, file_okay=False, writable=True, path_type=Path),
    metavar="FOLDER",
    help="Write the rows there, as a file to correct and import again.",
)
@json_option
@with_app
def errors(
    locator: Locator, batch_id: int, as_csv: bool, folder: Path | None, as_json: bool
) -> None:
    """List the rows that failed, and why."""
    if as_csv + as_json + bool(folder) > 1:
        raise UsageError("Give only one of --csv, --save and --json.")
    service = locator.service()
    if folder and (progress := service.batch_progress(batch_id)).error_count:
        for path in save_failed_rows(service.batch_manager, progress, folder, for_operator=True):
            say(path)
        return
    failed = service.batch_errors(batch_id)
    if as_json:
        print_json(failed)
    elif as_csv:
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(("row", "error"))
        writer.writerows((_cell(error.row), _cell(error.error)) for error in failed)
        click.echo(text.getvalue().encode(), nl=False)
    elif not failed:
        say(f"Batch {batch_id} has no row errors.")
    else:
        for error in failed:
            say(_line(error))


def _follow(service: QueueService, batch_id: int) -> int:
    again = f"queue-service batch resume {batch_id}"
    try:
        with watching() as watch:
            watch(service.batch_progress(batch_id))
            progress = service.batch_manager.process(batch_id, inf, watch)
    except KeyboardInterrupt:
        complain(f"Interrupted. Any runner will go on with the batch, or run: {again}")
        return INTERRUPTED
    for error in service.batch_errors(batch_id, _SHOWN_ERRORS):
        complain(_line(error))
    if (more := progress.error_count - _SHOWN_ERRORS) > 0:
        complain(f"... and {more} more. See: queue-service batch errors {batch_id}")
    if progress.success:
        say(f"Batch {batch_id} succeeded in {shown(progress.elapsed)}.")
        return 0
    if progress.state == "failed":
        complain(progress.error_message)
        complain(f"Batch {batch_id} failed: {headline(progress.error or '')}")
        complain(f"For details, run: queue-service batch show {batch_id}\nTo go on, run: {again}")
    else:
        complain(f"Batch {batch_id} was cancelled. To go on, run: {again}")
    return FAILED


def _line(error: RowError) -> str:
    place = f" of {error.file.name}" if error.file else ""
    return plain(f"row {error.row}{place}: {error.error}", one_line=True)


def _as_json(progress: Progress) -> dict[str, Any]:
    return asdict(progress) | {"done": progress.done, "success": progress.success}


def _cell(value: Any) -> int | str:
    if isinstance(value, int):
        return value
    return escape(plain(value, one_line=True))
