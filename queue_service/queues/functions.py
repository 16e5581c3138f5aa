"""Reads the signatures of the user's functions: workers, hooks, operations and callbacks."""

import inspect
import sys
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from inspect import Parameter
from typing import Any, TypeVar

from queue_service.backends import greenlets
from queue_service.backends.base import Backend, WorkerTransaction
from queue_service.errors import UsageError

T = TypeVar("T")

TRANSACTIONAL = ("session", "connection")


class Function:
    """The caller fills its first parameter if it `takes_data`, and any `offered` ones by name."""

    instead_of_yield = "Remove its yield."

    def __init__(
        self, call: Callable[..., Any], offered: Collection[str] = (), *, takes_data: bool = True
    ) -> None:
        if not callable(call):
            raise UsageError(f"{call!r} is not a function. Put the decorator right above a def.")
        self.call, self.name = call, getattr(call, "__name__", type(call).__name__)
        if inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call):
            raise UsageError(
                f"{self.name} is a generator, so calling it would do nothing."
                f" {self.instead_of_yield}"
            )
        self.signature = _signature_of(call)
        self.parameters = list(self.signature.parameters.values())
        self._positional = [p.name for p in self.parameters if p.kind <= Parameter.VAR_POSITIONAL]
        self.data_parameter = self._positional[0] if takes_data and self._positional else None
        named = [p for p in self.parameters[takes_data:] if p.kind != Parameter.POSITIONAL_ONLY]
        #: The offered parameters that it declares.
        self.wants = frozenset(p.name for p in named if p.name in offered)
        self.transactional = not self.wants.isdisjoint(TRANSACTIONAL)
        self.is_async = any(map(inspect.iscoroutinefunction, (call, type(call).__call__)))
        #: Whether its body is async, even if a plain wrapper hides that.
        self.has_async_body = self.is_async or inspect.iscoroutinefunction(inspect.unwrap(call))
        if self.transactional and self.has_async_body:
            greenlets.require(f"{self.name}'s async transaction")

    @property
    def identity(self) -> int:
        """It is the same for all closures of one `def`, whatever decorates them."""
        inner = inspect.unwrap(self.call)
        return id(getattr(inner, "__code__", inner))

    @property
    def data_type(self) -> Any:
        return self.data_parameter and self.type_of(self.data_parameter)

    def transaction_kind(self, backend: Backend) -> Callable[[float, int], Any]:
        """The backend's method that begins the kind of transaction that this function needs."""
        return backend.begin_async if self.has_async_body else backend.begin

    def transaction_arguments(self, transaction: WorkerTransaction) -> dict[str, Any]:
        return {name: transaction.argument(name) for name in TRANSACTIONAL if name in self.wants}

    def type_of(self, name: str) -> Any:
        """Resolve the annotation of a parameter or of "return". It is None if there is none.

        No other annotation is evaluated, since it may name what is imported for type checks only.
        """
        signature = self.signature
        is_return = name == "return"
        hint = signature.return_annotation if is_return else signature.parameters[name].annotation
        if hint is Parameter.empty:
            return None
        module = getattr(sys.modules.get(getattr(self.call, "__module__", "")), "__dict__", {})
        namespace = getattr(inspect.unwrap(self.call), "__globals__", module)
        holder = type("Holder", (), {"__annotations__": {name: hint}})
        try:
            return typing.get_type_hints(holder, namespace, {}, include_extras=True)[name]
        except (NameError, AttributeError) as error:
            raise UsageError(
                f"The type of {self.name}'s {name!r} cannot be found ({error}). Define or import it"
                " at the top level of the module, above the function."
            ) from None

    def convert_arguments(
        self, convert: Callable[[str, Any], T], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[T], dict[str, T]]:
        """Apply `convert` to the arguments that follow the data, each with its parameter's name."""
        try:
            names = list(self.signature.bind(None, *args, **kwargs).arguments)
        except TypeError as error:
            raise UsageError(
                f"The arguments do not fit {self.name}{self.signature}: {error}."
            ) from None
        # What is left over goes to *args, the last positional parameter, or to **kwargs.
        last = len(self._positional) - 1
        return (
            [convert(self._positional[min(n, last)], value) for n, value in enumerate(args, 1)],
            {key: convert(key if key in names else names[-1], kwargs[key]) for key in kwargs},
        )


def examine(call: Callable[..., Any], offered: Collection[str], *, takes_data: bool) -> Function:
    """Read a function that gets no other arguments than the data and those that are offered."""
    function = Function(call, offered, takes_data=takes_data)
    name = function.name
    if function.data_parameter:
        _refuse_session_as_data(function, function.data_parameter)
    elif takes_data:
        raise UsageError(f"{name} takes no data. Give it a first, positional parameter.")
    for parameter in function.parameters[takes_data:]:
        is_variadic = parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        is_required = parameter.default is Parameter.empty and not is_variadic
        if is_required and parameter.name not in function.wants:
            raise UsageError(
                f"{name} has a parameter {parameter.name!r} that nothing would fill. Give it a"
                f" default, or use one of these by name: {', '.join(offered)}."
            )
    return function


def require_arguments(call: Callable[..., Any], count: int, complaint: str) -> None:
    try:
        with suppress(ValueError):  # Some built-in functions have no signature.
            _signature_of(call, follow_wrapped=False).bind(*[None] * count)
    except TypeError as error:
        raise UsageError(f"{complaint}: {error}.") from None


def _signature_of(call: Callable[..., Any], **options: Any) -> inspect.Signature:
    if sys.version_info >= (3, 14):  # By default, it would evaluate every annotation.
        from annotationlib import Format

        options["annotation_format"] = Format.FORWARDREF
    return inspect.signature(call, **options)


def _refuse_session_as_data(function: Function, first: str) -> None:
    kind = None
    with suppress(UsageError):
        kind = function.data_type
    unclear = first in TRANSACTIONAL and kind in (None, Any, object)
    if unclear or any(
        base.__module__.startswith("sqlalchemy.")
        and base.__name__.lower().removeprefix("async") in TRANSACTIONAL
        for option in (kind, *typing.get_args(kind))
        for base in getattr(option, "__mro__", ())
    ):
        raise UsageError(
            f"{function.name}'s first parameter, {first!r}, would get the data and not a"
            " transaction. Put a parameter for the data before it or, if it is the data, annotate"
            " its type."
        )
