"""A worker as the user declares it. Its options and their defaults are stated only here."""

import functools
import random
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, TypedDict, TypeVar

from queue_service.backends.base import Backend
from queue_service.backends.records import Limits, Rate
from queue_service.errors import SetupError, UsageError
from queue_service.queues.functions import Function
from queue_service.queues.item import Item
from queue_service.queues.names import check_integer
from queue_service.queues.queue import DEFAULT_LEASE_TIME, Queue, WorkerSettings
from queue_service.times import UNITS, Duration, micros, seconds

T = TypeVar("T")
Backoff = Duration | Callable[[int], Duration]
Around = Callable[[Item[Any]], AbstractContextManager[Any]]

LARGEST_CHUNK = 10_000
_LONGEST_BACKOFF = 3600.0
#: An item starts a moment after its claim. A span this much longer absorbs the difference.
_START_JITTER = 0.025
_WORDS = {"s": ("sec", "second"), "m": ("min", "minute"), "h": ("hour",), "d": ("day",)}
_SPANS = {
    spelling: UNITS[unit]
    for unit, words in _WORDS.items()
    for spelling in (unit, *words, *(f"{word}s" for word in words))
}


class HookKeywords(TypedDict, total=False):
    lease_time: Duration
    timeout: Duration
    max_attempts: int
    atomic: bool


class WorkerKeywords(HookKeywords, total=False):
    budget: Duration | None
    backoff: Backoff
    skip_on_cron: bool
    concurrency: int | None
    rate_limit: str | None
    keep: Duration
    group_concurrency: int | None
    ordered: bool


class WorkerOptions:
    def __init__(
        self,
        *,
        lease_time: Duration = DEFAULT_LEASE_TIME,
        timeout: Duration = 3600,
        max_attempts: int = 10,
        budget: Duration | None = None,
        backoff: Backoff = 10,
        skip_on_cron: bool = False,
        concurrency: int | None = None,
        rate_limit: str | None = None,
        keep: Duration = 0,
        group_concurrency: int | None = None,
        ordered: bool = False,
        chunk_size: int | None = None,
        max_wait: Duration = 0,
        atomic: bool = False,
    ) -> None:
        self.lease_time = seconds(lease_time, "lease_time", positive=True)
        self.timeout = seconds(timeout, "timeout", positive=True)
        self.max_attempts = check_integer(max_attempts, "max_attempts", 1)
        self.budget = None if budget is None else seconds(budget, "budget", positive=True)
        self._backoff = backoff if callable(backoff) else seconds(backoff, "backoff")
        self.keep = seconds(keep, "keep")
        self.skip_on_cron, self.atomic = skip_on_cron, atomic
        self.limits = Limits(
            None if concurrency is None else check_integer(concurrency, "concurrency", 1),
            None if rate_limit is None else _parse_rate(rate_limit),
            _leases_per_group(group_concurrency, ordered),
            bool(ordered),
        )
        self.max_wait, self.chunk_size = seconds(max_wait, "max_wait"), chunk_size
        if chunk_size is not None:
            check_integer(chunk_size, "chunk_size", 1, LARGEST_CHUNK)
        elif self.max_wait:
            raise UsageError("max_wait is how long a chunk may take to fill. Give chunk_size too.")

    def delay_after(self, attempt: int) -> float:
        if callable(self._backoff):
            return seconds(self._backoff(attempt), "The backoff function's result")
        doubled = self._backoff * 2.0 ** min(attempt - 1, 64)
        if attempt > 1:
            doubled *= random.uniform(0.85, 1)
        return min(doubled, max(self._backoff, _LONGEST_BACKOFF))


@dataclass(frozen=True)
class Worker:
    queue: Queue[Any]
    function: Function
    options: WorkerOptions
    settings: WorkerSettings
    #: What runners go through if the queue is a subclass that does its own claiming.
    adapter: Backend | None

    @property
    def backend(self) -> Backend:
        return self.adapter or self.queue.backend


class WorkerFunction(Generic[T]):
    """What the decorator returns: the function as it was, with its `queue`."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], queue: Queue[T]) -> None:
        functools.update_wrapper(self, function)
        self.queue = queue

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__wrapped__(*arguments, **keywords)


def _leases_per_group(group_concurrency: int | None, ordered: bool) -> int | None:
    if group_concurrency is None:
        return 1 if ordered else None
    if check_integer(group_concurrency, "group_concurrency", 1) > 1 and ordered:
        raise UsageError(
            f"ordered=True runs one item of a group at a time, so group_concurrency cannot be"
            f" {group_concurrency}. Give one of them."
        )
    return group_concurrency


def make_atomic(function: Function, backend: Backend) -> None:
    """Give the function a transaction, although it declares no session."""
    if not backend.covers_orm:
        raise SetupError(
            f"{function.name} has atomic=True, which needs a queue in Django's default database."
            " Use the service of queue_service.contrib.django or, with SQLAlchemy, declare a"
            " parameter named session."
        )
    if function.has_async_body:
        raise SetupError(
            f"{function.name} is async, and Django's transactions do not work in async code. Make"
            " it a plain def, or drop atomic=True."
        )
    function.transactional = True


def _parse_rate(text: str) -> Rate:
    match = re.fullmatch(r"\s*(\d{1,12})\s*/\s*(\d{0,4})\s*([a-z]+)\s*", str(text).lower())
    if not match or match[3] not in _SPANS or not int(match[1]) or not int(match[2] or 1):
        raise UsageError(f"rate_limit is {text!r}: write it like '100/m', '5/s' or '30/15m'.")
    return Rate(int(match[1]), micros(int(match[2] or 1) * _SPANS[match[3]] + _START_JITTER))
