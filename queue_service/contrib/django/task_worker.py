"""Runs one of Django's tasks as an item, and sends Django's signals about it."""

import json
import os
import socket
from contextlib import suppress
from functools import cache, partial
from inspect import iscoroutinefunction
from typing import Any, cast

from django.db import transaction
from django.tasks import TaskContext, TaskResultStatus
from django.tasks.exceptions import InvalidTask
from django.tasks.signals import task_finished, task_started
from django.utils.json import normalize_json

from queue_service.backends.sql.worker.transaction import CURRENT
from queue_service.contrib.django import task_results
from queue_service.contrib.django.atomic import AtomicTransaction
from queue_service.contrib.django.connections import check_for_async_code
from queue_service.contrib.django.default import service
from queue_service.contrib.django.task_calls import Call, UnknownTask
from queue_service.contrib.django.task_results import Attempt, Returned
from queue_service.errors import ItemCancelled, LeaseLost
from queue_service.outcomes import Fail, Requeue, SuspendQueue
from queue_service.queues.item import Item
from queue_service.queues.workers import WorkerKeywords
from queue_service.runner.calls import call_user
from queue_service.runner.slot_claim import SlotClaim
from queue_service.tracebacks import describe


class BadReturnValue(Fail):
    """A task has done its work, so the error about its return value must not run it again."""


class TaskWorker:
    def __init__(self, sender: type, alias: str, options: WorkerKeywords) -> None:
        self._sender, self._alias, self._options = sender, alias, options

    def run_task(self, call: Call, item: Item[Call]) -> Returned:
        try:
            task = call.resolve(self._alias)
        except (UnknownTask, InvalidTask) as error:
            raise Fail(error) from None
        attempt, earlier = Attempt(task_results.now(), _runner(os.getpid())), _earlier(item)
        build = partial(task_results.build, task, call, self._alias, str(item.item_id))
        running = build(TaskResultStatus.RUNNING, item.created, [*earlier, attempt])
        item.report(0, attempt.note())

        def report_failure(error: BaseException) -> None:
            if isinstance(error, Requeue | SuspendQueue | LeaseLost):
                return
            cause = error.args[0] if isinstance(error, BadReturnValue) else error
            failed = attempt._replace(error=task_results.error_of(type(cause), describe(cause)))
            is_last = item.attempts >= self._options["max_attempts"]
            if is_last or isinstance(error, Fail | ItemCancelled):
                status, ended = TaskResultStatus.FAILED, task_results.now()
            else:
                status, ended = TaskResultStatus.READY, None
            # Django's logger takes the traceback from the exception that is being handled.
            self._send_finished(build(status, item.created, [*earlier, failed], ended))
            with suppress(Exception):
                BaseException.add_note(error, failed.note())

        # An atomic task may yet fail at its commit, and what receivers write must not roll back.
        if is_atomic := self._options.get("atomic"):
            cast(AtomicTransaction, CURRENT.get()).on_error = report_failure
        try:
            task_started.send_robust(self._sender, task_result=running)
            if iscoroutinefunction(task.func) and not service.database.is_borrowed:
                check_for_async_code()
            context = [TaskContext(task_result=running)] if task.takes_context else []
            value = call_user(task.func, *context, *running.args, **running.kwargs)
            returned = _storable(value, attempt, item.queue)
        except BaseException as error:
            if not is_atomic:
                report_failure(error)
            raise
        finally:
            cast(SlotClaim, item.lease).withdraw_report(item.item_id)
        if is_atomic:
            transaction.on_commit(partial(self._send_success, running, returned))
        else:
            self._send_success(running, returned)
        return returned

    def _send_success(self, running: Any, returned: Returned) -> None:
        task_results.mark_successful(running, returned.value)
        self._send_finished(running)

    def _send_finished(self, result: Any) -> None:
        task_finished.send_robust(self._sender, task_result=result)


def _storable(value: Any, attempt: Attempt, queue: str) -> Returned:
    """The value becomes what a `JSONField` would give back. We must know now if it can be kept."""
    if value is None:
        return Returned(value, attempt.started, attempt.runner)
    try:
        if isinstance(value := normalize_json(value), dict | list):
            value = json.loads(json.dumps(value))  # Every key becomes a string.
        returned = Returned(value, attempt.started, attempt.runner)
        service.registry.workers[queue].settings.results.encode(returned, "The result")
    except Exception as error:
        raise BadReturnValue(error) from None
    return returned


def _earlier(item: Item[Call]) -> list[Attempt]:
    if item.attempts == 1:
        return []
    stored = task_results.failed_attempts(service.queue(item.queue).get_item(item.item_id))
    # Only the latest errors are stored, but Django counts the attempts by their number.
    return (stored + [Attempt(item.created, "")] * item.attempts)[: item.attempts - 1]


@cache
def _runner(pid: int) -> str:
    return f"{socket.gethostname()}:{pid}"
