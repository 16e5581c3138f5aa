import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, tzinfo

import pytest
from apscheduler.schedulers.background import BackgroundScheduler
from sqlalchemy import text

from queue_service import Queue, QueueService, UsageError
from queue_service.queues.payloads import Codec
from queue_service.times import to_stamp
from tests.support.waiting import wait_until


def set_clock(service, moment):
    target = datetime.fromisoformat(f"2031-01-{moment}Z")
    service.database.clock_offset = to_stamp(target) - to_stamp(datetime.now(UTC))


def ticks_at(service, *moments, **when):
    """For each moment, the tick that a main cron run then ran, if any."""
    ran = []
    service.cron(name="hook", **when)(lambda tick: ran.append(f"{tick:%dT%H:%M}"))
    seen = []
    for moment in moments:
        set_clock(service, moment)
        service.run_cron()
        seen.append(ran.pop() if ran else None)
    assert not ran
    return seen


def test_a_tick_runs_once_and_of_missed_ticks_the_latest(service):
    moments = ["01T07:59:01", "01T08:00:01", "01T08:00:30", "01T15:00:00", "09T17:00:00"]
    assert ticks_at(service, *moments, schedule="0 */8 * * *") == [
        *(None, "01T08:00", None, None, "09T16:00")
    ]


def test_a_new_or_changed_schedule_starts_with_the_current_minute(service, url):
    assert ticks_at(service, "01T08:00:40", schedule="0 8 * * *") == ["01T08:00"]
    with QueueService(url) as changed:
        assert ticks_at(changed, "01T08:00:50", schedule="0 * * * *") == [None]
    with QueueService(url) as changed:
        moments = ["01T12:31:00", "01T13:30:01"]
        assert ticks_at(changed, *moments, schedule="30 * * * *") == [None, "01T13:30"]


def test_an_hourly_crontab_never_just_misses_an_hourly_hook(service):
    moments = ["01T08:00:09", "01T09:00:01", "01T09:30:00", "01T12:00:02"]
    assert ticks_at(service, *moments, every=timedelta(hours=1)) == [
        *("01T08:00", "01T09:00", None, "01T12:00")
    ]


def test_a_hook_with_no_schedule_runs_each_time_and_before_the_queues(service, ledger):
    work = service.worker("q")(lambda n: None)

    @service.cron
    def enqueue(session):
        session.execute(text("INSERT INTO ledger VALUES (1)"))
        work.queue.create_items([1, 2])

    assert [service.run_cron().processed for _ in range(2)] == [2, 2]
    assert service.run_queues().hooks_run == 0
    assert ledger() == [1, 1]


def test_a_failed_tick_is_retried_after_a_backoff_and_stops_nothing_else(service, advance):
    calls = []

    @service.cron(every=86400, max_attempts=2)
    def flaky(tick):
        calls.append(tick)
        raise ValueError("no luck")

    service.cron(every=86400, name="steady")(lambda: None)
    service.worker("q")(lambda n: None).queue.create_item(1)
    report = service.run_cron()
    assert (report.hooks_failed, report.hooks_run, report.processed, report.ok) == (1, 1, 1, False)
    assert service.run_cron().ok
    for _ in range(2):
        advance(100)
        service.run_cron()
    assert calls == [calls[0]] * 2
    failing, steady = service.schedules()
    assert failing.last_error.endswith("ValueError: no luck")
    assert (steady.last_error, steady.next_tick) == (None, calls[0] + timedelta(days=1))
    advance(86400)
    assert service.run_cron().hooks_failed == 1


def test_racing_crons_run_a_tick_once(url):
    ran = []

    def run(_):
        with QueueService(url) as service:
            service.cron(every=86400, name="hook")(lambda: ran.append(1))
            service.run_cron()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(run, range(6)))
    assert ran == [1]


def test_a_hook_does_not_overlap_itself(service, url):
    events = []

    def hook():
        events.append("start")
        if len(events) == 1:
            other.run_cron()
        events.append("end")

    with QueueService(url) as other:
        for each in (service, other):
            each.cron(hook)
        service.run_cron()
    assert events == ["start", "end", "start", "end"]


def test_an_old_runner_leaves_a_new_hook_alone(service, url):
    service.cron(name="new", every=86400)(lambda: None)
    service.crontab.fire_due(service.crontab.named(()), main_run=True)
    with QueueService(url) as old:
        old.cron(name="old")(lambda: None)
        assert old.run_cron().hooks_run == 1
    assert service.run_cron().hooks_run == 1


@pytest.mark.only("sqlite")
def test_a_slow_hook_does_not_use_up_the_time_of_the_queues(service):
    drained = threading.Event()
    service.cron(name="slow")(lambda: drained.wait(30))
    service.cron(name="behind it")(lambda: None)
    service.worker("q")(lambda n: drained.set()).queue.create_item(1)
    report = service.run_cron(time_limit=2)
    assert (report.processed, report.hooks_run) == (1, 2)


@pytest.mark.only("sqlite")
def test_only_and_force_run_one_hook_by_hand(service):
    ran = []
    for name in ("a", "b"):
        service.cron("0 0 29 2 *", name=name)(lambda name=name: ran.append(name))
    service.worker("q")(ran.append).queue.create_item("item")
    service.run_cron(only="b")
    service.run_cron(only="b", force=True)
    assert ran == ["b"]
    with pytest.raises(UsageError, match="No hook is called 'c'"):
        service.run_cron(only="c")


@pytest.mark.only("sqlite")
def test_an_async_hook_gets_its_tick_in_its_zone(service):
    ticks = []

    @service.cron("* * * * *", timezone="Asia/Tokyo")
    async def hook(tick):
        ticks.append(tick)

    service.run_cron()
    assert [tick.utcoffset() for tick in ticks] == [timedelta(hours=9)]


@pytest.mark.only("sqlite")
def test_bad_hooks_are_refused_at_registration(service):
    service.cron(name="taken")(lambda: None)
    for options, message in [
        ({"name": "taken"}, "already a hook"),
        ({"schedule": "0 0 30 2 *"}, "never fire"),
        ({"schedule": "@daily", "every": 5}, "one of them"),
        ({"every": 0}, "every is 0"),
        ({"timezone": "Nowhere"}, "time zone"),
    ]:
        with pytest.raises(UsageError, match=message):
            service.cron(**options)(lambda: None)


def test_hosts_that_disagree_about_the_time_go_by_the_database(service, monkeypatch):
    ticks = []
    service.cron("* * * * *", name="hook")(lambda tick: ticks.append(tick))
    service.queue("q").create_items([1, 2], delay=600)
    now = datetime.now(UTC)
    for clock, wrong in [("time", time.time() + 86400), ("time_ns", time.time_ns() + 10**14)]:
        monkeypatch.setattr(time, clock, lambda wrong=wrong: wrong)
    service.run_cron()
    assert service.queue("q").claim_item() is None
    assert abs(ticks[0] - now) < timedelta(minutes=2)


def test_the_apps_own_scheduler_can_run_the_hooks_and_queues(service):
    seen = []
    work = service.worker("q")(seen.append)
    service.cron(every=0.3, name="hook")(lambda tick: work.queue.create_item(tick.timestamp()))
    scheduler = BackgroundScheduler()
    service.add_to_scheduler(scheduler)
    scheduler.start()
    wait_until(lambda: len(seen) >= 3)
    scheduler.shutdown()
    assert len(set(seen)) == len(seen)


@pytest.mark.only("sqlite")
def test_two_releases_with_different_periods_do_not_keep_firing(service, url):
    ran = []
    with QueueService(url) as new:
        for each, hours in [(service, 24), (new, 12)]:
            each.cron(every=hours * 3600, name="hook")(lambda: ran.append(1))
        for minute in range(6):
            each = (service, new)[minute % 2]
            set_clock(each, f"01T08:0{minute}:05")
            each.run_cron()
    assert ran == [1]


@pytest.mark.only("sqlite")
def test_a_new_tick_never_displaces_one_whose_holder_may_still_be_running(service, advance):
    service.cron(name="hook")(lambda: None)
    [hook] = service.crontab.named(())
    service.crontab.force([hook])
    ticks = Queue(hook.queue.name, service.registry, Codec())
    held = ticks.claim_item(10)
    advance(11)
    service.crontab.force([hook])
    assert ticks.extend_lease(held, 10)


def test_a_missed_tick_runs_though_each_process_has_a_zone_object_of_its_own(url):
    class Fixed(tzinfo):
        utcoffset = dst = staticmethod(lambda moment: timedelta(0))

    seen = []
    for moment, zone in [("01T07:30:00", Fixed()), ("01T08:30:00", Fixed())]:
        with QueueService(url) as service:
            seen += ticks_at(service, moment, schedule="0 8 * * *", timezone=zone)
    assert seen == [None, "01T08:00"]


def test_when_the_databases_clock_goes_back_a_scheduled_tick_is_not_repeated(service):
    moments = ["01T08:00:01", "01T07:00:30", "01T08:00:01", "01T09:00:01"]
    assert ticks_at(service, *moments, schedule="@hourly") == ["01T08:00", None, None, "01T09:00"]


def test_when_the_databases_clock_goes_back_a_period_goes_on(service):
    moments = ["01T08:00:01", "01T07:58:00", "01T07:02:30", "01T07:03:30", "01T07:07:01"]
    assert ticks_at(service, *moments, every=300) == [
        *("01T08:00", None, "01T07:02", None, "01T07:07")
    ]


CLOCK_THAT_GOES_BACK = """
    import datetime, importlib

    class HostClock(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return super().now(tz) - datetime.timedelta(hours=(HERE / "back").exists())

    for name in ("apscheduler.schedulers.base", "queue_service.cron.scheduler"):
        importlib.import_module(name).datetime = HostClock

    service.cron(every=0.1, name="hook")(lambda: note("tick"))
"""


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("embedded", [False, True])
def test_ticks_go_on_after_the_hosts_clock_goes_back(site, embedded):
    site.write(CLOCK_THAT_GOES_BACK)
    if embedded:
        program = (
            "from jobs import service; from apscheduler.schedulers.blocking import *;"
            "service.add_to_scheduler(scheduler := BlockingScheduler()); scheduler.start()"
        )
        site.start("python", "-c", program, app=False, cwd=site.folder)
    else:
        site.start("queue-service", "run")
    site.wait_for_notes(2)
    site.raise_flag("back")
    seen = len(site.notes())
    wait_until(lambda: len(site.notes()) >= seen + 5, timeout=10)
