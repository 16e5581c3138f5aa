"""The pages that look across queues: search results, and failures grouped by their error."""

from typing import NamedTuple, get_args

from flask import Blueprint, render_template, request
from msgspec.structs import replace

from queue_service import operations
from queue_service.backends.records import KEPT_STATES, QUEUED_STATES, State
from queue_service.operations.causes import Cause, causes
from queue_service.operations.search import Field, Query, Row, Search, holding, listed_ids, rows_of
from queue_service.operations.selection import Selection
from queue_service.web.context import service, settings
from queue_service.web.templating import Pager

pages = Blueprint("search", __name__)

#: Results come in these parts, so that a customer's failure is not buried under their done items.
_PARTS: dict[str, tuple[State, ...]] = {
    "failed": ("failed",),
    "queued": QUEUED_STATES,
    "ended": KEPT_STATES,
}
#: Of each queue: the failures that are grouped unless all are asked for, and those that are listed.
_GROUPED, _LATEST = 10_000, 5
_MOST_CAUSES = 20


class _Results(NamedTuple):
    part: str
    rows: list[Row]
    has_more: bool
    everything: Selection


class _Failures(NamedTuple):
    queue: operations.QueueStatus
    causes: list[tuple[Cause, Selection]]
    #: How many failures were grouped.
    grouped: int
    held: list[Row]
    latest: list[Row]
    everything: Selection


@pages.get("/search")
def results() -> str:
    field: Field = next((f for f in get_args(Field) if f == request.args.get("in")), "any")
    text, name = request.args.get("q", "").strip(), request.args.get("name") or None
    query = Query(name, text=text, field=field, cause=request.args.get("error"))
    only = "failed" if query.cause is not None else request.args.get("part")
    parts = [only] if only in _PARTS else list(_PARTS)
    pager, found, gaps = Pager(), [], []
    for part in parts if text or query.cause is not None else ():
        search = Search(service(), narrowed := replace(query, states=_PARTS[part]))
        rows, has_more = search.page(pager.offset)
        gaps += search.gaps
        if rows:
            count = None if has_more or pager.offset else len(rows)
            everything = Selection.of_query(service(), narrowed, count)
            found.append(_Results(part, rows, has_more, everything))
    return render_template(
        "search.html", query=query, parts=parts, results=found, pager=pager, gaps=sorted(set(gaps))
    )


@pages.get("/failures")
def failures() -> str:
    status = operations.status(service(), has_app=settings().has_app)
    found = [_failures_of(queue) for queue in status.queues if queue.failed]
    return render_template(
        "failures.html", found=found, unreachable=status.unreachable, most_causes=_MOST_CAUSES
    )


def _failures_of(queue: operations.QueueStatus) -> _Failures:
    name = queue.name
    limit = 2**62 if request.args.get("name") == name else _GROUPED
    ids = listed_ids(service(), name, "failed", limit)
    found = causes(service(), name, ids)
    grouped = sum(cause.count for cause in found)
    query, is_whole = Query(name, ("failed",)), len(ids) < limit or len(ids) >= queue.failed
    everything = Selection.of_query(service(), query, grouped if is_whole else queue.failed)

    def selection(cause: Cause) -> Selection:
        count = cause.count if is_whole else None
        return replace(everything, query=replace(query, cause=cause.pattern), count=count)

    lines = [(cause, selection(cause)) for cause in found]
    held, latest = holding(service(), queue), rows_of(service(), name, "failed", ids[:_LATEST])
    return _Failures(queue, lines, grouped, held, latest, everything)
