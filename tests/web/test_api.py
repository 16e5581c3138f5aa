import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.operating import one_in_each_state

pytestmark = pytest.mark.only("sqlite")


def test_health_is_bare_for_a_stranger_and_explained_to_an_operator(
    visitor, stranger, queue, advance
):
    queue.create_item(1)
    advance(600)
    assert stranger.visit("/health").status_code == 200
    strict = visitor(token="t", max_wait=300)
    answer = strict.visit("/health")
    assert (answer.status_code, answer.json) == (503, {"ok": False})
    [problem] = strict.visit("/health", headers={"Authorization": "Bearer t"}).json["problems"]
    assert (problem["kind"], problem["subject"]) == ("backlog", "q")


def test_metrics_parse_and_keep_any_queue_name(service, operator, advance):
    name = 'a"b\\c\nd'
    one_in_each_state(service.queue(name))
    service.queue(name).create_item(1)
    advance(200)
    families = text_string_to_metric_families(operator.visit("/metrics").text)
    values = {
        (sample.name.removeprefix("queue_service_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert (values["items", name, "waiting"], values["items", name, "failed"]) == (2, 1)
    assert 200 <= values["oldest_wait_seconds", name] < 300
    assert (values["missing_worker", name], values["paused", name]) == (1, 0)
    assert (values["healthy",], values["last_run_timestamp_seconds", "cron"]) == (1, 0)


@pytest.mark.parametrize("key", [None, "", "right"])
def test_the_cron_urls_do_nothing_without_the_key(service, visitor, key):
    work = service.worker("q")(lambda data: None)
    work.queue.create_item(1)
    client = visitor(authorize=lambda request: True, cron_key=key)
    for path in ("/cron/", "/cron/None", "/cron/righ", "/queue-cron/wrong", "/queue-cron/é"):
        assert client.visit(path).status_code == 404
    assert work.queue.number_of_items() == 1


def test_the_cron_urls_run_their_own_duties_and_answer_with_counts_only(service, visitor):
    work = service.worker("q", max_attempts=1)(lambda n: 1 / n)
    service.cron(name="hook")(lambda: work.queue.create_item(1))
    work.queue.create_item(0)
    client = visitor(token="t", cron_key="a/key")
    quiet = {"processed": 0, "retried": 0, "failed": 0, "hooks_run": 0, "hooks_failed": 0}
    assert client.visit("/queue-cron/a/key").json == quiet | {"ok": False, "failed": 1}
    answer = client.post("/admin/queues/cron/a/key")
    assert answer.json == quiet | {"ok": True, "hooks_run": 1, "processed": 1}
