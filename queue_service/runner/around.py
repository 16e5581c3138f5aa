"""The context managers that `@service.around_call` has us hold around the user's code."""

import inspect
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from queue_service.errors import UsageError
from queue_service.queues.functions import require_arguments
from queue_service.tracebacks import describe

log = logging.getLogger("queue_service")

AroundCall = Callable[[], AbstractContextManager[Any]]

_SWALLOWED = "An around_item or around_call hook swallowed an error. Raise it again."


class AroundCalls(list[AroundCall]):
    """The first is the outermost. All are held outside the call's transaction and its commit."""

    def add(self, hook: AroundCall) -> None:
        if inspect.isgeneratorfunction(hook) or inspect.isasyncgenfunction(inspect.unwrap(hook)):
            raise UsageError(
                "An around_call hook must return a plain context manager. Make it a def with"
                " @contextlib.contextmanager below @service.around_call."
            )
        require_arguments(hook, 0, "An around_call hook gets no arguments")
        self.append(hook)

    def held(
        self, is_committed: Callable[[], bool], inner: Sequence[AroundCall] = ()
    ) -> AbstractContextManager[None]:
        """Once the work `is_committed`, an error in leaving them can only be logged."""
        return _Held([*self, *inner], is_committed) if self or inner else nullcontext()


class _Held:
    """`@contextmanager` would assign to the user's exception, which a frozen one refuses."""

    def __init__(self, hooks: list[AroundCall], is_committed: Callable[[], bool]) -> None:
        self._hooks, self._is_committed = hooks, is_committed

    def __enter__(self) -> None:
        with ExitStack() as stack:
            for hook in self._hooks:
                stack.enter_context(hook())
            self._stack = stack.pop_all()
            return
        raise UsageError(_SWALLOWED)

    def __exit__(self, *details: Any) -> None:
        try:
            has_swallowed = self._stack.__exit__(*details)
        except Exception as error:
            if details[0] or not self._is_committed():
                raise
            log.error("A hook around the call failed after the commit:\n%s", describe(error))
        else:
            if has_swallowed:
                raise UsageError(_SWALLOWED)
