"""Throwaway PostgreSQL and MariaDB or MySQL servers on loopback.

QS_TEST_POSTGRESQL and QS_TEST_MYSQL may name the directories that hold other servers' programs.
"""

import itertools
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType

import psutil
from sqlalchemy import NullPool, create_engine, make_url
from sqlalchemy.exc import DBAPIError

from tests.support.waiting import wait_until

#: Neither server runs as root.
SERVER_USER = "nobody" if os.geteuid() == 0 else None
DRIVERS = {
    "postgresql": ("psycopg", "psycopg2", "pg8000"),
    "mysql": ("pymysql", "mysqlconnector"),
}
_WITHOUT_SYNC = (
    *("--innodb-flush-log-at-trx-commit=2", "--skip-log-bin"),
    *("--loose-innodb-flush-method=nosync", "--loose-debug-no-sync"),
)


def with_driver(url, driver):
    url = make_url(url)
    return url.set(drivername=f"{url.get_backend_name()}+{driver}").render_as_string(False)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def find_program(names, variable, *usual_places):
    chosen = os.environ.get(variable)
    path = chosen or os.pathsep.join([os.environ.get("PATH", ""), *map(str, usual_places)])
    return next(
        (Path(found).resolve() for name in names if (found := shutil.which(name, path=path))), None
    )


class Server:
    """With `durable` off, commits skip the disk's sync, which tests do not need."""

    def __init__(self, *options, durable=False):
        self.options, self.durable = options, durable
        self.folder = Path(tempfile.mkdtemp(prefix="qs-server-"))
        if SERVER_USER:
            shutil.chown(self.folder, SERVER_USER)
        self.data = self.folder / "data"
        self.port = free_port()
        self.process = None
        self._numbers = itertools.count(1)

    def __enter__(self):
        subprocess.run(self.init_command(), check=True, capture_output=True, **self._as_user())
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder)

    def start(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(
                [*self.command(), *self.options], stdout=log, stderr=log, **self._as_user()
            )
        wait_until(self._answers, timeout=90)

    def crash(self):
        """SIGKILL the server and every process of it."""
        if self.process and self.process.poll() is None:
            server = psutil.Process(self.process.pid)
            server.suspend()
            children = server.children(recursive=True)
            for process in [server, *children]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()
            wait_until(lambda: not any(map(is_alive, children)))

    def execute(self, sql):
        options = {"isolation_level": "AUTOCOMMIT", "connect_args": self.connect_args}
        engine = create_engine(self.url(), poolclass=NullPool, **options)
        with engine.connect() as connection:
            result = connection.exec_driver_sql(sql)
            return result.all() if result.returns_rows else None

    def create_database(self):
        name = f"test_{next(self._numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def end_sessions(self, url):
        """End every connection to this database, as an operator or a failover would."""
        for number in self.sessions(url):
            with suppress(DBAPIError):
                self.execute(self.end_session.format(number))
        wait_until(lambda: not self.sessions(url))

    def sessions(self, url):
        """The ids of the connections to this database."""
        rows = self.execute(self.list_sessions.format(make_url(url).database))
        return sorted(number for (number,) in rows)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(DBAPIError):
            return self.execute("SELECT 1")
        return False

    def _as_user(self):
        return {"user": SERVER_USER, "cwd": self.folder, "start_new_session": True}


class PostgreSQL(Server):
    name = "postgresql"
    list_sessions = (
        "SELECT pid FROM pg_stat_activity WHERE datname = '{}' AND backend_type = 'client backend'"
    )
    end_session = "SELECT pg_terminate_backend({})"
    connect_args = MappingProxyType({})

    @staticmethod
    def program():
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        return find_program(["postgres"], "QS_TEST_POSTGRESQL", *debian)

    def url(self, database="postgres"):
        return f"postgresql+psycopg://postgres@127.0.0.1:{self.port}/{database}"

    def init_command(self):
        options = ["--no-sync", "--auth=trust", "--username=postgres", "-EUTF8", "--locale=C"]
        return [self.program().with_name("initdb"), *options, self.data]

    def command(self):
        (self.data / "postmaster.pid").unlink(missing_ok=True)
        (self.folder / f".s.PGSQL.{self.port}.lock").unlink(missing_ok=True)
        options = ["-h127.0.0.1", f"-p{self.port}", f"-k{self.folder}", "-N300"]
        options.append("--max-prepared-transactions=4")
        return [self.program(), "-D", self.data, *options, *([] if self.durable else ["-F"])]

    def drop_database(self, url):
        self.execute(f"DROP DATABASE {make_url(url).database} WITH (FORCE)")


class MySQL(Server):
    name = "mysql"
    list_sessions = "SELECT id FROM information_schema.processlist WHERE db = '{}'"
    end_session = "KILL {}"
    # Otherwise PyMySQL reads the system's certificates for each connection.
    connect_args = MappingProxyType({"ssl_disabled": True})

    @staticmethod
    def program():
        return find_program(["mariadbd", "mysqld"], "QS_TEST_MYSQL", "/usr/sbin")

    def url(self, database=""):
        return f"mysql+pymysql://root@127.0.0.1:{self.port}/{database}"

    def init_command(self):
        common = self._own_folders()
        if self.program().name == "mysqld":
            return [self.program(), *common, "--initialize-insecure"]
        installer = find_program(["mariadb-install-db"], "QS_TEST_MYSQL", "/usr/bin")
        return [installer, *common, "--auth-root-authentication-method=normal", "--skip-test-db"]

    def command(self):
        (self.folder / "socket.lock").unlink(missing_ok=True)
        return [
            *(self.program(), *self._own_folders(), f"--port={self.port}"),
            *(f"--socket={self.folder / 'socket'}", "--bind-address=127.0.0.1"),
            *("--max-connections=300", "--loose-mysqlx=OFF"),
            *([] if self.durable else _WITHOUT_SYNC),
        ]

    def _own_folders(self):
        # A server that starts deletes the temporary tables in its tmpdir, whoever made them.
        return ["--no-defaults", f"--datadir={self.data}", f"--tmpdir={self.folder}"]

    def drop_database(self, url):
        for number in self.sessions(url):
            with suppress(DBAPIError):
                self.execute(self.end_session.format(number))
        self.execute(f"DROP DATABASE {make_url(url).database}")


SERVERS = {kind.name: kind for kind in (PostgreSQL, MySQL)}


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def require(found, name):
    """Skip a test whose program is missing, unless nothing may be skipped."""
    import pytest

    if not found:
        give_up = pytest.fail if os.environ.get("QS_TEST_REQUIRE_ALL") else pytest.skip
        give_up(f"{name} is not installed")
    return found
