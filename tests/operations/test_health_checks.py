import pytest

from queue_service import QueueService, operations

HOUR = 3600


def problems(service, **options):
    found = operations.health(service, **options)
    assert found.ok == (not found.problems)
    return [(problem.kind, problem.subject) for problem in found.problems]


@pytest.mark.only("sqlite")
def test_an_hourly_crontab_is_healthy_just_before_each_run(service, advance):
    work = service.worker("q")(lambda data: None)
    service.cron("*/5 * * * *", name="often")(lambda: None)
    service.cron(name="each")(lambda: None)
    for _ in range(3):
        service.run_cron()
        work.queue.create_item(1)
        advance(HOUR)
        assert problems(service) == []


def test_hooks_need_the_main_cron_however_often_queue_cron_runs(service, advance):
    service.cron(every=24 * HOUR, name="daily")(lambda: None)
    assert problems(service) == [("silent", "cron")]
    service.run_cron()
    assert problems(service) == []
    advance(2 * HOUR)
    service.run_queues()
    assert problems(service) == problems(service, has_app=False) == [("silent", "cron")]
    assert problems(service, max_silence=3 * HOUR) == []
    advance(24 * HOUR)
    assert problems(service) == [("silent", "cron"), ("hook-overdue", "daily")]


@pytest.mark.only("sqlite")
def test_an_app_without_hooks_is_served_by_either_command(service, advance):
    assert problems(service) == []
    service.run_cron()
    advance(2 * HOUR)
    assert problems(service) == [("silent", "cron")]
    service.run_queues()
    assert problems(service) == []
    advance(2 * HOUR)
    assert problems(service) == [("silent", "queue-cron")]


@pytest.mark.only("sqlite")
def test_a_tick_that_was_fired_but_never_started_is_overdue(service, advance):
    service.cron(every=24 * HOUR, name="daily")(lambda: None)
    service.crontab.fire_due(service.crontab.named(()), main_run=True)
    advance(2 * HOUR)
    assert ("hook-overdue", "daily") in problems(service)


def test_a_hook_is_failing_until_it_succeeds_or_is_removed(service, url, advance):
    divisors = [0, 1, 0]
    service.cron(name="divide", max_attempts=1)(lambda: 1 / divisors.pop())
    service.run_cron()
    [problem] = operations.health(service).problems
    assert problem.message.endswith("failing: ZeroDivisionError: division by zero")
    service.run_cron()
    assert problems(service) == []
    service.run_cron()
    with QueueService(url) as bare:
        assert problems(bare) == []
        assert problems(bare, has_app=False) == [("hook-failing", "divide")]


@pytest.mark.only("sqlite")
def test_an_ageing_backlog_is_reported_with_its_cause(service, advance):
    for name in ("idle", "paused", "slow", "later"):
        service.worker(name)(lambda data: None)
    for name in ("idle", "paused", "slow", "orphan"):
        service.queue(name).create_items(range(2))
    service.queue("later").create_item(1, delay=10 * HOUR)
    service.queue("paused").pause()
    advance(600)
    assert problems(service) == []
    service.run_queues("slow", items_limit=1)
    found = operations.health(service, max_wait=300).problems
    assert {problem.subject: problem.message.partition(". ")[2] for problem in found} == {
        "idle": "Nothing is draining it.",
        "orphan": "It has no worker.",
        "paused": "It is paused.",
        "slow": "Its runners are behind.",
    }
