"""What is particular to beanstalkd: its limits, other producers, crashes and restarts."""

import os
import signal
import sys

import greenstalk
import pytest

from queue_service import (
    DatabaseUnavailable,
    PayloadError,
    QueueService,
    SetupError,
    UsageError,
)
from queue_service.web import create_app
from tests.support.site import Site
from tests.support.waiting import wait_until


@pytest.fixture
def url(tmp_path):
    return f"sqlite:///{tmp_path}/site.db"


@pytest.fixture
def service(url, beanstalkd):
    with QueueService(url, backends={"q": beanstalkd.url}) as service:
        yield service


@pytest.fixture
def rival(url, beanstalkd):
    """The same queue, as another process has it."""
    with QueueService(url, backends={"q": beanstalkd.url}) as service:
        yield service.queue("q")


@pytest.fixture
def site(tmp_path, url, beanstalkd):
    site = Site(tmp_path, url)
    service = f"service = QueueService({url!r}, backends=dict(q={beanstalkd.url!r}))"
    site.define = lambda code: site.write(f"\n        {service}{code}")
    yield site
    site.close()


@pytest.mark.parametrize("name", ["two words", "-dash", "naïve", "qs;failed;q", "x" * 191, "a\n"])
def test_an_impossible_name_is_refused(name):
    with pytest.raises(UsageError, match="cannot keep a queue named"):
        QueueService("memory://", backends={name: "beanstalk://127.0.0.1"})


def test_a_wrong_set_up_is_explained(monkeypatch):
    with pytest.raises(SetupError, match="own database"):
        QueueService("beanstalk://127.0.0.1")
    with pytest.raises(SetupError, match="Write it like"):
        QueueService("memory://", backends={"q": "beanstalk://127.0.0.1?ttr=soon"})
    monkeypatch.setitem(sys.modules, "greenstalk", None)
    monkeypatch.delitem(sys.modules, "queue_service.backends.beanstalkd.backend")
    with pytest.raises(SetupError, match=r"\[beanstalkd\] extra"):
        QueueService("memory://", backends={"q": "beanstalk://127.0.0.1"})


def test_an_oversized_payload_adds_nothing_and_the_largest_can_still_fail(service, queue):
    largest = "x" * 65_021
    with pytest.raises(PayloadError, match="max-job-size"):
        queue.create_items([1, largest + "x"])
    assert queue.number_of_items() == 0

    @service.worker("q", max_attempts=3, backoff=0)
    def work(data):
        raise ValueError("é\n" * 5000 + "the end")

    queue.create_item(largest)
    assert service.run_queues().failed == 1
    [failed] = queue.failed_items()
    assert (failed.data, failed.attempts, failed.error.split()[-1]) == (largest, 3, "end")


def test_jobs_of_other_producers_run_or_are_kept_as_failed(service, queue, beanstalkd):
    service.worker("q", max_attempts=2, backoff=0)(lambda data: data["id"])
    with greenstalk.Client(beanstalkd.address, use="q") as client:
        for body in ('{"id": 7}', "not JSON", f'"{"x" * 65_533}"'):
            client.put(body)
    assert service.run_queues().processed == 1
    assert [item.data for item in queue.failed_items()] == ["not JSON", "x" * 65_533]


def test_items_failures_and_pauses_survive_a_restart(queue, beanstalkd):
    ids = [queue.create_item(n) for n in range(4)]
    failed, done, _ = queue.claim_items(3)
    queue.fail_item(failed, "no")
    queue.pause()
    beanstalkd.restart()
    assert queue.delete_item(done)
    assert (queue.stats().paused, queue.failed_items()[0].item_id) == (True, ids[0])
    queue.resume()
    assert [item.item_id for item in queue.claim_items(9)] == ids[2:]


@pytest.mark.parametrize("empty", [False, True])
def test_after_a_restart_a_stale_holder_removes_no_one_elses_item(queue, rival, beanstalkd, empty):
    queue.create_items(["old"] * 2)
    stale = queue.claim_items(2)
    beanstalkd.restart(empty=empty)
    rival.create_items(["old"] * 2 * empty)
    held, retried = rival.claim_items(2)
    rival.release_item(retried, delay=0 if empty else 100)
    assert not any(map(queue.delete_item, stale))
    assert (held.item_id == stale[0].item_id) is not empty
    assert rival.number_of_items() == 2


def test_a_lease_outlasts_the_ttr_of_its_job(queue, rival, beanstalkd):
    with greenstalk.Client(beanstalkd.address, use="q") as client:
        job_id = client.put("1", ttr=1)
        item = queue.claim_item(lease_time=100)
        wait_until(lambda: client.stats_job(job_id)["age"] >= 2)
    assert rival.claim_item() is None
    assert queue.delete_item(item)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_works_and_leaves_its_parents_leases_alone(queue):
    queue.create_items([1, 2])
    item = queue.claim_item()
    if not (pid := os.fork()):
        try:
            os._exit(not queue.delete_item(queue.claim_item()))
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert (queue.delete_item(item), queue.number_of_items()) == (True, 0)


@pytest.mark.parametrize("outage", ["down", "frozen"])
def test_sql_queues_go_on_while_the_server_is_away(service, queue, beanstalkd, outage):
    seen = []
    service.worker("q")(seen.append).queue.create_item("late")
    service.worker("sql")(seen.append).queue.create_items(range(50))
    with getattr(beanstalkd, outage)(), pytest.raises(DatabaseUnavailable, match="beanstalk://"):
        service.run_queues()
    service.run_queues()
    assert seen == [*range(50), "late"]


@pytest.mark.parametrize(
    ("misdeed", "error"), [("os._exit(9)", "only this item"), ("time.sleep(99)", "Timed out")]
)
def test_an_item_that_ends_its_process_fails_and_its_neighbours_finish(site, queue, misdeed, error):
    site.define(f"""
        @service.worker("q", max_attempts=2, backoff=0, timeout=0.5)
        def work(n):
            {misdeed} if n == 5 else note(n)
    """)
    queue.create_items(range(20))
    site.run("queue-cron", "--time-limit", 60)
    [failed] = queue.failed_items()
    assert (failed.data, failed.attempts, error in failed.error) == (5, 2, True)
    assert set(map(int, site.notes())) == set(range(20)) - {5}
    assert queue.number_of_items() == 0


def test_nothing_is_lost_when_the_runner_and_the_server_are_killed(site, queue, beanstalkd):
    site.define("""
        @service.worker("q", backoff=0)
        def work(n, item):
            time.sleep(0.002)
            note(n) if item.attempts > n % 2 else 1 / 0
    """)
    queue.create_items(range(200))
    with open(os.devnull, "w") as nowhere:
        daemon = site.start("queue-service", "run", stderr=nowhere)
        site.wait_for_notes(20)
        beanstalkd.restart()
        site.wait_for_notes(60)
        site.signal_all(daemon, signal.SIGKILL)
        site.start("queue-service", "run", stderr=nowhere)
    wait_until(lambda: not queue.number_of_items())
    assert set(map(int, site.notes())) == set(range(200))


def test_a_worker_with_an_impossible_name_is_refused_when_it_is_registered():
    service = QueueService("memory://", backends={"*": "beanstalk://127.0.0.1"})
    with pytest.raises(UsageError, match="cannot keep a queue named"):
        service.worker("two words")(lambda data: None)


def test_the_commands_and_the_dashboard_say_what_they_cannot_list(site, service, queue):
    site.define("")
    item_id, _ = map(queue.create_item, ["bread", "tofu"])
    queue.fail_item(queue.claim_item(), "stale")
    listing = site.run("queue-service", "items", "q")
    assert "stale" in listing.stdout
    assert "Only failed items" in listing.stderr
    browser = create_app(service, authorize=lambda request: True).test_client()
    assert "cannot list its waiting items" in browser.get("/queue?name=q").text
    assert "stale" in browser.get("/failures").text
    assert "stale" in browser.get(f"/items/{item_id}").text


def test_the_commands_still_tell_of_sql_queues_while_the_server_is_away(site, service, beanstalkd):
    site.define("""
        for name in ("q", "sql"):
            service.worker(name)(lambda data: None)
    """)
    service.queue("sql").create_item(1)
    with beanstalkd.down():
        runs = [
            site.run("queue-cron", "-v"),
            *(site.run("queue-service", c) for c in ("status", "health")),
        ]
    assert [run.returncode for run in runs] == [3, 3, 3]
    for run, text in zip(runs, ["1 processed", "sql", "cannot be reached"], strict=True):
        assert text in run.stdout
