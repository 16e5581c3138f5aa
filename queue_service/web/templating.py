"""What the templates can call, and the pages of a long list."""

from dataclasses import dataclass
from datetime import datetime
from math import ceil
from typing import Any

import msgspec
from flask import Flask, g, request, url_for

from queue_service.backends.records import KEPT_STATES, QUEUED_STATES, STATES
from queue_service.operations.contents import PAGE
from queue_service.operations.selection import APPLIES_TO
from queue_service.operations.wording import MOMENTS, counted, indented
from queue_service.times import from_stamp, spoken
from queue_service.tracebacks import headline
from queue_service.web.access import can_sign_out, csrf_token
from queue_service.web.context import service, take_notice

_FARTHEST_PAGE = 10**9
#: The arguments that say what a page shows.
_ARGUMENTS = ("name", "state", "page", "span", "q", "in", "error", "part", "read_all")


@dataclass(frozen=True)
class Pager:
    #: How many rows the list has, if that is known.
    total: int | None = None

    @property
    def last(self) -> int:
        return _FARTHEST_PAGE if self.total is None else max(1, ceil(self.total / PAGE))

    @property
    def number(self) -> int:
        """The page that was asked for, or the nearest: a list shrinks while it is read."""
        return min(max(1, request.args.get("page", 1, type=int)), self.last)

    @property
    def offset(self) -> int:
        return (self.number - 1) * PAGE


def install(app: Flask) -> None:
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    for function in (clock, counted, encoded, headline, indented, number, relative, spoken):
        app.add_template_filter(function)
    app.jinja_env.globals.update(
        APPLIES_TO=APPLIES_TO,
        MOMENTS=MOMENTS,
        PAGE=PAGE,
        STATES=STATES,
        KEPT_STATES=KEPT_STATES,
        QUEUED_STATES=QUEUED_STATES,
        can_sign_out=can_sign_out,
        now=_now,
        csrf_token=csrf_token,
        take_notice=take_notice,
        this_page=_this_page,
    )


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 or value == int(value) else f"{value:.1f}"


def encoded(value: object) -> str:
    """JSON for the field of a form."""
    return msgspec.json.encode(value).decode()


def clock(moment: datetime) -> str:
    """The time in the moment's own zone, with its date unless that is today."""
    is_today = moment.date() == _now().astimezone(moment.tzinfo).date()
    return moment.strftime("%H:%M:%S %Z" if is_today else "%Y-%m-%d %H:%M %Z")


def relative(moment: datetime) -> str:
    distance = abs(_now() - moment)
    if distance.total_seconds() < 1:
        return "just now"
    return f"{spoken(distance)} ago" if moment < _now() else f"in {spoken(distance)}"


def _now() -> datetime:
    if "now" not in g:
        g.now = from_stamp(service().backend.now())
    now: datetime = g.now
    return now


def _this_page(**changes: Any) -> str:
    kept: dict[str, Any] = {key: request.args.get(key) for key in _ARGUMENTS}
    return url_for(request.endpoint or "", **(kept | (request.view_args or {}) | changes))
