"""A fault in one queue stops no other."""

import pytest
from sqlalchemy import text

from queue_service import DatabaseError, Queue, QueueService
from tests.support.servers import free_port
from tests.support.waiting import wait_until


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("method", ["claim_item", "delete_item"])
def test_a_run_finishes_the_other_queues_before_it_reports_a_broken_backend(url, method):
    def refuse(self, *arguments):
        raise ConnectionError("The broker is away.")

    class Working(Queue):
        def delete_item(self, item):
            return super().delete_item(item)

    backends = {"broken": type("Broken", (Queue,), {method: refuse}), "custom": Working}
    seen = []
    with QueueService(url, backends=backends) as service:
        service.worker("broken")(lambda n: None).queue.create_item(0)
        for name in ("custom", "plain"):
            service.worker(name)(seen.append).queue.create_items(range(20))
        with pytest.raises(DatabaseError, match=r"'broken'.*The broker is away"):
            service.run_queues()
    assert len(seen) == 40


@pytest.mark.only("sqlite")
def test_a_run_finishes_the_other_queues_when_one_database_is_unreachable(url):
    seen = []
    with QueueService(url, backends={"far": f"postgresql://127.0.0.1:{free_port()}/x"}) as service:
        service.worker("far")(seen.append)
        service.worker("near")(seen.append).queue.create_items(range(20))
        with pytest.raises(DatabaseError, match="Cannot reach"):
            service.run_queues()
    assert len(seen) == 20


@pytest.mark.only("sqlite")
def test_a_daemon_comes_back_to_a_backend_that_was_broken(site, service):
    site.write(f"""
        class Flaky(Queue):
            def claim_item(self, *arguments):
                if not (HERE / "repaired").exists():
                    raise ConnectionError("The broker is away.")
                return super().claim_item(*arguments)

        service = QueueService({site.url!r}, backends=dict(flaky=Flaky))
        service.worker("flaky")(note)
        service.worker("plain")(lambda n: note(n, os.getpid()))
    """)
    service.queue("flaky").create_item("flaky")
    site.start("queue-service", "run", "--no-cron")
    service.queue("plain").create_items(["plain"] * 20)
    service.queue("plain").create_item("plain", delay=1)
    assert len(set(site.wait_for_notes(21))) == 1
    site.raise_flag("repaired")
    assert site.wait_for_notes(22)[-1] == "flaky"


REFUSALS = {
    "sqlite": "CREATE TRIGGER refuse BEFORE INSERT ON qs_failures"
    " BEGIN SELECT RAISE(ABORT, 'refused'); END",
    "postgresql": "ALTER TABLE qs_failures ADD CONSTRAINT refuse CHECK (id < 0)",
    "mysql": "ALTER TABLE qs_failures ADD CONSTRAINT refuse CHECK (id < 0)",
}


def test_a_statement_that_is_refused_for_one_queue_stops_no_other(site, service, engine, backend):
    site.write("""
        service.worker("fails", max_attempts=1)(lambda n: (note("failing"), 1 / 0))
        service.worker("plain")(note)
    """)
    service.queue("fails").create_item(1)
    with engine.begin() as connection:
        connection.execute(text(REFUSALS[backend]))
    site.start("queue-service", "run", "--no-cron")
    site.wait_for_notes()
    service.queue("plain").create_items(range(20))
    wait_until(lambda: not service.queue("plain").number_of_items(), timeout=15)
    assert service.queue("fails").number_of_items() == 1
