"""Printing. Users' text is data: it never reaches the terminal as a control sequence."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any

import click
import msgspec

from queue_service.times import spoken

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object, *, one_line: bool = False) -> str:
    escaped = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))
    return escaped.replace("\n", "\\n").replace("\t", "\\t") if one_line else escaped


def say(text: object = "") -> None:
    click.echo(plain(text))


def complain(text: object) -> None:
    click.echo(plain(text), err=True)


def print_json(value: Any) -> None:
    """Moments are in ISO 8601, and durations in seconds."""
    simple = msgspec.to_builtins(value, builtin_types=[timedelta], enc_hook=str)
    click.echo(json.dumps(simple, indent=2, default=timedelta.total_seconds))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers go to the right. No cell is ever cut or wrapped, so that grep finds it."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = list(rows)
    table = Table(box=None, pad_edge=False, header_style="bold")
    for place, header in enumerate(headers):
        numeric = bool(cells) and all(isinstance(row[place], int | float) for row in cells)
        table.add_column(header, justify="right" if numeric else "left", no_wrap=True)
    for row in cells:
        table.add_row(*(Text(plain(shown(cell), one_line=True)) for cell in row))
    console = Console(width=100_000, highlight=False)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def shown(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S %Z}"
    if isinstance(value, timedelta):
        return spoken(value)
    return f"{value:.1f}" if isinstance(value, float) else str(value)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))


def log_to_stderr(level: int) -> None:
    """Print our log, unless the app gives the root logger handlers, which then get it instead."""
    logger = logging.getLogger("queue_service")
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(message)s"))
    handler.addFilter(lambda _: not logging.getLogger().handlers)
    logger.addHandler(handler)
    logger.setLevel(level)
