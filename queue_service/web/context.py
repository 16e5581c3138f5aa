"""What any view can use: the settings that `create_app` was given, and our cookies."""

from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import quote

from flask import after_this_request, current_app, redirect, request
from werkzeug import Request, Response

from queue_service import operations
from queue_service.service import QueueService

EXTENSION = "queue_service"
_NOTICE = "qs_notice"

#: Returns True to admit, False to refuse, or a response to send instead, such as a redirect.
Authorize = Callable[[Request], bool | Response | None]


@dataclass(frozen=True)
class Settings:
    service: QueueService
    authorize: Authorize | None
    token: str | None = field(repr=False)
    cron_key: str | None = field(repr=False)
    max_silence: float
    max_wait: float
    has_app: bool

    def health(self) -> operations.Health:
        return operations.health(
            self.service, max_silence=self.max_silence, max_wait=self.max_wait, has_app=self.has_app
        )


def settings() -> Settings:
    found: Settings = current_app.extensions[EXTENSION]
    return found


def service() -> QueueService:
    return settings().service


def set_cookie(name: str, value: str, *, max_age: int | None = None) -> None:
    """It is kept to the app's own prefix."""
    path, secure = quote(request.script_root) or "/", _is_https()

    @after_this_request
    def add(response: Response) -> Response:
        response.set_cookie(
            name, value, max_age, path=path, secure=secure, httponly=True, samesite="Lax"
        )
        return response


def _is_https() -> bool:
    """Anyone may send these headers, but all that they gain is a stricter cookie."""
    header = request.headers.get
    return (
        request.is_secure
        or header("X-Forwarded-Proto", "").lower().startswith("https")
        or "proto=https" in header("Forwarded", "").lower().replace('"', "")
        or header("Origin", "").startswith("https:")
    )


def redirect_with_notice(location: str, notice: str) -> Response:
    set_cookie(_NOTICE, notice, max_age=60)
    return redirect(location, 303)


def take_notice() -> str | None:
    """A refresh that crosses a change must leave its notice for the page that follows."""
    if request.headers.get("Sec-Fetch-Dest") == "empty":
        return None
    if notice := request.cookies.get(_NOTICE):
        set_cookie(_NOTICE, "", max_age=0)
    return notice
