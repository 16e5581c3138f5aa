"""A queue's pause is a job in a tube of its own, which holds the moment at which it ends.

The server's own `pause-tube` is forgotten at a restart, and whenever a tube is empty and unused.
"""

import time
from math import inf

from queue_service.backends.beanstalkd.connection import Connection
from queue_service.backends.beanstalkd.jobs import PAUSE
from queue_service.backends.records import FOREVER
from queue_service.times import SECOND, micros


def paused_until(connection: Connection, queue: str) -> int:
    job = connection.first_ready(PAUSE + queue)
    return int(job.body) if job and job.body.isdigit() else 0


def seconds_left(connection: Connection, queue: str) -> float:
    return max(0, paused_until(connection, queue) / SECOND - time.time())


def pause(connection: Connection, queue: str, duration: float) -> None:
    until = FOREVER if duration == inf else duration and micros(time.time() + duration)
    connection.use(PAUSE + queue)
    newest = connection.put(b"%d" % until)
    while (job := connection.first_ready(PAUSE + queue)) and job.id < newest:
        connection.try_delete(job.id)
