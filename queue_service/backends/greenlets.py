"""SQLAlchemy's bridge, by which sync code awaits. It lets one implementation serve both kinds."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from importlib.util import find_spec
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


def require(purpose: str) -> None:
    if not find_spec("greenlet"):
        raise SetupError(
            f"{purpose} needs greenlet, which is missing. Install queue-service with its [asyncio]"
            " extra."
        )
