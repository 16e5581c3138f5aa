"""The queues of one service: where each is kept, and which worker serves it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from queue_service.backends.base import Backend, Feature
from queue_service.backends.records import LARGEST_PAYLOAD, Limits
from queue_service.backends.subclass import SubclassBackend
from queue_service.errors import SetupError, UsageError
from queue_service.queues.functions import TRANSACTIONAL, examine
from queue_service.queues.names import check_integer, check_name
from queue_service.queues.payloads import Codec
from queue_service.queues.queue import Queue
from queue_service.queues.workers import Around, Worker, WorkerFunction, WorkerOptions

_CLAIM_METHODS = ("claim_item", "claim_items", "delete_item", "release_item", "extend_lease")


class Registry:
    def __init__(
        self, main: Backend, others: Mapping[str, Backend | type[Any]], max_payload: int
    ) -> None:
        self.workers: dict[str, Worker] = {}
        self.around: list[Around] = []
        self._main = main
        self._max_payload = check_integer(max_payload, "max_payload", 1, LARGEST_PAYLOAD)
        self._instances: dict[str, Queue[Any]] = {}
        self._classes: dict[str, type[Queue[Any]]] = {}
        self._backends: dict[str, Backend] = {}
        distinct = {main.key: main}
        for name, other in others.items():
            check_name(name, "A name in backends")
            queue_class, backend = (other, main) if isinstance(other, type) else (Queue, other)
            if not issubclass(queue_class, Queue):
                raise SetupError(f"backends[{name!r}] must be a URL or a subclass of Queue.")
            self._classes[name] = queue_class
            self._backends[name] = distinct.setdefault(backend.key, backend)

    @property
    def backends(self) -> list[Backend]:
        """Each backend once, with the service's own database first."""
        return list(dict.fromkeys([self._main, *self._backends.values()]))

    def backend_of(self, name: str) -> Backend:
        return self._backends.get(name) or self._backends.get("*") or self._main

    def limits_of(self, name: str) -> Limits:
        return self.workers[name].options.limits if name in self.workers else Limits()

    @contextmanager
    def redirected(self, replacements: Mapping[Backend, Backend]) -> Iterator[None]:
        """For tests, keep queues in other backends for a while."""
        real = self._backends
        self._backends = {name: replacements.get(each, each) for name, each in real.items()}
        try:
            yield
        finally:
            self._backends = real

    def queue(self, name: str, kind: Any = None) -> Queue[Any]:
        name = check_name(name, "The queue name")
        if kind is None and name in self.workers:
            return self.workers[name].queue
        queue_class = self._classes.get(name) or self._classes.get("*") or Queue
        codec = Codec(kind, self._max_payload)
        if queue_class is Queue:
            return Queue(name, self, codec)
        # A subclass may keep state of its own, so there is one instance for each name.
        if name not in self._instances:
            self._instances[name] = queue_class(name, self, codec)
        elif kind is not None:
            self._instances[name].codec = codec
        return self._instances[name]

    def add_worker(
        self, name: str, call: Callable[..., Any], options: WorkerOptions
    ) -> WorkerFunction[Any]:
        call = call.__wrapped__ if isinstance(call, WorkerFunction) else call
        if name in self.workers:
            other = self.workers[name].function.name
            raise UsageError(f"The queue {name!r} already has the worker {other}. Keep one.")
        function = examine(call, ("item", *TRANSACTIONAL), takes_data=True)
        queue = self.queue(name, function.data_type)
        replaced = {m for m in _CLAIM_METHODS if getattr(type(queue), m) is not getattr(Queue, m)}
        adapter = SubclassBackend(queue, "claim_items" in replaced) if replaced else None
        worker = Worker(queue, function, options, adapter)
        worker.backend.check_name(name)
        needs = {
            Feature.SESSION: "session" in function.wants,
            Feature.CONNECTION: "connection" in function.wants,
            Feature.CONCURRENCY: options.limits.concurrency,
            Feature.RATE_LIMIT: options.limits.rate,
        }
        for feature in filter(needs.get, needs):
            worker.backend.require(feature, name)
        if function.transactional:
            if worker.backend is not self._main:
                raise SetupError(
                    f"{function.name} takes a session or connection, but backends keeps {name!r} in"
                    " another database, so the two cannot commit together. Drop one of them."
                )
            self._main.expect_sessions()
        self.workers[name] = worker
        return WorkerFunction(call, queue)

    def named(self, names: tuple[str, ...]) -> list[Worker]:
        for name in names:
            if name not in self.workers:
                known = ", ".join(map(repr, self.workers)) or "none"
                raise UsageError(f"No worker is registered for {name!r}. The app has: {known}.")
        return [self.workers[name] for name in dict.fromkeys(names)]
