"""One soak on one database: producers and runners at work while things break."""

import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.exc import DBAPIError, IntegrityError

from queue_service import CommitUnknown, DatabaseUnavailable, QueueService
from tests.soak.ledger import (
    GROUP_LIMITS,
    GROUPS,
    LEASE_TIME,
    QUEUES,
    Promises,
    audit,
    backends,
    group_of,
)
from tests.soak.runners import Runners
from tests.support.proxy import Proxy
from tests.support.servers import SERVERS

CHUNK = 100
#: Seconds without progress after which whatever is left counts as stuck.
STUCK_AFTER = 120


@dataclass
class Soak:
    backend: str
    items: int = 200_000
    faults: int = 200
    crashes: int = 10
    seed: int = 1
    without_token_check: bool = False

    def run(self):
        with ExitStack() as stack:
            self._set_up(stack)
            with ThreadPoolExecutor(len(QUEUES) + 1) as pool:
                producers = [pool.submit(self._produce, queue) for queue in QUEUES]
                producers.append(pool.submit(self._fan_out))
                try:
                    self._break_things()
                    self._progress = 1
                    self._wait(lambda: all(producer.done() for producer in producers))
                finally:
                    self._over = True
                for producer in producers:
                    producer.result()
            self._settle()
            self._promises.slots_hit = self._runners.slots_hit
            stuck = self._unfinished(failed=True)
            figures, broken = audit(self._promises, self._engine, self._journal, stuck)
            return {**self._runners.faults, **figures}, broken

    def _set_up(self, stack):
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._server = self._proxy = None
        (data := folder / "data").mkdir()
        self._backends = backends(data)
        self._url = far_url = f"sqlite:///{data}/soak.db"
        if self.backend != "sqlite":
            self._server = stack.enter_context(SERVERS[self.backend](durable=True))
            self._url = self._server.create_database()
            self._proxy = stack.enter_context(Proxy(self._url))
            far_url = self._proxy.url
        self._engine = create_engine(self._url, poolclass=NullPool)
        with self._engine.begin() as connection:
            connection.execute(text("CREATE TABLE writes (kind TEXT, n BIGINT, lease BIGINT)"))
            connection.execute(text("CREATE TABLE produced (n BIGINT PRIMARY KEY)"))
            connection.execute(text("CREATE TABLE counters (id INT PRIMARY KEY, n INT)"))
            connection.execute(text("INSERT INTO counters VALUES (0, 0), (1, 0)"))
            connection.execute(text("CREATE TABLE latest (id INT PRIMARY KEY, n BIGINT)"))
            groups = [{"id": group} for group in range(GROUPS)]
            connection.execute(text("INSERT INTO latest VALUES (:id, -1)"), groups)
        self._service = stack.enter_context(QueueService(far_url, backends=self._backends))
        self._promises, self._progress, self._over = Promises(), 0, False
        self._start_batches()
        self._journal = folder / "journal"
        common = {**os.environ, "SOAK_JOURNAL": str(self._journal), "SOAK_DATA": str(data)}
        common["SOAK_WITHOUT_TOKEN_CHECK"] = "1" * self.without_token_check
        environments = [{**common, "SOAK_URL": url} for url in [self._url, far_url] * 2]
        log_path = Path(os.environ.get("SOAK_LOG", folder / "log"))
        log = stack.enter_context(log_path.open("a"))
        self._chance = random.Random(self.seed)
        self._runners = stack.enter_context(Runners(environments, log, self._chance))

    def _start_batches(self):
        @self._service.operation
        def write_rows(context, count):
            """Only its name is stored. The runners have the real one."""

        self._service.operation(name="fan_out")(lambda context, first, stop: None)
        self._service.batch_finished(name="round_ended")(lambda outcome: None)
        count = self.items // 10
        batch = self._service.batch("Soak", lease_time=LEASE_TIME)
        self._batch_ids = [batch.add_operation(write_rows, count).start()]
        self._promises.numbers["batch"] = set(range(count))

    def _start_fan_out(self, number, size):
        """Returns whether the database answered. A start that may have happened is looked for."""
        title, first = f"Round {number}", number * size
        with suppress(DatabaseUnavailable):
            started = [b.batch_id for b in self._service.batches(10_000) if b.title == title]
            batch = self._service.batch(title, finished="round_ended", lease_time=LEASE_TIME)
            batch.add_operation("fan_out", first, first + size)
            self._batch_ids += started or [batch.start()]
            self._promises.numbers["fanned"].update(range(first, first + size))
            self._promises.numbers["callback"].add(first)
            return True
        return False

    def _fan_out(self):
        """A round starts with every fifth fault."""
        rounds, number = max(1, self.faults // 5), 0
        while number < rounds and not self._over:
            is_due = number < rounds * self._progress
            if is_due and self._start_fan_out(number, self.items // 10 // rounds):
                number += 1
            else:
                time.sleep(0.05)

    def _break_things(self):
        crash_at = {self.faults * (2 * n + 1) // (2 * self.crashes) for n in range(self.crashes)}
        for fault in range(self.faults):
            self._progress = (fault + 1) / self.faults
            self._runners.work_for(self._chance.uniform(0.3, 0.9))
            self._wait(self._runners.cause_fault)
            if self._server and fault in crash_at:
                self._server.crash()
                self._server.start()
                self._runners.count("server crashes", runners=4)
            elif self._proxy and fault % 8 == 3:
                silence = fault % 16 == 3
                self._proxy.silence() if silence else self._proxy.cut()
                self._runners.count(
                    "connections silenced" if silence else "connections cut", runners=2
                )

    def _produce(self, name):
        """Items come in step with the faults, so that every fault meets work."""
        fifth = self.items // 5
        total, size = {
            "plain": (3 * fifth, CHUNK),
            "apart": (fifth, CHUNK),
            "transactional": (fifth, CHUNK),
            "chunked": (fifth, CHUNK),
            "ordered": (fifth // 2, CHUNK),
            "ordered-writes": (fifth // 4, CHUNK),
            "limited": (fifth // 4, CHUNK),
            "slow": (self.faults, 1),
            "misbehaving": (9 * self.faults, 9),
        }[name]
        queue, made, number = self._service.queue(name), self._promises.numbers[name], 0
        while len(made) < total and not self._over:
            if len(made) >= total * self._progress:
                time.sleep(0.02)
                continue
            numbers = range(number, number + size)
            try:
                if name == "transactional":
                    self._enqueue_in_own_transaction(queue, numbers)
                else:
                    queue.create_items(numbers, group=group_of if name in GROUP_LIMITS else None)
            except CommitUnknown:
                number += size  # they may exist or not, so nothing is promised of them
            except (DatabaseUnavailable, DBAPIError):
                time.sleep(0.1)
            else:
                made.update(numbers)
                number += size

    def _enqueue_in_own_transaction(self, queue, numbers):
        # The row makes a retry safe: if it is there, an earlier try did commit.
        with suppress(IntegrityError), self._engine.begin() as connection:
            connection.execute(text("INSERT INTO produced VALUES (:n)"), {"n": numbers[0]})
            queue.create_items(numbers, connection=connection)

    def _unfinished(self, failed):
        with QueueService(self._url, backends=self._backends) as service:
            stats = [service.queue(name).stats() for name in QUEUES]
            stats.append(service.queue("fanned").stats())
            batches = list(map(service.batch_progress, self._batch_ids))
        left = sum(s.waiting + s.delayed + s.leased + s.failed * failed for s in stats)
        return left + sum(not (batch.success if failed else batch.done) for batch in batches)

    def _settle(self):
        left = self._unfinished(failed=False)
        while left and self._wait(lambda left=left: self._unfinished(failed=False) < left):
            self._runners.work_for(2)  # counting is costly, and would slow the runners down
            left = self._unfinished(failed=False)

    def _wait(self, condition):
        deadline = time.monotonic() + STUCK_AFTER
        while not (met := condition()) and time.monotonic() < deadline:
            self._runners.work_for(0.25)
        return met
