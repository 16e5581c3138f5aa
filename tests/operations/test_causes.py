import pytest

from queue_service.operations.causes import causes
from tests.support.operating import failed_item

pytestmark = pytest.mark.only("sqlite")


@pytest.mark.parametrize(
    ("first", "second", "are_alike"),
    [
        ("Timeout: <Connection at 0x7f3a> /users/7", "Timeout: <Connection at 0x7fb0> /users/8", 1),
        ("Refused: one@example.org", "Refused: other@example.org", 1),
        ("No order 3f2a-77c1-beef on 2027-01-02", "No order aa01-0b2c-cafe on 2027-01-03", 1),
        ("ValueError: 12 is too low", "ValueError: 7 is too low", 1),
        (
            "Gave up on url: /users/ann (x)",
            "Gave up on url: /users/bo/ (x)",
            1,
        ),
        ("No answer from 'https://a.org/ann?q=x'", "No answer from 'https://a.org/bo'", 1),
        ("OSError: disk full: '/srv/ann.pdf'", "OSError: disk full: '/srv/bo.pdf'", 1),
        ("No answer from https://a.org/ann", "No answer from https://b.org/ann", 0),
        ("Cannot read text/html", "Cannot read text/csv", 0),
        ("Error: HTTP 503", "Error: HTTP 404", 0),
        ("requests.HTTPError: 502 Server Error", "requests.HTTPError: 504 Server Error", 0),
        ("OSError: [Errno 2] failed", "OSError: [Errno 13] failed", 0),
        ("KeyError: 'total'", "KeyError: 'email'", 0),
        ("boto3.Error: no", "urllib3.Error: no", 0),
    ],
)
def test_errors_are_alike_if_only_their_values_differ(service, queue, first, second, are_alike):
    ids = [failed_item(queue, 0, error) for error in (first, second)]
    assert [cause.count for cause in causes(service, "q", ids)] == ([2] if are_alike else [1, 1])
