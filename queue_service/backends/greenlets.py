"""SQLAlchemy's bridge, by which sync code awaits. It lets one implementation serve both kinds."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from importlib.util import find_spec
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any, TypeVar

from sqlalchemy.util import concurrency

from queue_service.errors import SetupError

T = TypeVar("T")


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def can_await() -> bool:
    """Whether this code runs within `run_sync`, ours or SQLAlchemy's."""
    return "greenlet" in sys.modules and concurrency.in_greenlet()


async def run_sync(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a sync function on the event loop, which goes on whenever the function calls `wait`."""
    return await concurrency.greenlet_spawn(function, *args, **kwargs)


def wait(awaitable: Awaitable[T]) -> T:
    return concurrency.await_only(awaitable)


def result(future: Future[T], timeout: float | None = None) -> T:
    """Wait for a thread's work, which goes on whatever becomes of the wait."""
    if not can_await():
        return future.result(timeout)
    work = asyncio.wrap_future(future)
    work.add_done_callback(lambda _: work.cancelled() or work.exception())  # Else it is logged.
    if not wait(asyncio.wait([work], timeout=timeout))[0]:
        raise TimeoutError
    return work.result()


def sleep(seconds: float) -> None:
    wait(asyncio.sleep(seconds)) if can_await() else time.sleep(seconds)


def wait_for_socket(fileno: int, events: int) -> int:
    """Wait for one of these events of `selectors`, and return it."""
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[int] = loop.create_future()
    if events & EVENT_READ:
        loop.add_reader(fileno, _resolve, ready, EVENT_READ)
    if events & EVENT_WRITE:
        loop.add_writer(fileno, _resolve, ready, EVENT_WRITE)
    try:
        return wait(ready)
    finally:
        if events & EVENT_READ:
            loop.remove_reader(fileno)
        if events & EVENT_WRITE:
            loop.remove_writer(fileno)


def _resolve(future: asyncio.Future[int], event: int) -> None:
    if not future.done():
        future.set_result(event)


def require(purpose: str) -> None:
    if not find_spec("greenlet"):
        raise SetupError(
            f"{purpose} needs greenlet, which is missing. Install queue-service with its [asyncio]"
            " extra."
        )
