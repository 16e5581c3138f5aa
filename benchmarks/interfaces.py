"""What each way of calling the library costs, beside a plain worker and `create_item`."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.harness import TITLES, Bench, expect, scenario, timed
from benchmarks.results import Result
from queue_service import QueueService, Task

#: A service with the queue "q", and a function that enqueues so many items with a commit each.
Way = tuple[QueueService, Callable[[int], object]]


def _plain(bench: Bench, url: str) -> Way:
    service = bench.service(url)
    queue = service.worker("q")(lambda _: None).queue
    return service, lambda count: [queue.create_item(n) for n in range(count)]


def _task(service: QueueService) -> Task:
    @service.task(name="q")
    def work(number: int) -> None: ...

    return work


def _tasks(bench: Bench, url: str) -> Way:
    work = _task(service := bench.service(url))
    return service, lambda count: [work.enqueue(n) for n in range(count)]


def _async_tasks(bench: Bench, url: str) -> Way:
    service = bench.service(url)

    @service.task(name="q")
    async def work(number: int) -> None: ...

    async def enqueue(count: int) -> None:
        for number in range(count):
            await work.aenqueue(number)

    return service, lambda count: asyncio.run(enqueue(count))


def _flask(bench: Bench, url: str) -> Way:
    from flask import Flask
    from flask_sqlalchemy import SQLAlchemy

    from queue_service.contrib.flask import FlaskService

    app, service = Flask(__name__), bench.keep(FlaskService())
    app.config["SQLALCHEMY_DATABASE_URI"] = url
    service.init_app(app, db := SQLAlchemy(app))
    service.migrate()
    work = _task(service)

    def enqueue(count: int) -> None:
        with app.app_context():
            bench.at_end(db.engine.dispose)
            for number in range(count):
                work.using(connection=db.session).enqueue(number)
                db.session.commit()

    return service, enqueue


_WAYS = {"tasks": _tasks, "async tasks": _async_tasks, "tasks in Flask": _flask}


@scenario
def interfaces(bench: Bench) -> Iterator[Result]:
    """Single enqueues and drains through tasks, asyncio and Flask."""
    singles, many = bench.size((300, 10_000), quick=(20, 200))

    def rates(database: str, way: Callable[[Bench, str], Way]) -> tuple[float, float]:
        service, enqueue = way(bench, bench.url(database))
        enqueueing = timed(partial(enqueue, singles))
        service.queue("q").create_items({"number": n} for n in range(many - singles))
        draining = timed(lambda: expect(service.run_queues().processed, many, "items done"))
        return singles / enqueueing, many / draining

    for database in bench.databases:
        trials = (partial(rates, database, way) for way in (_plain, *_WAYS.values()))
        plain, *others = bench.medians(*trials)
        for name, own in zip(_WAYS, others, strict=True):
            where = f"{name}, {TITLES[database]}"
            yield Result(f"Single enqueue of {where}", own[0], "create_item", plain[0])
            yield Result(f"Drain of {where}", own[1], "A plain worker", plain[1])
