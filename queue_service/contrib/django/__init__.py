"""A Django app with a service on the `default` database, and a backend for `django.tasks`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from queue_service.contrib.django.backend import Backend
    from queue_service.contrib.django.default import service

__all__ = ["Backend", "service"]

_MODULES = {"Backend": "backend", "service": "default"}


def __getattr__(name: str) -> Any:
    """The service needs Django's settings, and the backend needs Django 6, so both load late."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
