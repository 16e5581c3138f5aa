"""The queues of one service: where each is kept, and which worker serves it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import tzinfo
from typing import Any

from queue_service.backends.base import Backend, Feature
from queue_service.backends.records import LARGEST_PAYLOAD
from queue_service.backends.subclass import SubclassBackend
from queue_service.errors import SetupError, UsageError
from queue_service.queues.chunk_types import element_type
from queue_service.queues.functions import TRANSACTIONAL, Function, examine
from queue_service.queues.names import check_integer, check_name, matching
from queue_service.queues.payloads import Codec
from queue_service.queues.queue import Queue, WorkerSettings
from queue_service.queues.tasks import ArgumentsCodec, Task
from queue_service.queues.workers import (
    Around,
    Worker,
    WorkerFunction,
    WorkerKeywords,
    WorkerOptions,
    make_atomic,
)
from queue_service.times import UNITS

_CLAIM_METHODS = ("claim_item", "claim_items", "delete_item", "release_item", "extend_lease")
_SUPPLIED = ("item", *TRANSACTIONAL)
_FOR_CHUNKS = ("items", *TRANSACTIONAL)
_NO_WORKER = WorkerSettings()


class Registry:
    def __init__(
        self,
        main: Backend,
        others: Mapping[str, Backend | type[Any]],
        max_payload: int,
        zone: tzinfo,
    ) -> None:
        self.zone = zone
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

    def worker_settings(self, name: str) -> WorkerSettings:
        worker = self.workers.get(name)
        return worker.settings if worker else _NO_WORKER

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
        return self._queue_with(name, Codec(kind, self._max_payload))

    def _queue_with(self, name: str, codec: Codec) -> Queue[Any]:
        queue_class = self._class_of(name)
        if queue_class is Queue:
            return Queue(name, self, codec)
        # A subclass may keep state of its own, so there is one instance for each name.
        if name not in self._instances:
            self._instances[name] = queue_class(name, self, codec)
        elif codec.kind is not Any:
            self._instances[name].codec = codec
        return self._instances[name]

    def add_worker(
        self, name: str, call: Callable[..., Any], options: WorkerOptions
    ) -> WorkerFunction[Any]:
        call = call.__wrapped__ if isinstance(call, WorkerFunction) else call
        function = examine(call, _FOR_CHUNKS if options.chunk_size else _SUPPLIED, takes_data=True)
        kind = element_type(function) if options.chunk_size else function.data_type
        codec = Codec(kind, self._max_payload)
        return WorkerFunction(call, self._add(name, function, codec, options))

    def add_task(
        self, name: str | None, call: Callable[..., Any], keywords: WorkerKeywords
    ) -> Task[...]:
        call = call.__wrapped__ if isinstance(call, Task) else call
        if "chunk_size" in keywords:
            raise UsageError("A task cannot take chunks. Use @service.worker(name, chunk_size=).")
        function = Function(call, _SUPPLIED, takes_data=False)
        name = check_name(function.name if name is None else name, "The task's name")
        can_keep = Feature.KEEP in self.backend_of(name).features and not self._claims_itself(name)
        defaults: WorkerKeywords = {"keep": UNITS["d"] if can_keep else 0}
        codec = ArgumentsCodec(function, self._max_payload)
        return Task(call, self._add(name, function, codec, WorkerOptions(**(defaults | keywords))))

    def _add(
        self, name: str, function: Function, codec: Codec, options: WorkerOptions
    ) -> Queue[Any]:
        if name in self.workers:
            other = self.workers[name].function.name
            raise UsageError(
                f"The queue {name!r} already has the worker {other}. Keep one, or give them"
                " different names."
            )
        queue, results = self._queue_with(name, codec), Codec(None, self._max_payload)
        if options.keep:
            with suppress(UsageError):  # Without a usable annotation, results must be plain JSON.
                results = Codec(function.type_of("return"), self._max_payload)
        replaced = self._claims_itself(name)
        adapter = SubclassBackend(queue, "claim_items" in replaced) if replaced else None
        settings = WorkerSettings(options.limits, options.keep, results)
        worker = Worker(queue, function, options, settings, adapter)
        worker.backend.check_name(name)
        needs = {
            Feature.SESSION: "session" in function.wants,
            Feature.CONNECTION: "connection" in function.wants,
            Feature.CONCURRENCY: options.limits.concurrency,
            Feature.RATE_LIMIT: options.limits.rate,
            Feature.KEEP: options.keep,
            Feature.GROUP: options.limits.per_group,
            Feature.CHUNK: options.chunk_size,
        }
        for feature in filter(needs.get, needs):
            worker.backend.require(feature, name)
        if options.atomic:
            make_atomic(function, worker.backend)
        if function.transactional:
            if worker.backend is not self._main:
                raise SetupError(
                    f"{function.name} takes a session or connection, but backends keeps {name!r} in"
                    " another database, so the two cannot commit together. Drop one of them."
                )
            self._main.expect_sessions()
        self.workers[name] = worker
        return queue

    def _class_of(self, name: str) -> type[Queue[Any]]:
        return self._classes.get(name) or self._classes.get("*") or Queue

    def _claims_itself(self, name: str) -> set[str]:
        """The methods for claiming that the queue's class replaces."""
        kind = self._class_of(name)
        return {each for each in _CLAIM_METHODS if getattr(kind, each) is not getattr(Queue, each)}

    def named(self, patterns: tuple[str, ...]) -> list[Worker]:
        names = []
        for pattern in patterns:
            if not (found := matching(pattern, self.workers)):
                known = ", ".join(map(repr, self.workers)) or "none"
                raise UsageError(f"No worker is registered for {pattern!r}. The app has: {known}.")
            names += found
        return [self.workers[name] for name in dict.fromkeys(names)]
