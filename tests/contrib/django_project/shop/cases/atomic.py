"""What atomic workers, hooks and steps do, with a real runner and alike within a TestCase."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from asgiref.sync import async_to_sync
from django.db import IntegrityError, close_old_connections, connection, transaction
from django.db.models import Max
from django.db.models.functions import Floor
from django.test import TestCase, TransactionTestCase
from django.test.utils import CaptureQueriesContext

from queue_service.contrib.django import service
from shop import jobs
from shop.cases.base import IN_MEMORY, InHarness, WithRunner, add, names
from shop.models import Member, Order


class Cases:
    databases = frozenset(["default", "archive"])

    def assert_fails_whole(self, function, words):
        def work():
            add("first")
            jobs.add_member.enqueue("enqueued")
            transaction.on_commit(lambda: add("callback"))
            function()

        item = self.run_task(jobs.atomic, work)
        assert (item.state, names()) == ("failed", []), item
        assert words in item.error, item.error
        return item

    def test_writes_and_new_items_commit_with_the_item(self):
        def work():
            add("first")
            jobs.add_member.using(connection=connection, key="k").enqueue("enqueued")
            return connection.in_atomic_block

        assert self.run_task(jobs.atomic, work).result is True
        assert names() == ["enqueued", "first"]

    def test_an_error_undoes_everything_and_is_stored_without_the_values(self):
        name = "first"
        item = self.assert_fails_whole(lambda: add(name), "IntegrityError")
        assert "'first'" not in item.error, item.error
        assert "(first)" not in item.error, item.error

    def test_a_swallowed_database_error_fails_the_item(self):
        def swallow():
            with suppress(IntegrityError):
                add("first")

        self.assert_fails_whole(swallow, "marked the transaction for rollback")

    def test_ending_the_transaction_early_fails_the_item(self):
        for sql in ("COMMIT", "ROLLBACK"):

            def end(sql=sql):
                with suppress(Exception), connection.cursor() as cursor:
                    cursor.execute(sql)
                with suppress(Exception):
                    add("later")

            self.assert_fails_whole(end, "ended early")
        self.assert_fails_whole(transaction.commit, "forbidden")
        self.assert_fails_whole(transaction.atomic(durable=True)(names), "durable")

    def test_a_deferred_foreign_key_fails_the_item(self):
        self.assert_fails_whole(lambda: Order.objects.create(member_id=10**9), "Error")

    def test_a_write_to_another_database_is_refused_but_a_read_is_not(self):
        archive = Member.objects.using("archive")
        write = transaction.atomic("archive")(lambda: archive.create(name="old"))
        self.assert_fails_whole(write, "database 'archive'")

        def work():
            transaction.on_commit(lambda: archive.create(name="old"))
            return archive.count()

        assert (self.run_task(jobs.atomic, work).result, archive.count()) == (0, 1)

    def test_an_inner_block_rolls_back_alone(self):
        def work():
            add("first")
            with suppress(IntegrityError), transaction.atomic():
                jobs.add_member.enqueue("enqueued")
                transaction.on_commit(lambda: add("callback"))
                add("first")
            add("second")

        assert self.run_task(jobs.atomic, work).state == "done"
        assert names() == ["first", "second"]

    def test_callbacks_run_after_the_items_end_and_cannot_fail_it(self):
        states = []

        def work():
            transaction.on_commit(lambda: 1 / 0)
            transaction.on_commit(lambda: states.append(jobs.atomic.queue.stats().done))
            transaction.on_commit(lambda: add("callback"))

        with self.assertLogs("queue_service", "ERROR") as logs:
            item = self.run_task(jobs.atomic, work)
        assert (item.state, item.attempts, states, names()) == ("done", 1, [1], ["callback"])
        assert "ZeroDivisionError" in logs.output[0]

    def test_the_orm_behaves_as_on_its_own_connection(self):
        moment, details = datetime(2027, 1, 2, 3, 4, tzinfo=UTC), {"a": [1, "%s?"]}

        async def add_async():
            await Member.objects.acreate(name="async")

        def work():
            new = [Member(name=f"m{n}", details=details, joined=moment) for n in range(30)]
            Member.objects.bulk_create([*new, Member(name="empty")])
            rows = Member.objects.filter(name__regex="^m", joined=moment, details__a__0=1)
            seen = [(m.details, m.joined) for m in rows.select_for_update().iterator(chunk_size=7)]
            assert seen == [(details, moment)] * 30
            assert (
                Member.objects.annotate(n=Floor(Max("order__member"))).get(name="empty").n is None
            )
            next(Member.objects.iterator(chunk_size=2))
            async_to_sync(add_async)()
            return Member.objects.filter(name__startswith="m").delete()[0]

        with CaptureQueriesContext(connection) as queries:  # As under DEBUG.
            item = self.run_task(jobs.atomic, work)
        assert (item.result, names()) == (30, ["async", "empty"]), item.error
        assert any("shop_member" in query["sql"] for query in queries)

    def test_a_hook_is_atomic(self):
        jobs.script.run = lambda: (add("tick"), 1 / 0)
        assert (service.run_cron(force=True).hooks_failed, names()) == (1, [])
        jobs.script.run = lambda: add("tick")
        assert (service.run_cron(force=True).hooks_run, names()) == (1, ["tick"])

    def test_a_bad_row_is_undone_alone_with_its_callbacks(self):
        called = []

        def row(n):
            transaction.on_commit(lambda: called.append(n))
            if n % 2:
                add(f"m{n:02}")
            if n == 13:
                add("m01")
            if n == 15:
                with suppress(IntegrityError):
                    add("m01")
            if n == 17:
                Order.objects.create(member_id=10**9)
            assert n != 2

        progress = self.run_step(lambda context: context.each(range(30), row, max_errors=4))
        bad = [2, 13, 15, 17]
        assert [error.row for error in service.batch_errors(progress.batch_id)] == bad, progress
        assert called == [n for n in range(30) if n not in bad]
        assert names() == [f"m{n:02}" for n in called if n % 2]

    def test_the_rows_before_the_one_that_stops_a_batch_are_kept_once(self):
        called = []

        def row(n):
            transaction.on_commit(lambda: called.append(n))
            add(f"m{n % 40:02}")

        progress = self.run_step(lambda context: context.each(range(50), row))
        assert (progress.state, called, len(names())) == ("failed", list(range(40)), 40)

    def test_rows_within_an_inner_block_are_refused(self):
        progress = self.run_step(transaction.atomic(lambda context: context.each(["a"], add)))
        assert ("atomic already" in progress.error, names()) == (True, [])

    def test_a_plain_worker_commits_each_query_and_may_catch_its_errors(self):
        def work():
            add("first")
            with suppress(IntegrityError):
                add("first")
            with suppress(IntegrityError), transaction.atomic():
                jobs.add_member.enqueue("undone")
                transaction.on_commit(lambda: add("never"))
                Order.objects.create(member_id=10**9)
            with transaction.atomic(durable=True):
                transaction.on_commit(lambda: add("callback"))
            transaction.on_commit(lambda: jobs.add_member.enqueue("at once"))
            close_old_connections()
            add("first")

        async def work_async():
            await Member.objects.acreate(name="async")
            await Member.objects.acreate(name="async")

        for task, function in ((jobs.plain, work), (jobs.asynchronous, work_async)):
            item = self.run_task(task, function)
            assert (item.state, "IntegrityError" in item.error) == ("failed", True), item.error
        assert names() == ["async", "at once", "callback", "first"]

    def test_an_error_that_cannot_be_changed_is_stored_as_it_is(self):
        @dataclass(frozen=True)
        class Frozen(Exception):
            pass

        def work():
            raise Frozen

        for task in (jobs.plain, jobs.atomic):
            error = self.run_task(task, work).error
            assert ("Frozen" in error, "FrozenInstanceError" in error) == (True, False), error

    def test_async_code_reaches_the_database_and_enqueues(self):
        async def work():
            await jobs.add_member.aenqueue("enqueued")
            return (await Member.objects.aget(name="first")).name

        add("first")
        assert self.run_task(jobs.asynchronous, work).result == "first"
        assert names() == ["enqueued", "first"]


class RolledBack(Cases, InHarness, TestCase):
    def test_each_test_starts_empty_and_leaves_nothing(self):
        assert (service.batches(), jobs.atomic.queue.find_items(), names()) == ([], [], [])

    def test_the_clock_moves(self):
        jobs.add_member.using(delay=3600).enqueue("late")
        assert self.queues.drain().processed == 0
        self.queues.advance(3600)
        assert (self.queues.drain().processed, names()) == (1, ["late"])


class Flushed(Cases, InHarness, TransactionTestCase):
    def test_each_test_starts_empty_and_leaves_nothing(self):
        assert (service.batches(), jobs.atomic.queue.find_items(), names()) == ([], [], [])


if not IN_MEMORY:

    class Real(Cases, WithRunner, TransactionTestCase):
        def test_closing_the_connection_fails_the_item(self):
            self.assert_fails_whole(close_old_connections, "connection was closed")

        def test_a_plain_worker_keeps_its_connection_and_gets_a_new_one_if_it_breaks(self):
            def work():
                names()
                used.append(connection.connection)

            used = []
            for _ in range(2):
                self.run_task(jobs.plain, work)
            assert used[0] is used[1] or getattr(connection, "pool", None)
            self.run_task(jobs.plain, lambda: (names(), connection.connection.close(), names()))
            assert self.run_task(jobs.plain, work).state == "done"
