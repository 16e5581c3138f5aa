"""The facade that an app constructs once."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import datetime, tzinfo
from functools import partial
from math import inf
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, Concatenate, Protocol, Self, TypeVar, Unpack, overload

from sqlalchemy import URL

from queue_service.backends import beanstalkd
from queue_service.backends.base import Backend
from queue_service.backends.sql.async_limit import ASYNC_TRANSACTIONS
from queue_service.backends.sql.backend import SQLBackend
from queue_service.backends.sql.database import Database
from queue_service.backends.sql.urls import Target
from queue_service.batch.catalog import Batch, Named
from queue_service.batch.checkpoint import ERROR_MESSAGE, INIT_MESSAGE, PROGRESS_MESSAGE
from queue_service.batch.manager import LIST_LIMIT, BatchManager
from queue_service.batch.progress import Progress, RowError
from queue_service.batch.updates import Updates
from queue_service.cron.crontab import Crontab, HookStatus
from queue_service.errors import SetupError, UsageError
from queue_service.queues.names import check_integer, check_name
from queue_service.queues.payloads import DEFAULT_LIMIT
from queue_service.queues.queue import DEFAULT_LEASE_TIME, Queue
from queue_service.queues.registry import Registry
from queue_service.queues.task_signatures import TaskDecorator
from queue_service.queues.workers import (
    Around,
    HookKeywords,
    WorkerFunction,
    WorkerKeywords,
    WorkerOptions,
)
from queue_service.runner import event_loop
from queue_service.runner.around import AroundCall, AroundCalls
from queue_service.runner.options import DEFAULT_TASKS, DEFAULT_THREADS, RunOptions
from queue_service.runner.report import Report
from queue_service.runs import Plan, Runs
from queue_service.schedule import Schedule, zone_of
from queue_service.times import Duration, from_stamp, seconds

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession
    from sqlalchemy.orm import Session

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class WorkerDecorator(Protocol):
    def __call__(self, function: Callable[Concatenate[T, ...], Any], /) -> WorkerFunction[T]: ...


class ChunkDecorator(Protocol):
    def __call__(
        self, function: Callable[Concatenate[list[T], ...], Any], /
    ) -> WorkerFunction[T]: ...


class QueueService:
    """The queues, workers, hooks and batches of one app. Constructing it touches no database."""

    _database_class = Database

    def __init__(
        self,
        database: Target | None = None,
        *,
        timezone: str | tzinfo = "UTC",
        auto_migrate: bool = True,
        session_factory: Callable[..., Session | AsyncSession] | None = None,
        backends: Mapping[str, Target | type[Queue[Any]]] | None = None,
        max_payload: int = DEFAULT_LIMIT,
        max_async_transactions: int = ASYNC_TRANSACTIONS,
    ) -> None:
        def open_backend(target: Target) -> Backend:
            if not beanstalkd.is_url(target):
                return SQLBackend(Database(target, auto_migrate=auto_migrate))
            names = [name for name, other in (backends or {}).items() if other == target]
            return beanstalkd.open_backend(str(target), names)

        target = _file_beside_caller() if database is None else database
        if beanstalkd.is_url(target):
            raise SetupError(
                "beanstalkd cannot be the service's own database, which also keeps hooks and"
                ' batches. Give a SQL database, and backends={"*": "beanstalk://host:port"}.'
            )
        self.database = self._database_class(
            target,
            auto_migrate=auto_migrate,
            session_factory=session_factory,
            async_transactions=check_integer(max_async_transactions, "max_async_transactions", 1),
        )
        self.backend = SQLBackend(self.database)
        others = {
            name: other if isinstance(other, type) else open_backend(other)
            for name, other in (backends or {}).items()
        }
        self.registry = Registry(self.backend, others, max_payload, zone_of(timezone))
        self._around_calls = around = AroundCalls()
        self.crontab = Crontab(self.backend, self.registry.zone, around)
        self.batch_manager = BatchManager(self.backend, self.registry, max_payload, around)
        self.runs = Runs(self.backend, self.registry, self.crontab, self.batch_manager, around)
        self.updates = Updates(self.batch_manager)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close our idle connections. An engine that was passed in is left as it is."""
        for backend in self.registry.backends:
            backend.close()

    @asynccontextmanager
    async def lifespan(self, _app: object = None, /) -> AsyncIterator[None]:
        """Meanwhile, async code that we call in this process runs on the caller's event loop."""
        async with event_loop.adopting_running_loop():
            yield

    def migrate(self) -> None:
        """Create or upgrade the schema, in every backend's database too."""
        for backend in self.registry.backends:
            backend.migrate()

    def now(self) -> datetime:
        """The time on the database's clock, which decides when items are due. Tests can move it."""
        return from_stamp(self.backend.now())

    # Queues and workers

    @overload
    def queue(self, name: str, type: type[T]) -> Queue[T]: ...
    @overload
    def queue(self, name: str, type: Any = None) -> Queue[Any]: ...
    def queue(self, name: str, type: Any = None) -> Queue[Any]:
        """The queue of that name. Without `type`, its payloads are what its worker takes."""
        return self.registry.queue(name, type)

    @overload
    def worker(self, name: str, **options: Unpack[WorkerKeywords]) -> WorkerDecorator: ...
    @overload
    def worker(
        self,
        name: str,
        *,
        chunk_size: int,
        max_wait: Duration = 0,
        **options: Unpack[WorkerKeywords],
    ) -> ChunkDecorator: ...
    def worker(self, name: str, **options: Any) -> Any:
        """Register the decorated function as the worker of the queue `name`."""
        if callable(name):
            raise UsageError('A worker needs its queue\'s name: write @service.worker("name").')
        queue, checked = check_name(name, "The queue name"), WorkerOptions(**options)
        return lambda function: self.registry.add_worker(queue, function, checked)

    @property
    def task(self) -> TaskDecorator:
        """Register the decorated function as a task. It takes `name` and a worker's options."""

        def task(
            function: Any = None, /, *, name: str | None = None, **options: Unpack[WorkerKeywords]
        ) -> Any:
            if isinstance(function, str):
                raise UsageError(
                    f"Give a task's name by keyword: @service.task(name={function!r})."
                )
            if function is None:
                return partial(task, name=name, **options)
            return self.registry.add_task(name, function, options)

        return task

    def around_item(self, hook: Around) -> Around:
        """Register a function of an `Item` whose context manager is held while that item runs."""
        self.registry.around.append(hook)
        return hook

    def around_call(self, hook: AroundCall) -> AroundCall:
        """Register a function whose context manager is held around every call of the app's code."""
        self._around_calls.add(hook)
        return hook

    def run_queues(
        self,
        *names: str,
        time_limit: Duration | None = None,
        items_limit: int | None = None,
        threads: int = DEFAULT_THREADS,
        tasks: int = DEFAULT_TASKS,
    ) -> Report:
        """What `queue-cron` does, in this process: drain these queues, or all and the batches."""
        options = RunOptions(deadline_after(time_limit), items_limit, threads, tasks)
        return self.runs.run(Plan("queue-cron", names), options)

    # Cron

    @overload
    def cron(self, schedule: F) -> F: ...
    @overload
    def cron(
        self,
        schedule: str | Schedule | None = None,
        *,
        every: Duration | None = None,
        name: str | None = None,
        timezone: str | tzinfo | None = None,
        **options: Unpack[HookKeywords],
    ) -> Callable[[F], F]: ...
    def cron(
        self,
        schedule: Any = None,
        *,
        every: Duration | None = None,
        name: str | None = None,
        timezone: str | tzinfo | None = None,
        **options: Unpack[HookKeywords],
    ) -> Any:
        """Register the decorated function as a hook of the main cron."""
        if callable(schedule):
            return self.cron()(schedule)
        return _decorator(lambda f: self.crontab.add(f, schedule, every, name, timezone, options))

    def run_cron(
        self,
        time_limit: Duration | None = None,
        *,
        only: str | Sequence[str] = (),
        force: bool = False,
        threads: int = DEFAULT_THREADS,
        tasks: int = DEFAULT_TASKS,
    ) -> Report:
        """What `queue-service cron` does, in this process: the due hooks, then the queues."""
        names = (only,) if isinstance(only, str) else tuple(only)
        plan = Plan("cron", None if names else (), names, force)
        return self.runs.run(plan, RunOptions(deadline_after(time_limit), None, threads, tasks))

    def schedules(self) -> list[HookStatus]:
        return self.crontab.statuses()

    def add_to_scheduler(self, scheduler: Any, *, queues: bool = True) -> None:
        """Have the app's own APScheduler run the hooks and, unless told not to, the queues."""
        self.runs.add_to_scheduler(scheduler, queues=queues)

    # Batches and updates

    @overload
    def operation(self, function: F, /) -> F: ...
    @overload
    def operation(self, /, *, name: str | None = None) -> Callable[[F], F]: ...
    def operation(self, function: Any = None, /, *, name: str | None = None) -> Any:
        """Register the decorated function as an operation that batches can run."""
        register = _decorator(lambda f: self.batch_manager.catalog.add_operation(f, name))
        return register if function is None else register(function)

    @overload
    def batch_finished(self, function: F, /) -> F: ...
    @overload
    def batch_finished(self, /, *, name: str | None = None) -> Callable[[F], F]: ...
    def batch_finished(self, function: Any = None, /, *, name: str | None = None) -> Any:
        """Register the decorated function as a callback that a batch can name as `finished`."""
        register = _decorator(lambda f: self.batch_manager.catalog.add_callback(f, name))
        return register if function is None else register(function)

    def batch(
        self,
        title: str,
        *,
        finished: Named | None = None,
        init_message: str = INIT_MESSAGE,
        progress_message: str = PROGRESS_MESSAGE,
        error_message: str = ERROR_MESSAGE,
        redirect: str | None = None,
        lease_time: Duration = DEFAULT_LEASE_TIME,
    ) -> Batch:
        """A new batch, to add operations to and then start."""
        messages = init_message, progress_message, error_message
        catalog = self.batch_manager.catalog
        return Batch(self.database, catalog, title, finished, messages, redirect, lease_time)

    def process_batch(self, batch_id: int, time_limit: Duration | None = 1) -> Progress:
        """Run the batch here for about that long, and for one step at least. None: to its end."""
        return self.batch_manager.process(batch_id, deadline_after(time_limit))

    def batch_progress(self, batch_id: int) -> Progress:
        return self.batch_manager.progress(batch_id)

    def batches(self, limit: int = LIST_LIMIT, offset: int = 0) -> list[Progress]:
        """The newest first."""
        return self.batch_manager.newest(limit, offset)

    def batch_errors(
        self, batch_id: int, limit: int | None = None, offset: int = 0
    ) -> list[RowError]:
        """The rows that failed under `context.each`, in order."""
        return self.batch_manager.errors(self.batch_progress(batch_id), limit, offset)

    def batch_results(self, batch_id: int, limit: int | None = None, offset: int = 0) -> list[Any]:
        """What the batch's operations have appended to `context.results` so far, in order."""
        return self.batch_manager.results(batch_id, limit, offset)

    def batch_secret(self, batch_id: int) -> str:
        """An unguessable string, for a link that opens this batch and no other."""
        return self.batch_manager.find(batch_id).secret

    def cancel_batch(self, batch_id: int) -> bool:
        """Stop the batch, and roll back a step in flight. False if it was not running."""
        return self.batch_manager.cancel(batch_id)

    def resume_batch(self, batch_id: int) -> bool:
        """Let a failed or cancelled batch go on where it stopped. False if it is neither."""
        return self.batch_manager.resume(batch_id)

    def update(self, module: str, number: int) -> Callable[[F], F]:
        """Register the decorated function as an update, which `updatedb` runs once."""
        return _decorator(lambda f: self.updates.add_update(f, module, number))

    def post_update(self, module: str, *, name: str | None = None) -> Callable[[F], F]:
        """Register the decorated function to run once, after all numbered updates."""
        check_name(module, "The module in @service.post_update(module)")
        return _decorator(lambda f: self.updates.add_post_update(f, module, name))


def _decorator(register: Callable[[Any], object]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        register(function)
        return function

    return decorate


def deadline_after(time_limit: Duration | None) -> float:
    return inf if time_limit is None else monotonic() + seconds(time_limit, "time_limit")


def _file_beside_caller() -> URL:
    """Not in the working directory: cron's is another, and would get a second, empty queue."""
    frame = sys._getframe(2)
    while frame.f_back and isinstance(frame.f_locals.get("self"), QueueService):
        frame = frame.f_back  # a subclass's constructor
    file = frame.f_globals.get("__file__")
    path = Path(file).resolve() if file else None
    if path is None or not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
        raise SetupError(
            f"QueueService() keeps its database beside the file that constructs it, and"
            f" {'there is no such file' if path is None else f'{path} is an installed package'}."
            " Give it a URL, such as sqlite:////srv/site/site.db."
        )
    return URL.create("sqlite", database=str(path.with_name("queue_service.db")))
