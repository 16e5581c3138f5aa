import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from sqlalchemy import create_engine, make_url

from queue_service import DatabaseUnavailable, QueueService, SetupError
from tests.support.servers import free_port

on_sqlite = pytest.mark.only("sqlite")


def journal_mode(url):
    with closing(sqlite3.connect(make_url(url).database)) as connection:
        return connection.execute("PRAGMA journal_mode").fetchone()[0]


@pytest.mark.parametrize("given", ["{url!r}", "sqlalchemy.create_engine({url!r})"])
def test_an_app_can_fork_after_first_use(site, url, queue, given):
    site.write(f"""
        import sqlalchemy
        service = QueueService({given.format(url=url)})
        queue = service.queue("q")
        queue.create_item("before")
        children = []
        for _ in range(3):
            if not (pid := os.fork()):
                ids = [queue.create_item(os.getpid()) for _ in range(50)]
                assert len(set(ids)) == 50
                sys.exit()
            children.append(pid)
        queue.create_items(range(10))
        service.close()
        assert not any(os.waitpid(pid, 0)[1] for pid in children)
        queue.create_item("after")
    """)
    done = site.run("python", "-Wignore", site.app, app=False)
    assert (done.returncode, done.stderr, queue.number_of_items()) == (0, "", 162)


def test_we_take_no_connection_from_the_apps_pool_and_reconfigure_none(url):
    engine = create_engine(url, pool_size=1, max_overflow=0, pool_timeout=1)
    with QueueService(engine) as service, engine.connect() as only:
        level = only.get_isolation_level()
        service.worker("q")(lambda n, session: session.connection()).queue.create_item(1)
        assert service.run_queues().processed == 1
        assert only.get_isolation_level() == level
    engine.dispose()


@on_sqlite
def test_only_a_file_that_is_ours_alone_is_switched_to_wal(new_url):
    ours, shared, of_engine = new_url(), new_url(), new_url()
    with closing(sqlite3.connect(make_url(shared).database)) as connection:
        connection.execute("CREATE TABLE users (id)")
    for target in (ours, shared, create_engine(of_engine)):
        with QueueService(target) as service:
            service.queue("q").create_item(1)
            synchronous = service.database.read(lambda tx: tx.send("PRAGMA synchronous").rows)
            assert synchronous == [(3,)]
    assert list(map(journal_mode, (ours, shared, of_engine))) == ["wal", "delete", "delete"]


@on_sqlite
def test_a_file_that_transactional_code_will_share_is_left_alone_even_while_empty(url, service):
    service.worker("q")(lambda data, session: None)
    service.migrate()
    assert journal_mode(url) == "delete"


@on_sqlite
def test_the_lock_file_is_as_open_as_the_database(url, service):
    path = make_url(url).database
    os.close(os.open(path, os.O_CREAT))
    os.chmod(path, 0o660)
    service.migrate()
    assert os.stat(f"{path}-qs-lock").st_mode & 0o777 == 0o660


def test_a_memory_queue_is_private_and_leaves_nothing_behind(tmp_path):
    script = (
        "from queue_service import QueueService as S; a, b = S('memory://'), S('memory://');"
        "a.worker('q')(lambda data: print(data)).queue.create_item('ran');"
        "print(b.queue('q').number_of_items());"
        "a.run_queues()"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], env={"TMPDIR": tmp_path})
    assert (printed.split(), list(tmp_path.iterdir())) == ([b"0", b"ran"], [])


def test_with_no_database_the_file_is_beside_the_app(tmp_path):
    for folder, code in [("site", 0), ("site-packages", 1)]:
        (app := tmp_path / folder / "jobs.py").parent.mkdir()
        app.write_text("import queue_service as q; q.QueueService().queue('q').create_item(1)")
        done = subprocess.run([sys.executable, app], cwd="/", capture_output=True, text=True)
        assert done.returncode == code
        assert app.with_name("queue_service.db").exists() is not bool(code)
    assert "installed package" in done.stderr


@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "mysql", "mariadb", "mysql+aiomysql"])
def test_the_urls_that_hosts_hand_out_work_and_never_show_their_password(scheme):
    service = QueueService(f"{scheme}://me:s3cret@127.0.0.1:{free_port()}/db?password=s3cret")
    with pytest.raises(DatabaseUnavailable, match="Cannot reach") as raised:
        service.queue("q").create_item(1)
    assert "s3cret" not in f"{raised.value} {service.queue('q')}"


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("site.db", "valid URL"),
        (5, "valid URL"),
        ("postgresql://me:s3cret@host:port/db", "valid URL"),
        ("postgresql://me:p@s3cret@host/db", "%40"),
        ("redis://me:s3cret@host", "not supported"),
        ("sqlite://", "memory://"),
        ("sqlite://host/site.db", "not usable"),
        ("postgresql+nothing://me:s3cret@host/db", "not usable"),
        ("mysql+mysqldb://me:s3cret@host/db", "driver .* is missing"),
    ],
)
def test_a_bad_database_is_explained(target, message):
    with pytest.raises(SetupError, match=message) as raised:
        QueueService(target)
    assert "s3cret" not in str(raised.value)


def test_constructing_a_service_touches_nothing(tmp_path):
    QueueService(f"sqlite:///{tmp_path}/site.db").worker("q")(lambda data: print(data))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("scheme", ["postgresql", "mysql"])
def test_an_option_that_the_driver_does_not_know_is_explained(scheme):
    service = QueueService(f"{scheme}://me@127.0.0.1:{free_port()}/db?ssl-mode=REQUIRED")
    with pytest.raises(SetupError, match="ssl-mode"):
        service.migrate()
