"""Each of these calls the function that the running test has put in `script`."""

from types import SimpleNamespace

from queue_service.contrib.django import service
from shop.models import Member

script = SimpleNamespace()


@service.task(atomic=True, max_attempts=1)
def atomic():
    return script.run()


@service.task(max_attempts=1)
def plain():
    return script.run()


@service.task(max_attempts=1)
async def asynchronous():
    return await script.run()


@service.cron("0 9 * * *", atomic=True, max_attempts=1)
def hook():
    script.run()


@service.operation
def step(context):
    script.run(context)


@service.update("shop", 1)
def update(context):
    Member.objects.create(name="updated")


@service.task(atomic=True)
def add_member(name: str):
    Member.objects.create(name=name)


@service.task(atomic=True)
def see(name: str):
    script.seen.append(name)
