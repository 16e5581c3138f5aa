"""The list of batches, and the progress page: an operator's, and the one behind a user's link."""

from contextlib import suppress
from urllib.parse import urlsplit

from flask import Blueprint, abort, redirect, render_template, request, url_for
from werkzeug import Response

from queue_service.batch.progress import Progress
from queue_service.errors import SetupError, UsageError
from queue_service.operations.contents import PAGE
from queue_service.service import QueueService
from queue_service.web.access import check_csrf, matches, self_guarded
from queue_service.web.context import service
from queue_service.web.templating import Pager

pages = Blueprint("batches", __name__)

#: Seconds of work in one request.
_SLICE = 1


def progress_path(service: QueueService, batch_id: int) -> str:
    """The link to one batch's page, below the app's prefix. It opens nothing else."""
    return f"/progress/{batch_id}/{service.batch_secret(batch_id)}"


@pages.get("/batches")
def listing() -> str:
    pager = Pager()
    found = service().batches(limit=PAGE + 1, offset=pager.offset)
    more = len(found) > PAGE
    return render_template("batches.html", batches=found[:PAGE], pager=pager, more=more)


@pages.route("/batches/<int:batch_id>", methods=["GET", "POST"])
def batch(batch_id: int) -> str:
    progress = _progress(batch_id)
    pager = Pager(progress.error_count)
    errors = service().batch_errors(batch_id, limit=PAGE, offset=pager.offset)
    return render_template(
        "batch.html", batch=progress, onward=_redirect_target(progress), errors=errors, pager=pager
    )


@pages.route("/progress/<int:batch_id>/<secret>", methods=["GET", "POST"])
@self_guarded
def progress(batch_id: int, secret: str) -> Response | str:
    if not _is_right_secret(secret, batch_id):
        abort(404, "This link is wrong, or what it led to has been removed.")
    if request.method == "POST":
        check_csrf()
    progress = _progress(batch_id)
    if (onward := _redirect_target(progress)) and request.method != "POST":
        return redirect(onward, 303)
    return render_template("progress.html", batch=progress, onward=onward)


@pages.post("/batches/<int:batch_id>/cancel")
def cancel(batch_id: int) -> Response:
    service().cancel_batch(batch_id)
    return redirect(url_for(".batch", batch_id=batch_id), 303)


@pages.post("/batches/<int:batch_id>/resume")
def resume(batch_id: int) -> Response:
    service().resume_batch(batch_id)
    return redirect(url_for(".batch", batch_id=batch_id), 303)


def _is_right_secret(secret: str, batch_id: int) -> bool:
    try:
        return matches(secret, service().batch_secret(batch_id))
    except UsageError:
        return False


def _progress(batch_id: int) -> Progress:
    """A POST does a slice of the work first."""
    if request.method == "POST":
        with suppress(SetupError):  # only the runners know its next operation: watch them
            return service().process_batch(batch_id, time_limit=_SLICE)
    return service().batch_progress(batch_id)


def _redirect_target(progress: Progress) -> str | None:
    """Where a batch that has succeeded sends its visitor: a web page, never a script."""
    target = progress.redirect
    if progress.success and target and target.isprintable():
        with suppress(ValueError):
            return target if urlsplit(target).scheme in ("", "http", "https") else None
    return None
