"""The app whose data the dumps hold. Running it makes the dumps for the current revision:

python -m tests.storage.stored.app
"""

import sqlite3
import subprocess
import tempfile
import traceback
from contextlib import chdir, closing
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from sqlalchemy import make_url

from queue_service import Fail, QueueService, Requeue
from queue_service.backends.sql.schema import REVISION
from queue_service.times import to_stamp
from tests.support.servers import SERVERS

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
STORED_AT = datetime(2027, 1, 1, 12, 0, 30, tzinfo=UTC)


def build(url, *, healthy):
    """While it is not `healthy`, its work stops in every state that can be stored."""
    service, seen, in_groups = QueueService(url), [], []
    service.database.clock_offset = to_stamp(STORED_AT) - to_stamp(datetime.now(UTC))

    @service.worker("items", max_attempts=2, backoff=600)
    def work(data, item):
        if not healthy and data in ("failed", "retrying"):
            raise Fail("for good ☃") if data == "failed" else ValueError("for now")
        seen.append((data, item.key, item.attempts))

    @service.task
    def life(item, name: str) -> str:
        item.report(0.5, "half")
        return name

    @service.worker("ordered", ordered=True, backoff=600)
    def in_order(name):
        if not healthy:
            raise Fail("holds") if name == "a1" else ValueError("for now")
        in_groups.append(name)

    @service.worker("fanned", chunk_size=2, max_attempts=1)
    def fanned(numbers, connection):
        assert healthy or 1 not in numbers
        in_groups.extend(numbers)

    @service.operation
    def fan_out(context):
        context.fan_out(range(4), fanned)

    service.worker("paused")(seen.append)
    service.worker("limited", rate_limit="1/h", concurrency=1)(seen.append)

    @service.cron("0 12 * * *")
    def hook(tick):
        assert healthy
        seen.append(tick)

    @service.operation
    def rows(context, count: int):
        def row(n):
            assert n != 1
            context.results.append(n)

        context.each(range(count), row, max_errors=1)

    @service.operation
    def steps(context, ending):
        step = context.sandbox["step"] = context.sandbox.get("step", 0) + 1
        if step == 2 and not healthy and ending != "succeeds":
            raise Requeue(600) if ending == "waits" else Fail("stopped")
        context.results.append(f"step {step}")
        context.finished = step / 2

    @service.batch_finished
    def finished(outcome):
        seen.append((outcome.success, list(outcome.results), len(outcome.errors)))

    @service.update("shop", 1)
    def applied(context):
        seen.append("update 1")

    @service.update("shop", 2)
    def pending(context):
        seen.append(("update 2", dict(context.sandbox)))
        assert healthy or not context.sandbox
        context.finished, context.sandbox["half"] = 0.5 + 0.5 * healthy, True

    return SimpleNamespace(
        service=service,
        seen=seen,
        in_groups=in_groups,
        life=life,
        rows=rows,
        steps=steps,
        finished=finished,
    )


def fill(url):
    app = build(url, healthy=False)
    with app.service as service:
        items = service.queue("items")
        items.create_items(["failed", "retrying"], key=str)
        service.queue("limited").create_items(["used up", "limited"])
        for ending in ("succeeds", "waits", "fails"):
            batch = service.batch(ending, finished=app.finished)
            batch.add_operation(app.rows, 3).add_operation(app.steps, ending).start()
        app.life.using(group="group").enqueue("done")
        app.life.using(deadline=datetime(2020, 1, 1, tzinfo=UTC)).enqueue("expired")
        app.life.queue.cancel_item(app.life.enqueue("cancelled"))
        service.queue("ordered").create_items(["a1", "a2", "b1", "b2"], group=lambda n: n[0])
        service.queue("fanned").pause()
        service.batch("fans out").add_operation("fan_out").start()
        service.run_cron()
        service.queue("fanned").resume()
        service.run_queues("fanned", items_limit=4)
        service.queue("fanned").pause()
        service.run_queues()
        app.life.using(key="series", repeat="0 13 * * *", deadline=7200).enqueue("repeats")
        marked = app.life.enqueue("cancelled while leased")
        app.life.queue.claim_item(600)
        app.life.queue.cancel_item(marked)
        service.cancel_batch(service.batch("cancelled").add_operation(app.steps, "fails").start())
        for update in service.updates.pending():
            service.updates.apply(update)
        items.create_item("leased")
        items.claim_item(600)
        items.create_item({"text": "☃ \0 '\\", "big": 2**70}, key="☃")
        items.create_item("x" * 2500)
        items.create_item("urgent", priority=9)
        items.create_item("delayed", delay=600)
        service.queue("paused").create_item("paused")
        service.queue("paused").pause()


def dump(server, url):
    name, port = make_url(url).database, str(make_url(url).port)
    if server is None:
        with closing(sqlite3.connect(name)) as connection:
            return "\n".join(connection.iterdump()) + "\n"
    if server.name == "mysql":
        command = ["mariadb-dump", "--no-defaults", "-h127.0.0.1", "-P", port, "-uroot"]
        command += ["--compact", "--hex-blob", "--default-character-set=utf8mb4"]
    else:
        command = [server.program().with_name("pg_dump"), "-h127.0.0.1", "-p", port, "-Upostgres"]
        command += ["--no-owner", "--column-inserts"]
    lines = subprocess.check_output([*command, name], text=True).splitlines()
    return "".join(
        f"{line}\n" for line in lines if line and not line.startswith(("--", "\\", "/*"))
    )


def store(backend, server, url):
    def without_paths(*arguments, format_exception=traceback.format_exception, **options):
        return [line.replace(f"{ROOT}/", "") for line in format_exception(*arguments, **options)]

    with chdir("/"), patch("traceback.format_exception", without_paths):
        fill(url)
    with open(HERE / f"{REVISION}_{backend}.sql", "x") as file:
        file.write(dump(server, url))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        store("sqlite", None, f"sqlite:///{folder}/stored.db")
    for backend, kind in SERVERS.items():
        with kind() as server:
            store(backend, server, server.create_database())
