"""How long an operator waits for `status` and the pages, and what their counters cost."""

import subprocess
from collections.abc import Iterator
from functools import partial
from math import ceil
from typing import Any
from unittest.mock import patch

from flask.testing import FlaskClient
from sqlalchemy import insert, literal, select

from benchmarks.harness import TITLES, Bench, expect, scenario, timed
from benchmarks.results import Result
from queue_service import QueueService
from queue_service.backends.records import STATES
from queue_service.backends.sql import history
from queue_service.backends.sql.tables import failures, items
from queue_service.web import create_app
from tests.support.site import BIN

_ERRORS = b'[{"attempt": 1, "moment": 1, "text": "%s"}]' % (b"A line of a traceback\\n" * 25)
_PAGES = [
    *("/", "/?span=day", "/failures", "/items/1", "/schedules", "/batches", "/health", "/metrics"),
    *(f"/queue?name=q&state={state}&page={page}" for state in STATES for page in (1, 10**9)),
]


@scenario
def pages(bench: Bench) -> Iterator[Result]:
    """The status command and every page, over a million items and 100,000 failures."""
    count = bench.size(1_000_000, quick=2_000)
    for database in bench.databases:
        for state, delay in (("waiting", None), ("delayed", 86400)):
            with bench.scope():
                service = bench.service(url := bench.url(database))
                _fill(service, count, delay)
                where = f"{count:,} {state} items, {TITLES[database]}"
                [command] = bench.medians(partial(timed, partial(_status, url, count)))
                yield _within_a_second(f"`status`, with start-up: {where}", command)
                yield _within_a_second(f"Slowest page: {where}", _slowest_page(service))


@scenario
def search(bench: Bench) -> Iterator[Result]:
    """The first page of search results, over a million items and 100,000 failures."""
    count = bench.size(1_000_000, quick=12_000)
    for database in bench.databases:
        with bench.scope():
            service = bench.service(bench.url(database))
            # It is the oldest item, so a search for text finds it last.
            wanted = service.queue("q").create_item("Иванова", key="invoice:7", group="acme")
            _fill(service, count, None, group=lambda member: f"customer:{member['id'] % 10_000}")
            client = create_app(service, authorize=lambda request: True).test_client()
            texts = {"иванова": 1, "nobody at all": 0, "example.org": 100, "member123@": 2}
            by_text = [partial(_search, client, text, n) for text, n in texts.items()]
            exact = {wanted: 1, "invoice:7": 1, "acme": 1}
            exact["customer:7"] = min(50, ceil(count / 10_000)) + ceil(count / 100_000)
            by_index = [partial(_search, client, text, n) for text, n in exact.items()]
            where = f"{count:,} items, {TITLES[database]}"
            slowest = max(bench.medians(*by_text))
            yield Result(
                f"Slowest search for text: {where}", slowest, target=2, unit="s", at_most=True
            )
            slowest = 1000 * max(bench.medians(*by_index))
            path = f"Slowest search by id, key or group: {where}"
            yield Result(path, slowest, target=100, unit="ms", at_most=True)


@scenario
def counters(bench: Bench) -> Iterator[Result]:
    """What the counters behind rates and charts cost a drain of no-op items."""
    count = bench.size(50_000, quick=2_000)

    def drain(database: str) -> float:
        service = bench.service(bench.url(database))
        service.worker("q")(lambda data: None).queue.create_items(range(count))
        return count / timed(lambda: expect(service.run_queues().processed, count, "items done"))

    def drain_uncounted(database: str) -> float:
        with patch.object(history, "record", lambda *_: None):
            return drain(database)

    for database in bench.databases:
        trials = partial(drain, database), partial(drain_uncounted, database)
        ours, bare = bench.medians(*trials)
        yield Result(f"Drain, {TITLES[database]}", ours, "With no counters", bare, target=0.95)


def _fill(service: QueueService, count: int, delay: int | None, **options: Any) -> None:
    """A tenth as many failures are copied in, which is much quicker than making them fail."""
    members = ({"id": n, "email": f"member{n}@example.org"} for n in range(count))
    service.queue("q").create_items(members, delay=delay, **options)
    service.queue("q").create_items(range(10), priority=1)
    service.queue("q").claim_items(10, lease_time=3600)
    c = items.c
    copies = select(
        *(c.id + 10 * count, c.queue, c.precedence, c.created, c.due, c.attempts + 1, c.item_key),
        *(literal(_ERRORS), c.data, c.item_group),
    )
    copies = copies.where(c.item_key.is_(None)).order_by(c.id).limit(count // 10)
    names = [*failures.c.keys()[:9], "item_group"]
    with service.database.engine.begin() as connection:
        connection.execute(insert(failures).from_select(names, copies))


def _status(url: str, count: int) -> None:
    printed = subprocess.check_output([BIN / "queue-service", "--database", url, "status"])
    counts = [int(word) for word in printed.splitlines()[1].split()[1:5]]
    expect(sorted(counts), [0, 10, count // 10, count], "items in the four states")


def _slowest_page(service: QueueService) -> float:
    client = create_app(service, authorize=lambda request: True).test_client()

    def visit(path: str) -> None:
        expect(client.get(path).status_code, 200, f"from {path}")

    return max(timed(partial(visit, path)) for path in _PAGES)


def _search(client: FlaskClient, text: object, matches: int) -> float:
    def visit() -> None:
        page = client.get("/search", query_string={"q": text})
        expect(page.text.count('aria-label="Select item'), matches, f"matches of {text}")

    return timed(visit)


def _within_a_second(path: str, seconds: float) -> Result:
    return Result(path, seconds, target=1, unit="s", at_most=True)
