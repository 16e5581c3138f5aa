import re
import shutil
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from jobs import service
from main import app
from models import FOLDER, Base, engine

from queue_service.testing import Harness


async def drop_tables():
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.drop_all)


@pytest.fixture
def queues():
    with Harness(service, engine) as harness:
        harness.clear()
        yield harness
    shutil.rmtree(FOLDER / "outbox", ignore_errors=True)


@pytest.fixture
def client(queues):
    """Within `with`, views and workers share the client's event loop, and so the engine's pool."""
    with TestClient(app, raise_server_exceptions=False, follow_redirects=False) as client:
        yield client
        client.portal.call(drop_tables)


def mails():
    return [mail.read_text() for mail in FOLDER.glob("outbox/*")]


def import_file(client):
    """Upload members.csv, and do what the progress page's script does."""
    with Path(__file__).with_name("members.csv").open("rb") as file:
        link = client.post("/import", files={"file": file}).headers["location"]
    csrf = re.search('name="csrf" value="(.+?)"', client.get(link).text)[1]
    while not service.batches()[0].done:
        assert client.post(link, data={"csrf": csrf}).status_code == 200
    return client.get(link).text


def test_only_a_sign_up_that_is_stored_gets_a_mail(client, queues):
    for status in (303, 500):  # The second breaks the unique index.
        assert client.post("/members", data={"email": "member1@example.org"}).status_code == status
    queues.drain()
    assert mails() == ["To: member1@example.org\n\nWelcome!\n"]


def test_the_progress_page_imports_the_good_rows_and_names_the_bad_one(client):
    assert "Row 4:</b> Write paid_until like" in import_file(client)
    assert client.get("/").text.count("active") == 2


def test_a_lapsed_member_loses_access_and_is_told_once(client, queues):
    import_file(client)
    for _ in range(2):
        queues.run_hooks(force=True)
        queues.drain()
    assert "member2@example.org: ended" in client.get("/").text
    assert mails() == ["To: member2@example.org\n\nYour access has ended.\n"]
