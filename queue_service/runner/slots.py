"""Runs claims: on the caller's own thread if it is free, on more threads, or on the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any

from queue_service.backends.records import RELEASED, ClaimedItem
from queue_service.runner import event_loop
from queue_service.runner.claim import SlotClaim
from queue_service.runner.executor import Executor


class Slots:
    def __init__(self, most_threads: int, on_finish: Callable[[], None]) -> None:
        self._on_finish = on_finish
        #: Each item starts with a copy of the caller's context variables.
        self._context = copy_context()
        self._for_caller: SimpleQueue[tuple[Executor, SlotClaim] | None] = SimpleQueue()
        self._callers_claim: SlotClaim | None = None
        self._caller_left = False
        self._caller_lock = threading.Lock()
        self._threads = ThreadPoolExecutor(most_threads, "queue-service-slot")

    def serve(self) -> None:
        """Use the calling thread as a slot until `close`."""
        while work := self._for_caller.get():
            self._run(*work)

    def start(self, executor: Executor, claims: list[SlotClaim]) -> None:
        if executor.queue.is_async:
            event_loop.call_soon(lambda: self._start_tasks(executor, claims))
            return
        for claim in claims:
            with self._caller_lock:
                last = self._callers_claim
                if self._caller_left or (last and not last.finished):
                    self._threads.submit(self._run, executor, claim)
                else:
                    self._callers_claim = claim
                    self._for_caller.put((executor, claim))

    def drop_caller(self) -> None:
        """The calling thread was interrupted, and will run nothing more."""
        with self._caller_lock:
            self._caller_left = True
            if self._callers_claim:
                self._callers_claim.finish()

    def close(self) -> None:
        self._for_caller.put(None)
        self._threads.shutdown()

    def _run(self, executor: Executor, claim: SlotClaim) -> None:
        add, new_context, execute = claim.outcomes.append, self._context.copy, executor.execute
        try:
            for item in claim.start_each():
                add(new_context().run(execute, claim, item))
        finally:
            claim.finish()
            self._on_finish()

    def _start_tasks(self, executor: Executor, claims: list[SlotClaim]) -> None:
        for claim in claims:
            self._run_async(executor, claim)

    def _run_async(self, executor: Executor, claim: SlotClaim) -> None:
        """Each item is a task of its own, so that it shares no state with the one before it."""
        items = claim.start_each()

        async def attempt(item: ClaimedItem) -> None:
            event_loop.thread_work.set(work := set[Future[Any]]())
            outcome = await executor.execute_async(claim, item)
            # Cancelling an item does not stop its threads, so it runs on until they have ended.
            for future in list(work) if claim.cause or claim.is_cancelled(item.id) else ():
                if not future.cancelled():
                    await asyncio.wait([asyncio.wrap_future(future)])
                elif claim.cause:  # It never got a thread.
                    claim.mark_not_at_fault()
            if claim.cause and claim.table.supervised and _has_subprocesses():
                claim.abandon(claim.cause)  # They may be its own, and end only with this process.
                await asyncio.Event().wait()
            claim.outcomes.append(outcome)

        def start_next(started: int) -> None:
            if len(claim.outcomes) < started:  # Its task was cancelled before it began.
                claim.outcomes.append(RELEASED)
            if item := next(items, None):
                expected = len(claim.outcomes) + 1
                task = asyncio.create_task(attempt(item), context=self._context.copy())
                task.add_done_callback(lambda _: start_next(expected))
                claim.use_task(task)
            else:
                claim.finish()
                self._on_finish()

        start_next(0)


def _has_subprocesses() -> bool:
    import psutil

    return bool(psutil.Process().children())
