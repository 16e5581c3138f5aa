"""Enqueueing on Django's own connection, with no harness."""

from contextlib import suppress

from django.core import mail
from django.core.management import CommandError, call_command
from django.core.management.sql import emit_post_migrate_signal
from django.db import connection, connections, transaction
from django.test import TestCase, TransactionTestCase
from django.test.utils import CaptureQueriesContext

from queue_service import SetupError, UsageError
from queue_service.contrib.django import service
from queue_service.testing import Harness
from shop import jobs
from shop.cases.base import add
from shop.models import Member

queue = service.queue("q")
WAYS = [
    lambda: queue.create_item("100%s?"),
    lambda: queue.create_item(1, connection=connection),
    lambda: queue.create_item(2, key="k%?", delay=5),
    lambda: queue.create_item(3, key="r", replace=True, repeat="@daily"),
    lambda: queue.create_items(range(1200)),
    lambda: queue.create_items(["a", "b", "a"], key=str),
]


class Cases:
    def test_every_way_commits_and_rolls_back_with_atomic(self):
        with suppress(ZeroDivisionError), transaction.atomic():
            for enqueue in WAYS:
                enqueue()
            service.batch("Undone").add_operation(jobs.step).start()
            assert queue.number_of_items() == 1206
            raise ZeroDivisionError
        assert (queue.number_of_items(), service.batches()) == (0, [])
        for enqueue in WAYS:
            with CaptureQueriesContext(connection) as queries:
                enqueue()
            assert any("qs_items" in query["sql"] for query in queries)
        with transaction.atomic():
            assert queue.create_item(2, key="k%?") is None
            assert queue.cancel_item(key="r") == 1
        assert queue.number_of_items() == 1205
        assert queue.claim_item().data == "100%s?"

    def test_it_works_while_a_query_is_being_read(self):
        Member.objects.bulk_create(Member(name=n) for n in range(5))
        for member in Member.objects.iterator(chunk_size=2):
            queue.create_item(member.pk, key=member.name)
        assert queue.number_of_items() == 5

    async def test_the_async_forms_work(self):
        assert await queue.acreate_item(1) > 0
        assert await queue.acreate_items([2, 3]) == 2
        assert await service.batch("Async").add_operation(jobs.step).astart() > 0
        item_id = await queue.acreate_item(4)
        assert (await queue.aget_item(item_id)).data == 4

    def test_a_connection_to_another_database_is_refused(self):
        with self.assertRaisesMessage(UsageError, "'archive'"):
            queue.create_item(1, connection=connections["archive"])


class RolledBack(Cases, TestCase):
    def test_running_items_needs_the_harness(self):
        with self.assertRaisesMessage(SetupError, "Harness"):
            service.run_queues()
        with self.assertRaisesMessage(CommandError, "Harness"):
            call_command("queue_cron")
        with self.assertRaisesMessage(UsageError, "test's database"), Harness(service, "memory://"):
            pass
        add("still usable")

    def test_what_cannot_be_atomic_is_refused(self):
        async def asynchronous():
            pass

        for decorator in (service.task, service.cron):
            with self.assertRaisesMessage(SetupError, "do not work in async code"):
                decorator(atomic=True, name="other")(asynchronous)

    def test_hooks_follow_the_projects_time_zone(self):
        assert service.schedules()[0].timezone == "Europe/Paris"


class Committed(Cases, TransactionTestCase):
    def test_only_the_flush_of_a_test_empties_our_tables(self):
        queue.create_item(1)
        call_command("migrate", verbosity=0)
        outbox = vars(mail).pop("outbox")  # It is as if no test were running.
        try:
            emit_post_migrate_signal(0, False, "default")
        finally:
            mail.outbox = outbox
        assert queue.number_of_items() == 1
        call_command("flush", interactive=False, verbosity=0)
        assert queue.number_of_items() == 0
