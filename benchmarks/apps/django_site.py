"""A Django project with one task: `django_site.py BACKEND URL COUNT fill|enqueue|drain`.

`enqueue` prints its rate. `drain` prints the rate between the first task and the last.
"""

import sys
from importlib import import_module
from itertools import count as numbers
from time import perf_counter

import django
from django.conf import settings
from django.core.management import call_command
from django.db import transaction
from django.tasks import task
from sqlalchemy import make_url

#: Each backend's app, its class, its options, and the command that runs its tasks.
BACKENDS = {
    "ours": ("queue_service.contrib.django", "Backend", {}, ["queue_cron"]),
    "dj-queue": (
        "dj_queue",
        "backend.DjQueueBackend",
        {"mode": "async", "workers": [{"queues": "*", "threads": 32, "polling_interval": 0.01}]},
        ["dj_queue", "--only-work"],
    ),
    "django-tasks-db": ("django_tasks_db", "DatabaseBackend", {}, []),
}
app, backend, options, command = BACKENDS[sys.argv[1]]
url, count, action = make_url(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
started, moments = numbers(1), []


def set_up():
    database = {"NAME": url.database, "USER": url.username, "HOST": url.host, "PORT": url.port}
    settings.configure(
        INSTALLED_APPS=[app],
        DATABASES={
            "default": {"ENGINE": "django.db.backends.postgresql", "CONN_MAX_AGE": None, **database}
        },
        TASKS={"default": {"BACKEND": f"{app}.{backend}", "OPTIONS": options}},
    )
    django.setup()


if __name__ == "__main__":
    set_up()
    import_module("django_site").main()  # A task's name must lead to a module.
else:

    @task
    def double(number):
        if (place := next(started)) in (1, count):
            moments.append(perf_counter())
        if place == count:
            print((count - 1) / (moments[1] - moments[0]), flush=True)
        return 2 * number


def main():
    if action == "drain":
        call_command(*command)
        return
    call_command("migrate", verbosity=0)
    if action == "fill":
        with transaction.atomic():
            for number in range(count):
                double.enqueue(number)
        return
    double.enqueue(0)
    began = perf_counter()
    for number in range(1, count):
        double.enqueue(number)
    print((count - 1) / (perf_counter() - began))
