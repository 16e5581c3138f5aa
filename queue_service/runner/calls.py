"""Every call of the user's code goes through this module.

It makes sure that the function's body has run, and that a process which the function forks never
returns into the runner.
"""

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from queue_service.backends import fork_count, greenlets
from queue_service.errors import UsageError
from queue_service.runner import event_loop


class BodyNotRun(UsageError):
    """The user's function returned its work undone, and we cannot do it in its place."""


def call_user(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the function and return its result. If that is awaitable, run it on the event loop."""
    depth = fork_count.depth
    try:
        result = function(*args, **kwargs) if kwargs else function(*args)
    except BaseException as error:
        if depth != fork_count.depth:
            _exit_fork(error)
        raise
    if depth != fork_count.depth:
        _exit_fork(None)
    if result is None:
        return None
    return _wait_for(result) if inspect.isawaitable(result) else _refuse_generator(result)


async def await_user(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the function and await its result, and then any awaitable that it returns in turn."""
    depth = fork_count.depth
    try:
        result, awaited = function(*args, **kwargs), None
        while result is not awaited and inspect.isawaitable(result):
            awaited, result = result, await result
    except BaseException as error:
        if depth != fork_count.depth:
            _exit_fork(error)
        raise
    if depth != fork_count.depth:
        _exit_fork(None)
    return _refuse_generator(result)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _wait_for(awaitable: Any) -> Any:
    if greenlets.can_await():
        return greenlets.wait(await_user(lambda: awaitable))
    if not event_loop.is_this_thread():
        return event_loop.run(lambda: await_user(lambda: awaitable))
    if inspect.iscoroutine(awaitable):
        awaitable.close()
    raise BodyNotRun(
        "The function is async, and cannot be run while its event loop waits for it. Call what"
        " runs it in a thread, as with asyncio.to_thread."
    )


def _refuse_generator(result: Any) -> Any:
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise BodyNotRun(
            f"The function returned the generator {result.__qualname__}, whose body has not run."
            " Remove its yield, or loop over it."
        )
    return result


def _exit_fork(error: BaseException | None) -> NoReturn:
    """End a process that the user's code forked, as Python would at the end of a script."""
    code = 0
    try:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            code = (error.code or 0) & 0xFF
        elif error is not None:
            code = 1
            traceback.print_exception(error)
        flush_output()
    finally:
        os._exit(code)
