"""A throwaway beanstalkd on loopback, which syncs every write to its log."""

import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress

from tests.support.servers import free_port
from tests.support.waiting import wait_until

PROGRAM = shutil.which("beanstalkd")


class Beanstalkd:
    def __init__(self, *options):
        self.options = options
        self.port = free_port()
        self.address = ("127.0.0.1", self.port)
        self.url = f"beanstalk://127.0.0.1:{self.port}"

    def __enter__(self):
        self.folder = tempfile.mkdtemp(prefix="qs-beanstalkd-")
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder)

    def start(self):
        command = [PROGRAM, "-l", "127.0.0.1", "-p", str(self.port), "-b", self.folder, "-f0"]
        self.process = subprocess.Popen([*command, *self.options])
        wait_until(self._answers)

    def crash(self):
        self.process.kill()
        self.process.wait()

    def restart(self, *, empty=False):
        """With `empty`, it has lost its log, and so gives out the same job ids again."""
        self.crash()
        if empty:
            shutil.rmtree(self.folder)
            self.folder = tempfile.mkdtemp(prefix="qs-beanstalkd-")
        self.start()

    @contextmanager
    def down(self):
        self.crash()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def _answers(self):
        assert self.process.poll() is None, "beanstalkd has ended"
        with suppress(OSError), socket.create_connection(self.address, 5) as probe:
            probe.sendall(b"list-tube-used\r\n")
            return probe.recv(100)
        return False
