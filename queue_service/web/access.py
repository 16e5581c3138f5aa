"""Who may see a page, and whether a POST came from one of ours. A view is closed unless marked."""

import hmac
import secrets
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from flask import (
    Blueprint,
    abort,
    current_app,
    g,
    make_response,
    redirect,
    render_template,
    request,
    url_for,
)
from werkzeug import Response

from queue_service.errors import SetupError
from queue_service.web.context import set_cookie, settings

View = TypeVar("View", bound=Callable[..., Any])

pages = Blueprint("access", __name__)

_CSRF = "qs_csrf"
_self_guarded: set[Callable[..., Any]] = set()


def self_guarded(view: View) -> View:
    """Mark a view that anyone may request, because it does its own checking."""
    _self_guarded.add(view)
    return view


def guard() -> Response | None:
    view = current_app.view_functions.get(request.endpoint or "")
    if request.endpoint == "static" or view in _self_guarded:
        return None
    if signed_in := _sign_in():
        return signed_in
    if refused := refusal():
        return refused
    if "token" in request.form or ("token" in request.args and settings().token):
        return redirect(_after_sign_in(), 303)  # It is an old one, but they have signed in since.
    g.admitted = True
    if request.method == "POST":
        check_csrf()
    return None


def refusal() -> Response | None:
    """What to answer a visitor who is not an operator."""
    token, authorize = settings().token, settings().authorize
    if token and _has_token(token):
        return None
    verdict = authorize(request) if authorize else False
    if verdict is True:
        return None
    if isinstance(verdict, Response):
        return verdict
    if verdict:  # it may be a coroutine, an anonymous user, or another framework's refusal
        raise SetupError(
            f"authorize returned a {type(verdict).__name__}. Return True, False or a Response."
        )
    if not token:
        abort(403, "This page is for operators. Sign in to the site first.")
    page = render_template("sign_in.html", target=_after_sign_in())
    return make_response(page, 401, {"WWW-Authenticate": "Bearer"})


def matches(offered: str | None, secret: str | None) -> bool:
    return bool(offered and secret and hmac.compare_digest(_bytes(offered), _bytes(secret)))


def csrf_token() -> str:
    if "csrf" not in g:
        g.csrf = request.cookies.get(_CSRF)
    if not g.csrf:
        g.csrf = secrets.token_urlsafe()
        set_cookie(_CSRF, g.csrf)
    return str(g.csrf)


def check_csrf() -> None:
    """Another port or subdomain can plant the cookie, so the browser's own word counts too."""
    is_foreign = request.headers.get("Sec-Fetch-Site") in ("same-site", "cross-site")
    if is_foreign or not matches(request.form.get("csrf"), request.cookies.get(_CSRF)):
        abort(403, "This form is stale or from another site. Go back, reload and try again.")


def can_sign_out() -> bool:
    """Whom `authorize` admits, the site signs out."""
    token = settings().token
    return bool(token and _sign_in_cookie(token)[0] in request.cookies)


@pages.post("/sign-out")
def sign_out() -> Response:
    if token := settings().token:
        set_cookie(_sign_in_cookie(token)[0], "", max_age=0)
    return redirect(url_for("queues.overview"), 303)


def _sign_in() -> Response | None:
    """Trade the token for a cookie, and take it out of the address bar."""
    token = settings().token
    offered = request.form.get("token") or request.args.get("token", "")
    if not (token and matches(offered.strip(), token.strip())):
        return None
    set_cookie(*_sign_in_cookie(token))
    return redirect(_after_sign_in(), 303)


def _after_sign_in() -> str:
    """The page that was asked for, without the token. A change that was asked for is dropped."""
    if not current_app.url_map.bind("").test(request.path, "GET"):
        return url_for("queues.overview")
    query = urlencode([pair for pair in request.args.items(multi=True) if pair[0] != "token"])
    return f"{quote(request.script_root + request.path)}?{query}".rstrip("?")


def _has_token(token: str) -> bool:
    name, value = _sign_in_cookie(token)
    bearer = request.headers.get("Authorization", "").partition(" ")[2]
    return matches(bearer, token) or matches(request.cookies.get(name), value)


def _sign_in_cookie(token: str) -> tuple[str, str]:
    """A cookie's name and value. Ports share cookies, so each token has a name of its own."""
    digest = hmac.digest(_bytes(token), b"queue-service pass", "sha256").hex()
    return f"qs_pass_{digest[:8]}", digest[8:]


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
