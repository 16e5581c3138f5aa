import sys
from collections import deque
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

import pytest
from sqlalchemy import Connection
from sqlalchemy.orm import Session

from queue_service import Fail, Item, PayloadError, Queue, QueueService, SetupError, UsageError

pytestmark = pytest.mark.only("sqlite")


def test_a_worker_stays_callable_and_types_its_queue(service):
    @service.worker("q")
    def work(item: "UUID", session: "OnlyForTypeCheckers" = None, *, extra=1):  # noqa: F821
        """Its first parameter is the data, whatever it is called."""
        return item

    assert (work("direct"), work.__name__) == ("direct", "work")
    with pytest.raises(PayloadError, match="UUID"):
        service.queue("q").create_item(5)
    work.queue.create_item(UUID(int=1))
    assert service.run_queues().processed == 1


def unknown_parameter(data, db): ...
def unknown_type(data: "Missing"): ...  # noqa: F821
def generator(data):
    yield


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda: None, {}, "takes no data"),
        (unknown_parameter, {}, "'db'"),
        (unknown_type, {}, "cannot be found"),
        (generator, {}, "generator"),
        (print, {"max_attempts": 0}, "max_attempts"),
        (print, {"lease_time": 0}, "lease_time"),
        (print, {"budget": "15"}, "budget"),
        (print, {"concurrency": 0}, "concurrency"),
        (print, {"rate_limit": "100"}, "100/m"),
        (print, {"rate_limit": "0/s"}, "100/m"),
        (print, {"rate_limit": "5/ms"}, "100/m"),
    ],
)
def test_a_worker_that_cannot_work_is_refused_at_registration(service, function, options, message):
    with pytest.raises(UsageError, match=message):
        service.worker("q", **options)(function)


def test_mistakes_with_names_are_explained(service):
    service.worker("q")(lambda data: None)
    with pytest.raises(UsageError, match="already has"):
        service.worker("q")(lambda data: None)
    with pytest.raises(UsageError, match="queue's name"):
        service.worker(lambda data: None)
    with pytest.raises(UsageError, match=r"No worker is registered for 'Q'.*'q'"):
        service.run_queues("Q")


def test_backends_keep_queues_in_other_databases(url, new_url):
    other_url = new_url()
    backends = {"*": other_url, "home": url, "fast": "memory://"}
    with QueueService(url, backends=backends) as service, QueueService(other_url) as other:
        for name in ("home", "away", "fast"):
            service.worker(name)(lambda data: None).queue.create_item(name)
        assert [other.queue(name).number_of_items() for name in ("home", "away")] == [0, 1]
        assert service.run_queues().processed == 3
        with pytest.raises(SetupError, match="another database"):
            service.worker("orders")(lambda data, session: None)


class Stack(Queue):
    """A backend with storage of its own."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.items, self.failed = deque(), []

    def create_item(self, data, **options):
        now = datetime.now(UTC)
        self.items.append(Item(len(self.items), data, now, now, attempts=0))

    def claim_item(self, lease_time=30):
        if self.items:
            self.items[-1].attempts += 1
            return self.items.pop()
        return None

    def delete_item(self, item):
        return True

    def release_item(self, item, delay=0):
        self.items.append(item)

    def fail_item(self, item, reason):
        self.failed.append(item.data)


def test_a_runner_goes_through_the_methods_of_a_queue_subclass(url):
    seen = []
    with QueueService(url, backends={"q": Stack}) as service:

        @service.worker("q", backoff=0, max_attempts=2)
        def work(data):
            seen.append(data)
            if data != "fine":
                raise Fail if data == "fatal" else ValueError

        for data in ("fine", "flaky", "fatal"):
            service.queue("q").create_item(data)
        report = service.run_queues()
    assert seen == ["fatal", "flaky", "flaky", "fine"]
    assert (report.processed, work.queue.failed) == (1, ["fatal", "flaky"])


def only_a_session(session): ...
def typed_session(session: Session): ...
def optional_connection(connection: Connection | None = None): ...
def unresolved_session(session: "OnlyForTypeCheckers"): ...  # noqa: F821
def any_connection(connection: Any, item=None): ...
def renamed_session(db: Session): ...


@pytest.mark.parametrize(
    "function",
    [
        *(only_a_session, typed_session, optional_connection),
        *(unresolved_session, any_connection, renamed_session),
    ],
)
def test_a_session_in_the_place_of_the_data_is_refused(service, function):
    for register in (service.worker("q"), service.batch_finished):
        with pytest.raises(UsageError, match="before it"):
            register(function)


def test_data_may_be_called_session_if_its_type_shows_that_it_is_data(service):
    @service.worker("q")
    def expire(session: UUID):
        assert session == UUID(int=1)

    expire.queue.create_item(UUID(int=1))
    assert service.run_queues().processed == 1


TYPE_CHECKED_APP = """
from typing import TYPE_CHECKING
import email

if TYPE_CHECKING:
    import email.nowhere
    from datetime import datetime
    from sqlalchemy.orm import Session
    from queue_service import BatchOutcome, Context, Item

@service.worker("q")
def work(data: list[int], item: Item[int], session: Session | None) -> datetime:
    seen.append(data)

@service.cron()
def hook(tick: datetime, session: Session):
    seen.append("hook")

@service.operation
def operate(context: Context, pair: tuple[int, int], other: email.nowhere.Text):
    seen.append(pair)

@service.update("shop", 1)
def update(context: Context): ...

@service.batch_finished
def report(outcome: BatchOutcome, session: Session):
    seen.append(outcome.success)

def untyped(data: list[datetime]): ...
"""


@pytest.mark.parametrize("first_line", ["from __future__ import annotations", ""])
def test_annotations_may_name_what_is_imported_for_type_checks_only(service, first_line):
    if not first_line and sys.version_info < (3, 14):
        pytest.skip("annotations are evaluated at once before Python 3.14")
    app = {"service": service, "seen": []}
    exec(first_line + TYPE_CHECKED_APP, app)
    service.queue("q").create_item([1])
    service.batch("T", finished="report").add_operation("operate", (1, 2), "x").start()
    assert service.run_cron().ok
    assert sorted(map(str, app["seen"])) == ["(1, 2)", "True", "[1]", "hook"]
    with pytest.raises(UsageError, match="cannot be found"):
        service.worker("other")(app["untyped"])
