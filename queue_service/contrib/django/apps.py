"""Connects the service to Django when a process starts."""

from importlib import import_module
from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.core import checks, mail
from django.db import DEFAULT_DB_ALIAS
from django.db.backends.base.base import NO_DB_ALIAS
from django.db.backends.signals import connection_created
from django.db.models import Manager, QuerySet
from django.db.models.signals import post_migrate, pre_migrate
from django.utils.module_loading import autodiscover_modules

from queue_service.batch.sources.base import as_source
from queue_service.contrib.django.atomic import NOT_ASYNC
from queue_service.contrib.django.default import service
from queue_service.contrib.django.querysets import QuerySetRows


class QueueServiceConfig(AppConfig):
    name = "queue_service.contrib.django"
    label = "queue_service"

    def ready(self) -> None:
        as_source.register(QuerySet, QuerySetRows)
        as_source.register(Manager, lambda manager: QuerySetRows(manager.all()))
        pre_migrate.connect(_migrate, sender=self)
        post_migrate.connect(_follow_flush, sender=self)
        connection_created.connect(_leave_test_database)
        checks.register(_check_batch_functions)
        autodiscover_modules("tasks", "jobs")
        _serve_django_tasks()


def _migrate(using: str, **_: Any) -> None:
    """Our tables come first, so that the project's data migrations can enqueue."""
    if using == DEFAULT_DB_ALIAS:
        service.migrate()


def _follow_flush(using: str, **details: Any) -> None:
    """A flush sends this signal without a plan. So do some data migrations, hence only in tests."""
    is_testing = hasattr(mail, "outbox")  # Django's test environment sets it.
    if is_testing and using == DEFAULT_DB_ALIAS and "plan" not in details:
        service.database.flush_test_database()


def _leave_test_database(connection: Any, **_: Any) -> None:
    """Django opens this connection to copy or drop a test database, which must be unused."""
    if connection.alias == NO_DB_ALIAS:
        service.close()


def _check_batch_functions(**_: Any) -> list[checks.CheckMessage]:
    catalog = service.batch_manager.catalog
    functions = [*catalog.operations.values(), *catalog.callbacks.values()]
    return [
        checks.Error(
            f"{function.name} is async, and each step of a batch runs in atomic().",
            hint=NOT_ASYNC,
            id="queue_service.E001",
        )
        for function in (*functions, *catalog.updates.values())
        if function.has_async_body
    ]


def _serve_django_tasks() -> None:
    """A backend registers its queues when it is made, which Django does only at first use."""
    for alias, entry in getattr(settings, "TASKS", {}).items():
        if entry.get("BACKEND", "").startswith(f"{QueueServiceConfig.name}."):
            import queue_service.contrib.django.backend  # noqa: F401 (It explains an old Django.)

            import_module("django.tasks").task_backends[alias]
