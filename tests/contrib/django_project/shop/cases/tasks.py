"""What Django's manual says of the Tasks API, in its order, and then what we add."""

import sys
import time
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial

from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.tasks import TaskResultStatus, default_task_backend, signals, task_backends
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.test import TestCase, TransactionTestCase, override_settings
from django.utils import timezone
from django.utils.safestring import mark_safe

from queue_service import ItemFailed, PayloadError
from queue_service.contrib.django import Backend, service
from shop.cases.base import IN_MEMORY, InHarness, WithRunner, add, names
from shop.jobs import script
from shop.models import Order
from shop.tasks import count_members, echo, scripted

READY, RUNNING, FAILED, SUCCESSFUL = TaskResultStatus
BACKEND = "queue_service.contrib.django.Backend"


class Declined(Exception):
    pass


def decline(context):
    raise Declined(f"attempt {context.attempt}")


class Cases:
    def finished(self, result):
        self.drain()
        result.refresh()
        return result

    def run_script(self, function, **options):
        script.run = function
        return self.finished(scripted.using(**options).enqueue())

    def listen(self):
        heard = []

        def receive(name, sender, task_result, **_):
            assert sender is Backend
            heard.append((name, task_result.status, sys.exc_info()[0]))

        for name in ("enqueued", "started", "finished"):
            signal, receiver = getattr(signals, f"task_{name}"), partial(receive, name)
            signal.connect(receiver, weak=False)
            self.addCleanup(signal.disconnect, receiver)
        return heard

    def test_it_supports_every_feature(self):
        for feature in ("defer", "async_task", "get_result", "priority"):
            assert getattr(default_task_backend, f"supports_{feature}") is True

    def test_a_result_goes_from_ready_to_successful_only_when_refreshed(self):
        result = echo.enqueue((1, 2), b"text", to={"a": None})
        for ready in (result, echo.get_result(result.id)):
            assert (ready.status, ready.is_finished, ready.attempts) == (READY, False, 0)
            assert (ready.task, ready.backend, ready.errors) == (echo, "default", [])
            assert (ready.args, ready.kwargs) == ([[1, 2], "text"], {"to": {"a": None}})
            assert (ready.started_at, ready.last_attempted_at, ready.finished_at) == (None,) * 3
            assert abs(ready.enqueued_at - timezone.now()) < timedelta(seconds=30)
            with self.assertRaisesMessage(ValueError, "not finished"):
                _ = ready.return_value
        assert isinstance(result.id, str)
        self.drain()
        assert result.status == READY
        result.refresh()
        assert (result.status, result.is_finished, result.attempts) == (SUCCESSFUL, True, 1)
        assert result.return_value == [[[1, 2], "text"], {"to": {"a": None}}]
        assert result.enqueued_at <= result.started_at == result.last_attempted_at
        assert result.started_at <= result.finished_at
        assert all(result.worker_ids)

    def test_invalid_tasks_and_arguments_are_refused(self):
        for options in ({"queue_name": "no"}, {"priority": 101}, {"run_after": datetime.now()}):
            self.assertRaises(InvalidTask, echo.using, **options)
        self.assertRaises(TypeError, echo.enqueue, datetime.now())
        self.assertRaises(PayloadError, echo.enqueue, {1: "would arrive under another key"})
        assert service.queue("default").number_of_items() == 0

    def test_a_higher_priority_runs_sooner_and_is_kept_with_the_result(self):
        order = []
        script.run = lambda context: order.append(context.task_result.task.priority)
        results = [scripted.using(priority=n).enqueue() for n in (0, -100, 100, 5.0)]
        assert self.finished(results[0]).return_value is None
        assert order == [100, 5, 0, -100]
        assert scripted.get_result(results[2].id).task == scripted.using(priority=100)

    def test_the_context_has_the_running_result(self):
        def look(context):
            result = context.task_result
            return context.attempt, result.id, result.status, bool(result.started_at)

        result = self.run_script(look)
        assert result.return_value == [1, result.id, "RUNNING", True]

    def test_enqueueing_follows_the_transaction(self):
        with suppress(Declined), transaction.atomic():
            undone = echo.enqueue()
            assert echo.get_result(undone.id).status == READY
            raise Declined
        self.assertRaises(TaskResultDoesNotExist, undone.refresh)

    def test_only_its_own_results_are_found(self):
        result = count_members.enqueue()
        assert default_task_backend.get_result(result.id).task == count_members
        self.assertRaises(TaskResultMismatch, echo.get_result, result.id)
        self.assertRaises(TaskResultDoesNotExist, task_backends["patient"].get_result, result.id)
        others = service.queue("other").create_item(1)
        for result_id in ("", "abc", "-1", "0", "²", "9" * 5000, "987654", str(others), None):
            self.assertRaises(TaskResultDoesNotExist, default_task_backend.get_result, result_id)

    def test_an_error_fails_the_task_at_once(self):
        heard = self.listen()
        with self.assertLogs("django.tasks", "ERROR") as logs:
            result = self.run_script(decline)
        [error] = result.errors
        assert (result.status, result.attempts, error.exception_class) == (FAILED, 1, Declined)
        assert error.traceback.startswith("Traceback")
        assert error.traceback.endswith("Declined: attempt 1")
        assert result.started_at <= result.finished_at
        assert "Declined" in logs.output[0]
        assert heard[2:] == [("finished", FAILED, Declined)]
        with self.assertRaisesMessage(ValueError, "Task failed"):
            _ = result.return_value

    def test_the_class_of_any_error_is_kept(self):
        for error in (SystemExit(3), ExceptionGroup("two", [Declined(), KeyError("a\nb")])):

            def fail(context, error=error):
                raise error from OSError()

            assert self.run_script(fail).errors[0].exception_class is type(error)

    def test_a_value_that_cannot_be_kept_fails_the_task_without_a_second_run(self):
        heard = self.listen()
        for backend in ("default", "patient", "atomic"):
            for value, kind in (
                (datetime.now(), TypeError),
                (float("nan"), PayloadError),
                ("x" * 2**21, PayloadError),
            ):
                result = self.run_script(lambda context, value=value: value, backend=backend)
                assert (result.status, result.attempts) == (FAILED, 1)
                assert result.errors[0].exception_class is kind
                assert heard[-1][:2] == ("finished", FAILED)

    def test_a_value_comes_back_as_from_a_json_field(self):
        value = {1: (2,), mark_safe("page"): mark_safe("<p>"), None: READY}
        result = self.run_script(lambda context: value)
        assert result.return_value == {"1": [2], "page": "<p>", "null": "READY"}

    def test_receivers_hear_of_an_atomic_tasks_failure_after_its_rollback(self):
        def record(task_result, **_):
            add(f"{task_result.status} {task_result.id}")

        signals.task_finished.connect(record)
        self.addCleanup(signals.task_finished.disconnect, record)
        results = [
            self.run_script(function, backend="atomic")
            for function in (
                decline,
                lambda context: (add("twice"), add("twice")),
                lambda context: Order.objects.create(member_id=10**9).member_id,
            )
        ]
        assert names() == sorted(f"FAILED {result.id}" for result in results)
        assert all(result.worker_ids[0] for result in results)

    def test_signals_are_sent_and_a_receivers_error_changes_nothing(self):
        def broken(**_):
            raise Declined

        heard = self.listen()
        signals.task_finished.connect(broken)
        self.addCleanup(signals.task_finished.disconnect, broken)
        assert self.finished(echo.enqueue()).status == SUCCESSFUL
        statuses = [("enqueued", READY), ("started", RUNNING), ("finished", SUCCESSFUL)]
        assert heard == [(*each, None) for each in statuses]

    def test_async_tasks_query_and_share_one_event_loop(self):
        add("first")
        first, second = (self.finished(count_members.enqueue()).return_value for _ in range(2))
        assert (first, first[0]) == (second, 1)

    async def test_the_async_forms_work(self):
        result = await echo.aenqueue(1)
        await result.arefresh()
        assert (await echo.aget_result(result.id)).args == [1]

    def test_a_name_leads_only_to_a_task_of_the_project(self):
        queue = service.queue("default", dict)
        for name in ("os.system", "this.s", "shop.cases.base.add", "shop.no.task", "shop", ""):
            item_id = queue.create_item({"task": name, "args": ["exit"]})
            self.drain()
            assert "defines no task" in queue.get_item(item_id).error
            self.assertRaises(TaskResultDoesNotExist, default_task_backend.get_result, str(item_id))
        assert ("this" in sys.modules, names()) == (False, [])
        item_id = queue.create_item({"task": "shop.elsewhere.hidden"})
        self.drain()
        assert default_task_backend.get_result(str(item_id)).return_value == "found"

    def test_any_queue_name_is_run_if_queues_is_empty(self):
        result = self.finished(echo.using(backend="patient", queue_name="made-up").enqueue())
        stored = task_backends["patient"].get_result(result.id)
        assert (stored.status, stored.task.queue_name) == (SUCCESSFUL, "made-up")

    def test_a_cancelled_task_has_failed(self):
        result = echo.enqueue()
        service.queue("default").cancel_item(int(result.id))
        result.refresh()
        assert (result.status, result.errors[0].exception_class) == (FAILED, ItemFailed)

    def test_the_atomic_option_commits_writes_with_the_result(self):
        result = self.run_script(lambda context: (add("first"), decline(context)), backend="atomic")
        assert (result.status, names()) == (FAILED, [])
        result = self.run_script(lambda context: add("first").name, backend="atomic")
        assert (result.return_value, names()) == ("first", ["first"])
        self.assertRaises(InvalidTask, count_members.using, backend="atomic", queue_name="default")


class RolledBack(Cases, InHarness, TestCase):
    def test_a_task_waits_for_run_after(self):
        moment = timezone.now() + timedelta(hours=1)
        results = [echo.using(run_after=one).enqueue() for one in (moment, timedelta(hours=1))]
        self.queues.advance(3500)
        assert [self.finished(result).status for result in results] == [READY] * 2
        self.queues.advance(200)
        assert [self.finished(result).status for result in results] == [SUCCESSFUL] * 2
        assert results[0].started_at >= moment == echo.get_result(results[0].id).task.run_after

    @override_settings(USE_TZ=False)
    def test_moments_are_naive_without_use_tz(self):
        result = echo.using(run_after=timezone.now() + timedelta(seconds=600)).enqueue()
        assert self.finished(result).status == READY
        self.queues.advance(601)
        waited = self.finished(result).finished_at - timezone.now()
        assert timedelta(seconds=570) < waited < timedelta(seconds=630)

    def test_max_attempts_retries_and_keeps_each_error(self):
        def third_time(context):
            return len(context.task_result.errors) if context.attempt == 3 else decline(context)

        result = self.run_script(third_time, backend="patient")
        assert (result.status, result.attempts, result.finished_at) == (READY, 1, None)
        started = result.started_at
        for _ in range(2):
            self.queues.advance(100)
            self.finished(result)
        assert (result.return_value, result.attempts, result.started_at) == (2, 3, started)
        assert [error.traceback[-9:] for error in result.errors] == ["attempt 1", "attempt 2"]
        assert result.last_attempted_at - started > timedelta(seconds=199)

    def test_a_result_is_kept_for_a_day(self):
        result = self.finished(echo.enqueue())
        self.queues.advance(timedelta(hours=25))
        self.assertRaises(TaskResultDoesNotExist, result.refresh)

    def test_options_follow_the_setting_and_unknown_ones_are_refused(self):
        def with_options(**options):
            return override_settings(TASKS={"default": {"BACKEND": BACKEND, "OPTIONS": options}})

        with with_options(max_attempts=2, backoff=0):
            assert self.run_script(decline).attempts == 2
        for options in ({"retries": 2}, {"max_attempts": 0}):
            with with_options(**options), self.assertRaises(ImproperlyConfigured):
                echo.enqueue()
        assert self.run_script(decline).attempts == 1


if not IN_MEMORY:

    class Real(Cases, WithRunner, TransactionTestCase):
        def test_a_running_task_tells_when_it_started(self):
            def watch(context):
                item_id = int(context.task_result.id)
                early = scripted.get_result(context.task_result.id)
                while not service.queue("default").get_item(item_id).message:
                    time.sleep(0.02)
                seen.extend([early, scripted.get_result(context.task_result.id)])

            seen = []
            result = self.run_script(watch)
            assert [(one.status, one.attempts) for one in seen] == [(RUNNING, 0)] * 2
            assert seen[0].started_at <= seen[1].started_at == result.started_at
