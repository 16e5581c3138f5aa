import sys

import django
from databases import database_at
from django.conf import settings
from django.db import models, transaction
from probes import TICK, URL, has, note, reach

settings.configure(
    DATABASES={"default": database_at(URL)}, INSTALLED_APPS=["queue_service.contrib.django"]
)
django.setup()

from queue_service.contrib.django import service  # noqa: E402


class Ledger(models.Model):
    n = models.BigIntegerField(primary_key=True)

    class Meta:
        app_label, db_table = "site", "ledger"


def credit(n):
    reach("before", n)
    with transaction.atomic():
        Ledger.objects.create(n=n)
        echo.queue.create_item(n + 1000)
    reach("after", n)


@service.worker("credit", backoff=0, atomic=True)
def credit_one(n: int):
    credit(n)


@service.worker("echo", backoff=0, atomic=True)
def echo(n: int):
    Ledger.objects.create(n=n)


@service.cron("@yearly", atomic=True)
def credit_tick():
    credit(TICK)


@service.operation
def credit_rows(context, numbers: list[int]):
    context.each(numbers, credit)


if has("beat"):

    @service.cron(every=0.2)
    def beat():
        Ledger.objects.count()
        note("beat")


if __name__ == "__main__":
    with transaction.atomic():
        number = int(sys.argv[1])
        Ledger.objects.create(n=number)
        echo.queue.create_item(number)
        transaction.set_rollback(number < 0)
