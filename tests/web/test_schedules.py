import threading

import pytest

from queue_service import Schedule
from queue_service.web import schedules
from tests.support.pages import listed, words
from tests.support.waiting import wait_until

pytestmark = pytest.mark.only("sqlite")


def test_run_now_runs_that_hook_alone_and_shows_its_result(service, operator, monkeypatch):
    monkeypatch.setattr(schedules, "_WAIT", 60)
    ran = []
    service.cron("@yearly", name="fine")(lambda: ran.append("fine"))
    service.cron("@yearly", name="broken")(lambda: 1 / 0)
    assert "fine @yearly UTC never" in operator.read("/schedules")
    assert "fine ran." in operator.submit("/schedules/run?name=fine").text
    assert "failing" not in operator.read("/schedules")
    assert "broken ran and failed." in operator.submit("/schedules/run?name=broken").text
    assert "ZeroDivisionError: division by zero" in operator.read("/schedules")
    assert operator.submit("/schedules/run?name=").status_code == 404
    assert ran == ["fine"]


def test_a_long_hook_does_not_hold_up_the_request(service, operator, monkeypatch):
    monkeypatch.setattr(schedules, "_WAIT", 0.01)
    go = threading.Event()
    service.cron("@yearly", name="slow")(lambda: go.wait())
    before = set(threading.enumerate())
    try:
        assert "Started slow." in operator.submit("/schedules/run?name=slow").text
        wait_until(lambda: "slow running on" in operator.read("/schedules"))
        assert "not started again" in operator.submit("/schedules/run?name=slow").text
    finally:
        go.set()
    wait_until(lambda: before.issuperset(threading.enumerate()))
    assert service.schedules()[0].last_run
    assert "running" not in operator.read("/schedules")


def test_a_form_that_is_sent_twice_runs_its_hook_once(service, operator, monkeypatch):
    monkeypatch.setattr(schedules, "_WAIT", 60)
    ran = []
    service.cron("@yearly", name="hook")(lambda: ran.append(1))
    page = operator.visit("/schedules")
    operator.press(page, "Run now")
    page = operator.press(page, "Run now")
    assert "not started again" in page.text
    assert ran == [1]
    operator.press(page, "Run now")
    assert ran == [1, 1]


def test_a_hook_shows_its_pending_retry(service, operator, advance):
    service.cron("@yearly", name="broken")(lambda: 1 / 0)
    service.run_cron(force=True)
    assert "broken failing Next attempt in" in operator.read("/schedules")
    advance(3600)
    assert "A retry is due" in operator.read("/schedules")


@pytest.mark.only("sqlite", "postgresql", "mysql")
def test_repeating_items_are_listed_beside_the_hooks_and_can_be_ended(queue, operator):
    queue.create_item(0, key="once")
    item_id = queue.create_item(0, key="digest", repeat=Schedule("0 9 * * *", "Europe/Paris"))
    page = operator.visit("/schedules")
    assert listed(page) == [item_id]
    assert f"digest #{item_id} q 0 9 * * * Europe/Paris in" in words(page)
    page = operator.press(operator.press(page, f"Cancel item {item_id}"), "Cancel 1 item")
    assert (page.request.path, listed(page)) == ("/admin/queues/schedules", [])
