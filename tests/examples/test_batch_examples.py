import subprocess
from pathlib import Path

import pytest
from sqlalchemy import text

from tests.support.site import BIN

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(url):
    """Runs a program in an example's folder, on the test's database."""
    environment = {"SITE_DATABASE_URL": url, "PYTHONDONTWRITEBYTECODE": "1"}

    def run(name, line):
        program, *arguments = line.split()
        return subprocess.run(
            [BIN / program, *arguments],
            cwd=EXAMPLES / name,
            env=environment | {"QUEUE_SERVICE_APP": "jobs.py"},
            capture_output=True,
            text=True,
        )

    return run


def rows(engine, query):
    with engine.connect() as connection:
        return sorted(connection.execute(text(query)))


def test_members_are_imported_and_the_bad_rows_named(example, engine, tmp_path):
    example("members_import", "python jobs.py")
    line = "queue-service batch run import_members members.csv --finished report"
    done = example("members_import", line)
    assert "The import finished. Rows left out: 3." in done.stdout
    assert [line[:5] for line in done.stderr.splitlines()] == ["row 5", "row 8", "row 9"]
    assert rows(engine, "SELECT email, postcode FROM members") == [
        ("member1@example.org", "01234"),
        ("member3@example.org", ""),
        ("member5@example.org", "04109"),
    ]

    saved = example("members_import", f"queue-service batch errors 1 --save {tmp_path}")
    failed = Path(saved.stdout.strip())
    failed.write_bytes(failed.read_bytes().replace(b";member2.", b";member2@"))
    done = example("members_import", f"queue-service batch run import_members {failed}")
    assert [line[:5] for line in done.stderr.splitlines()] == ["row 3", "row 4"]
    assert rows(engine, "SELECT postcode FROM members WHERE email LIKE 'member2@%'") == [("20095",)]


def test_every_articles_grants_are_rebuilt(example, engine):
    example("access_rebuild", "python jobs.py 200")
    with engine.begin() as connection:
        connection.execute(text("INSERT INTO grants VALUES (1, 'everyone')"))
    assert example("access_rebuild", "queue-service batch run rebuild_access").returncode == 0
    grants = rows(engine, "SELECT * FROM grants")
    assert len(grants) == 200 + 150
    assert grants[:3] == [(1, "user:0"), (2, "everyone"), (2, "user:1")]


def test_a_bad_price_stops_the_update_until_it_is_mended(example, engine):
    def set_price(price):
        with engine.begin() as connection:
            connection.execute(text("UPDATE products SET price = :p WHERE id = 150"), {"p": price})

    example("chunked_update", "python jobs.py 200")
    set_price("free")
    stopped = example("chunked_update", "queue-service updatedb --yes")
    assert (stopped.returncode, stopped.stderr[:8]) == (1, "row 150:")
    set_price("60.99")
    assert "8999 cents" in example("chunked_update", "queue-service updatedb --yes").stdout
    expected = [(n, n % 90 * 100 + 99) for n in range(1, 201)]
    assert rows(engine, "SELECT id, cents FROM products") == expected
