"""Our own connections: the first one, those that sit idle, and those that a fork inherits."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine, event, text

from queue_service import QueueService
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

pytestmark = pytest.mark.only("postgresql", "mysql")


def test_threads_may_race_to_make_the_first_connection(url, queue):
    queue.create_queue()
    engine = create_engine(url)
    initialize = engine.dialect.initialize

    def slowly(connection):
        time.sleep(0.3)
        initialize(connection)

    engine.dialect.initialize = slowly
    with QueueService(engine) as service, ThreadPoolExecutor(4) as threads:
        list(threads.map(service.queue("q").create_items, [[1], [2], [3], [4]]))
        assert engine.pool.checkedout() == 0
    assert queue.number_of_items() == 4


def test_connections_are_given_back_after_a_burst_though_nothing_else_happens(service, server, url):
    together = threading.Barrier(12, timeout=30)

    @service.worker("q")
    def work(n, connection):
        connection.execute(text("SELECT 1"))
        together.wait()

    work.queue.create_items(range(12))
    assert service.run_queues(threads=12).processed == 12
    wait_until(lambda: len(server.sessions(url)) <= 4, timeout=10)


def test_a_connection_that_the_server_ended_while_idle_is_not_trusted(driver_url, server):
    with QueueService(driver_url) as service:
        work = service.worker("q", max_attempts=1)(
            lambda n, session: session.scalar(text("SELECT 1"))
        )
        for n in range(2):
            work.queue.create_item(n)
            assert service.run_queues().processed == 1
            server.end_sessions(driver_url)
            time.sleep(0.1)


def test_a_fork_that_exits_leaves_the_parents_connections_open(site, driver_url, server):
    site.url = driver_url
    site.write("""
        service.queue("q").create_item(1)
        note("connected")
        wait_for("fork")
        if not os.fork():
            service.close()
            sys.exit()
        os.wait()
        note("forked")
        wait_for("end")
    """)
    site.start("python", "-Wignore", site.app, app=False)
    site.wait_for_notes()
    before = server.sessions(driver_url)
    site.raise_flag("fork")
    site.wait_for_notes(2)
    assert before
    assert server.sessions(driver_url) == before


def test_the_apps_checkout_listeners_do_not_run_for_each_call(url):
    engine, seen = create_engine(url), []
    event.listen(engine, "checkout", lambda *_: seen.append(1))
    with QueueService(engine) as service:
        service.queue("q").create_item(0)
        seen.clear()
        for n in range(5):
            service.queue("q").create_item(n)
    assert seen == []


def test_a_link_that_breaks_while_an_engine_learns_about_its_server_is_an_outage(url):
    with Proxy(url) as proxy, QueueService(proxy.url) as service:
        proxy.cut_after = b"current_schema" if "postgresql" in url else b"SELECT DATABASE"
        service.queue("q").create_item(1)
        assert (proxy.cut_after, service.queue("q").number_of_items()) == (None, 1)
