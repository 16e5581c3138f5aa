"""A network link on loopback that adds a millisecond to each round trip, and counts them."""

import multiprocessing
import socket
import threading
from contextlib import suppress
from queue import SimpleQueue
from time import monotonic, sleep

from sqlalchemy import make_url

from benchmarks.harness import Bench

DELAY = 0.001


class Link:
    """It relays in a process of its own, so that it does not compete for the client's GIL."""

    def __init__(self, bench: Bench, url: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._round_trips = context.Value("q", 0)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            near = make_url(url).set(port=listener.getsockname()[1])
            arguments = listener, make_url(url).port, self._round_trips
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
        bench.at_end(process.join)
        bench.at_end(process.kill)
        self.url = near.render_as_string(hide_password=False)

    @property
    def round_trips(self) -> int:
        """How often any client has had to wait for an answer."""
        return self._round_trips.value


def _serve(listener: socket.socket, port: int, round_trips) -> None:
    while True:
        client, _ = listener.accept()
        _Relay(client, socket.create_connection(("127.0.0.1", port)), round_trips)


class _Relay:
    def __init__(self, client: socket.socket, server: socket.socket, round_trips) -> None:
        self._client, self._server, self._round_trips = client, server, round_trips
        self._delayed: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
        self._is_answered = True
        for each in (client, server):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for work in (self._read_requests, self._send_requests, self._pass_answers):
            threading.Thread(target=work, daemon=True).start()

    def _read_requests(self) -> None:
        with suppress(OSError):
            while data := self._client.recv(2**16):
                self._delayed.put((monotonic() + DELAY, data))
                with self._round_trips.get_lock():
                    self._round_trips.value += self._is_answered
                self._is_answered = False
        self._delayed.put((0, b""))

    def _send_requests(self) -> None:
        with suppress(OSError):
            for due, data in iter(self._delayed.get, (0, b"")):
                sleep(max(0, due - monotonic()))
                self._server.sendall(data)
            self._server.shutdown(socket.SHUT_RDWR)

    def _pass_answers(self) -> None:
        with suppress(OSError), self._client, self._server:
            while data := self._server.recv(2**16):
                self._is_answered = True
                self._client.sendall(data)
