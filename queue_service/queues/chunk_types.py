"""Finds the type of one payload in the annotation of a worker that takes a list of them."""

from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from queue_service.errors import UsageError
from queue_service.queues.functions import Function
from queue_service.queues.item import Item


def element_type(function: Function) -> Any:
    kinds = _elements(function.data_type)
    if not kinds or (get_origin(kinds[0]) or kinds[0]) is Item:
        raise UsageError(
            f"With chunk_size, {function.name} gets a list of payloads, which its first parameter,"
            f" {function.data_parameter!r}, cannot take. Annotate it as a list of the payloads'"
            " type, such as list[int]. For their Items, add a parameter called items."
        )
    return kinds[0]


def _elements(kind: Any) -> list[Any]:
    """The element type of each alternative of this annotation that admits a list."""
    kind = getattr(kind, "__value__", kind)  # It may come from a `type` statement.
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if kind in (None, Any):
        return [Any]
    if origin is Annotated:
        return _elements(arguments[0])
    if origin in (Union, UnionType):
        return [element for option in arguments for element in _elements(option)]
    try:
        return [arguments[0] if arguments else Any] if issubclass(list, origin) else []
    except TypeError:
        return []
