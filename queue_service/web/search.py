"""The pages that look across queues: search results, and failures grouped by their error."""

from typing import NamedTuple, get_args

from flask import Blueprint, render_template, request
from msgspec.structs import replace

from queue_service import operations
from queue_service.backends.records import KEPT_STATES, QUEUED_STATES, State
from queue_service.errors import UsageError
from queue_service.operations.causes import Cause, causes
from queue_service.operations.search import (
    Field,
    Query,
    Row,
    Search,
    has_more_than,
    holding,
    listed_ids,
    rows_of,
)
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
#: The text of so many items is read in no time, so a part of this size is always read in full.
_SHORT_PART = 1000


class _Results(NamedTuple):
    part: str
    rows: list[Row]
    has_more: bool
    everything: Selection
    gaps: list[str]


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
    text, name = request.args.get("q", ""), request.args.get("name") or None
    if field not in ("key", "group"):  # These may begin or end with a space.
        text = text.strip()
    query = Query(name, text=text, field=field, cause=request.args.get("error"))
    only = "failed" if query.cause is not None else request.args.get("part")
    parts = [only] if only in _PARTS else list(_PARTS)
    pager, found = Pager(), []
    if unread := _whole_matches(query, parts, pager):
        found = [unread.get(part) or _search(query, part, pager) for part in parts]
    elif text or query.cause is not None:
        found = [_search(query, part, pager) for part in parts]
    return render_template(
        "search.html",
        query=query,
        parts=parts,
        results=[each for each in found if each.rows],
        pager=pager,
        gaps=sorted({gap for each in found for gap in each.gaps}),
        unread=list(unread),
    )


def _search(query: Query, part: str, pager: Pager) -> _Results:
    search = Search(service(), narrowed := replace(query, states=_PARTS[part]))
    rows, has_more = search.page(pager.offset)
    count = None if has_more or pager.offset else len(rows)
    everything = Selection.of_query(service(), narrowed, count)
    return _Results(part, rows, has_more, everything, search.gaps)


def _whole_matches(query: Query, parts: list[str], pager: Pager) -> dict[str, _Results]:
    """If the text is some item's id, key or group, the long parts show just those matches.

    Indexes find them at once, whereas reading the text of a million items takes a second or two.
    """
    if query.field != "any" or not query.text or "read_all" in request.args:
        return {}
    try:
        in_any_state = Search(service(), whole := replace(query, field="whole"))
    except UsageError:  # No key or group can be this text.
        return {}
    found = {
        part: _search(whole, part, pager)
        for part in parts
        if has_more_than(service(), _SHORT_PART, replace(query, states=_PARTS[part]))
    }
    is_whole = any(each.rows for each in found.values()) or any(in_any_state.matches())
    return found if is_whole else {}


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
