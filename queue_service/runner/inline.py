"""Slots for a runner that has only the calling thread, as in a test's own transaction."""

import threading

from queue_service.runner.executor import Executor
from queue_service.runner.slot_claim import SlotClaim
from queue_service.runner.slot_work import SlotWork
from queue_service.runner.slots import Slots


class InlineSlots(Slots):
    """Each claim has finished by the time that `start` returns."""

    def __init__(self) -> None:
        self._finished = threading.Semaphore(0)
        super().__init__(1, self._finished.release)

    def start(self, executor: Executor, claims: list[SlotClaim]) -> None:
        for claim in claims:
            super().start(executor, [claim])
            if executor.queue.is_async:
                self._finished.acquire()

    def start_on_thread(self, work: SlotWork) -> None:
        self._run(work)
        self._finished.acquire()
