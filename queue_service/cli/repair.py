"""The commands `retry`, `delete`, `purge`, `pause` and `resume`."""

import click

from queue_service import operations
from queue_service.cli.app import Locator
from queue_service.cli.common import duration, json_option, with_app, yes_option
from queue_service.cli.items import queue_option
from queue_service.cli.output import complain, plain, print_json, say, shown
from queue_service.errors import UsageError
from queue_service.operations.wording import counted


@click.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@click.option("--queue", metavar="QUEUE", help="Without ids: all of this queue's failed items.")
@json_option
@with_app
def retry(locator: Locator, ids: tuple[str, ...], queue: str | None, as_json: bool) -> None:
    """Queue failed items again, with fresh attempts."""
    if ids and all(map(str.isdecimal, ids)):
        number = operations.retry(locator.service(), *map(int, ids), queue=queue)
    elif queue is not None and not ids:
        number = locator.service().queue(queue).retry_failed()
    else:
        raise UsageError("Give the ids of failed items, or --queue QUEUE for all of a queue's.")
    _report("retried", number, as_json)


@click.command()
@click.argument("ids", nargs=-1, type=int, required=True, metavar="ID...")
@queue_option
@json_option
@with_app
def delete(locator: Locator, ids: tuple[int, ...], queue: str | None, as_json: bool) -> None:
    """Delete these items, in any state."""
    _report("deleted", operations.delete(locator.service(), *ids, queue=queue), as_json)


@click.command()
@click.argument("queue")
@click.option("--failed", "only_failed", is_flag=True, help="Only the failed items.")
@yes_option
@json_option
@with_app
def purge(locator: Locator, queue: str, only_failed: bool, yes: bool, as_json: bool) -> None:
    """Delete every item of a queue, failed ones too. It asks first."""
    target = locator.service().queue(queue)
    if not yes:
        counts = {"failed item": target.stats().failed}
        if not only_failed:
            counts = {"queued item": target.number_of_items(), **counts}
        if not any(counts.values()):
            _report("deleted", 0, as_json)
            return
        what = " and ".join(counted(number, noun) for noun, number in counts.items())
        click.confirm(plain(f"Delete {what} of {queue!r} for good?"), abort=True, err=True)
    number = target.discard_failed(everything=True) if only_failed else target.purge()
    _report("deleted", number, as_json)


@click.command()
@click.argument("queue")
@click.option("--for", "duration", type=duration, help="Resume by itself after this long.")
@with_app
def pause(locator: Locator, queue: str, duration: float | None) -> None:
    """Stop all runners from starting a queue's items. Items can still be added."""
    service = locator.service()
    target = service.queue(queue)
    target.pause(duration)
    stats = target.stats()
    end = "it is resumed" if duration is None else shown(stats.paused_until or "now")
    say(f"{queue!r} is paused until {end}.")
    is_empty = not (stats.waiting or stats.delayed or stats.leased or stats.failed)
    if is_empty and queue not in service.registry.workers:
        complain(f"Note: {queue!r} has no items and no known worker. Check the name.")


@click.command()
@click.argument("queue")
@with_app
def resume(locator: Locator, queue: str) -> None:
    """End a queue's pause."""
    target = locator.service().queue(queue)
    if target.stats().paused:
        target.resume()
        say(f"{queue!r} is resumed.")
    else:
        say(f"{queue!r} was not paused.")


def _report(verb: str, number: int, as_json: bool) -> None:
    if as_json:
        print_json({verb: number})
    else:
        say(f"{verb.capitalize()} {counted(number, 'item')}.")
