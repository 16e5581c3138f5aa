"""Runs claims: on the caller's own thread if it is free, on more threads, or on the event loop."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any

from queue_service.backends.records import RELEASED, ClaimedItem
from queue_service.runner import event_loop
from queue_service.runner.claim_sizes import CLAIM_TIME
from queue_service.runner.executor import Executor
from queue_service.runner.slot_claim import SlotClaim
from queue_service.runner.slot_work import SlotWork


class Slots:
    def __init__(self, most_threads: int, on_finish: Callable[[], None]) -> None:
        self._on_finish = on_finish
        #: Each item starts with a copy of the caller's context variables.
        self._context = copy_context()
        self._for_caller: SimpleQueue[SlotWork | None] = SimpleQueue()
        self._callers_work: SlotWork | None = None
        self._caller_left = False
        self._caller_lock = threading.Lock()
        self._threads = ThreadPoolExecutor(most_threads, "queue-service-slot")
        self._ended_tasks: list[SlotClaim] = []

    def serve(self) -> None:
        """Use the calling thread as a slot until `close`."""
        while work := self._for_caller.get():
            self._run(work)

    def start(self, executor: Executor, claims: list[SlotClaim]) -> None:
        """Give each claim a slot of its own."""
        if executor.queue.is_async:
            event_loop.get(claims).call_soon_threadsafe(self._start_tasks, executor, claims)
            return
        for claim in claims:
            self.start_on_thread(SlotWork((executor, claim)))

    def start_on_thread(self, work: SlotWork) -> None:
        with self._caller_lock:
            last = self._callers_work
            if self._caller_left or (last and not last.finished):
                self._threads.submit(self._run, work)
            else:
                self._callers_work = work
                self._for_caller.put(work)

    def drop_caller(self) -> None:
        """The calling thread was interrupted, and will run nothing more."""
        with self._caller_lock:
            self._caller_left = True
            for claim in self._callers_work.claims if self._callers_work else ():
                claim.finish()

    def close(self) -> None:
        self._for_caller.put(None)
        self._threads.shutdown()

    def _run(self, work: SlotWork) -> None:
        new_context, seconds = self._context.copy, CLAIM_TIME
        try:
            for executor, claim in work:
                add, execute = claim.outcomes.append, executor.execute
                for item in claim.start_each(seconds):
                    add(new_context().run(execute, claim, item))
                seconds -= claim.stop_clock()
                claim.finish()
        finally:
            for claim in work.claims:
                claim.finish()
            self._on_finish()

    def _start_tasks(self, executor: Executor, claims: list[SlotClaim]) -> None:
        for claim in claims:
            self._start_next(executor, claim, claim.start_each(), 0)

    def _start_next(
        self, executor: Executor, claim: SlotClaim, items: Iterator[ClaimedItem], started: int
    ) -> None:
        """Each item is a task of its own, so that it shares no state with the one before it."""
        if len(claim.outcomes) < started:  # Its task was cancelled before it began.
            claim.outcomes.append(RELEASED)
        if item := next(items, None):
            expected = len(claim.outcomes) + 1
            attempt = _attempt(executor, claim, item)
            task = asyncio.create_task(attempt, context=self._context.copy())
            task.add_done_callback(lambda _: self._start_next(executor, claim, items, expected))
            claim.use_task(task)
        else:
            self._finish_async(claim)

    def _finish_async(self, claim: SlotClaim) -> None:
        """While items line up for a transaction, no slot is needed, so many end in one commit."""
        claim.stop_clock()
        self._ended_tasks.append(claim)
        if len(self._ended_tasks) > 1:
            return
        if claim.waited < CLAIM_TIME:
            self._finish_ended_tasks()
        else:
            delay = min(claim.waited / 2, 3 * CLAIM_TIME)
            asyncio.get_running_loop().call_later(delay, self._finish_ended_tasks)

    def _finish_ended_tasks(self) -> None:
        while self._ended_tasks:
            claim = self._ended_tasks.pop()
            claim.finish()
            event_loop.release(claim)
        self._on_finish()


async def _attempt(executor: Executor, claim: SlotClaim, item: ClaimedItem) -> None:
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


def _has_subprocesses() -> bool:
    import psutil

    return bool(psutil.Process().children())
