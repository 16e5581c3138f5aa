"""A TCP relay on loopback, whose connections can be cut or made to go silent."""

import select
import socket
import threading
from contextlib import suppress

from sqlalchemy import make_url


class Proxy:
    def __init__(self, url):
        self._target = "127.0.0.1", make_url(url).port
        self._listener = socket.create_server(("127.0.0.1", 0))
        in_clear = {"ssl_disabled": "true"} if url.startswith("mysql") else {}
        near = make_url(url).set(port=self._listener.getsockname()[1], query=in_clear)
        self.url = near.render_as_string(hide_password=False)
        #: While set, new connections are silent from the start.
        self.silent = False
        #: If set, a connection is cut just after it has carried these bytes to the server.
        self.cut_after = None
        self._sockets, self._silenced = set(), set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def silence(self):
        """The open connections swallow all that is sent, even the closing of the other end."""
        self._silenced |= self._sockets

    def cut(self):
        for each in self._sockets.copy():
            self._close(each)

    def _close(self, each):
        self._sockets.discard(each)
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self._sockets.add(client)
                if not self.silent:
                    threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        other = {client: None}
        with suppress(OSError, ValueError):
            server = socket.create_connection(self._target)
            self._sockets.add(server)
            other = {client: server, server: client}
            for each in other:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while self._carry(other, client):
                pass
        if client not in self._silenced:
            for each in other:
                self._close(each)

    def _carry(self, other, client):
        for source in select.select(list(other), [], [])[0]:
            data = source.recv(2**16)
            if not data or client in self._silenced:
                return False
            other[source].sendall(data)
            if source is client and self.cut_after and self.cut_after in data:
                self.cut_after = None
                other[source].recv(1)  # the server has acted, and the client will never know
                return False
        return True
