import pytest
from sqlalchemy import text

from tests.support.subscriptions import Subscriptions, addresses

HOOK = ("queue-service", "cron", "--only", "enqueue_subscribers", "--force")


@pytest.fixture
def example(tmp_path, url):
    example = Subscriptions(tmp_path, url)
    example.script("seed.py", 50)
    return example


def revoked(engine):
    with engine.connect() as connection:
        return sorted(
            connection.scalars(text("SELECT email FROM subscribers WHERE NOT has_access"))
        )


def test_expired_subscribers_lose_access_and_get_one_notice(example, engine, service):
    example.command(*HOOK)
    example.command(*HOOK)
    assert len(service.batches()) == 1
    service.queue("subscriptions").pause()
    example.command("queue-cron")
    assert (service.queue("subscriptions").number_of_items(), example.summaries()) == (50, [])
    service.queue("subscriptions").resume()

    with engine.begin() as connection:
        connection.execute(text("UPDATE subscribers SET paid_until = '2999-01-01' WHERE id = 5"))
        connection.execute(text("DELETE FROM subscribers WHERE id = 10"))
    assert example.command("queue-cron", "--time-limit", 60) == ""
    assert revoked(engine) == example.notified() == addresses(range(15, 51, 5))
    assert example.summaries() == ["The round is complete: 41 have access, and 0 checks failed."]

    service.queue("subscriptions").create_item(15)
    next_round = example.command("queue-service", "cron", "--force", "-v", "--time-limit", 60)
    assert "43 processed" in next_round
    assert example.notified() == addresses(range(15, 51, 5))


@pytest.mark.only("sqlite")
def test_a_revocation_that_cannot_commit_sends_no_notice(example, engine, service):
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "CREATE TRIGGER refuse BEFORE UPDATE ON subscribers WHEN old.id = 5"
            " BEGIN SELECT raise(ABORT, 'refused'); END"
        )
    example.command("queue-service", "cron", "--force")
    assert revoked(engine) == example.notified() == addresses(range(10, 51, 5))
    assert service.queue("subscriptions").number_of_items() == 1
    assert example.summaries() == []


def test_the_demo_tells_what_happened_and_leaves_nothing_behind(tmp_path):
    example = Subscriptions(tmp_path)
    output = example.script("demo.py", 100)
    assert "121 processed, 0 retried, 0 failed" in output
    assert "The summary: The round is complete: 80 have access" in output
    assert output.endswith("Of 100 subscribers, 20 lost access; 20 notices sent.\n")
    assert not [*example.folder.glob("site.db*"), *example.folder.glob("outbox")]


RENEWALS = """
from datetime import UTC, date, datetime
from jobs import Session, Subscriber, remind, renew, service
from queue_service.testing import Harness
from settings import DATABASE_URL
from sqlalchemy import create_engine

for year, commits in [(2040, True), (2041, True), (2042, False)]:
    with Session(create_engine(DATABASE_URL)) as session:
        renew(session, session.get(Subscriber, 7), date(year, 6, 10))
        session.commit() if commits else session.rollback()
with Harness(service, DATABASE_URL) as harness:
    for day in (6, 7, 8):
        harness.move_to(datetime(2041, 6, day, 12, tzinfo=UTC))
        print(harness.drain("reminders").processed)
"""


def test_a_renewal_moves_its_reminder_only_if_it_commits(example):
    (example.folder / "renewals.py").write_text(RENEWALS)
    assert example.script("renewals.py").split() == ["0", "1", "0"]
    assert example.notified() == addresses([7])
