"""The payload of one of Django's tasks, and how its stored name leads back to the task."""

from __future__ import annotations

import sys
from dataclasses import replace
from datetime import datetime, timedelta
from functools import lru_cache
from importlib import import_module
from typing import Any, Self

import msgspec
from django.apps import apps
from django.conf import settings
from django.tasks import DEFAULT_TASK_QUEUE_NAME, Task
from django.utils import timezone
from django.utils.json import normalize_json

from queue_service.contrib.django.default import service
from queue_service.errors import UsageError

_defined: dict[str, Task[..., Any]] = {}


class UnknownTask(UsageError):
    """A stored name is not that of a task which the project defines."""


class Call(msgspec.Struct, omit_defaults=True):
    task: str
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    priority: int = 0
    queue_name: str = DEFAULT_TASK_QUEUE_NAME
    run_after: datetime | None = None

    @classmethod
    def of(cls, task: Task[..., Any], args: Any, kwargs: Any) -> Self:
        moment = task.run_after
        if isinstance(moment, timedelta):
            moment = service.now() + moment
        elif moment and timezone.is_naive(moment):
            moment = timezone.make_aware(moment, timezone.get_default_timezone())
        args, kwargs = normalize_json(args), normalize_json(kwargs)
        return cls(task.module_path, args, kwargs, int(task.priority), task.queue_name, moment)

    def resolve(self, alias: str) -> Task[..., Any]:
        task = _defined.get(self.task) or _find(self.task)
        return _variant(task, alias, self.priority, self.queue_name, self.run_after)


def remember(task: Task[..., Any]) -> None:
    """Django has each new task validated, which tells us that the project defines it."""
    known = _defined.get(path := task.module_path)
    if known is None or known.func is not task.func:
        _defined[path] = task


def as_setting(moment: datetime | None) -> datetime | None:
    """Return the moment as the project's own are: naive and local, unless it has `USE_TZ`."""
    if moment is None or settings.USE_TZ:
        return moment
    return timezone.make_naive(moment, timezone.get_default_timezone())


@lru_cache(maxsize=1024)
def _variant(
    task: Task[..., Any], alias: str, priority: int, queue_name: str, run_after: datetime | None
) -> Task[..., Any]:
    moment = as_setting(run_after)
    return replace(task, backend=alias, priority=priority, queue_name=queue_name, run_after=moment)


def _find(path: str) -> Task[..., Any]:
    """A task may be in any module of an installed app. No other module is imported for a name."""
    module, _, name = path.rpartition(".")
    is_public = not any(part.startswith("__") for part in module.split("."))
    if is_public and apps.get_containing_app_config(module):
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
    found = _defined.get(path) or getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if not (isinstance(found, Task) and found.module_path == path):
        raise UnknownTask(
            f"This project defines no task {path!r:.200}. If it has moved, put it back until its"
            " items have run. If it is outside the installed apps, import it in an app's tasks.py."
        )
    return found
