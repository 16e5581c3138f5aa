"""Puts the app together: its pages, its guard, its headers and its error pages."""

import inspect
import logging

from flask import Flask, Response, g, render_template, request
from werkzeug.exceptions import HTTPException

from queue_service.errors import DatabaseError, NotFoundError, SetupError, UsageError
from queue_service.operations.health_checks import DEFAULT_LIMIT
from queue_service.service import QueueService
from queue_service.times import Duration, seconds
from queue_service.tracebacks import describe
from queue_service.web import access, api, batches, changes, queues, schedules, search, templating
from queue_service.web.context import EXTENSION, Authorize, Settings

log = logging.getLogger("queue_service")

_LARGEST_FORM = 256 * 1024
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self';"
    " img-src 'self'; connect-src 'self'; base-uri 'none'; frame-ancestors 'self'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",  # a batch's link is its secret
    "X-Robots-Tag": "noindex",
}


def create_app(
    service: QueueService,
    *,
    authorize: Authorize | None = None,
    token: str | None = None,
    cron_key: str | None = None,
    max_silence: Duration = DEFAULT_LIMIT,
    max_wait: Duration = DEFAULT_LIMIT,
    has_app: bool = True,
) -> Flask:
    """A WSGI app for any prefix. It admits whom `authorize(request)` admits, or who has `token`."""
    if authorize is None and not token:
        raise SetupError(
            "The dashboard shows payloads and deletes items, so it needs a guard. Give authorize=,"
            " a function of the request that returns True for an operator, or token=."
        )
    is_plain = callable(authorize) and not inspect.iscoroutinefunction(authorize)
    if authorize is not None and not is_plain:
        raise SetupError("authorize must be a plain function of the request, and not async.")
    limits = seconds(max_silence, "max_silence"), seconds(max_wait, "max_wait")

    app = Flask(__package__)
    app.config["MAX_CONTENT_LENGTH"] = _LARGEST_FORM
    app.extensions[EXTENSION] = Settings(service, authorize, token, cron_key, *limits, has_app)
    app.before_request(access.guard)
    app.after_request(_add_headers)
    app.register_error_handler(Exception, _error_page)
    for module in (access, queues, search, changes, schedules, batches, api):
        app.register_blueprint(module.pages)
    templating.install(app)
    return app


def _add_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response


def _error_page(error: Exception) -> Response:
    """Only an operator is told the cause, which may name the database or quote an item."""
    response, text = Response(status=500), "The cause is in the server's log."
    match error:
        case HTTPException():
            response = Response(status=error.code, headers=error.get_headers())
            text = error.description or ""
        case UsageError() if g.get("admitted"):
            response.status_code = 404 if isinstance(error, NotFoundError) else 400
            text = str(error)
        case DatabaseError():
            log.warning("%s", error)
            response.status_code = 503
            text = str(error) if g.get("admitted") else "Try again in a moment."
        case _:  # Flask would log the path, and with it a cron key or a batch's secret
            log.error("The page %s failed.\n%s", request.endpoint, describe(error))
    title = response.status.partition(" ")[2].capitalize()
    response.set_data(render_template("error.html", title=title, text=text))
    return response
