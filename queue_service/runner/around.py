"""The context managers that `@service.around_call` has us hold around the user's code."""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from queue_service.errors import UsageError
from queue_service.queues.functions import require_arguments
from queue_service.tracebacks import describe

log = logging.getLogger("queue_service")

AroundCall = Callable[[], AbstractContextManager[Any]]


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

    @contextmanager
    def held(self, is_committed: Callable[[], bool]) -> Iterator[None]:
        """Once the work `is_committed`, an error in leaving them can only be logged."""
        has_returned = False
        try:
            with ExitStack() as stack:
                for around in self:
                    stack.enter_context(around())
                yield
                has_returned = True
        except Exception as error:
            if not (has_returned and is_committed()):
                raise
            log.error("An around_call hook failed after the commit:\n%s", describe(error))
        if not has_returned:
            raise UsageError("An around_call hook swallowed an error. Raise it again.")
