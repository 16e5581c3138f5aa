"""A cron hook. Its tick runs as the one item of a reserved queue, under the usual lease."""

from collections.abc import Sequence
from datetime import tzinfo
from typing import Any

from queue_service.backends.base import Backend
from queue_service.backends.records import HOOK_QUEUES, Action, ClaimedItem, Outcome
from queue_service.cron.timetables import Timetable
from queue_service.queues.functions import Function
from queue_service.queues.workers import WorkerOptions
from queue_service.runner.calls import await_user
from queue_service.runner.claim import Claim, ServedQueue
from queue_service.runner.dispatcher import Pool, QueueSpec
from queue_service.runner.executor import Executor
from queue_service.runner.report import Report
from queue_service.times import from_stamp
from queue_service.tracebacks import headline


class Hook(Executor):
    def __init__(
        self,
        name: str,
        function: Function,
        timetable: Timetable,
        zone: tzinfo,
        options: WorkerOptions,
        backend: Backend,
    ) -> None:
        queue = ServedQueue(HOOK_QUEUES + name, backend, options, function.is_async)
        super().__init__(queue, QueueSpec(queue.name, Pool.HOOKS, largest_claim=1, counted=False))
        self.name, self.timetable, self.zone = name, timetable, zone
        self._function = function

    def call(self, claim: Claim, item: ClaimedItem) -> Outcome:
        return self.call_function(self._function, claim, item, **self._arguments(item))

    async def call_async(self, claim: Claim, item: ClaimedItem) -> None:
        await await_user(self._function.call, **self._arguments(item))

    def count(self, report: Report, outcome: Outcome, items: Sequence[ClaimedItem]) -> None:
        if outcome.action in (Action.DONE, Action.COMMITTED):
            report.add(Report(hooks_run=len(items)))
        else:
            problem = f"hook {self.name!r} failed: {headline(outcome.error)}"
            report.add(Report(hooks_failed=1, problems=[problem]))

    def _arguments(self, item: ClaimedItem) -> dict[str, Any]:
        if "tick" not in self._function.wants:
            return {}
        return {"tick": from_stamp(int(item.payload)).astimezone(self.zone)}
