"""Reads what the user's function asks for from its signature."""

import inspect
import sys
import typing
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from queue_service.errors import UsageError

TRANSACTIONAL = ("session", "connection")

_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Function:
    call: Callable[..., Any]
    name: str
    #: The parameters that we fill by name.
    wants: frozenset[str]
    is_async: bool
    #: The annotation of the first parameter, if that takes data.
    data_type: Any = None

    @property
    def identity(self) -> int:
        """The same for all closures of one `def`, whatever decorates them."""
        inner = inspect.unwrap(self.call)
        return id(getattr(inner, "__code__", inner))

    @property
    def transactional(self) -> bool:
        return not self.wants.isdisjoint(TRANSACTIONAL)


def examine(
    call: Callable[..., Any], offered: Collection[str], *, takes_data: bool, typed: bool = True
) -> Function:
    """Unless the data is `typed`, its annotation need not exist at run time."""
    if not callable(call):
        raise UsageError(f"{call!r} is not a function. Put the decorator right above a def.")
    name = getattr(call, "__name__", type(call).__name__)
    if inspect.isgeneratorfunction(call) or inspect.isasyncgenfunction(call):
        raise UsageError(
            f"{name} is a generator, so calling it would do nothing. Remove its yield."
        )
    parameters = list(signature_of(call).parameters.values())
    data_type = None
    if takes_data:
        if not parameters or parameters[0].kind in (
            _Parameter.KEYWORD_ONLY,
            _Parameter.VAR_KEYWORD,
        ):
            raise UsageError(f"{name} takes no data. Give it a first, positional parameter.")
        first = parameters.pop(0)
        _refuse_session_as_data(first, call, name)
        data_type = resolve_type(first.annotation, call, name) if typed else None
    wants = set()
    for parameter in parameters:
        if parameter.name in offered and parameter.kind is not _Parameter.POSITIONAL_ONLY:
            wants.add(parameter.name)
        elif parameter.default is _Parameter.empty and parameter.kind not in _VARIADIC:
            raise UsageError(
                f"{name} has a parameter {parameter.name!r} that nothing would fill. Give it a"
                f" default, or use one of these by name: {', '.join(offered)}."
            )
    is_async = any(map(inspect.iscoroutinefunction, (call, type(call).__call__)))
    function = Function(call, name, frozenset(wants), is_async, data_type)
    if is_async and function.transactional:
        raise UsageError(f"{name} is async, so it cannot take a session or connection. Use def.")
    return function


def signature_of(call: Callable[..., Any], **options: Any) -> inspect.Signature:
    if sys.version_info >= (3, 14):  # it would evaluate every annotation
        from annotationlib import Format

        options["annotation_format"] = Format.FORWARDREF
    return inspect.signature(call, **options)


def _refuse_session_as_data(first: inspect.Parameter, call: Callable[..., Any], name: str) -> None:
    kind = None
    with suppress(UsageError):
        kind = resolve_type(first.annotation, call, name)
    unclear = first.name in TRANSACTIONAL and kind in (None, Any, object)
    if unclear or any(
        base.__module__.startswith("sqlalchemy.") and base.__name__.lower() in TRANSACTIONAL
        for option in (kind, *typing.get_args(kind))
        for base in getattr(option, "__mro__", ())
    ):
        raise UsageError(
            f"{name}'s first parameter, {first.name!r}, would get the data and not a transaction."
            " Put a parameter for the data before it or, if it is the data, annotate its type."
        )


def resolve_type(annotation: Any, call: Callable[..., Any], name: str) -> Any:
    """Only this annotation is evaluated: others may name what is imported for type checks only."""
    if annotation is _Parameter.empty:
        return None
    module = sys.modules.get(getattr(call, "__module__", ""))
    namespace = getattr(inspect.unwrap(call), "__globals__", getattr(module, "__dict__", {}))
    holder = type("Holder", (), {"__annotations__": {"data": annotation}})
    try:
        return typing.get_type_hints(holder, namespace, {}, include_extras=True)["data"]
    except (NameError, AttributeError) as error:
        raise UsageError(
            f"The type of {name}'s data cannot be found ({error}). Define or import it at the top"
            " level of the module, above the worker."
        ) from None
