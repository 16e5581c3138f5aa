"""The pages of queues, items and failures, and the changes that are made from them."""

from typing import NamedTuple

from flask import Blueprint, render_template, request, url_for
from werkzeug import Response

from queue_service import operations
from queue_service.backends.records import STATES
from queue_service.errors import UsageError
from queue_service.operations.contents import listable_states
from queue_service.operations.wording import counted
from queue_service.web.context import redirect_with_notice, service, settings
from queue_service.web.templating import Pager

pages = Blueprint("queues", __name__)

#: Of each queue, on the page of all failures.
_NEWEST_FAILURES = 5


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
    asked = (state for state in STATES if state == request.args.get("state"))
    state = next(asked, None) or next((s for s in STATES if getattr(status, s)), STATES[0])
    listable = state in listable_states(service(), name)
    pager = Pager(getattr(status, state) if listable else 0)
    items = []
    if pager.total:
        items = operations.items(service(), name, state, offset=pager.offset, preview=True)
    return render_template(
        "queue.html", queue=status, state=state, items=items, pager=pager, chart=Chart(name)
    )


@pages.get("/failures")
def failures() -> str:
    groups = [
        (q, operations.items(service(), q.name, "failed", limit=_NEWEST_FAILURES, preview=True))
        for q in operations.status(service(), has_app=settings().has_app).queues
        if q.failed
    ]
    return render_template("failures.html", groups=groups)


@pages.get("/items/<int:item_id>")
def item(item_id: int) -> str:
    found = operations.show(service(), item_id, queue=request.args.get("name"))
    return render_template("item.html", item=found)


@pages.post("/retry")
def retry() -> Response:
    if "all" in request.form:
        number = service().queue(_queue_name()).retry_failed()
    else:
        number = operations.retry(service(), *_chosen_ids(), queue=_queue_name())
    return _back(f"Queued {counted(number, 'item')} again." if number else "Nothing to retry.")


@pages.post("/delete")
def delete() -> Response | str:
    target, ids, everything = service().queue(_queue_name()), _chosen_ids(), "all" in request.form
    number = target.stats().failed if everything else len(ids)
    if not number:
        return _back("Nothing to delete.")
    if "confirmed" not in request.form:
        return render_template(
            "confirm.html", name=target.name, ids=ids, number=number, back=_origin()
        )
    if everything:
        number = target.discard_failed(everything=True)
    else:
        number = operations.delete(service(), *ids, queue=target.name)
    return _back(f"Deleted {counted(number, 'item')}.")


@pages.post("/pause")
def pause() -> Response:
    service().queue(_queue_name()).pause()
    return _back("Paused. Running items finish, and no others start.")


@pages.post("/resume")
def resume() -> Response:
    service().queue(_queue_name()).resume()
    return _back("Resumed.")


def _queue_name() -> str:
    return request.args.get("name", "")


def _chosen_ids() -> list[int]:
    """That of the row whose button was pressed, or else those of the ticked rows."""
    try:
        return list(map(int, request.form.getlist("row") or request.form.getlist("id")))
    except ValueError:
        raise UsageError("An item id is not a whole number. Reload the page.") from None


def _origin() -> str:
    """The list that the form was on."""
    if request.args.get("origin") == "failures":
        return url_for(".failures")
    state, page = request.args.get("state"), request.args.get("page")
    return url_for(".queue", name=_queue_name(), state=state, page=page)


def _back(notice: str) -> Response:
    return redirect_with_notice(_origin(), notice)
