"""PgBouncer in transaction mode, on loopback."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import make_url

from tests.support.servers import SERVER_USER, find_program, free_port, require
from tests.support.waiting import wait_until

CONFIG = """\
[databases]
* = host=127.0.0.1 port={server} user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = {size}
server_round_robin = 1
"""


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def pgbouncer(url, size=3):
    """Yields the URL of the same database through a pool of `size` connections."""
    program = require(find_program(["pgbouncer"], "QS_TEST_PGBOUNCER", "/usr/sbin"), "PgBouncer")
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        if SERVER_USER:
            shutil.chown(folder, SERVER_USER)
        config = Path(folder, "pgbouncer.ini")
        config.write_text(CONFIG.format(server=make_url(url).port, port=port, size=size))
        with subprocess.Popen([program, "--quiet", config], user=SERVER_USER) as process:
            try:
                wait_until(lambda: accepts(port))
                yield make_url(url).set(port=port).render_as_string()
            finally:
                process.kill()
