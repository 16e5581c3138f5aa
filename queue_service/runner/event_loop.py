"""The one event loop on which all of the user's async code runs in this process.

Connections and pools belong to the loop that opened them, so the loop outlives every run.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from queue_service.backends.greenlets import running_loop

T = TypeVar("T")

#: Tasks and threads that items left behind get this many seconds to end with the process.
_CLOSING_TIME = 2.0
#: What the running async item has handed to the event loop's threads, as `asyncio.to_thread` does.
thread_work: ContextVar[set[Future[Any]]] = ContextVar("thread_work")


class _EventLoopThreads(ThreadPoolExecutor):
    def submit(self, *args: Any, **kwargs: Any) -> Future[Any]:
        future, work = super().submit(*args, **kwargs), thread_work.get(set())
        work.add(future)
        future.add_done_callback(lambda _: None if future.cancelled() else work.discard(future))
        return future


class _OwnLoop(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="queue-service-tasks", daemon=True)
        self.loop = asyncio.new_event_loop()
        self._is_closing = False

    def run(self) -> None:
        asyncio.set_event_loop(self.loop)
        self.loop.set_default_executor(_EventLoopThreads())
        # It cancels leftover tasks. It then starts a thread, which Python 3.12 refuses at exit.
        with suppress(RuntimeError), asyncio.Runner(loop_factory=lambda: self.loop):
            while not self._is_closing:
                # A task that a worker left behind can raise these through the loop.
                with suppress(SystemExit, KeyboardInterrupt):
                    self.loop.run_forever()

    def close(self) -> None:
        self._is_closing = True
        with suppress(RuntimeError):  # It has closed already.
            self.loop.call_soon_threadsafe(self.loop.stop)
        self.join(_CLOSING_TIME)


_lock = threading.Lock()
_own: _OwnLoop | None = None
#: The app's loops that are used in place of ours. The last one counts.
_adopted: list[asyncio.AbstractEventLoop] = []
#: The claims and calls that are running on one of the app's loops.
_users: dict[object, asyncio.AbstractEventLoop] = {}
#: A fork keeps its parent's loops here. Closing one would unregister the parent's sockets.
_inherited: list[object] = []


def get(users: Iterable[object] = ()) -> asyncio.AbstractEventLoop:
    """An app's loop is kept running until each of `users` has been given to `release`."""
    global _own
    with _lock:
        if _adopted:
            _users.update(dict.fromkeys(users, _adopted[-1]))
            return _adopted[-1]
        if _own is None:
            _own = _OwnLoop()
            _own.start()
        return _own.loop


def release(user: object) -> None:
    _users.pop(user, None)


def is_this_thread() -> bool:
    """Whether waiting here for async code would wait for ever."""
    with _lock:
        loop = _adopted[-1] if _adopted else _own and _own.loop
    return loop is not None and loop is running_loop()


@asynccontextmanager
async def adopting_running_loop() -> AsyncIterator[None]:
    """Leaving waits for what has begun there, which the loop's end would cancel or strand."""
    loop = asyncio.get_running_loop()
    with _lock:
        _adopted.append(loop)
    try:
        yield
    finally:
        with _lock, suppress(ValueError):  # A fork has forgotten it.
            _adopted.remove(loop)
        goes_on = loop in _adopted or (_own and loop is _own.loop)
        while not goes_on and loop in _users.copy().values():
            await asyncio.sleep(0.01)


def run(function: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run it as a task with this thread's context variables, and wait for its end."""
    context, ended = copy_context(), Future[T]()
    loop = get([ended])
    ended.add_done_callback(release)
    started: list[asyncio.Task[None]] = []

    async def report() -> None:
        try:
            ended.set_result(await function())
        except BaseException as error:  # A task would raise SystemExit through the loop.
            ended.set_exception(error)

    def start() -> None:
        started.append(loop.create_task(report(), context=context))
        started[0].add_done_callback(lambda _: ended.cancel())  # It may never have begun.

    loop.call_soon_threadsafe(start)
    try:
        return ended.result()
    finally:
        if not ended.done():  # Ctrl-C has interrupted the wait.
            loop.call_soon_threadsafe(lambda: started[0].cancel())


def _close() -> None:
    if _own:
        _own.close()


def _leave_to_parent() -> None:
    global _lock, _own
    _inherited.extend((_own, *_adopted))
    _adopted.clear()
    _users.clear()
    _lock, _own = threading.Lock(), None


atexit.register(_close)
os.register_at_fork(after_in_child=_leave_to_parent)
