"""The operations and callbacks that an app has registered. Stored names resolve only here."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from queue_service.batch.checkpoint import Call
from queue_service.batch.record import BatchRecord
from queue_service.errors import UsageError
from queue_service.queues.functions import TRANSACTIONAL, Function, examine
from queue_service.queues.names import check_name
from queue_service.queues.payloads import Codec

Named = str | Callable[..., Any]


class Operation(Function):
    """A function of a context. Its other arguments are stored as JSON, typed by annotation."""

    instead_of_yield = "Set context.finished instead of yielding."

    def __init__(self, name: str, call: Callable[..., Any], limit: int) -> None:
        super().__init__(call)
        self.name, self._limit = name, limit
        if not self.data_parameter:
            raise UsageError(f"{name} takes no context. Give it a first parameter.")

    def encode_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
        def encode(parameter: str, value: Any) -> msgspec.Raw:
            plain = os.fspath(value) if isinstance(value, os.PathLike) else value
            return msgspec.Raw(self._codecs[parameter].encode(plain, parameter))

        return msgspec.json.encode(Call(self.name, *self.convert_arguments(encode, args, kwargs)))

    def decode_arguments(self, call: Call) -> tuple[list[Any], dict[str, Any]]:
        def decode(parameter: str, stored: msgspec.Raw) -> Any:
            value = self._codecs[parameter].decode(bytes(stored), parameter)
            return Path(value) if self._types[parameter] is Path else value

        return self.convert_arguments(decode, call.args, call.kwargs)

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
    def __init__(self, max_payload: int) -> None:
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
