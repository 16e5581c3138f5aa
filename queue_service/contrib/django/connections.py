"""Looks after Django's own connections between calls, as Django does between requests.

`close_old_connections` would by default connect anew for every item. Instead, a connection stays
open, and Django checks it before a call's first query.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any

from asgiref.sync import SyncToAsync
from django.db import connections

from queue_service.backends.greenlets import running_loop
from queue_service.backends.sql.database import Database


class FreshConnections:
    """It is held around each call of the user's code."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def __enter__(self) -> None:
        if running_loop():
            check_for_async_code(self._database)

    def __exit__(self, *_: object) -> None:
        for each in () if self._database.is_borrowed or running_loop() else _idle():
            is_changed = each.autocommit != each.settings_dict["AUTOCOMMIT"]
            if each.errors_occurred or is_changed or getattr(each, "pool", None):
                each.close()
            _check_before_use(each)


def check_for_async_code(database: Database) -> None:
    def check() -> None:
        for each in _idle():
            _check_before_use(each)
            if each.errors_occurred and not each.is_usable():  # Django never checks a pooled one.
                each.close()

    if not database.is_borrowed:
        _on_thread_for_async_code(check)


def close_before_fork() -> None:
    for each in connections.all(initialized_only=True):
        each.close()
        if close_pool := getattr(each, "close_pool", None):
            close_pool()


@contextmanager
def shared_with_async_code() -> Iterator[None]:
    """For tests, let async workers query on this thread's connections while it waits for them."""
    with ExitStack() as undo:
        for each in connections.all():
            each.inc_thread_sharing()
            undo.callback(each.dec_thread_sharing)
            earlier = _on_thread_for_async_code(_swap, each).result()
            undo.callback(_on_thread_for_async_code, _swap, earlier)
        yield


def _on_thread_for_async_code(call: Callable[..., Any], *args: Any) -> Future[Any]:
    """Outside a request, Django makes the queries of all async code on this one thread."""
    return SyncToAsync.single_thread_executor.submit(call, *args)


def _swap(wrapper: Any) -> Any:
    earlier, connections[wrapper.alias] = connections[wrapper.alias], wrapper
    return earlier


def _idle() -> list[Any]:
    """This thread's connections that are open, and in no `atomic` block."""
    found = connections.all(initialized_only=True)
    return [each for each in found if each.connection is not None and not each.in_atomic_block]


def _check_before_use(wrapper: Any) -> None:
    wrapper.health_check_enabled, wrapper.health_check_done = True, False
