"""Tells an item's state as a `TaskResult`.

Django also wants to know when and where each attempt started, which an item does not record. So the
worker adds that to what is stored anyway: the result, the error, or the report of a running item.
"""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta
from time import time
from typing import Any, NamedTuple

import msgspec
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.base import TaskError

from queue_service.contrib.django.default import service
from queue_service.contrib.django.task_calls import Call, UnknownTask, as_setting
from queue_service.errors import ItemFailed, PayloadError
from queue_service.queues.item import ItemInfo
from queue_service.queues.results import result_of
from queue_service.times import SECOND

_NOTE = re.compile(r"\n?Started at (\d[-\d:.T+]+) on (\S+)\.(?: Raised (\S+)\.)?$", re.MULTILINE)
_STATUSES = {
    "waiting": TaskResultStatus.READY,
    "delayed": TaskResultStatus.READY,
    "leased": TaskResultStatus.RUNNING,
    "done": TaskResultStatus.SUCCESSFUL,
}


class Returned(msgspec.Struct):
    value: Any
    started: datetime
    runner: str


class Attempt(NamedTuple):
    started: datetime
    runner: str
    error: TaskError | None = None

    def note(self) -> str:
        raised = f" Raised {self.error.exception_class_path}." if self.error else ""
        return f"Started at {self.started.isoformat()} on {self.runner}.{raised}"


def now() -> datetime:
    """This host's time, as far on as a test has moved the queue's clock."""
    return datetime.fromtimestamp(time() + service.database.clock_offset / SECOND, UTC)


def error_of(kind: type[BaseException], text: str) -> TaskError:
    return TaskError(exception_class_path=f"{kind.__module__}.{kind.__qualname__}", traceback=text)


def build(
    task: Task[..., Any],
    call: Call,
    alias: str,
    result_id: str,
    status: TaskResultStatus,
    created: datetime,
    attempts: list[Attempt],
    ended: datetime | None = None,
    value: Any = None,
) -> TaskResult[..., Any]:
    def start_of(attempt: Attempt) -> datetime | None:
        """It is on its host's clock, and the other moments are on the database's."""
        return as_setting(max(created, min(attempt.started, ended or attempt.started)))

    started = start_of(attempts[0]) if attempts else None
    result = TaskResult(
        task=task,
        id=result_id,
        status=status,
        enqueued_at=as_setting(created),
        started_at=started,
        last_attempted_at=start_of(attempts[-1]) if len(attempts) > 1 else started,
        finished_at=as_setting(ended),
        args=call.args,
        kwargs=call.kwargs,
        backend=alias,
        errors=[each.error for each in attempts if each.error],
        worker_ids=[each.runner for each in attempts],
    )
    object.__setattr__(result, "_return_value", value)  # Django's own backends set it so too.
    return result


def mark_successful(running: TaskResult[..., Any], value: Any) -> None:
    """Like Django's own backends, change it in place, which is quicker than building another."""
    object.__setattr__(running, "status", TaskResultStatus.SUCCESSFUL)
    object.__setattr__(running, "finished_at", as_setting(now()))
    object.__setattr__(running, "_return_value", value)


def enqueued(task: Task[..., Any], call: Call, alias: str, result_id: str) -> TaskResult[..., Any]:
    return build(task, call, alias, result_id, TaskResultStatus.READY, now(), [])


def stored(item: ItemInfo, alias: str) -> TaskResult[..., Any]:
    if not isinstance(call := item.data, Call):
        raise UnknownTask(f"Item {item.item_id} was not enqueued through django.tasks.")
    status, attempts = _STATUSES.get(item.state, TaskResultStatus.FAILED), failed_attempts(item)
    value, other_errors = None, []
    if item.state == "leased":
        attempts.append(_running_attempt(item))
    elif item.ended and item.state != "failed":
        try:
            value, started, runner = msgspec.structs.astuple(result_of(item))
            attempts.append(Attempt(started, runner))
        except (ItemFailed, PayloadError) as error:
            status, other_errors = TaskResultStatus.FAILED, [error_of(type(error), str(error))]
    task, result_id = call.resolve(alias), str(item.item_id)
    result = build(task, call, alias, result_id, status, item.created, attempts, item.ended, value)
    result.errors.extend(other_errors)
    if item.state == "leased":  # In Django's manual, a running attempt does not count yet.
        result.worker_ids.pop()
    return result


def failed_attempts(item: ItemInfo) -> list[Attempt]:
    """One that timed out or killed its process has no note, and raised nothing."""
    attempts = []
    for error in item.errors:
        *_, note = None, *_NOTE.finditer(error.text)
        if note and note[3]:
            raised = TaskError(exception_class_path=note[3], traceback=_NOTE.sub("", error.text))
            attempts.append(Attempt(datetime.fromisoformat(note[1]), note[2], raised))
        else:
            attempts.append(Attempt(error.at, "", error_of(ItemFailed, error.text)))
    return attempts


def _running_attempt(item: ItemInfo) -> Attempt:
    if note := _NOTE.match(item.message):
        return Attempt(datetime.fromisoformat(note[1]), note[2])
    # It has only just been claimed, so its lease has not been renewed yet.
    lease_time = service.registry.workers[item.queue].options.lease_time
    return Attempt(item.moment - timedelta(seconds=lease_time), "")
