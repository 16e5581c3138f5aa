"""The one service of a Django project."""

from typing import Any

from django.conf import settings
from django.urls import NoReverseMatch, reverse

from queue_service.contrib.django import engine
from queue_service.contrib.django.database import DjangoDatabase
from queue_service.errors import SetupError
from queue_service.service import QueueService

_SETTINGS = ("timezone", "backends", "max_payload")


class DjangoService(QueueService):
    _database_class = DjangoDatabase
    database: DjangoDatabase

    def __init__(self, options: dict[str, Any]) -> None:
        for name in options.keys() - _SETTINGS:
            raise SetupError(f"QUEUE_SERVICE has no {name!r}. It takes: {', '.join(_SETTINGS)}.")
        options = {"timezone": settings.TIME_ZONE or "UTC", **options}
        super().__init__(engine.of_default_database(), **options)
        self.around_call(self.database.around_call)

    def progress_url(self, batch_id: int) -> str:
        """The link to the batch's progress page, for the user who started it."""
        from queue_service.web import progress_path

        try:
            return reverse("queue_service:dashboard") + progress_path(self, batch_id)[1:]
        except NoReverseMatch:
            raise SetupError(
                'The progress page is not mounted. Add path("queues/",'
                ' include("queue_service.contrib.django.urls")) to urlpatterns.'
            ) from None


service = DjangoService(getattr(settings, "QUEUE_SERVICE", {}))
