"""The commands that add and show items: `enqueue`, `items` and `show`."""

import io
import os
import sys
from collections.abc import Iterator
from typing import Any

import click
import msgspec

from queue_service import operations
from queue_service.backends.records import STATES, State
from queue_service.batch.sources.files import UTF_16, kind_of
from queue_service.cli.app import Locator
from queue_service.cli.common import duration, duration_or_moment, json_option, with_app
from queue_service.cli.output import complain, plain, print_json, print_table, say, shown
from queue_service.errors import PayloadError, UsageError
from queue_service.operations.contents import PAGE, listable_states
from queue_service.operations.wording import MOMENTS, counted, indented
from queue_service.queues.item import ItemInfo
from queue_service.queues.payloads import Codec
from queue_service.tracebacks import headline

_SPLITTING = "`jq -c '.[]'` puts each element of an array on a line."

queue_option = click.option(
    "--queue", metavar="QUEUE", help="The queue, if backends gives two items the same id."
)


@click.command()
@click.argument("queue")
@click.argument("payload", metavar="[JSON]", default="-")
@click.option("--delay", type=duration, help="Start no sooner than this from now.")
@click.option("--priority", default=0, metavar="N", help="Higher goes first.")
@click.option("--key", help="Add nothing if an unstarted item has this key.")
@click.option("--replace", is_flag=True, help="Replace the item that has the key instead.")
@click.option(
    "--deadline", type=duration_or_moment, metavar="WHEN", help="Start no later than this."
)
@click.option("--repeat", metavar="SCHEDULE", help="A crontab expression. It needs --key.")
@click.option("--group", help="The customer or tenant that the items belong to. Groups take turns.")
@json_option
@with_app
def enqueue(
    locator: Locator,
    queue: str,
    payload: str,
    key: str | None,
    group: str | None,
    as_json: bool,
    **placement: Any,
) -> None:
    """Add one item or, without JSON, one for each line of standard input: all or none."""
    service = locator.service()
    target = service.queue(queue)
    item_id = None
    if payload != "-":
        remedy = """Quote it for the shell, as in '{"id": 7}' or '"text"'."""
        data = _read(target.codec, os.fsencode(payload), "The argument", remedy)
        item_id = target.create_item(data, key=key, group=group, **placement)
        added = int(item_id is not None)
        news = f"Added item {item_id}." if added else f"Merged with the item of the key {key!r}."
        if placement["replace"]:
            news = f"Item {item_id} is now the one with the key {key!r}."
    elif key is not None:
        raise UsageError("--key would merge all lines into one item. Give the JSON as an argument.")
    elif sys.stdin.isatty():
        raise UsageError("There is nothing to add. Give JSON as an argument, or pipe in lines.")
    else:
        group_of = None if group is None else lambda _: group
        added = target.create_items(_lines(target.codec), group=group_of, **placement)
        news = f"Added {counted(added, 'item')}."
    if as_json:
        print_json({"added": added, "item_id": item_id})
    else:
        say(news)
    if locator.has_app and queue not in service.registry.workers:
        complain(f"Note: the app has no worker for {queue!r}.")


@click.command()
@click.argument("queue")
@click.option("--state", type=click.Choice(STATES, case_sensitive=False), help="Only this state.")
@click.option("--search", metavar="TEXT", help="Only with this in the payload, key or errors.")
@click.option("--key", help="Only with this key.")
@click.option("--group", help="Only of this group.")
@click.option("--limit", default=PAGE, show_default=True, metavar="N", help="Of each state.")
@click.option("--offset", default=0, metavar="N", help="Skip this many of each state.")
@json_option
@with_app
def items(
    locator: Locator,
    queue: str,
    state: State | None,
    limit: int,
    offset: int,
    as_json: bool,
    **wanted: Any,
) -> None:
    """List a queue's items: the next to run first. Ended ones and matches come newest first."""
    service, pages = locator.service(), {}
    for name in (names := operations.queue_names(service, queue)):
        states = (state,) if state else listable_states(service, name)
        if not state and states != STATES:
            complain(f"Only failed items are listed: the backend of {name!r} lists no others.")
        for each in states:
            pages[name, each] = operations.items(
                service, name, each, limit=limit, offset=offset, preview=not as_json, **wanted
            )
    found = [item for page in pages.values() for item in page]
    if as_json:
        print_json(list(map(_as_json, found)))
    elif found:
        headers = ("QUEUE", "ID", "STATE", "SINCE OR UNTIL", "ATTEMPTS", "DATA", "LAST ERROR")
        rows = [
            (
                i.queue,
                i.item_id,
                i.state,
                i.moment,
                i.attempts,
                i.json,
                i.error and headline(i.error),
            )
            for i in found
        ]
        first = int(names == [queue])  # Only a pattern needs the column of queues.
        print_table(headers[first:], [row[first:] for row in rows])
    else:
        kind = "matching " * any(wanted.values()) + f"{states[0]} " * (len(states) == 1)
        say(f"{queue!r} has no {kind}items{' that far' * bool(offset)}.")
    for each in dict.fromkeys(each for (_, each), page in pages.items() if 0 < len(page) == limit):
        complain(f"For more: --state {each} --offset {offset + limit}")


@click.command()
@click.argument("item_id", metavar="ID", type=int)
@queue_option
@json_option
@with_app
def show(locator: Locator, item_id: int, queue: str | None, as_json: bool) -> None:
    """Show an item with its payload and the traceback of each attempt."""
    item = operations.show(locator.service(), item_id, queue=queue)
    if as_json:
        print_json(_as_json(item))
        return
    facts = {
        "Item": item.item_id,
        "Queue": item.queue,
        "State": item.state,
        "Created": item.created,
        MOMENTS[item.state]: item.moment,
        "Attempts": item.attempts,
        "Priority": item.priority,
        "Key": item.key,
    }
    rare = {
        "Group": item.group,
        "Deadline": item.deadline,
        "Repeats": item.repeat,
        "Progress": item.state != "done" and item.progress and f"{item.progress:.0%}",
        "Message": item.message,
        "Runner": item.runner,
    }
    facts |= {label: value for label, value in rare.items() if value}
    for label, value in facts.items():
        say(f"{label + ':':15}{plain(shown(value), one_line=True)}")
    say(f"\n{indented(item.json)}")
    if result := item.result_error or (item.result_json and indented(item.result_json)):
        say(f"\nResult:\n{result}")
    for error in item.errors:
        say(f"\nAttempt {error.attempt}, {shown(error.at)}:\n{error.text}")


def _lines(codec: Codec) -> Iterator[Any]:
    remedy = "Nothing was added. Give one JSON value on each line, in UTF-8."
    longest = 8 * codec.limit + 1000  # escapes and spaces make a line longer than its payload
    lines = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", "surrogateescape")
    arrays = values = 0
    try:
        for number, line in enumerate(iter(lambda: lines.readline(longest), ""), 1):
            text = line.removeprefix("\ufeff").encode(errors="surrogateescape").strip()
            if len(line) == longest:
                raise PayloadError(
                    f"Line {number} is too long: a payload has at most {codec.limit:,} bytes."
                    f" {remedy} {_SPLITTING * text.startswith(b'[')}".rstrip()
                )
            try:
                if text:
                    arrays, values = arrays + text.startswith(b"["), values + 1
                    yield _read(codec, text, f"Line {number}", remedy)
            except PayloadError:
                if cause := _not_json_lines(text):
                    raise PayloadError(f"Line {number}: {cause} {remedy}") from None
                raise
    finally:
        lines.detach()
    if arrays == values == 1:
        complain(f"Note: the input is one JSON array, and so one item. {_SPLITTING}")


def _not_json_lines(line: bytes) -> str | None:
    """Name the cause if a line that was refused shows the input to be something else."""
    if kind := kind_of(line) or (UTF_16 if b"\0" in line[:4] else None):
        return f"The input is {kind}."
    try:
        line.decode()
        msgspec.json.decode(line, type=msgspec.Raw)
    except UnicodeDecodeError:
        return "It is not UTF-8 text."
    except (msgspec.DecodeError, RecursionError) as error:
        if "truncated" in str(error) and line.startswith(b"["):
            return f"It begins a JSON array that does not end on that line. {_SPLITTING}"
        if "truncated" in str(error):
            return (
                "It begins a JSON value that does not end on that line. `jq -c .` joins its lines."
            )
    return None


def _read(codec: Codec, text: bytes, source: str, remedy: str) -> Any:
    try:
        data = codec.decode(text)
        codec.encode(data)  # here, an error can still name the line
    except PayloadError as error:
        raise PayloadError(f"{source}: {error} {remedy}") from None
    return data


def _as_json(item: ItemInfo) -> dict[str, Any]:
    """With the payload as it is stored, rather than as the worker's type."""
    try:
        data = Codec().decode(item.json.encode())
    except PayloadError:
        data = item.json
    fields = {name: value for name, value in vars(item).items() if not name.endswith("json")}
    result = item.result_json and Codec().decode(item.result_json.encode())
    return fields | {"data": data, "result": result, "error": item.error}
