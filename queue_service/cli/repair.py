"""The commands `retry`, `cancel`, `delete`, `purge`, `pause` and `resume`."""

from typing import Any

import click

from queue_service import operations
from queue_service.backends.records import KEPT_STATES
from queue_service.cli.app import Locator
from queue_service.cli.common import duration, json_option, with_app, yes_option
from queue_service.cli.items import queue_option
from queue_service.cli.output import complain, plain, print_json, say, shown
from queue_service.errors import UsageError
from queue_service.operations.wording import counted
from queue_service.queues.queue import Queue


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
        number = sum(target.retry_failed() for target in _queues(locator, queue))
    else:
        raise UsageError("Give the ids of failed items, or --queue QUEUE for all of a queue's.")
    _report("retried", number, as_json)


@click.command()
@click.argument("ids", nargs=-1, type=int, metavar="[ID]...")
@click.option("--queue", metavar="QUEUE", help="The queue in which to look.")
@click.option("--key", help="In place of ids: the queue's items with this key.")
@json_option
@with_app
def cancel(
    locator: Locator, ids: tuple[int, ...], queue: str | None, key: str | None, as_json: bool
) -> None:
    """Cancel items that are waiting, delayed or running. That also ends a repeating item."""
    if ids and key is None:
        number = operations.cancel(locator.service(), *ids, queue=queue)
    elif queue is not None and key is not None and not ids:
        number = sum(target.cancel_item(key=key) for target in _queues(locator, queue))
    else:
        raise UsageError("Give the ids of items, or both --queue QUEUE and --key KEY.")
    _report("cancelled", number, as_json)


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
    """Delete every item of a queue, failed and kept ones too. It asks first."""
    targets = _queues(locator, queue)
    if not yes:
        stats = [target.stats() for target in targets]
        counts = {"failed item": sum(each.failed for each in stats)}
        if not only_failed:
            counts = {"queued item": sum(target.number_of_items() for target in targets), **counts}
            if kept := sum(getattr(each, state) for each in stats for state in KEPT_STATES):
                counts["kept item"] = kept
        if not any(counts.values()):
            _report("deleted", 0, as_json)
            return
        what = " and ".join(counted(number, noun) for noun, number in counts.items())
        names = ", ".join(repr(target.name) for target in targets)
        click.confirm(plain(f"Delete {what} of {names} for good?"), abort=True, err=True)
    number = sum(q.discard_failed(everything=True) if only_failed else q.purge() for q in targets)
    _report("deleted", number, as_json)


@click.command()
@click.argument("queue")
@click.option("--for", "duration", type=duration, help="Resume by itself after this long.")
@with_app
def pause(locator: Locator, queue: str, duration: float | None) -> None:
    """Stop all runners from starting a queue's items. Items can still be added."""
    for target in _queues(locator, queue):
        target.pause(duration)
        stats = target.stats()
        end = "it is resumed" if duration is None else shown(stats.paused_until or "now")
        say(f"{target.name!r} is paused until {end}.")
        is_empty = not (stats.waiting or stats.delayed or stats.leased or stats.failed)
        if is_empty and target.name not in locator.service().registry.workers:
            complain(f"Note: {target.name!r} has no items and no known worker. Check the name.")


@click.command()
@click.argument("queue")
@with_app
def resume(locator: Locator, queue: str) -> None:
    """End a queue's pause."""
    for target in _queues(locator, queue):
        if target.stats().paused:
            target.resume()
            say(f"{target.name!r} is resumed.")
        else:
            say(f"{target.name!r} was not paused.")


def _queues(locator: Locator, pattern: str) -> list[Queue[Any]]:
    service = locator.service()
    return [service.queue(name) for name in operations.queue_names(service, pattern)]


def _report(verb: str, number: int, as_json: bool) -> None:
    if as_json:
        print_json({verb: number})
    else:
        say(f"{verb.capitalize()} {counted(number, 'item')}.")
