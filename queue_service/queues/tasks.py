"""A task is a worker whose payload is its function's arguments, as a JSON object by name."""

import functools
from collections.abc import Callable
from inspect import Parameter
from typing import Any, Generic, ParamSpec, Unpack, cast

import msgspec

from queue_service.errors import PayloadError, UsageError
from queue_service.queues.functions import Function
from queue_service.queues.item_options import ItemOptions
from queue_service.queues.payloads import Codec
from queue_service.queues.queue import Queue

P = ParamSpec("P")


class ArgumentsCodec(Codec):
    """Checks each argument against its parameter's annotation. Defaults are never stored."""

    remedy = "Use JSON values, or annotate the parameter with a type that describes it."

    def __init__(self, function: Function, limit: int) -> None:
        super().__init__(dict[str, msgspec.Raw], limit)
        self._function, self._split, self.parse = function, self.parse, self._parse_arguments
        self._parsers: dict[str, Callable[[Any], Any]] = {}
        self._parse_other: Callable[[Any], Any] | None = None
        self._required: set[str] = set()
        self._positional: list[str] = []
        for parameter in function.parameters:
            name, kind = parameter.name, parameter.kind
            if kind in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL):
                raise UsageError(
                    f"{function.name}'s {name!r} cannot be given by name, which is how a task's"
                    " arguments are stored. Make it an ordinary parameter."
                )
            if kind is Parameter.VAR_KEYWORD:
                self._parse_other = Codec(function.type_of(name)).parse
            elif name not in function.wants:
                self._parsers[name] = Codec(function.type_of(name)).parse
                self._positional += [name] * (kind is not Parameter.KEYWORD_ONLY)
                self._required |= {name} if parameter.default is Parameter.empty else set()

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = dict(zip(self._positional, args, strict=False)) | kwargs
        if len(arguments) == len(args) + len(kwargs):
            return arguments
        twice = [name for name in self._positional[: len(args)] if name in kwargs]
        problem = f"{twice[0]!r} is given twice" if twice else f"{len(args)} are too many"
        raise PayloadError(f"The arguments do not fit {self.kind_name()}: {problem}.")

    def kind_name(self) -> str:
        supplied = " and ".join(sorted(self._function.wants))
        note = f", whose {supplied} the runner supplies" if supplied else ""
        return f"{self._function.name}({', '.join(self._parsers)}){note}"

    def _parse_arguments(self, payload: bytes) -> dict[str, Any]:
        arguments: dict[str, Any] = self._split(payload)
        for name, raw in arguments.items():
            parse = self._parsers.get(name, self._parse_other)
            if parse is None or name in self._function.wants:
                raise ValueError(f"it takes no argument {name!r:.80}")
            try:
                arguments[name] = parse(raw)
            except msgspec.ValidationError as error:
                raise ValueError(f"{name}: {str(error).replace('`$', f'`{name}')}") from None
        if not self._required <= arguments.keys():
            raise ValueError(f"{min(self._required - arguments.keys())!r} is missing")
        return arguments


class TaskWithOptions(Generic[P]):
    """What `Task.using` returns. Its methods return None for an item that its key has merged."""

    def __init__(self, queue: Queue[dict[str, Any]], options: ItemOptions) -> None:
        self.queue, self._options = queue, options
        self._by_name = cast(ArgumentsCodec, queue.codec).by_name

    def using(self, **options: Unpack[ItemOptions]) -> "TaskWithOptions[P]":
        """Add options of `create_item`, such as `delay`, `key` or `connection`."""
        return TaskWithOptions(self.queue, self._options | options)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> int | None:
        return self.queue.create_item(self._by_name(args, kwargs), **self._options)

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> int | None:
        return await self.queue.acreate_item(self._by_name(args, kwargs), **self._options)


class Task(TaskWithOptions[P]):
    """What `@service.task` returns. Calling it runs the function here and now."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], queue: Queue[dict[str, Any]]) -> None:
        functools.update_wrapper(self, function)
        super().__init__(queue, {})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> int:
        """Check the arguments, add an item that will call the function, and return its id."""
        return cast(int, super().enqueue(*args, **kwargs))

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> int:
        return cast(int, await super().aenqueue(*args, **kwargs))
