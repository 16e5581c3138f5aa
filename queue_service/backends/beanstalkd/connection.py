"""Connections to beanstalkd, with the timeouts, reuse and care at a fork that greenstalk lacks."""

import os
import select
import socket
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import BinaryIO, cast

import greenstalk

from queue_service.errors import DatabaseUnavailable, QueueServiceError

#: The seconds to wait for the server. A runner's other queues wait with it, so this is short.
TIMEOUT = 2.0
_MOST_IDLE = 4


class Connection(greenstalk.Client[bytes]):
    """When it closes, the server makes the jobs that it has reserved ready again."""

    def __init__(self, address: tuple[str, int]) -> None:
        self.socket = socket.create_connection(address, TIMEOUT)
        self._close_socket = weakref.finalize(self, self.socket.close)
        _connections.add(self)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        super().__init__(self.socket, encoding=None)
        self._used = self._watched = greenstalk.DEFAULT_TUBE
        self._incoming = select.poll()
        self._incoming.register(self.socket, select.POLLIN)

    @property
    def is_open(self) -> bool:
        """Between commands, there is something to read only if the server has hung up."""
        return self.socket.fileno() >= 0 and not self._incoming.poll(0)

    @cached_property
    def max_job_size(self) -> int:
        return self.stats()["max-job-size"]

    def use(self, tube: str) -> None:
        if tube != self._used:
            super().use(tube)
            self._used = tube

    def reserve_each(self, tube: str) -> Iterator[greenstalk.Job[bytes]]:
        """Reserve one job after another, for as long as the tube has any that are ready."""
        if tube != self._watched:
            self.watch(tube)
            self.ignore(self._watched)
            self._watched = tube
        with suppress(greenstalk.TimedOutError, greenstalk.DeadlineSoonError):
            while True:
                yield self.reserve(timeout=0)

    def first_ready(self, tube: str) -> greenstalk.Job[bytes] | None:
        self.use(tube)
        with suppress(greenstalk.NotFoundError):
            return self.peek_ready()
        return None

    def count(self, tube: str) -> tuple[int, int, int]:
        """How many of the tube's jobs are ready, delayed and reserved."""
        try:
            s = self.stats_tube(tube)
        except greenstalk.NotFoundError:  # A tube exists only while it has jobs or clients.
            return 0, 0, 0
        return s["current-jobs-ready"], s["current-jobs-delayed"], s["current-jobs-reserved"]

    def try_delete(self, job_id: int) -> bool:
        """Return False if the job is gone, or if another connection has reserved it."""
        with suppress(greenstalk.NotFoundError):
            self.delete(job_id)
            return True
        return False

    def stats_of_all(self, job_ids: list[int]) -> list[greenstalk.StatsJob | None]:
        """`stats_job` for each, in one round trip, with None for a job that is gone."""
        self.socket.sendall(b"".join(b"stats-job %d\r\n" % job_id for job_id in job_ids))
        with self.socket.makefile("rb") as reader:
            return [_read_stats(reader) for _ in job_ids]

    def delete_all(self, job_ids: list[int]) -> list[bool]:
        """`try_delete` for each, in one round trip. greenstalk would wait for every reply."""
        self.socket.sendall(b"".join(b"delete %d\r\n" % job_id for job_id in job_ids))
        with self.socket.makefile("rb") as reader:
            replies = [reader.readline() for _ in job_ids]
        if odd := set(replies) - {b"DELETED\r\n", b"NOT_FOUND\r\n"}:
            raise ConnectionError(f"it answered a delete with {odd.pop()!r}")
        return [reply == b"DELETED\r\n" for reply in replies]


def _read_stats(reader: BinaryIO) -> greenstalk.StatsJob | None:
    if (reply := reader.readline()) == b"NOT_FOUND\r\n":
        return None
    if not reply.startswith(b"OK ") or not (text := reader.read(int(reply[3:]) + 2)).endswith(
        b"\r\n"
    ):
        raise ConnectionError(f"it answered stats-job with {reply!r}")
    words = text.decode().replace(":", "").replace('"', "").split()  # "---", then names and values
    pairs = zip(words[1::2], words[2::2], strict=True)
    stats = {name: value if name in ("tube", "state") else int(value) for name, value in pairs}
    return cast(greenstalk.StatsJob, stats)


class Server:
    """One server's address, and a pool of connections that have no job reserved."""

    def __init__(self, host: str, port: int) -> None:
        self._address = host, port
        self._idle: list[Connection] = []

    def __str__(self) -> str:
        host, port = self._address
        return f"beanstalk://{f'[{host}]' if ':' in host else host}:{port}"

    def connect(self) -> Connection:
        try:
            return Connection(self._address)
        except OSError as error:
            raise self._unavailable(error) from error

    @contextmanager
    def guarding(self, connection: Connection) -> Iterator[None]:
        """Translate errors, and close the connection if a reply may still be on its way."""
        try:
            yield
        except QueueServiceError:
            raise
        except greenstalk.BeanstalkdError as error:
            raise DatabaseUnavailable(f"{self} refused a command: {error!r}.") from error
        except BaseException as error:
            connection.close()
            # greenstalk checks with assertions that a reply is whole.
            if isinstance(error, OSError | AssertionError | greenstalk.Error):
                raise self._unavailable(error) from error
            raise

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        connection = self._take_idle() or self.connect()
        try:
            with self.guarding(connection):
                yield connection
        except BaseException:
            connection.close()
            raise
        if len(self._idle) < _MOST_IDLE:
            self._idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        while connection := self._take_idle():
            connection.close()

    def _take_idle(self) -> Connection | None:
        with suppress(IndexError):
            while not (connection := self._idle.pop()).is_open:
                connection.close()
            return connection
        return None

    def _unavailable(self, error: BaseException) -> DatabaseUnavailable:
        cause = str(error) or "its reply was cut short"
        return DatabaseUnavailable(f"{self} cannot be reached ({cause}). Check that it is running.")


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()
_inherited: list[Connection] = []


def _drop_inherited() -> None:
    """A forked child's copy of a socket would keep jobs reserved after its parent had died."""
    for connection in _connections:
        if connection.socket.fileno() >= 0:
            os.close(connection.socket.detach())
            # Collecting it would wait for its reader, which a thread of the parent may have locked.
            _inherited.append(connection)


os.register_at_fork(after_in_child=_drop_inherited)
