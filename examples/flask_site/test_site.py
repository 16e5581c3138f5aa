import os
import re
from pathlib import Path

import pytest
from app import create_app
from extensions import db, service

from queue_service.testing import Harness


@pytest.fixture
def app(tmp_path):
    app = create_app(os.environ.get("TEST_DATABASE_URL", "sqlite:///test.db"), tmp_path)
    yield app
    with app.app_context():
        db.drop_all()
        db.engine.dispose()


@pytest.fixture
def queues(app):
    with app.app_context():
        engine = db.engine
    with Harness(service, engine) as harness:
        harness.clear()
        yield harness


@pytest.fixture
def client(app, queues):
    return app.test_client()


def mails(folder):
    return [mail.read_text() for mail in folder.glob("outbox/*")]


def import_file(client):
    """Upload members.csv, and do what the progress page's script does."""
    with Path(__file__).with_name("members.csv").open("rb") as file:
        link = client.post("/import", data={"file": file}).location
    csrf = re.search('name="csrf" value="(.+?)"', client.get(link).text)[1]
    while not service.batches()[0].done:
        assert client.post(link, data={"csrf": csrf}).status_code == 200
    return client.get(link).text


def test_only_a_sign_up_that_is_stored_gets_a_mail(client, queues, tmp_path):
    for status in (303, 500):  # The second breaks the unique index.
        assert client.post("/members", data={"email": "member1@example.org"}).status_code == status
    queues.drain()
    assert mails(tmp_path) == ["To: member1@example.org\n\nWelcome!\n"]


def test_the_progress_page_imports_the_good_rows_and_names_the_bad_one(client):
    assert "Row 4:</b> Write paid_until like" in import_file(client)
    assert client.get("/").text.count("active") == 2


def test_a_lapsed_member_loses_access_and_is_told_once(client, queues, tmp_path):
    import_file(client)
    for _ in range(2):
        queues.run_hooks(force=True)
        queues.drain()
    assert "member2@example.org: ended" in client.get("/").text
    assert mails(tmp_path) == ["To: member2@example.org\n\nYour access has ended.\n"]
