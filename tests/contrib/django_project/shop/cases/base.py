import asyncio

from asgiref.sync import sync_to_async
from django.db import connection, connections

from queue_service.contrib.django import service
from queue_service.testing import Harness
from shop import jobs
from shop.models import Member

IN_MEMORY = connection.vendor == "sqlite" and not connection.settings_dict["TEST"]["NAME"]


def names():
    return sorted(Member.objects.values_list("name", flat=True))


def add(name):
    return Member.objects.create(name=name)


class Jobs:
    """Runs a function as a task or a step."""

    def run_task(self, task, function):
        jobs.script.run = function
        item_id = task.enqueue()
        self.drain()
        return task.queue.get_item(item_id)

    def run_step(self, function):
        jobs.script.run = function
        batch_id = service.batch("Steps").add_operation(jobs.step).start()
        return service.process_batch(batch_id, time_limit=None)


class InHarness(Jobs):
    def setUp(self):
        self.queues = self.enterContext(Harness(service))

    def drain(self):
        self.queues.drain(allow_errors=True)


class WithRunner(Jobs):
    """As in production: a runner with its threads and its own connections, and real commits."""

    def setUp(self):
        self.addCleanup(lambda: asyncio.run(sync_to_async(connections.close_all)()))

    def drain(self):
        service.run_queues()
