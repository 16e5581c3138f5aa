"""Runs one of Django's tasks as an item, and sends Django's signals about it."""

import os
import socket
from contextlib import suppress
from functools import cache, partial
from inspect import iscoroutinefunction
from typing import Any, cast

import msgspec
from django.db import transaction
from django.tasks import TaskContext, TaskResultStatus
from django.tasks.exceptions import InvalidTask
from django.tasks.signals import task_finished, task_started
from django.utils.json import normalize_json

from queue_service.contrib.django import task_results
from queue_service.contrib.django.connections import check_for_async_code
from queue_service.contrib.django.default import service
from queue_service.contrib.django.task_calls import Call, UnknownTask
from queue_service.contrib.django.task_results import Attempt, Returned
from queue_service.outcomes import Fail, Requeue, SuspendQueue
from queue_service.queues.item import Item
from queue_service.queues.workers import WorkerKeywords
from queue_service.runner.calls import call_user
from queue_service.runner.claim import SlotClaim
from queue_service.tracebacks import describe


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
        has_returned = False
        try:
            task_started.send_robust(self._sender, task_result=running)
            if iscoroutinefunction(task.func):
                check_for_async_code(service.database)
            context = [TaskContext(task_result=running)] if task.takes_context else []
            value = call_user(task.func, *context, *running.args, **running.kwargs)
            has_returned = True
            if value is not None:
                value = msgspec.to_builtins(normalize_json(value), str_keys=True)
        except (Requeue, SuspendQueue):
            raise
        except BaseException as error:
            failed = attempt._replace(error=task_results.error_of(type(error), describe(error)))
            is_last = item.attempts >= self._options["max_attempts"]
            if is_last or has_returned or isinstance(error, Fail):
                status, ended = TaskResultStatus.FAILED, task_results.now()
            else:
                status, ended = TaskResultStatus.READY, None
            # Django's logger takes the traceback from the exception that is being handled.
            self._send_finished(build(status, item.created, [*earlier, failed], ended))
            # A value that is not JSON must not run the work again.
            final = Fail(describe(error)) if has_returned and not is_last else error
            with suppress(Exception):
                BaseException.add_note(final, failed.note())
            raise final  # noqa: B904
        finally:
            cast(SlotClaim, item.lease).withdraw_report(item.item_id)
        attempts, ended = [*earlier, attempt], task_results.now()
        result = build(TaskResultStatus.SUCCESSFUL, item.created, attempts, ended, value)
        if self._options.get("atomic"):
            transaction.on_commit(partial(self._send_finished, result))
        else:
            self._send_finished(result)
        return Returned(value, attempt.started, attempt.runner)

    def _send_finished(self, result: Any) -> None:
        task_finished.send_robust(self._sender, task_result=result)


def _earlier(item: Item[Call]) -> list[Attempt]:
    if item.attempts == 1:
        return []
    stored = task_results.failed_attempts(service.queue(item.queue).get_item(item.item_id))
    # Only the latest errors are stored, but Django counts the attempts by their number.
    return (stored + [Attempt(item.created, "")] * item.attempts)[: item.attempts - 1]


@cache
def _runner(pid: int) -> str:
    return f"{socket.gethostname()}:{pid}"
