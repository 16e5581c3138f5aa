import threading

import pytest

from queue_service.web import schedules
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
    assert "slow is running." in operator.submit("/schedules/run?name=slow").text
    go.set()
    wait_until(lambda: before.issuperset(threading.enumerate()))
    assert service.schedules()[0].last_run
