"""The operations and callbacks that an app has registered. Stored names resolve only here."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from inspect import Parameter
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from queue_service.batch.position import Call
from queue_service.errors import UsageError
from queue_service.queues.functions import (
    TRANSACTIONAL,
    Function,
    examine,
    resolve_type,
    signature_of,
)
from queue_service.queues.names import check_name
from queue_service.queues.payloads import Codec

T = TypeVar("T")
Named = str | Callable[..., Any]


class Operation:
    """A function of a context. Its other arguments are stored as JSON, typed by annotation."""

    def __init__(self, name: str, function: Callable[..., Any], limit: int) -> None:
        self.name, self.function, self._limit = name, function, limit
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(f"{name} is a generator. Set context.finished instead of yielding.")
        self._signature = signature_of(function)
        try:
            self._signature.bind_partial(None)
        except TypeError:
            raise UsageError(f"{name} takes no context. Give it a first parameter.") from None

    def call_with(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        def encode(parameter: str, value: Any) -> msgspec.Raw:
            plain = os.fspath(value) if isinstance(value, os.PathLike) else value
            return msgspec.Raw(self._codecs[parameter].encode(plain, parameter))

        return Call(self.name, *self._convert(encode, args, kwargs))

    def arguments_of(self, call: Call) -> tuple[list[Any], dict[str, Any]]:
        def decode(parameter: str, stored: msgspec.Raw) -> Any:
            value = self._codecs[parameter].decode(bytes(stored), parameter)
            return Path(value) if self._kinds[parameter] is Path else value

        return self._convert(decode, call.args, call.kwargs)

    def parse(self, words: Sequence[str]) -> list[Any]:
        """Arguments from a command line. Those without an annotation stay text."""

        def convert(parameter: str, word: str) -> Any:
            try:
                return msgspec.convert(word, self._codecs[parameter].kind, strict=False)
            except msgspec.ValidationError as error:
                raise UsageError(
                    f"{self.name}'s {parameter} cannot be {word!r}: {error}."
                ) from None

        return self._convert(convert, words, {})[0]

    def _convert(
        self, convert: Callable[[str, Any], T], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[T], dict[str, T]]:
        """Apply `convert` to each argument, with the name of the parameter that takes it."""
        try:
            bound = self._signature.bind(None, *args, **kwargs)
        except TypeError as error:
            raise UsageError(
                f"The arguments do not fit {self.name}{self._signature}: {error}."
            ) from None
        names = list(bound.arguments)
        parameters = self._signature.parameters
        positional = [name for name in names if parameters[name].kind <= Parameter.VAR_POSITIONAL]
        return (
            [
                convert(positional[min(n, len(positional) - 1)], value)
                for n, value in enumerate(args, 1)
            ],
            {key: convert(key if key in names else names[-1], kwargs[key]) for key in kwargs},
        )

    @cached_property
    def _kinds(self) -> dict[str, Any]:
        kinds = dict.fromkeys(self._signature.parameters)
        for name, parameter in self._signature.parameters.items():
            with suppress(UsageError):  # it is imported for type checks only
                kinds[name] = resolve_type(parameter.annotation, self.function, self.name)
        return kinds

    @cached_property
    def _codecs(self) -> dict[str, Codec]:
        codecs = dict.fromkeys(self._kinds, Codec(None, self._limit))
        for name, kind in self._kinds.items():
            with suppress(UsageError):  # such as `str | Path`, which plain JSON serves
                codecs[name] = Codec(str if kind is Path else kind, self._limit)
        return codecs


class Catalog:
    def __init__(self, max_payload: int) -> None:
        #: For sandboxes and results.
        self.codec = Codec(None, max_payload)
        self.operations: dict[str, Operation] = {}
        self.callbacks: dict[str, Function] = {}
        #: Kept apart, so that no batch can name an update, and no runner has a lane for one.
        self.updates: dict[str, Operation] = {}
        self._names: dict[Callable[..., Any], str] = {}

    def add_operation(self, function: Callable[..., Any], name: str | None) -> None:
        name = self._new_name(function, name)
        self.operations[name] = Operation(name, function, self.codec.limit)
        self._names[function] = name

    def add_callback(self, function: Callable[..., Any], name: str | None) -> None:
        name = self._new_name(function, name)
        self.callbacks[name] = examine(function, TRANSACTIONAL, takes_data=True, typed=False)
        self._names[function] = name

    def operation(self, wanted: Named) -> Operation:
        return self.operations[self._name_of(wanted, self.operations, "operation")]

    def callback_name(self, wanted: Named) -> str:
        return self._name_of(wanted, self.callbacks, "batch_finished")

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
