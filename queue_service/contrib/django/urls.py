"""Mounts the dashboard for superusers, and each batch's progress page for whoever has its link."""

from functools import cache
from io import BytesIO
from typing import Any

from django.conf import settings
from django.db import connections
from django.http import HttpRequest, HttpResponse, StreamingHttpResponse
from django.http.response import HttpResponseBase
from django.urls import path
from django.views.decorators.csrf import csrf_exempt

from queue_service.contrib.django.default import service

_REQUEST = "django.request"


@csrf_exempt  # The web app checks a token of its own.
def dashboard(request: HttpRequest, rest: str = "") -> HttpResponseBase:
    app = _web_app()
    answer = app.response_class.from_app(app, _environ(request, rest))
    response: HttpResponseBase
    if answer.content_length is None:
        response = StreamingHttpResponse(answer.response, status=answer.status_code)
    else:
        response = HttpResponse(answer.response, status=answer.status_code)
    for name, value in answer.headers:
        if name == "Set-Cookie":
            response.cookies.load(value)
        else:
            response[name] = value
    return response


# A page commits each step of a batch by itself, and a progress page needs only its link.
vars(dashboard).update(_non_atomic_requests=set(connections), login_required=False)


@cache
def _web_app() -> Any:
    from queue_service.web import create_app

    options = {"authorize": _is_superuser, **getattr(settings, "QUEUE_SERVICE_WEB", {})}
    authorize = options.pop("authorize")
    return create_app(service, authorize=lambda ours: authorize(ours.environ[_REQUEST]), **options)


def _is_superuser(request: HttpRequest) -> bool:
    user = getattr(request, "user", None)
    return bool(user and user.is_active and getattr(user, "is_superuser", False))


def _environ(request: HttpRequest, rest: str) -> dict[str, Any]:
    """Under ASGI too, `META` has all of a WSGI environment but the keys here."""
    prefix = request.path.removesuffix(rest).rstrip("/")
    return {
        **request.META,
        "SCRIPT_NAME": prefix.encode().decode("latin-1"),
        "PATH_INFO": f"/{rest}".encode().decode("latin-1"),
        "HTTP_HOST": request.get_host(),
        "CONTENT_LENGTH": str(len(request.body)),
        "wsgi.input": BytesIO(request.body),
        "wsgi.url_scheme": request.scheme,
        _REQUEST: request,
    }


app_name = "queue_service"
urlpatterns = [path("", dashboard, name="dashboard"), path("<path:rest>", dashboard)]
