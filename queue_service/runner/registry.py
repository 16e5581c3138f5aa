"""The queues of one service: where each is stored, and which worker serves it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from queue_service.errors import SetupError, UsageError
from queue_service.queues.names import check_integer, check_name
from queue_service.queues.payloads import Codec
from queue_service.queues.queue import Queue
from queue_service.runner.custom_source import claims_by_itself
from queue_service.runner.functions import TRANSACTIONAL, examine
from queue_service.runner.policy import Policy
from queue_service.runner.worker import Around, Worker
from queue_service.storage.database import Database
from queue_service.storage.items import LARGEST_PAYLOAD
from queue_service.storage.urls import Target

T = TypeVar("T")
Backend = Target | type[Queue[Any]]


class WorkerFunction(Generic[T]):
    """A decorated worker: the function as it was, and its `queue`."""

    def __init__(self, function: Callable[..., Any], queue: Queue[T]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self.queue = queue

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(*arguments, **keywords)


class Registry:
    def __init__(
        self,
        database: Database,
        backends: Mapping[str, Backend],
        max_payload: int,
        open_database: Callable[[Target], Database],
    ) -> None:
        self.database = database
        self.workers: dict[str, Worker] = {}
        self.around: list[Around] = []
        self._max_payload = check_integer(max_payload, "max_payload", 1, LARGEST_PAYLOAD)
        self._custom: dict[str, Queue[Any]] = {}
        self._homes: dict[str, tuple[type[Queue[Any]], Database]] = {}
        by_url = {database.key: database}
        for name, backend in backends.items():
            check_name(name, "A name in backends")
            if not isinstance(backend, type):
                other = open_database(backend)
                self._homes[name] = Queue, by_url.setdefault(other.key, other)
            elif issubclass(backend, Queue):
                self._homes[name] = backend, database
            else:
                raise SetupError(f"backends[{name!r}] must be a URL or a subclass of Queue.")
        #: The service's own database first.
        self.databases = list(by_url.values())

    def queue(self, name: str, kind: Any = None) -> Queue[Any]:
        name = check_name(name, "The queue name")
        if kind is None and name in self.workers:
            return self.workers[name].queue
        queue_class, database = (
            self._homes.get(name) or self._homes.get("*") or (Queue, self.database)
        )
        if queue_class is Queue:
            return Queue(name, database, Codec(kind, self._max_payload))
        # A subclass may keep state of its own, so there is one instance for each name.
        if name not in self._custom:
            self._custom[name] = queue_class(name, database, Codec(kind, self._max_payload))
        elif kind is not None:
            self._custom[name].codec = Codec(kind, self._max_payload)
        return self._custom[name]

    def add_worker(
        self, name: str, call: Callable[..., Any], policy: Policy
    ) -> WorkerFunction[Any]:
        call = call._function if isinstance(call, WorkerFunction) else call
        if name in self.workers:
            other = self.workers[name].function.name
            raise UsageError(f"The queue {name!r} already has the worker {other}. Keep one.")
        function = examine(call, ("item", *TRANSACTIONAL), takes_data=True)
        queue = self.queue(name, function.data_type)
        if function.transactional and (
            queue.database is not self.database or claims_by_itself(queue)
        ):
            raise SetupError(
                f"{function.name} takes a session or connection, but backends keeps {name!r} in"
                " another database, so the two cannot commit together. Drop one of them."
            )
        if policy.limited and claims_by_itself(queue):
            raise SetupError(
                f"{type(queue).__name__} does its own claiming, so concurrency and rate_limit"
                f" cannot hold for {name!r}. Drop them."
            )
        self.workers[queue.name] = Worker(queue, function, policy, self.around)
        return WorkerFunction(call, queue)

    def named(self, names: tuple[str, ...]) -> list[Worker]:
        for name in names:
            if name not in self.workers:
                known = ", ".join(map(repr, self.workers)) or "none"
                raise UsageError(f"No worker is registered for {name!r}. The app has: {known}.")
        return [self.workers[name] for name in dict.fromkeys(names)]
