"""Finds out which queues have work, at the cost of one query for all of them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from queue_service.runner.lane import Lane
from queue_service.runner.outage import Outage
from queue_service.runner.rota import Rota
from queue_service.storage import news, queues
from queue_service.storage.database import RUNNER_PATIENCE, Database
from queue_service.times import SECOND

#: After anything happens we look this soon, and then ever less often while nothing does.
_SHORTEST_INTERVAL = 0.004
#: While every slot has work from other queues, a look this often keeps them from starving.
_BUSY_INTERVAL, _BUSY_INTERVAL_PER_QUEUE = 0.02, 0.0001


class Lookout:
    """Watches the lanes of one database, or those that do their own claiming."""

    def __init__(self, lanes: list[Lane], rota: Rota, outage: Outage) -> None:
        self._rota = rota
        self._outage = outage
        self._database = database = lanes[0].database
        self._lanes = lanes
        # Hooks need no hints and little polling: the scheduler that fires a tick says so itself.
        self._is_urgent = not all(lane.worker.is_hook for lane in self._lanes)
        self._longest = database.dialect.poll_interval if database and self._is_urgent else 0.5
        self._interval = _SHORTEST_INTERVAL
        self._busy_interval = _BUSY_INTERVAL + _BUSY_INTERVAL_PER_QUEUE * len(self._lanes)
        self._enrol_at = 0.0
        self.due_at = 0.0
        #: Something has happened since the last look, so the run must not end without another.
        self.stale = True

    def stir(self, *, busy: bool = False, wait: float = 0) -> None:
        self.stale = True
        self._interval = self._busy_interval if busy else _SHORTEST_INTERVAL
        self.due_at = min(self.due_at, monotonic() + (self._interval if busy else wait))

    def look(self) -> None:
        now = monotonic()
        self.stale, self.due_at = False, now + self._interval
        self._interval = min(2 * self._interval, self._longest)
        lanes = {
            lane.name: lane
            for lane in self._lanes
            if not lane.hopeful and self._rota.wants_items(lane, now)
        }
        if not lanes:
            return
        if self._database is None or self._lanes[0].worker.only_id is not None:
            prospects = [queues.Prospect(name, 0) for name in lanes]
        else:
            prospects = self._survey(self._database, list(lanes))
        for name, wait in prospects:
            lanes[name].hopeful = not wait
            if wait:
                self.due_at = min(self.due_at, monotonic() + wait / SECOND)

    @contextmanager
    def listening(self, wake: Callable[[], None]) -> Iterator[None]:
        """Look at once whenever the database hints at new items."""
        stopped = threading.Event()

        by_name = {lane.name: lane for lane in self._lanes}

        def on_news(names: list[str]) -> None:
            for lane in filter(None, map(by_name.get, names)):
                lane.hopeful = True
            self.stir(wait=_SHORTEST_INTERVAL if any(names) else 0)
            wake()

        if self._database and self._is_urgent:
            arguments = self._database, on_news, stopped
            threading.Thread(target=news.listen, args=arguments, daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def _survey(self, database: Database, names: list[str]) -> list[queues.Prospect]:
        try:
            if monotonic() >= self._enrol_at:
                self._enrol(database)
            found = database.read(lambda tx: queues.survey(tx, names), patience=RUNNER_PATIENCE)
        except BaseException:
            self._enrol_at = 0
            self.stir()
            raise
        self._outage.end(writing=False)
        return found

    def _enrol(self, database: Database) -> None:
        """Give each queue the row that a survey starts from, and learn whose turn it is."""
        names = [lane.name for lane in self._lanes]
        served = database.read(lambda tx: queues.last_served(tx, names), patience=RUNNER_PATIENCE)
        if new := set(names).difference(served):
            database.write(lambda tx: queues.create(tx, new), patience=RUNNER_PATIENCE)
        self._rota.recall(served)
        self._enrol_at = monotonic() + 2  # a restored database may lack the rows
