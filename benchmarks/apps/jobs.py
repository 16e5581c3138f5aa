"""The app that the commands run. Run as a script, it enqueues: jobs.py QUEUE COUNT.

Without a count, it enqueues the ids in the table `numbers`, and drains them too.
"""

import asyncio
import os
import sys
import time

from sqlalchemy import column, select, table

from queue_service import QueryRows, QueueService

service = QueueService(os.environ["BENCHMARK_URL"])


def tell(began):
    """Print when an item began and ended, on a clock that all processes share."""
    os.write(1, f"{began} {time.monotonic()}\n".encode())


@service.worker("no-op")
def do_nothing(_):
    pass


@service.worker("failing", max_attempts=1)
def fail_every_fifth(number):
    if number % 5 == 0:
        raise ValueError(number)


@service.worker("waiting")
def wait(seconds):
    began = time.monotonic()
    time.sleep(seconds)
    tell(began)


@service.worker("awaiting")
async def wait_async(seconds):
    began = time.monotonic()
    await asyncio.sleep(seconds)
    tell(began)


@service.worker("computing")
def compute(rounds):
    began = time.monotonic()
    sum(number * number for number in range(rounds))
    tell(began)


NUMBERS = select(table("numbers", column("id")))


@service.operation
def fan_out(context):
    context.fan_out(QueryRows(NUMBERS, key="id"), do_nothing, data=lambda row: row.id)


@service.cron("0 0 1 1 *")
def yearly():
    """Gives an idle daemon a schedule to watch."""


if __name__ == "__main__":
    queue = service.queue(sys.argv[1])
    if sys.argv[2:]:
        queue.create_items(range(int(sys.argv[2])))
    else:
        with service.database.engine.connect() as connection:
            queue.create_items(connection.scalars(NUMBERS, execution_options={"yield_per": 10_000}))
        print(service.run_queues(queue.name, time_limit=3600).processed)
