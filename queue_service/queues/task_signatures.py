"""Tells type checkers the signature of a task's `enqueue`, which lacks what the runner supplies.

They can remove leading parameters only by matching a protocol, so each order of names needs one.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, Self, TypeVar, Unpack, overload

from queue_service.queues.tasks import Task
from queue_service.queues.workers import WorkerKeywords

P = ParamSpec("P")
# With Any for these, mypy would find the overloads ambiguous for a function that mentions Any.
A = TypeVar("A", contravariant=True)
B = TypeVar("B", contravariant=True)


class _ItemSession(Protocol[A, B, P]):
    def __call__(self, item: A, session: B, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class _ItemConnection(Protocol[A, B, P]):
    def __call__(self, item: A, connection: B, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class _SessionItem(Protocol[A, B, P]):
    def __call__(self, session: A, item: B, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class _ConnectionItem(Protocol[A, B, P]):
    def __call__(self, connection: A, item: B, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class _Item(Protocol[A, P]):
    def __call__(self, item: A, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class _Session(Protocol[A, P]):
    def __call__(self, session: A, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class _Connection(Protocol[A, P]):
    def __call__(self, connection: A, *args: P.args, **kwargs: P.kwargs) -> Any: ...


class TaskDecorator(Protocol):
    @overload
    def __call__(
        self, /, *, name: str | None = None, **options: Unpack[WorkerKeywords]
    ) -> Self: ...
    @overload
    def __call__(self, function: _ItemSession[A, B, P], /) -> Task[P]: ...
    @overload
    def __call__(self, function: _ItemConnection[A, B, P], /) -> Task[P]: ...
    @overload
    def __call__(self, function: _SessionItem[A, B, P], /) -> Task[P]: ...
    @overload
    def __call__(self, function: _ConnectionItem[A, B, P], /) -> Task[P]: ...
    @overload
    def __call__(self, function: _Item[A, P], /) -> Task[P]: ...
    @overload
    def __call__(self, function: _Session[A, P], /) -> Task[P]: ...
    @overload
    def __call__(self, function: _Connection[A, P], /) -> Task[P]: ...
    @overload
    def __call__(self, function: Callable[P, Any], /) -> Task[P]: ...
