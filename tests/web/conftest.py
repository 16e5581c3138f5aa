import pytest
from werkzeug.datastructures import MultiDict
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from queue_service.web import create_app
from tests.support.pages import Forms, words

PREFIX = "/admin/queues"


class Visitor(Client):
    """Visits the app below a prefix, as a browser without scripts would."""

    def __init__(self, service, **options):
        super().__init__(DispatcherMiddleware(NotFound(), {PREFIX: create_app(service, **options)}))

    def visit(self, path, **options):
        return self.get(PREFIX + path, **options)

    def submit(self, path, *, headers=None, **fields):
        """POST with the token that the last page with a form gave."""
        data = {"csrf": self.get_cookie("qs_csrf", path=PREFIX).value, **fields}
        return self.post(PREFIX + path, data=data, headers=headers, follow_redirects=True)

    def read(self, path):
        """The words on a page."""
        response = self.visit(path)
        assert response.status_code == 200, response.text
        return words(response)

    def press(self, page, label, *, ticks=()):
        """Press the first button with this label, on a page that may have been shown long ago."""
        button = next(each for each in Forms(page.text).buttons if each["label"] == label)
        ticked = [f"Select item {item_id}" for item_id in ticks]
        fields = [
            (field["name"], field.get("value", ""))
            for field in [*button["form"]["inputs"], button]
            if "name" in field
            and (field.get("type") != "checkbox" or field["aria-label"] in ticked)
        ]
        action = button.get("formaction") or button["form"]["action"]
        return self.post(action, data=MultiDict(fields), follow_redirects=True)


@pytest.fixture
def visitor(service):
    return lambda **options: Visitor(service, **options)


@pytest.fixture
def operator(visitor):
    operator = visitor(authorize=lambda request: True)
    operator.set_cookie("qs_csrf", "earlier", path=PREFIX)
    return operator


@pytest.fixture
def stranger(visitor):
    return visitor(authorize=lambda request: False)
