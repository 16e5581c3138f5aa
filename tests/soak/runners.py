"""The runners of a soak, and the faults that we cause in them."""

import os
import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.soak.ledger import LEASE_TIME
from tests.support.site import BIN

ROOT = Path(__file__).parents[2]
THREADS = 2
COMMANDS = [
    ["queue-service", "run"],
    ["queue-service", "run"],
    ["queue-service", "cron", "--time-limit", "10"],
    ["queue-cron", "--time-limit", "10"],
]


class Runner:
    """A command that is started again whenever it has ended, as cron or systemd would."""

    def __init__(self, command, environment, log):
        program, *arguments = command
        self._command = [BIN / program, *arguments, f"--threads={THREADS}", "--app=tests.soak.app"]
        self._options = {"env": environment, "cwd": ROOT, "stdout": log, "stderr": log}
        self.process = None
        self.resume_at = None

    def restart_ended(self):
        if self.resume_at and time.monotonic() > self.resume_at:
            self.signal(signal.SIGCONT)
            self.resume_at = None
        if self.process is None or self.process.poll() is not None:
            self.process = subprocess.Popen(self._command, start_new_session=True, **self._options)

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def children(self):
        with suppress(psutil.Error):
            children = psutil.Process(self.process.pid).children()
            return [child for child in children if child.num_threads() > 1]
        return []

    def is_at_work(self):
        return not self.resume_at and bool(self.children())


class Runners:
    def __init__(self, environments, log, chance):
        self.runners = [Runner(c, e, log) for c, e in zip(COMMANDS, environments, strict=True)]
        self.faults = Counter()
        self.slots_hit = 0
        self._chance = chance

    def __enter__(self):
        self.restart_ended()
        return self

    def __exit__(self, *_):
        for runner in self.runners:
            runner.signal(signal.SIGKILL)
            runner.process.wait()

    def restart_ended(self):
        for runner in self.runners:
            runner.restart_ended()

    def work_for(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.restart_ended()
            time.sleep(0.05)

    def cause_fault(self):
        """Kill or freeze a runner that is at work. Return whether there was one."""
        targets = [runner for runner in self.runners if runner.is_at_work()]
        if not targets:
            return False
        target, fault = self._chance.choice(targets), self._chance.choice(["kills", "freezes"])
        if fault == "freezes":
            target.signal(signal.SIGSTOP)
            target.resume_at = time.monotonic() + self._chance.uniform(1.2, 2.2) * LEASE_TIME
        elif self._chance.random() < 0.5:
            target.signal(signal.SIGKILL)
        else:
            with suppress(psutil.Error, IndexError):
                self._chance.choice(target.children()).kill()
        self.count(fault, runners=1)
        return True

    def count(self, fault, runners):
        self.faults[fault] += 1
        self.slots_hit += runners * THREADS
