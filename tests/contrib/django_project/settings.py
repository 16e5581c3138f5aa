"""A project whose tests, in shop/cases, tests/contrib/test_django.py runs with Django's runner."""

import json
import os

import django
from databases import database_at

SECRET_KEY = "for tests"
ROOT_URLCONF = "urls"
TIME_ZONE = "Europe/Paris"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "queue_service.contrib.django",
    "shop",
]
MIGRATION_MODULES = dict.fromkeys(["auth", "contenttypes", "sessions"])  # It saves time.
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.auth.middleware.LoginRequiredMiddleware",
]
DATABASES = {
    "default": database_at(os.environ["SITE_DATABASE_URL"])
    | {"ATOMIC_REQUESTS": True}
    | json.loads(os.environ.get("SITE_DATABASE_SETTINGS", "{}")),
    "archive": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
}
QUEUE_SERVICE_WEB = {"token": "for-prometheus"}
if django.VERSION >= (6,):
    BACKEND = "queue_service.contrib.django.Backend"
    TASKS = {
        "default": {"BACKEND": BACKEND, "QUEUES": ["default", "emails"]},
        "patient": {"BACKEND": BACKEND, "QUEUES": [], "OPTIONS": {"max_attempts": 3}},
        "atomic": {"BACKEND": BACKEND, "OPTIONS": {"atomic": True}},
        "dummy": {"BACKEND": "django.tasks.backends.dummy.DummyBackend"},
    }
