"""Retrying, cancelling and deleting items from any list, and the page that asks first."""

import re
from typing import NamedTuple, TypeVar
from urllib.parse import parse_qs, quote

import msgspec
from flask import Blueprint, abort, redirect, render_template, request, url_for
from itsdangerous import BadData, URLSafeSerializer
from werkzeug import Response

from queue_service.backends.records import Found
from queue_service.errors import NotFoundError
from queue_service.operations.contents import PREVIEW
from queue_service.operations.overview import require_queue
from queue_service.operations.search import Row, fetch
from queue_service.operations.selection import Changed, Selection, Verb, change, recount
from queue_service.operations.wording import counted
from queue_service.web.access import csrf_token
from queue_service.web.context import redirect_with_notice, service

T = TypeVar("T")

pages = Blueprint("changes", __name__)

_STALE = "This form is out of date. Go back, reload the page and try again."
_DONE = {"retry": "Queued {} again.", "cancel": "Cancelled {}.", "delete": "Deleted {}."}
_LISTS = re.compile(r"/(queue|search|failures|schedules)?(\?[!-~]*)?")


class _Request(NamedTuple):
    verb: Verb
    selection: Selection
    #: The list to return to, below the app's prefix.
    back: str


@pages.post("/<any(retry, cancel, delete):verb>")
def ask(verb: Verb) -> Response:
    """Only a retry of a known number of items is made at once, because it loses nothing."""
    back = request.form.get("back", "")
    asked = _Request(verb, _selection(), back if _LISTS.fullmatch(back) else "/")
    if asked.selection.count == 0:
        return _return(asked, "No item was selected.")
    if verb == "retry" and asked.selection.count:
        return _make(asked)
    # The question is a page of its own, so that going back to it sends no form again.
    return redirect(url_for(".confirm", change=_seal(asked)), 303)


@pages.get("/confirm")
def confirm() -> str:
    verb, shown, back = _unseal(request.args.get("change", ""))
    selection = recount(service(), verb, shown)
    return render_template(
        "confirm.html",
        verb=verb,
        selection=selection,
        skipped=(shown.count or 0) - (selection.count or 0),
        rows=[Row.of(service(), each) for each in fetch(service(), selection.rows, PREVIEW)],
        change=_seal(_Request(verb, selection, back)),
        back=_address(back),
    )


@pages.post("/confirmed")
def confirmed() -> Response:
    return _make(_unseal(request.form.get("change", "")))


def _selection() -> Selection:
    """What the pressed button stands for: the whole list, its own row, or the ticked rows."""
    form = request.form
    if "all" in form:
        return _decode(form.get("selection", ""), Selection)
    ticked = [value for name, value in form.items(multi=True) if name.startswith("tick-")]
    return Selection.of_rows([_decode(row, Found) for row in form.getlist("row") or ticked])


def _decode(text: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.DecodeError:
        abort(400, _STALE)


def _seal(asked: _Request) -> str:
    """It is compressed to fit in a URL, and signed so that no other site can make such a link."""
    return URLSafeSerializer(csrf_token()).dumps(msgspec.to_builtins(asked))


def _unseal(sealed: str) -> _Request:
    try:
        return msgspec.convert(URLSafeSerializer(csrf_token()).loads(sealed), _Request)
    except (BadData, msgspec.ValidationError):
        abort(400, _STALE)


def _make(asked: _Request) -> Response:
    return _return(asked, _summary(asked.verb, change(service(), asked.verb, asked.selection)))


def _summary(verb: Verb, changed: Changed) -> str:
    sentences = {
        _DONE[verb]: changed.done - changed.merged,
        "Merged {} with a queued item that has the same key.": changed.merged,
        "Left {} alone that had changed or gone since the page was shown.": changed.skipped,
        "Too many for one request: repeat it for the remaining {}.": changed.remaining,
    }
    return " ".join(text.format(counted(n, "item")) for text, n in sentences.items() if n)


def _return(asked: _Request, notice: str) -> Response:
    return redirect_with_notice(_address(asked.back), notice)


def _address(back: str) -> str:
    """A queue that has no worker is gone with its last item."""
    path, _, query = back.partition("?")
    try:
        for name in parse_qs(query).get("name", []) if path == "/queue" else ():
            require_queue(service(), name)
    except NotFoundError:
        back = "/"
    return quote(request.script_root) + back
