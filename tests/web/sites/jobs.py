"""What every site in this folder registers. `$DATABASE` is its URL."""

import os
import time
from pathlib import Path

from queue_service import QueueService


def register(service):
    service.worker("q")(lambda data: None)

    @service.cron("@yearly")
    def report():
        with Path("runs").open("a") as runs:
            runs.write("ran\n")

    @service.operation
    def endless(context):
        time.sleep(0.05)
        context.sandbox["steps"] = steps = context.sandbox.get("steps", 0) + 1
        context.finished = 1 - 1 / (steps + 1)

    @service.operation
    def brief(context):
        pass

    return service


def make_service():
    return register(QueueService(os.environ["DATABASE"]))
