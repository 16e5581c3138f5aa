"""What all commands share: finding the app, exit codes, and types of option."""

import functools
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

import click
from click.core import ParameterSource

from queue_service.cli.app import Locator
from queue_service.cli.output import complain
from queue_service.errors import DatabaseError, QueueServiceError, UsageError
from queue_service.times import parse_duration

FAILED, USAGE, UNREACHABLE = 1, 2, 3
SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}

Command = Callable[..., Any]


def duration(value: object) -> float:
    try:
        return parse_duration(str(value))
    except UsageError as error:
        raise click.BadParameter(str(error)) from None


def duration_or_moment(value: object) -> float | datetime:
    """A moment needs a date, so that a duration such as 20260101 seconds is not taken for one."""
    if not re.match(r"\d{4}-\d\d-", str(value)):
        return duration(value)
    try:
        return datetime.fromisoformat(str(value))
    except ValueError:
        raise click.BadParameter(f"Write a moment like 2027-01-31T09:00Z, not {value!r}.") from None


def size(value: object) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmg])(?:i?b)?)?", str(value).strip().lower())
    if not match or not float(match[1]):
        raise click.BadParameter(f"{value!r} is not a size: write it like 512M or 2G.")
    return int(float(match[1]) * 1024 ** " kmg".index(match[2] or "m"))


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


def options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda c, d: d(c), reversed(decorators), command)


def _remember(context: click.Context, parameter: click.Parameter, value: str | None) -> None:
    locator, name = context.ensure_object(Locator), parameter.name or ""
    from_environment = context.get_parameter_source(name) is ParameterSource.ENVIRONMENT
    if value is not None and not (from_environment and locator.app):
        setattr(locator, name, value)
        if name == "app":
            locator.app_is_default = from_environment


_locating = functools.partial(click.option, expose_value=False, callback=_remember)

#: Accepted both before and after the name of a command.
locator_options = options(
    _locating(
        "--app",
        metavar="APP",
        envvar="QUEUE_SERVICE_APP",
        show_envvar=True,
        help="pkg.module[:name] or path/file.py[:name].",
    ),
    _locating("--database", metavar="URL", help="In place of --app, if no workers are to run."),
    _locating("--chdir", metavar="DIR", help="Change to this directory first."),
)


def with_app(command: Command) -> Command:
    """Pass the command a `Locator`, and turn our errors into one line and an exit code."""

    @locator_options
    @click.pass_context
    @functools.wraps(command)
    def guarded(context: click.Context, /, **arguments: Any) -> None:
        locator = context.ensure_object(Locator)
        try:
            code = command(locator, **arguments)
        except QueueServiceError as error:
            complain(f"Error: {error}")
            code = UNREACHABLE if isinstance(error, DatabaseError) else USAGE
        finally:
            locator.close()
        context.exit(code or 0)

    return guarded
