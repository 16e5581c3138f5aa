"""What the harness needs of Django, so that the user's code behaves in a test as in a runner."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import Any

from django.db import connections

from queue_service.backends.sql.connector import CALL_TIMEOUT
from queue_service.backends.sql.dialects.connection import Mode
from queue_service.backends.sql.pool import Pool
from queue_service.contrib.django.connections import on_thread_for_async_code
from queue_service.contrib.django.wrappers import override


@contextmanager
def shared_with_async_code() -> Iterator[None]:
    """Let async workers query on this thread's connections while it waits for them."""
    with ExitStack() as undo:
        for each in connections.all():
            each.inc_thread_sharing()
            undo.callback(each.dec_thread_sharing)
            earlier = on_thread_for_async_code(_swap, each).result()
            undo.callback(on_thread_for_async_code, _swap, earlier)
        yield


def simulated_autocommit(wrapper: Any, borrowed: Pool) -> AbstractContextManager[Any]:
    """Hide a `TestCase`'s transaction from Django, whose own transactions become savepoints.

    Otherwise a database error in a plain worker would break the test's transaction, and its
    `on_commit` callbacks would never run.
    """
    own = borrowed.take(CALL_TIMEOUT)

    def set_autocommit(is_on: bool) -> None:
        own.rollback()
        if not is_on:
            own.begin_worker(CALL_TIMEOUT, 0)

    def end(commit: bool) -> None:
        if not wrapper.autocommit:
            with wrapper.wrap_database_errors:
                own.end_worker(commit=commit)
                own.begin_worker(CALL_TIMEOUT, 0)

    def close() -> None:
        if wrapper.in_atomic_block:
            type(wrapper).close(wrapper)

    def under_savepoint(execute: Any, *query: Any) -> Any:
        """On PostgreSQL, a statement that fails takes its whole transaction with it."""
        if not (wrapper.autocommit and wrapper.vendor == "postgresql"):
            return execute(*query)
        with closing(borrowed.take(CALL_TIMEOUT)) as statement:
            statement.begin(Mode.TRANSACTION)
            result = execute(*query)
            statement.commit()
            return result

    undo = ExitStack()
    undo.callback(own.close)
    undo.callback(
        override(
            wrapper,
            autocommit=True,
            in_atomic_block=False,
            execute_wrappers=[*wrapper.execute_wrappers, under_savepoint],
            _set_autocommit=set_autocommit,
            _start_transaction_under_autocommit=lambda: set_autocommit(False),
            _commit=lambda: end(True),
            _rollback=lambda: end(False),
            close=close,
        )
    )
    return undo


def _swap(wrapper: Any) -> Any:
    earlier, connections[wrapper.alias] = connections[wrapper.alias], wrapper
    return earlier
