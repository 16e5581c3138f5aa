"""The operations and callbacks that an app registers, and the batches that it builds of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from queue_service.backends import greenlets
from queue_service.backends.base import WorkerTransaction
from queue_service.backends.sql.database import Database
from queue_service.batch.checkpoint import Call, Part
from queue_service.batch.record import BatchRecord, NewPart
from queue_service.errors import UsageError
from queue_service.queues.functions import TRANSACTIONAL, Function, examine
from queue_service.queues.names import check_name
from queue_service.queues.payloads import Codec
from queue_service.runner.around import AroundCalls
from queue_service.times import Duration, seconds
from queue_service.tracebacks import storable

if TYPE_CHECKING:
    from sqlalchemy import Connection
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession
    from sqlalchemy.orm import Session

_LONGEST_REDIRECT = 8000
Named = str | Callable[..., Any]


class Operation(Function):
    """A function of a context. Its other arguments are stored as JSON, typed by annotation."""

    instead_of_yield = "Set context.finished instead of yielding."

    def __init__(self, name: str, call: Callable[..., Any], limit: int) -> None:
        super().__init__(call)
        self.name, self._limit = name, limit
        if not self.data_parameter:
            raise UsageError(f"{name} takes no context. Give it a first parameter.")
        if self.has_async_body:
            greenlets.require(f"The async operation {name}")
            self.wants = frozenset(p.name for p in self.parameters[1:] if p.name in TRANSACTIONAL)
        # The stored arguments are for the other parameters.
        self._places = [(n, p) for n, p in enumerate(self._positional[1:]) if p in self.wants]
        self._positional = [p for p in self._positional if p not in self.wants]
        self.parameters = [p for p in self.parameters if p.name not in self.wants]
        self.signature = self.signature.replace(parameters=self.parameters)

    def encode_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
        def encode(parameter: str, value: Any) -> msgspec.Raw:
            plain = os.fspath(value) if isinstance(value, os.PathLike) else value
            return msgspec.Raw(self._codecs[parameter].encode(plain, parameter))

        return msgspec.json.encode(Call(self.name, *self.convert_arguments(encode, args, kwargs)))

    def arguments(
        self, call: Call, transaction: WorkerTransaction
    ) -> tuple[list[Any], dict[str, Any]]:
        """Decode the arguments that the operation gets after its context."""

        def decode(parameter: str, stored: msgspec.Raw) -> Any:
            value = self._codecs[parameter].decode(bytes(stored), parameter)
            return Path(value) if self._types[parameter] is Path else value

        args, kwargs = self.convert_arguments(decode, call.args, call.kwargs)
        kwargs |= self.transaction_arguments(transaction)
        for place, name in self._places:
            if place < len(args):
                args.insert(place, kwargs.pop(name))
        return args, kwargs

    def parse(self, words: Sequence[str]) -> list[Any]:
        """Convert the arguments of a command line. Those without an annotation stay text."""

        def convert(parameter: str, word: str) -> Any:
            try:
                return msgspec.convert(word, self._codecs[parameter].kind, strict=False)
            except msgspec.ValidationError as error:
                raise UsageError(
                    f"{self.name}'s {parameter} cannot be {word!r}: {error}."
                ) from None

        return self.convert_arguments(convert, words, {})[0]

    @cached_property
    def _types(self) -> dict[str, Any]:
        types = dict.fromkeys(parameter.name for parameter in self.parameters)
        for name in types:
            with suppress(UsageError):  # The type may be imported for type checks only.
                types[name] = self.type_of(name)
        return types

    @cached_property
    def _codecs(self) -> dict[str, Codec]:
        codecs = dict.fromkeys(self._types, Codec(None, self._limit))
        for name, kind in self._types.items():
            with suppress(UsageError):  # Plain JSON serves for a type such as `str | Path`.
                codecs[name] = Codec(str if kind is Path else kind, self._limit)
        return codecs


class Catalog:
    """A stored name resolves only to a function that is registered here."""

    def __init__(self, max_payload: int, around_calls: AroundCalls) -> None:
        self.around_calls = around_calls
        #: Encodes sandboxes and results.
        self.codec = Codec(None, max_payload)
        self.operations: dict[str, Operation] = {}
        self.callbacks: dict[str, Function] = {}
        #: Updates are kept apart, so that no batch can name one and no runner serves one.
        self.updates: dict[str, Operation] = {}
        self._names: dict[Callable[..., Any], str] = {}

    def add_operation(self, function: Callable[..., Any], name: str | None) -> None:
        name = self._new_name(function, name)
        self.operations[name] = Operation(name, function, self.codec.limit)
        self._names[function] = name

    def add_callback(self, function: Callable[..., Any], name: str | None) -> None:
        name = self._new_name(function, name)
        self.callbacks[name] = examine(function, TRANSACTIONAL, takes_data=True)
        self._names[function] = name

    def add_update(self, function: Callable[..., Any], name: str) -> None:
        update = Operation(name, function, self.codec.limit)
        update.encode_call((), {})  # This refuses parameters that nothing would fill.
        self.updates[name] = update

    def operation(self, wanted: Named) -> Operation:
        return self.operations[self._name_of(wanted, self.operations, "operation")]

    def callback_name(self, wanted: Named) -> str:
        return self._name_of(wanted, self.callbacks, "batch_finished")

    def next_function(self, record: BatchRecord) -> Function | None:
        """Return what the batch calls next, unless it has ended or this app lacks the function."""
        if record.call is None:
            return None
        name = record.call.name
        operations = self.updates if name == record.stored.update_name else self.operations
        return operations.get(name) if record.at_operation else self.callbacks.get(name)

    def _new_name(self, function: Callable[..., Any], name: str | None) -> str:
        name = check_name(name or getattr(function, "__name__", None), "The function's name")
        if name in self.operations or name in self.callbacks:
            raise UsageError(
                f"An operation or callback is already called {name!r}. Rename one, or use name=."
            )
        return name

    def _name_of(self, wanted: Named, among: Mapping[str, object], decorator: str) -> str:
        name = self._names.get(wanted) if callable(wanted) else wanted
        if not isinstance(name, str) or name not in among:
            raise UsageError(
                f"{getattr(wanted, '__name__', wanted)!r} is not registered with"
                f" @service.{decorator}. The app has: {', '.join(among) or 'none'}."
            )
        return name


class Batch:
    """Get one from `QueueService.batch`. Nothing is stored until `start`."""

    def __init__(
        self,
        database: Database,
        catalog: Catalog,
        title: str,
        finished: Named | None,
        messages: tuple[str, str, str],
        redirect: str | None,
        lease_time: Duration,
    ) -> None:
        if redirect is not None and storable(str(redirect), _LONGEST_REDIRECT) != redirect:
            raise UsageError(f"redirect must be a URL of at most {_LONGEST_REDIRECT:,} bytes.")
        self._database, self._catalog = database, catalog
        callback = None if finished is None else catalog.callback_name(finished)
        title, init, progress, error = (storable(str(text)) for text in (title, *messages))
        self._part = Part(title, init, progress, error, redirect, callback)
        self._lease_time = seconds(lease_time, "lease_time", positive=True)
        self._calls: list[bytes] = []
        self._followers: list[Batch] = []

    def add_operation(self, operation: Named, /, *args: Any, **kwargs: Any) -> Self:
        """Have `operation(context, *args, **kwargs)` run after those added before it."""
        self._calls.append(self._catalog.operation(operation).encode_call(args, kwargs))
        return self

    def then(self, batch: Batch) -> Self:
        """Have `batch` run once this one, and those chained before, have succeeded."""
        if self in _chain(batch):
            raise UsageError("A batch cannot follow itself. Build a second one.")
        self._followers.append(batch)
        return self

    def start(self, *, connection: Connection | Session | None = None) -> int:
        """Store the batch, where any runner will find it, and return its id."""
        parts = parts_of(self)
        return self._database.write(
            lambda tx: BatchRecord.create(tx, parts, self._lease_time),
            connection=connection,
            several_writes=True,
        )

    async def astart(self, *, connection: AsyncConnection | AsyncSession | None = None) -> int:
        return await self._database.call_from_async(self.start, connection)


def parts_of(first: Batch) -> list[NewPart]:
    return [NewPart(batch._part, batch._calls.copy()) for batch in _chain(first)]


def _chain(first: object) -> list[Batch]:
    if not isinstance(first, Batch):
        raise UsageError(f"{first!r:.80} is not a batch. Give a service.batch(...), not started.")
    chain, waiting = [], [first]
    while waiting:
        chain.append(waiting.pop())
        waiting += reversed(chain[-1]._followers)
    return chain
