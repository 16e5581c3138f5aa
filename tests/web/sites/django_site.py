"""A Django project in one file, which is also its `manage.py`."""

import os

import django
from django.conf import settings
from django.contrib.auth import get_user_model, login
from django.core.management import call_command, execute_from_command_line
from django.shortcuts import redirect
from django.urls import include, path
from jobs import register
from sqlalchemy import make_url

url = make_url(os.environ["DATABASE"])
server = {"NAME": url.database, "USER": url.username, "HOST": url.host, "PORT": url.port}
settings.configure(
    ALLOWED_HOSTS=["127.0.0.1"],
    DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **server}},
    INSTALLED_APPS=[
        *(f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")),
        "queue_service.contrib.django",
    ],
    MIDDLEWARE=[
        "django.middleware.security.SecurityMiddleware",
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.common.CommonMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ],
    ROOT_URLCONF=__name__,
    SECRET_KEY="for this test",
)
django.setup()


def sign_in(request):
    login(request, get_user_model().objects.get_or_create(username="root", is_superuser=True)[0])
    return redirect("/queues/")


urlpatterns = [
    path("sign-in", sign_in),
    path("queues/", include("queue_service.contrib.django.urls")),
]

if __name__ == "__main__":
    from queue_service.contrib.django import service

    register(service)
    call_command("migrate", verbosity=0)
    execute_from_command_line()
