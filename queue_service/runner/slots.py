"""Runs claims: on the caller's own thread when it is free, on more threads, or on an event loop."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

from queue_service.runner.claim import Claim


class Slots:
    def __init__(self, most_threads: int, on_finish: Callable[[], None]) -> None:
        self._on_finish = on_finish
        self._context = contextvars.copy_context()
        self._for_caller: SimpleQueue[Claim | None] = SimpleQueue()
        self._at_caller: Claim | None = None
        self._caller_left = False
        self._handing_out = threading.Lock()
        self._threads = ThreadPoolExecutor(most_threads, "queue-service-slot")
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_thread = threading.Thread(target=self._run_loop, name="queue-service-tasks")
        self._loop_ready = threading.Event()
        self._closed = False

    def serve(self) -> None:
        """Lend the calling thread until `close`."""
        while claim := self._for_caller.get():
            self._run(claim)

    def start(self, claims: list[Claim]) -> None:
        tasks = []
        for claim in claims:
            if claim.finished:
                self._on_finish()
            elif claim.lane.worker.function.is_async:
                tasks.append(claim)
            elif not self._offer_to_caller(claim):
                self._threads.submit(self._context.copy().run, self._run, claim)
        if tasks:
            self._event_loop().call_soon_threadsafe(
                self._start_tasks, tasks, context=self._context.copy()
            )

    def call_on_event_loop(self, function: Callable[[], None]) -> None:
        if self._loop:
            with suppress(RuntimeError):  # the run has just ended
                self._loop.call_soon_threadsafe(function)

    def drop_caller(self) -> None:
        """The calling thread was interrupted, and will run nothing more."""
        with self._handing_out:
            self._caller_left = True
            if self._at_caller:
                self._at_caller.finish()

    def close(self) -> None:
        self._for_caller.put(None)
        self._threads.shutdown()
        if self._loop:
            self._closed = True
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop_thread.join()

    def _offer_to_caller(self, claim: Claim) -> bool:
        with self._handing_out:
            if self._caller_left or (self._at_caller and not self._at_caller.finished):
                return False
            self._at_caller = claim
            self._for_caller.put(claim)
            return True

    def _run(self, claim: Claim) -> None:
        try:
            claim.run()
        finally:
            self._on_finish()

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop_thread.start()
            self._loop_ready.wait()
        assert self._loop
        return self._loop

    def _run_loop(self) -> None:
        with asyncio.Runner() as runner:
            self._loop = runner.get_loop()
            self._loop_ready.set()
            while not self._closed:
                # A task that a worker left behind can raise these through the loop.
                with suppress(SystemExit, KeyboardInterrupt):
                    self._loop.run_forever()

    def _start_tasks(self, claims: list[Claim]) -> None:
        for claim in claims:
            claim.run_async(self._on_finish)
