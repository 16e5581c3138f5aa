"""The recipes of the manual: each enqueues from a view, drains, and guards the mounted app."""

import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.support.recipes import run_python, save_files
from tests.support.site import BIN

#: Given `client`, a queue's `name` and `sign_in`. The clients differ only in their keywords.
VISIT = """
import re
assert client.get("/queues/").status_code == 403
assert client.get("/queues/health").status_code == 200
sign_in()
page = client.get(f"/queues/queue?name={name}").text
assert "#1</a>" in page
assert client.get(re.search('href="(/queues/static/style.css)"', page)[1]).status_code == 200
csrf = re.search('name="csrf" value="(.+?)"', page)[1]
for action, state in (("pause", "Resume"), ("resume", "Pause")):
    url = f"/queues/{action}?name={name}"
    assert client.post(url, data={"x": 1}).status_code == 403
    answer = client.post(url, data={"csrf": csrf}, follow_redirects=True)
    assert f">{state}</button>" in answer.text
"""
SITES = {
    "flask": """
from app import create_app
client, name = create_app().test_client(), "welcome"
assert client.post("/members").status_code == 201

def sign_in():
    with client.session_transaction() as session:
        session["role"] = "operator"
""",
    "fastapi": """
from fastapi import Request
from fastapi.testclient import TestClient
from api import app
from orders import Base
from sqlalchemy import create_engine

@app.post("/sign-in")
def make_operator(request: Request):
    request.session["role"] = "operator"

Base.metadata.create_all(create_engine("sqlite:///site.db"))
client, name = TestClient(app), "confirm"
assert client.post("/orders").status_code == 201
open("orders.csv", "w").write("id\\n2\\n")
assert client.post("/imports").status_code == 200
sign_in = lambda: client.post("/sign-in")
""",
}


def drain_and_read(folder, app, database, query):
    subprocess.run([BIN / "queue-cron", "--app", folder / app], cwd="/", env={}, check=True)
    with closing(sqlite3.connect(folder / database)) as connection:
        return connection.execute(query).fetchall()


@pytest.mark.parametrize(
    ("framework", "app", "query", "rows"),
    [
        ("flask", "app.py", "SELECT welcomed FROM member", 1),
        ("fastapi", "orders.py", "SELECT confirmed FROM orders", 2),
    ],
)
def test_the_recipe_for_an_app_on_sqlalchemy_works(framework, app, query, rows, tmp_path):
    save_files("frameworks.md", tmp_path)
    run_python(tmp_path, SITES[framework] + VISIT, SECRET_KEY="test", FLASK_SECRET_KEY="test")
    assert drain_and_read(tmp_path, app, "site.db", query) == [(1,)] * rows
