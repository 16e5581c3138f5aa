"""The one drain loop, behind `queue-cron`, `cron`, `run` and `process_batch`.

It has a thread of its own and does all the talking to databases. Slots only call workers.
"""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from math import ceil, inf
from queue import Empty, SimpleQueue
from time import monotonic

from queue_service.errors import DatabaseBusy, DatabaseError, DatabaseUnavailable, SetupError
from queue_service.queues.tracebacks import describe, headline
from queue_service.runner import recovery
from queue_service.runner.claim import Claim
from queue_service.runner.exchange import Exchange
from queue_service.runner.lane import Lane
from queue_service.runner.lookout import Lookout
from queue_service.runner.outage import Outage
from queue_service.runner.report import Report
from queue_service.runner.rota import Rota, Share
from queue_service.runner.shift import HOOK_SLOTS, Casualty, Milestone, Shift
from queue_service.runner.slots import Slots
from queue_service.runner.source import Haul
from queue_service.runner.watchdog import Watchdog
from queue_service.runner.worker import Worker
from queue_service.storage.database import RUNNER_PATIENCE, Database

log = logging.getLogger("queue_service")

#: The order to stop is a flag in shared memory, so the loop never sleeps for longer than this.
_LONGEST_SLEEP = 0.2


@dataclass(eq=False)
class _Desk:
    """Lanes that share their transactions, and so their outages."""

    lanes: set[Lane]
    database: Database | None
    lookout: Lookout
    outage: Outage
    casualties: dict[Lane, list[Casualty]]


class Runner:
    def __init__(self, workers: Sequence[Worker], shift: Shift) -> None:
        self._shift = shift
        self._board = shift.board
        self._rota = Rota(workers, shift)
        self._alarms: SimpleQueue[None] = SimpleQueue()
        self._slots = Slots(shift.threads + HOOK_SLOTS, self.wake)
        self._claims: list[Claim] = []
        self._error: BaseException | None = None
        homes = dict.fromkeys(lane.home for lane in self._rota.lanes)
        self._desks = [self._desk(home) for home in homes]

    def run(self) -> Report:
        """Run workers on the calling thread, and on others if the shift has more slots."""
        thread = threading.Thread(target=self._main, name="queue-service-loop", daemon=True)
        watchdog = Watchdog(lambda: self._claims, self._slots, self._on_watch)
        self._shift.check_health()
        thread.start()
        try:
            with watchdog.running():
                self._slots.serve()
        except BaseException:
            self._board.stop()
            self._slots.drop_caller()
            self.wake()
            raise
        finally:
            thread.join()
            self._shift.health.close()
        if problem := self._shift.health.problem:
            if not self._shift.supervised:
                raise SetupError(f"This process {problem}. Find the leak, and restart it.")
            log.warning("A runner process %s, and is being replaced.", problem)
        if self._error:
            raise self._error
        return self._shift.report

    def stop(self) -> None:
        """Let running items finish, and give back the rest. Safe in a signal handler."""
        self._board.retire()
        self.wake()

    def wake(self) -> None:
        self._alarms.put(None)

    def stir(self) -> None:
        """Look for new items now."""
        self._stir(busy=False)
        self.wake()

    def _on_watch(self) -> None:
        self._shift.check_health()
        if any(claim.tend_at == 0 for claim in self._claims):
            self.wake()

    def _desk(self, home: object) -> _Desk:
        lanes = [lane for lane in self._rota.lanes if lane.home is home]
        database = lanes[0].database
        casualties = {}
        for lane in lanes:
            if own := [c for c in self._shift.casualties if c.beacon.queue == lane.fingerprint]:
                lane.spent += max(casualty.length for casualty in own)
                if database:
                    casualties[lane] = own
        outage = Outage()
        return _Desk(set(lanes), database, Lookout(lanes, self._rota, outage), outage, casualties)

    def _main(self) -> None:
        try:
            if not any(desk.casualties for desk in self._desks):
                self._shift.tell(Milestone.RECOVERED)
            with ExitStack() as stack:
                for desk in self._desks if self._shift.forever else ():
                    stack.enter_context(desk.lookout.listening(self.wake))
                while self._step():
                    pass
        except BaseException as error:
            self._error = error
            self._board.stop()
        finally:
            self._slots.close()

    def _step(self) -> bool:
        """Go round once, and return whether to go on."""
        self._close_finished()
        for desk in self._reachable():
            if monotonic() >= desk.lookout.due_at:
                with self._surviving(desk, writing=False):
                    desk.lookout.look()
        plan = self._rota.plan(self._running(), monotonic())
        fresh: list[Claim] = []
        asked = False
        for desk in self._reachable():
            shares = {lane: plan[lane] for lane in plan if lane in desk.lanes}
            with self._surviving(desk, writing=True):
                fresh += self._exchange(desk, shares)
                asked = asked or bool(shares)
        self._slots.start(fresh)
        if self._is_over():
            return False
        if not asked:
            self._sleep()
        return True

    def _running(self) -> list[Claim]:
        return [claim for claim in self._claims if not claim.closed]

    def _reachable(self) -> list[_Desk]:
        return [desk for desk in self._desks if desk.outage.retry_at <= monotonic()]

    def _close_finished(self) -> None:
        now = monotonic()
        for claim in self._running():
            if claim.finished:
                claim.closed = True
                claim.lane.finished(claim, now)

    def _exchange(self, desk: _Desk, shares: dict[Lane, Share]) -> list[Claim]:
        claims = [claim for claim in self._claims if claim.lane in desk.lanes]
        now = monotonic()
        due = any(claim.is_due(now) for claim in claims)
        # The lock that we waited for may be one queue's. It must not hold up results and renewals.
        if (due and desk.outage.is_lock) or any(claim.alone for claim in self._running()):
            shares = {}
        if not (shares or due or desk.casualties):
            return []
        limits = {lane: share.limit for lane, share in shares.items()}
        crowded = bool(self._running())
        exchange = Exchange(self._rota, claims, desk.casualties, limits, crowded)
        if desk.database is None:
            try:
                exchange(None)
            except Exception as error:
                name, cause = next(iter(desk.lanes)).name, headline(describe(error))
                raise DatabaseUnavailable(f"The backend of {name!r} failed: {cause}") from error
        else:
            desk.database.dialect.make_way()
            try:
                desk.database.write(exchange, patience=RUNNER_PATIENCE)
            except DatabaseBusy:
                self._rota.send_back(shares)
                raise
            except DatabaseError as error:
                if type(error) is not DatabaseError or not exchange.lane or len(desk.lanes) == 1:
                    raise
                self._set_apart(desk, exchange.lane)
                self.wake()
                return []
        desk.outage.end(writing=True)
        self._settle(desk, exchange)
        fresh = [
            claim
            for lane, haul in exchange.hauls.items()
            for claim in self._hand_out(lane, haul, shares[lane].slots, now)
        ]
        self._claims += fresh
        if exchange.settlements or desk.casualties:
            self._stir(busy=bool(fresh))
        if desk.casualties:
            desk.casualties = {}
            if not any(other.casualties for other in self._desks):
                self._shift.tell(Milestone.RECOVERED)
        return fresh

    def _set_apart(self, desk: _Desk, lane: Lane) -> None:
        """The database refused a statement for this lane, which must not undo the others' work."""
        desk.lanes.remove(lane)
        casualties = {lane: desk.casualties.pop(lane)} if lane in desk.casualties else {}
        self._desks.append(_Desk({lane}, desk.database, desk.lookout, Outage(), casualties))

    def _settle(self, desk: _Desk, exchange: Exchange) -> None:
        progress = exchange.recording.report
        for claim, settlement in exchange.settlements.items():
            claim.settle(settlement, exchange.asked_at)
            progress.spent[claim.lane.name] = claim.lane.spent
            if claim.lane.worker.counted:
                self._rota.room += len(settlement.returned)
            if settlement.returned:
                claim.lane.hopeful = True
        over = {claim for claim, settlement in exchange.settlements.items() if settlement.final}
        self._claims = [claim for claim in self._claims if claim not in over]
        progress.spent |= {lane.name: lane.spent for lane in desk.casualties}
        if progress.spent:
            self._shift.publish(progress)
        exchange.recording.log()

    def _hand_out(self, lane: Lane, haul: Haul, slots: int, began: float) -> list[Claim]:
        rows = haul.rows
        size = max(ceil(len(rows) / slots), lane.size if haul.more else 1)
        shares = [rows[start : start + size] for start in range(0, len(rows), size)]
        self._rota.took(lane, haul, began)
        lane.took(haul, len(shares), began)
        claims = [Claim(lane, haul, share, self._shift, lane.end(began)) for share in shares]
        if haul.died:
            claims[0].skip(recovery.death(lane.worker, rows[0]))
        return claims

    def _stir(self, *, busy: bool) -> None:
        for desk in self._desks:
            desk.lookout.stir(busy=busy)

    @contextmanager
    def _surviving(self, desk: _Desk, *, writing: bool) -> Iterator[None]:
        """Keep results until the database is back. A run with an end soon gives up instead."""
        began = monotonic()
        try:
            yield
        except DatabaseError as error:
            desk.outage.extend(error, began, writing=writing)
            running = [claim for claim in self._running() if claim.lane in desk.lanes]
            for lane in desk.lanes:  # so that they do not take the other lanes' slots
                lane.resting_until = max(lane.resting_until, desk.outage.retry_at)
            self._rota.send_back(desk.lanes)
            ending = not self._shift.forever or self._board.stopping
            holding = any(claim.lane in desk.lanes for claim in self._claims)
            hopeless = ending and desk.outage.is_hopeless(holding=holding)
            for claim in running:
                if not isinstance(error, DatabaseBusy) and (
                    hopeless or monotonic() > claim.lapses_at
                ):
                    claim.cut()
            if hopeless and not running:
                self._error = self._error or error
                self._desks.remove(desk)
                self._claims = [claim for claim in self._claims if claim.lane not in desk.lanes]
                for lane in desk.lanes:
                    lane.spent = inf

    def _is_over(self) -> bool:
        if self._claims or any(desk.casualties for desk in self._desks):
            return False
        now = monotonic()
        if self._shift.forever:
            return self._board.stopping or self._rota.room <= 0 or now >= self._shift.deadline
        stale = any(desk.lookout.stale for desk in self._desks)
        return not any(
            (stale or lane.hopeful) and self._rota.wants_items(lane, now)
            for lane in self._rota.lanes
        )

    def _sleep(self) -> None:
        now = monotonic()
        moments = [moment for moment in self._rota.moments() if moment > now]
        for desk in self._desks:
            claims = (claim for claim in self._claims if claim.lane in desk.lanes)
            due = min((0 if c.closed else c.tend_at for c in claims), default=inf)
            moments.append(max(desk.outage.retry_at, min(due, desk.lookout.due_at)))
        with suppress(Empty):
            self._alarms.get(timeout=max(0, min([now + _LONGEST_SLEEP, *moments]) - now))
            while True:
                self._alarms.get_nowait()
