"""Data that a release stored must open, whole, in every later one. Never edit the dumps."""

from datetime import UTC, datetime

import pytest

from queue_service.backends.sql.schema import REVISION
from tests.storage.stored.app import HERE, build

FORMATS = sorted({path.name.partition("_")[0] for path in HERE.glob("*.sql")})
LIVES = [
    ("repeats", "delayed", None),
    ("cancelled while leased", "cancelled", None),
    ("repeats", "done", "repeats"),
    ("cancelled", "cancelled", None),
    ("expired", "expired", None),
    ("done", "done", "done"),
]


def load(engine, script):
    with engine.begin() as connection:
        raw = connection.connection.driver_connection
        if engine.name == "mysql" and not engine.dialect.is_mariadb:
            script = script.replace("utf8mb4_nopad_bin", "utf8mb4_0900_bin")
        if engine.name == "sqlite":
            raw.executescript(script)
        else:
            for statement in filter(str.strip, script.split(";\n")):
                raw.cursor().execute(statement)


def test_the_current_format_has_a_dump():
    assert REVISION in FORMATS


@pytest.mark.parametrize("revision", FORMATS)
def test_stored_data_is_migrated_and_drained_whole(url, engine, backend, revision):
    load(engine, (HERE / f"{revision}_{backend}.sql").read_text("utf-8"))
    app = build(url, healthy=True)
    with app.service as service:
        items = service.queue("items")
        stats = items.stats()
        assert (stats.waiting, stats.delayed, stats.leased, stats.failed) == (3, 2, 1, 1)
        assert items.failed_items()[0].error.endswith("for good ☃")
        assert items.create_item("twin", key="☃") is None
        assert service.run_queues("paused", "limited").processed == 0
        assert "AssertionError" in service.schedules()[0].last_error
        states = ["cancelled", "failed", "running", "succeeded"]
        has_groups = revision >= "0005"
        states[1:1] = ["failed"] * has_groups
        assert [batch.state for batch in service.batches()] == states
        assert service.queue("ordered").stats().held_groups == has_groups

        service.database.clock_offset += 2 * 3600 * 10**6
        service.queue("paused").resume()
        service.queue("fanned").resume()
        items.retry_failed()
        service.queue("ordered").retry_failed()
        for batch in service.batches():
            service.resume_batch(batch.batch_id)
        assert service.run_cron().ok
        for update in service.updates.pending():
            service.updates.apply(update)
        assert all(batch.success for batch in service.batches())
        lives = [(i.data["name"], i.state, i.result) for i in app.life.queue.find_items()]
        assert lives == (LIVES if revision >= "0004" else [])

    by_kind = sorted(app.in_groups, key=lambda each: str(each)[0])
    assert by_kind == [1, 2, 3, "a1", "a2", "b1", "b2"] * has_groups
    finished = (True, [0, 2, "step 1", "step 2"], 1)
    assert sorted(app.seen, key=str) == sorted(
        [
            *[("urgent", None, 1), ("x" * 2500, None, 1), ("delayed", None, 1)],
            *[("leased", None, 2), ("retrying", "retrying", 2), ("failed", "failed", 1)],
            ({"text": "☃ \0 '\\", "big": 2**70}, "☃", 1),
            *["paused", "limited", finished, finished],
            datetime(2027, 1, 1, 12, tzinfo=UTC),
            ("update 2", {"half": True}),
        ],
        key=str,
    )
