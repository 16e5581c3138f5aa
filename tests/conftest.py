"""A test that uses `url`, or any fixture built on it, runs once on each database.

`@pytest.mark.only("sqlite")` narrows that.
"""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from sqlalchemy import create_engine, text

from queue_service import QueueService
from queue_service.times import micros
from tests.support.django import DJANGO_6, NO_DJANGO_6, ROOT
from tests.support.servers import DRIVERS, SERVERS, with_driver
from tests.support.site import Site

BACKENDS = ("sqlite", *SERVERS)
MISSING = [name for name, kind in SERVERS.items() if not kind.program()]

# A shell starts background jobs deaf to Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "only(*databases): run on these databases only")
    if MISSING and os.environ.get("QS_TEST_REQUIRE_ALL"):
        raise pytest.UsageError(f"No server program was found for: {', '.join(MISSING)}")
    if not DJANGO_6 and os.environ.get("QS_TEST_REQUIRE_ALL"):
        raise pytest.UsageError(f"Nothing is installed for {NO_DJANGO_6}.")


def pytest_sessionstart(session):
    """The commands under test write no bytecode, so each would compile the whole package again."""
    if not hasattr(session.config, "workerinput"):
        for python in {sys.executable, DJANGO_6 or sys.executable}:
            compile_all = [python, "-m", "compileall", "-q", "queue_service", "alembic"]
            subprocess.run(compile_all, cwd=ROOT, check=True)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        only = metafunc.definition.get_closest_marker("only")
        backends = only.args if only else BACKENDS
        if "driver" in metafunc.fixturenames:
            pairs = [(name, driver) for name in backends for driver in DRIVERS[name]]
            metafunc.parametrize(("backend", "driver"), pairs)
        else:
            metafunc.parametrize("backend", backends)


def pytest_terminal_summary(terminalreporter):
    if not DJANGO_6:
        terminalreporter.write_line(f"Skipped {NO_DJANGO_6}.")
    for name in MISSING:
        terminalreporter.write_line(f"Skipped {name}: its server program is not installed.")


@pytest.fixture(scope="session")
def servers():
    """Returns the running server of a kind, and starts it at first use."""
    started = {}
    with ExitStack() as stack:

        def get(name):
            if name in MISSING:
                pytest.skip(f"{name} is not installed")
            if name not in started:
                started[name] = stack.enter_context(SERVERS[name]())
            return started[name]

        yield get


@pytest.fixture
def server(backend, servers):
    return None if backend == "sqlite" else servers(backend)


@pytest.fixture
def new_url(server, tmp_path):
    """Returns the URL of another empty database."""
    made = []

    def make():
        made.append(server.create_database() if server else f"sqlite:///{tmp_path}/{len(made)}.db")
        return made[-1]

    yield make
    if server:
        if server.process.poll() is not None:
            server.start()
        for url in made:
            server.drop_database(url)


@pytest.fixture
def url(new_url):
    return new_url()


@pytest.fixture
def driver_url(url, driver):
    """A test that uses this runs once with each of a server's drivers."""
    return with_driver(url, driver)


@pytest.fixture
def service(url):
    with QueueService(url) as service:
        yield service


@pytest.fixture
def queue(service):
    return service.queue("q")


@pytest.fixture
def advance(service):
    """Moves the service's clock on by so many seconds."""

    def advance(seconds):
        service.database.clock_offset += micros(seconds)

    return advance


@pytest.fixture
def engine(url):
    """The app's own engine, as SQLAlchemy sets it up by default."""
    engine = create_engine(url)
    yield engine
    engine.dispose()


@pytest.fixture
def ledger(engine):
    """Creates the app's table `ledger (n)`, and returns a function that reads it in order."""
    with engine.begin() as connection:
        connection.execute(text("CREATE TABLE ledger (n BIGINT)"))

    def read():
        with engine.connect() as connection:
            return connection.scalars(text("SELECT n FROM ledger ORDER BY n")).all()

    return read


@pytest.fixture
def site(tmp_path, url):
    site = Site(tmp_path, url)
    yield site
    site.close()
