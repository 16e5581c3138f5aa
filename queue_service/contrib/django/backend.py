"""The backend for `django.tasks`. Each of its queues is one of ours, with one worker."""

from __future__ import annotations

from dataclasses import replace
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar, cast

import django
from django.core.exceptions import ImproperlyConfigured

if django.VERSION < (6,):
    raise ImproperlyConfigured(
        f"The backend for django.tasks needs Django 6, and this is {django.get_version()}. Remove"
        " it from TASKS, and use @service.task."
    )

from django.apps import apps
from django.tasks import DEFAULT_TASK_BACKEND_ALIAS, DEFAULT_TASK_QUEUE_NAME, Task, TaskResult
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import TaskResultDoesNotExist
from django.tasks.signals import task_enqueued

from queue_service.contrib.django import task_results
from queue_service.contrib.django.default import service
from queue_service.contrib.django.task_calls import Call, UnknownTask, remember
from queue_service.contrib.django.task_worker import TaskWorker
from queue_service.errors import NotFoundError, UsageError
from queue_service.queues.queue import Queue
from queue_service.queues.workers import WorkerKeywords

P = ParamSpec("P")
R = TypeVar("R")

_DEFAULTS = {"max_attempts": 1, "keep": timedelta(days=1)}
#: A task is one call, and has no group, so the other options of a worker do not apply.
_OPTIONS = (
    *("max_attempts", "backoff", "keep", "atomic", "timeout", "lease_time", "budget"),
    *("concurrency", "rate_limit", "skip_on_cron"),
)
#: Django makes a backend anew for each thread. These are each alias's settings and queues.
_served: dict[str, tuple[dict[str, Any], dict[str, Queue[Any]]]] = {}


class Backend(BaseTaskBackend):
    supports_defer = supports_async_task = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self.supports_async_task = not self.options.get("atomic")
        self._queues: dict[str, Queue[Any]]
        earlier, self._queues = _served.get(alias, (None, {}))
        if earlier != params:  # A test may override the setting.
            for queue in self._queues.values():
                service.registry.workers.pop(queue.name, None)
            _served.pop(alias, None)
            self._queues = self._register_workers()
            _served[alias] = params, self._queues

    def validate_task(self, task: Task[..., Any]) -> None:
        if isinstance(task.run_after, timedelta):  # Django documents it, but cannot check it.
            replace(task, run_after=None)
        else:
            super().validate_task(task)
            remember(task)

    def enqueue(self, task: Task[P, R], args: Any, kwargs: Any) -> TaskResult[P, R]:
        self.validate_task(task)
        call = Call.of(task, args, kwargs)
        queue = self._queues[task.queue_name if self.queues else DEFAULT_TASK_QUEUE_NAME]
        if call.priority or call.run_after:
            item_id = queue.create_item(call, priority=call.priority, at=call.run_after)
        else:  # Checking no options is quicker.
            item_id = queue.create_item(call)
        result = task_results.enqueued(task, call, self.alias, str(item_id))
        task_enqueued.send(type(self), task_result=result)
        return cast("TaskResult[P, R]", result)

    def get_result(self, result_id: str) -> TaskResult[..., Any]:
        text = str(result_id)
        is_possible = text.isascii() and text.isdigit() and len(text) < 19
        for queue in self._queues.values() if is_possible else ():
            try:
                return task_results.stored(queue.get_item(int(text)), self.alias)
            except NotFoundError:
                continue
            except UnknownTask as error:
                raise TaskResultDoesNotExist(str(error)) from None
        raise TaskResultDoesNotExist(result_id)

    def _register_workers(self) -> dict[str, Queue[Any]]:
        if not apps.is_installed(__package__):
            raise ImproperlyConfigured(f"Add {__package__!r} to INSTALLED_APPS, to run the tasks.")
        for name in self.options.keys() - _OPTIONS:
            raise ImproperlyConfigured(
                f"TASKS[{self.alias!r}] has the option {name!r}. It takes: {', '.join(_OPTIONS)}."
            )
        options: WorkerKeywords = {**_DEFAULTS, **self.options}  # type: ignore[typeddict-item]
        prefix = "" if self.alias == DEFAULT_TASK_BACKEND_ALIAS else f"{self.alias}."
        queues = {}
        try:
            # If any name is allowed, a runner cannot know them all, so they share one queue.
            for name in sorted(self.queues) or [DEFAULT_TASK_QUEUE_NAME]:
                worker = TaskWorker(type(self), self.alias, options)
                queues[name] = service.worker(prefix + name, **options)(worker.run_task).queue
        except UsageError as error:
            raise ImproperlyConfigured(f"TASKS[{self.alias!r}] cannot be used. {error}") from None
        return queues
