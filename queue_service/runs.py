"""The three kinds of run. Each is a choice of executors for the one runner."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal, NamedTuple

from queue_service.backends.sql.backend import SQLBackend
from queue_service.batch.manager import BatchManager, prune_for_a_while
from queue_service.cron.crontab import Crontab
from queue_service.errors import DatabaseBusy, UsageError
from queue_service.queues.registry import Registry
from queue_service.runner import event_loop
from queue_service.runner.around import AroundCalls
from queue_service.runner.chunks import executor_for
from queue_service.runner.executor import Executor
from queue_service.runner.loop import Runner
from queue_service.runner.options import RunOptions
from queue_service.runner.recovery import Supervision
from queue_service.runner.report import Report

#: A daemon notes that it is alive this often. A cron run waits as long for a lock to fire ticks.
_HEARTBEAT = 60.0
#: Inside the app's own scheduler, queues are polled this often, and a run lasts this long at most,
#: so that it does not hold up the scheduler's shutdown.
_EMBEDDED_POLL, _EMBEDDED_RUN = 1.0, 5.0


class Plan(NamedTuple):
    """What one process runs."""

    kind: Literal["queue-cron", "cron", "run"]
    #: The names of the queues and hooks. No names means all of them, and None means none.
    queues: tuple[str, ...] | None = ()
    hooks: tuple[str, ...] | None = None
    force: bool = False


@dataclass(frozen=True)
class Runs:
    backend: SQLBackend
    registry: Registry
    crontab: Crontab
    batches: BatchManager
    around_calls: AroundCalls

    def executors(self, plan: Plan) -> list[Executor]:
        hooks = [] if plan.hooks is None else self.crontab.named(plan.hooks)
        workers = self.registry.named(plan.queues or ())
        if plan.queues == ():
            every = self.registry.workers.values()
            workers = [w for w in every if not (plan.kind == "cron" and w.options.skip_on_cron)]
        batches = self.batches.workers() if plan.queues == () else []
        around = self.registry.around, self.around_calls
        return [*hooks, *(executor_for(worker, *around) for worker in workers), *batches]

    def run(
        self, plan: Plan, options: RunOptions, supervision: Supervision | None = None
    ) -> Report:
        if event_loop.is_this_thread():
            raise UsageError(
                "A run would block the event loop that its async workers need. Start it in a"
                " thread, as in: await asyncio.to_thread(service.run_queues)"
            )
        executors = self.executors(plan)
        only_recovers = supervision is not None and supervision.table.closed
        if options.forever and not only_recovers:
            from queue_service.cron import scheduler

            # Hooks need no notifications, because the scheduler that fires a tick says so itself.
            runner = Runner(executors, options, supervision, listen=plan.queues is not None)
            with scheduler.running(self._jobs(plan, runner.notify)):
                return runner.run()
        if not (only_recovers or (supervision and supervision.earlier)):
            with suppress(DatabaseBusy):  # Another run has a long transaction. The runner can wait.
                self._note_run(plan)
            self._fire_ticks(plan, min(options.deadline, monotonic() + _HEARTBEAT))
        has_batches = plan.queues == () and self.batches.catalog.operations
        wake = self.batches.wake if has_batches else None
        return Runner(executors, options, supervision, find_more=wake).run()

    def add_to_scheduler(self, theirs: Any, *, queues: bool) -> None:
        from queue_service.cron import scheduler

        def drain(plan: Plan) -> Callable[[], float]:
            def job() -> float:
                options = RunOptions(deadline=monotonic() + _EMBEDDED_RUN)
                return 0 if Runner(self.executors(plan), options).run().started else _EMBEDDED_POLL

            return job

        plan = Plan("run", () if queues else None, hooks=())
        jobs = self._jobs(plan, lambda: scheduler.run_soon(theirs, "hooks"))
        jobs["hooks"] = drain(Plan("run", None, hooks=()))
        if queues:
            jobs["queues"] = drain(Plan("run"))
        scheduler.add_jobs(theirs, jobs)

    def _fire_ticks(self, plan: Plan, give_up_at: float) -> None:
        if plan.hooks is None:
            return
        hooks = self.crontab.named(plan.hooks)
        if plan.force:
            self.crontab.force(hooks)
            return
        while True:
            try:
                self.crontab.fire_due(hooks, main_run=True)
                return
            except DatabaseBusy:
                if monotonic() > give_up_at:
                    raise

    def _note_run(self, plan: Plan) -> None:
        """Tell `status` and `health` which duties are being done, and delete what is old."""
        kinds = ["cron"] if plan.hooks == () and not plan.force else []
        if plan.queues is not None and plan.kind != "cron":
            kinds.append("queue-cron")
        if kinds:
            self.backend.note_run(kinds)
            self.batches.prune()
            for backend in self.registry.backends:
                prune_for_a_while(backend.prune)

    def _jobs(self, plan: Plan, on_tick: Callable[[], None]) -> dict[str, Any]:
        beat_at = 0.0

        def heartbeat() -> None:
            nonlocal beat_at
            if monotonic() >= beat_at:
                self._note_run(plan)
                beat_at = monotonic() + _HEARTBEAT - 1

        def ticks() -> float:
            wait = self.crontab.fire_due(self.crontab.named(()), main_run=False)
            on_tick()
            return wait

        return {"heartbeat": heartbeat} | ({} if plan.hooks is None else {"ticks": ticks})
