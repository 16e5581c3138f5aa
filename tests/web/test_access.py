import re

import pytest
from werkzeug.utils import redirect

from queue_service import QueueService, SetupError
from queue_service.web import create_app
from tests.support.operating import failed_item

pytestmark = pytest.mark.only("sqlite")

OPEN = {
    "static",
    "api.health",
    "api.cron",
    "api.queue_cron",
    "batches.progress",
    "batches.own_download",
}
#: Every closed route, so that a new one is tested without being listed.
ROUTES = [
    (method, re.sub("<.*?>", "1", re.sub("<any.*?>", "delete", rule.rule)) + "?name=q")
    for rule in create_app(QueueService("memory://"), token="t").url_map.iter_rules()
    for method in sorted(rule.methods & {"GET", "POST"})
    if rule.endpoint not in OPEN
]
POSTS = [path for method, path in ROUTES if method == "POST"]


async def asynchronous(request):
    return False


@pytest.mark.parametrize(
    "guard", [{}, {"token": ""}, {"authorize": True}, {"authorize": asynchronous}]
)
def test_the_app_cannot_be_made_without_a_working_guard(service, guard):
    with pytest.raises(SetupError, match="authorize"):
        create_app(service, **guard)


@pytest.mark.parametrize(
    ("guard", "status"),
    [
        ({"token": "right"}, 401),
        ({"authorize": lambda request: False}, 403),
        ({"authorize": lambda request: None}, 403),
        ({"authorize": lambda request: redirect("/login")}, 302),
        ({"authorize": lambda request: request.args["missing"]}, 400),
        ({"authorize": lambda request: object()}, 500),
        ({"authorize": lambda request: 1 / 0}, 500),
    ],
)
def test_every_route_is_closed_unless_the_guard_says_true(visitor, queue, guard, status):
    failed_item(queue, "private")
    client = visitor(**guard)
    client.set_cookie("qs_csrf", "c")
    form = {"csrf": "c", "all": "", "confirmed": "", "token": "wrong"}
    for method, path in ROUTES:
        answer = client.open("/admin/queues" + path, method=method, data=form)
        assert (answer.status_code, "private" in answer.text) == (status, False), path
    assert (queue.stats().failed, queue.stats().paused) == (1, False)
    assert client.visit("/health").json == {"ok": True}


def test_the_token_signs_in_by_link_form_or_header_and_is_not_kept(visitor):
    by_link, by_form, by_header = (visitor(token="sécret") for _ in range(3))
    answer = by_link.visit("/queue?name=q&token=sécret")
    assert answer.location == "/admin/queues/queue?name=q"
    assert "cret" not in (cookie := answer.headers["Set-Cookie"])
    assert cookie.endswith("HttpOnly; Path=/admin/queues; SameSite=Lax")
    assert "not the token" in by_form.post("/admin/queues/", data={"token": "secret"}).text
    by_form.post("/admin/queues/", data={"token": "sécret"})
    assert by_link.visit("/").status_code == by_form.visit("/").status_code == 200
    for header, status in (("Bearer sécret", 200), ("Bearer ", 401), ("Bearer s", 401)):
        assert by_header.visit("/", headers={"Authorization": header}).status_code == status


def test_the_form_behind_an_old_link_signs_in_the_first_time_and_keeps_the_page(visitor):
    client = visitor(token="new")
    page = client.visit("/search?q=x&token=old")
    assert "not the current one" in page.text
    assert 'action="/admin/queues/search?q=x"' in page.text
    for path in ("/search?q=x", "/search?q=x&token=old"):
        answer = visitor(token="new").post("/admin/queues" + path, data={"token": " new "})
        assert (answer.status_code, answer.location) == (303, "/admin/queues/search?q=x")
    client.visit("/?token=new")
    assert client.visit("/failures?token=old").location == "/admin/queues/failures"


def test_only_who_signed_in_with_the_token_is_offered_a_sign_out(visitor, operator):
    client = visitor(token="t")
    page = client.visit("/?token=t", follow_redirects=True)
    assert client.press(page, "Sign out").status_code == client.visit("/").status_code == 401
    assert "Sign out" not in operator.read("/")


@pytest.mark.parametrize(
    ("headers", "is_secure"),
    [
        ({"X-Forwarded-Proto": "https, http"}, True),
        ({"Forwarded": 'for=_client;proto="https"'}, True),
        ({"Origin": "https://example.org"}, True),
        ({"X-Forwarded-Proto": "http", "Origin": "http://localhost"}, False),
    ],
)
def test_the_cookie_is_secure_if_the_browser_used_https(visitor, headers, is_secure):
    answer = visitor(token="t").post("/admin/queues/", data={"token": "t"}, headers=headers)
    assert ("; Secure" in answer.headers["Set-Cookie"]) == is_secure


def test_every_change_needs_the_forms_token_and_our_own_origin(operator, queue):
    failed_item(queue)
    form = {"all": "", "confirmed": ""}
    for path in POSTS:
        for answer in (
            operator.post("/admin/queues" + path, data=form),
            operator.submit(path, csrf="other", **form),
            operator.submit(path, headers={"Sec-Fetch-Site": "same-site"}, **form),
            operator.submit(path, headers={"Sec-Fetch-Site": "cross-site"}, **form),
        ):
            assert answer.status_code == 403, path
        assert operator.visit(f"{path}&all&confirmed").status_code in (400, 404, 405)
    assert (queue.stats().failed, queue.stats().paused) == (1, False)


def test_pages_are_not_cached_and_may_load_only_their_own_files(operator):
    headers = operator.visit("/").headers
    assert headers["Cache-Control"] == "no-store"
    assert headers["Referrer-Policy"] == "no-referrer"
    assert set(re.findall(r" ([^ ;]+)(?:;|$)", headers["Content-Security-Policy"])) == {
        "'self'",
        "'none'",
    }


def test_only_an_operator_is_told_which_database_is_away(tmp_path):
    with QueueService(f"sqlite:///{tmp_path}/absent/site.db") as service:
        client = create_app(service, token="t", cron_key="k").test_client()
        for path in ("/health", "/progress/1/x", "/cron/k"):
            answer = client.get(path)
            assert (answer.status_code, "site.db" in answer.text) == (503, False)
        for path in ("/health", "/", "/metrics"):
            answer = client.get(path, headers={"Authorization": "Bearer t"})
            assert (answer.status_code, "site.db" in answer.text) == (503, True)
