"""The list of batches, and the progress page: an operator's, and the one behind a user's link."""

import tempfile
import zipfile
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from urllib.parse import urlsplit

from flask import Blueprint, abort, redirect, render_template, request, send_file, url_for
from werkzeug import Response

from queue_service.batch.failed_rows import UNEXPLAINED, save_failed_rows
from queue_service.batch.progress import Progress, RowError
from queue_service.errors import SetupError, UsageError
from queue_service.operations.contents import PAGE
from queue_service.service import QueueService
from queue_service.web.access import check_csrf, matches, self_guarded
from queue_service.web.context import service
from queue_service.web.templating import Pager

pages = Blueprint("batches", __name__)

#: Seconds of work in one request.
_SLICE = 1
#: The batch's own user sees this many failed rows on the page, and the rest in the download.
_SHOWN_ROWS = 10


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
    return render_template("batch.html", batch=progress, errors=errors, pager=pager)


@pages.get("/batches/<int:batch_id>/failed-rows")
def download(batch_id: int) -> Response:
    return _download(batch_id, for_operator=True)


@pages.route("/progress/<int:batch_id>/<secret>", methods=["GET", "POST"])
@self_guarded
def progress(batch_id: int, secret: str) -> Response | str:
    _check_secret(secret, batch_id)
    if request.method == "POST":
        check_csrf()
    progress = _progress(batch_id)
    onward = _redirect_target(progress)
    if onward and not progress.error_count and request.method != "POST":
        return redirect(onward, 303)
    first, last = [], []
    if progress.done and progress.error_count:
        first = service().batch_errors(batch_id, _SHOWN_ROWS)
        last = service().batch_errors(batch_id, 1, progress.error_count - 1)
    return render_template(
        "progress.html",
        batch=progress,
        onward=onward,
        errors=[error for error in first if error.file or error.reason],
        has_cells=any(error.file for error in first + last),
        unexplained=UNEXPLAINED,
    )


@pages.get("/progress/<int:batch_id>/<secret>/failed-rows")
@self_guarded
def own_download(batch_id: int, secret: str) -> Response:
    _check_secret(secret, batch_id)
    return _download(batch_id, for_operator=False)


@pages.post("/batches/<int:batch_id>/cancel")
def cancel(batch_id: int) -> Response:
    service().cancel_batch(batch_id)
    return redirect(url_for(".batch", batch_id=batch_id), 303)


@pages.post("/batches/<int:batch_id>/resume")
def resume(batch_id: int) -> Response:
    service().resume_batch(batch_id)
    return redirect(url_for(".batch", batch_id=batch_id), 303)


@pages.app_template_filter()
def named_cells(error: RowError) -> list[tuple[str, str]]:
    """Each cell of a failed row with its column's name, apart from blank ones that have no name."""
    pairs = zip_longest(error.file.header, error.cells, fillvalue="") if error.file else ()
    return [(name, cell) for name, cell in pairs if name.strip() or cell.strip()]


def _check_secret(secret: str, batch_id: int) -> None:
    with suppress(UsageError):
        if matches(secret, service().batch_secret(batch_id)):
            return
    abort(404, "This link is wrong, or what it led to has been removed.")


def _download(batch_id: int, *, for_operator: bool) -> Response:
    """Send the failed rows of one file or, if several files have some, a ZIP archive of them."""
    progress = service().batch_progress(batch_id)
    with tempfile.TemporaryDirectory() as folder:
        paths = save_failed_rows(
            service().batch_manager, progress, Path(folder), for_operator=for_operator
        )
        if not paths:
            abort(404, "There are no failed rows to download.")
        sent = paths[0] if len(paths) == 1 else Path(folder, "failed-rows.zip")
        if len(paths) > 1:
            with zipfile.ZipFile(sent, "w", zipfile.ZIP_DEFLATED) as archive:
                for path in paths:
                    archive.write(path, path.name)
        # The file stays open, and so readable, after its folder is removed.
        response = send_file(sent.open("rb"), as_attachment=True, download_name=sent.name)
        response.content_length = sent.stat().st_size
    # Flask would declare a CSV file to be in UTF-8, and let a cache keep it.
    response.content_type, response.headers["Cache-Control"] = response.mimetype or "", "no-store"
    return response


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
