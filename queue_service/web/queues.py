"""The pages of all queues, of one queue and of one item."""

from typing import NamedTuple

from flask import Blueprint, redirect, render_template, request, url_for
from werkzeug import Response

from queue_service import operations
from queue_service.backends.records import QUEUED_STATES, STATES, Found
from queue_service.operations.contents import PAGE, listable_states, stored_item
from queue_service.operations.overview import require_queue
from queue_service.operations.search import Query, holding, listed_ids, rows_of
from queue_service.operations.selection import Selection
from queue_service.web.context import service, settings
from queue_service.web.templating import Pager

pages = Blueprint("queues", __name__)


class Span(NamedTuple):
    title: str
    minutes: int
    #: Minutes in one bar, and the same in words.
    step: int
    unit: str


_SPANS = {"hour": Span("1 hour", 60, 1, "min"), "day": Span("24 hours", 1440, 20, "20 min")}


class Chart:
    """Throughput over time. Errors get a scale of their own, or a busy queue would hide them."""

    spans = _SPANS

    def __init__(self, queue: str | None = None) -> None:
        self.span = span = _SPANS.get(request.args.get("span", ""), _SPANS["hour"])
        self.periods = operations.throughput(service(), queue, minutes=span.minutes, step=span.step)
        self.most_done = max(period.processed for period in self.periods)
        self.most_errors = max(period.retried + period.failed for period in self.periods)


@pages.get("/")
def overview() -> str:
    return render_template("overview.html", health=settings().health(), chart=Chart())


@pages.get("/queue")  # a name can hold anything, so it is not part of the path
def queue() -> str:
    name = _queue_name()
    status = operations.queue_status(service(), name, has_app=settings().has_app)
    if not any(getattr(status, state) for state in STATES):
        require_queue(service(), name)
    asked = (state for state in STATES if state == request.args.get("state"))
    state = next(asked, None) or next((s for s in STATES if getattr(status, s)), STATES[0])
    listable = state in listable_states(service(), name)
    pager, everything = Pager(getattr(status, state) if listable else 0), None
    # Items pass between the queued states all the time, so "all" of one would be no fixed set.
    if state not in QUEUED_STATES:
        everything = Selection.of_query(service(), Query(name, (state,)), pager.total)
    ids = listed_ids(service(), name, state, PAGE, pager.offset) if pager.total else []
    return render_template(
        "queue.html",
        queue=status,
        state=state,
        rows=rows_of(service(), name, state, ids),
        held=holding(service(), status),
        everything=everything,
        pager=pager,
        chart=Chart(name),
    )


@pages.get("/items/<int:item_id>")
def item(item_id: int) -> str:
    owner, stored = stored_item(service(), item_id, request.args.get("name"))
    return render_template("item.html", item=owner.describe(stored), found=Found.of(stored))


@pages.post("/pause")
def pause() -> Response:
    require_queue(service(), _queue_name())
    service().queue(_queue_name()).pause()
    return _back_to_queue()


@pages.post("/resume")
def resume() -> Response:
    require_queue(service(), _queue_name())
    service().queue(_queue_name()).resume()
    return _back_to_queue()


def _queue_name() -> str:
    return request.args.get("name", "")


def _back_to_queue() -> Response:
    """It shows whether the queue is paused. A notice would go on saying so after that had ended."""
    return redirect(url_for(".queue", name=_queue_name(), state=request.args.get("state")), 303)
