"""The steps that run under one claim. Each commits only if the lease is still ours."""

from contextvars import copy_context
from time import monotonic

from queue_service.backends.records import COMMITTED, Action, Outcome
from queue_service.backends.sql import finish
from queue_service.backends.sql.backend import SQLBackend
from queue_service.backends.sql.transaction import Transaction
from queue_service.batch.catalog import Catalog, Operation
from queue_service.batch.chunk import Replay
from queue_service.batch.course import Course
from queue_service.batch.faults import explain, is_passing
from queue_service.batch.progress import Progress
from queue_service.batch.step import Step
from queue_service.errors import DatabaseError, LeaseLost
from queue_service.outcomes import Requeue, SuspendQueue
from queue_service.queues.functions import Function
from queue_service.runner.claim import Claim
from queue_service.tracebacks import headline


class Turn:
    def __init__(self, backend: SQLBackend, claim: Claim, item_id: int, batch_id: int) -> None:
        self._backend, self._claim, self._database = backend, claim, backend.database
        self._item_id, self._batch_id = item_id, batch_id
        self.began = self._counted_until = monotonic()
        self.advanced = False
        self._reload()

    def step(self, function: Operation | Function, catalog: Catalog) -> None:
        try:
            replay = None
            # What one try sets in context variables must not reach the next.
            while replay := copy_context().run(self._try, function, catalog, replay):
                self._reload()
        except (Requeue, SuspendQueue, LeaseLost, KeyboardInterrupt):
            raise
        except BaseException as error:
            if is_passing(self._database, error):
                raise
            self.fail(explain(error))

    def fail(self, error: str) -> None:
        def work(tx: Transaction) -> Course:
            self._fence(tx)
            course = Course.load(tx, self._batch_id)
            course.position.elapsed += monotonic() - self._counted_until
            course.fail(error)
            course.move_on(tx)
            return course

        self.course = self._database.write(work)
        self._counted_until, self.advanced = monotonic(), True

    def outcome(self, delay: float = 0) -> Outcome:
        course = self.course
        if course.call:
            return Outcome(Action.REQUEUE, delay, move_to=course.queue)
        if course.batch.state == "failed":
            progress = Progress.of(course.batch)
            cause = headline(progress.error or "")
            text = f"batch {progress.batch_id} {progress.title!r:.80} failed: {cause}"
            return Outcome(Action.COMMITTED, error=text)
        return COMMITTED

    def _try(
        self, function: Operation | Function, catalog: Catalog, replay: Replay | None
    ) -> Replay | None:
        with self._claim.begin(self._item_id, self._backend.begin) as lent:
            step = Step(self.course, catalog, lent, replay)
            if isinstance(function, Function):
                step.call_back(function)
            elif replay := step.operate(function):
                return replay

            stored = False

            def store(tx: Transaction) -> None:
                nonlocal stored
                self._fence(tx)
                now = monotonic()
                self.course.position.elapsed += now - self._counted_until
                self._counted_until = now
                step.store(tx)
                stored = True

            try:
                lent.commit(store)
            except DatabaseError as error:
                if lent.ended or not (stored and step.chunk) or is_passing(self._database, error):
                    raise
                return step.chunk.replay_after(error)  # as for a deferred constraint
        self.advanced = True
        return None

    def _fence(self, tx: Transaction) -> None:
        if not finish.clear_attempts(tx, self._claim.token, self._item_id):
            raise LeaseLost

    def _reload(self) -> None:
        self.course = self._database.read(lambda tx: Course.load(tx, self._batch_id))
