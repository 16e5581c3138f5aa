"""Looks after Django's own connections between calls, as Django does between requests.

`close_old_connections` would by default connect anew for every item. Instead, a connection stays
open, and Django checks it before a call's first query.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from asgiref.sync import SyncToAsync
from django.db import connections

from queue_service.backends.greenlets import running_loop


class FreshConnections:
    """It is held around each call of the user's code."""

    def __enter__(self) -> None:
        if running_loop():
            check_for_async_code()

    def __exit__(self, *_: object) -> None:
        for each in () if running_loop() else _idle():
            is_changed = each.autocommit != each.settings_dict["AUTOCOMMIT"]
            if each.errors_occurred or is_changed or getattr(each, "pool", None):
                each.close()
            _check_before_use(each)


def check_for_async_code() -> None:
    def check() -> None:
        for each in _idle():
            _check_before_use(each)
            if each.errors_occurred and not each.is_usable():  # Django never checks a pooled one.
                each.close()

    on_thread_for_async_code(check)


def close_before_fork() -> None:
    for each in connections.all(initialized_only=True):
        each.close()
        if close_pool := getattr(each, "close_pool", None):
            close_pool()


def on_thread_for_async_code(call: Callable[..., Any], *args: Any) -> Future[Any]:
    """Outside a request, Django makes the queries of all async code on this one thread."""
    return SyncToAsync.single_thread_executor.submit(call, *args)


def _idle() -> list[Any]:
    """This thread's connections that are open, and in no `atomic` block."""
    found = connections.all(initialized_only=True)
    return [each for each in found if each.connection is not None and not each.in_atomic_block]


def _check_before_use(wrapper: Any) -> None:
    wrapper.health_check_enabled, wrapper.health_check_done = True, False
