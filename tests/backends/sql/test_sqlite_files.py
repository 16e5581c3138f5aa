"""An acknowledged item is in the file that the path names, whatever is done to the file."""

import gc
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from textwrap import dedent

import pytest
from sqlalchemy import create_engine, event, text

from queue_service import DatabaseUnavailable, QueueService, SetupError
from tests.support.sqlite import ask, payloads
from tests.support.waiting import wait_until

pytestmark = pytest.mark.only("sqlite")
with_ofd_locks = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has such locks")


@pytest.fixture
def path(url):
    return Path(url.removeprefix("sqlite:///"))


@pytest.fixture(params=["ours", "delete", "wal"])
def journal(request, path):
    """The file is ours alone, or the app's in this journal mode."""
    if request.param != "ours":
        ask(path, f"PRAGMA journal_mode = {request.param}", "CREATE TABLE ledger (n)")
    return request.param


def read_every_file(path):
    for file in path.parent.glob(f"{path.name}*"):
        file.read_bytes()


def make_backup(path, *items):
    with QueueService(f"sqlite:///{path}") as service:
        service.queue("q").create_items(items)
    return path


@with_ofd_locks
def test_items_survive_a_worker_that_copies_the_folder(site, path, journal):
    site.write("""
        import shutil, tempfile

        @service.worker("backups")
        def backup(_):
            with tempfile.TemporaryDirectory() as copy:
                shutil.copytree(HERE, copy, dirs_exist_ok=True)
            note("copied")

        @service.worker("q")
        def work(n):
            service.queue("done").create_item(f"done {n}")
            note(n)

        while True:
            service.run_queues()
            time.sleep(0.01)
    """)
    with QueueService(site.url) as service:
        service.queue("backups").create_item(None)
    runner = site.start("python", site.app, app=False)
    site.wait_for_notes()
    for n in range(3):
        with QueueService(site.url) as service:
            service.queue("q").create_item(n)
        site.wait_for_notes(n + 2)
    done = ["done 0", "done 1", "done 2"]
    wait_until(lambda: payloads(path) == done, timeout=5)
    site.signal_all(runner, signal.SIGKILL)
    site.finish(runner)
    assert payloads(path) == done


@with_ofd_locks
def test_a_producer_that_has_read_the_files_loses_nothing(path, queue, journal):
    for n in range(3):
        queue.create_item(n)
        read_every_file(path)
        assert payloads(path) == list(range(n + 1))


@with_ofd_locks
@pytest.mark.parametrize("mode", ["delete", "wal"])
@pytest.mark.parametrize("reader", ["worker", "thread"])
def test_a_transaction_keeps_its_lock_while_the_files_are_read(path, service, mode, reader):
    ask(path, f"PRAGMA journal_mode = {mode}", "CREATE TABLE ledger (n)")
    answers = []

    @service.worker("q")
    def work(n, connection):
        connection.execute(text("INSERT INTO ledger VALUES (1)"))
        thread = threading.Thread(target=read_every_file, args=[path])
        thread.run() if reader == "worker" else (thread.start(), thread.join())
        answers.extend(ask(path, "INSERT INTO ledger VALUES (2)", timeout=0))

    work.queue.create_item(1)
    assert service.run_queues().processed == 1
    assert answers == ["database is locked"]
    assert ask(path, "INSERT INTO ledger VALUES (3)", "SELECT n FROM ledger") == [1, 3]


@with_ofd_locks
@pytest.mark.parametrize("moment", ["journal_mode", "INSERT", "COMMIT"])
def test_the_apps_first_write_is_safe_from_a_thread_that_reads_the_files(path, service, moment):
    make_backup(path, "before")
    answers = []

    def intrude():
        read_every_file(path)
        answers.append(ask(path, "CREATE TABLE ledger (n)", timeout=0))

    def trace(sql):
        if moment in sql and not answers:
            pool.submit(intrude).result()

    event.listen(service.database.engine, "connect", lambda raw, _: raw.set_trace_callback(trace))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        service.queue("q").create_item("during")
    expected = [] if moment == "journal_mode" else ["database is locked"]
    assert (answers, payloads(path)) == ([expected], ["before", "during"])


def test_no_reader_sees_a_large_transaction_whose_worker_reads_the_files(path, service):
    ask(path, "CREATE TABLE ledger (n)", "INSERT INTO ledger VALUES (1)")
    answers = []

    @service.worker("q")
    def work(n, connection):
        connection.execute(text("UPDATE ledger SET n = 2"))
        connection.execute(text("CREATE TABLE large AS SELECT zeroblob(10000000)"))
        read_every_file(path)
        answers.extend(ask(path, "SELECT n FROM ledger", timeout=0))

    work.queue.create_item(1)
    assert (service.run_queues().processed, answers) == (1, [1])


@with_ofd_locks
def test_closing_a_service_leaves_the_locks_of_the_apps_own_connection(path, url, new_url):
    with closing(sqlite3.connect(path, isolation_level=None)) as theirs:
        theirs.executescript("PRAGMA journal_mode = WAL; CREATE TABLE ledger (n)")
        for target in (url, new_url()):
            with QueueService(target) as service:
                service.queue("q").create_item(1)
        for n in range(2):
            theirs.execute("INSERT INTO ledger VALUES (1)")
            assert ask(path, "SELECT count(*) FROM ledger") == [n + 1]


def test_the_last_process_to_close_leaves_everything_in_the_file_itself(site, path):
    site.write("service.queue('q').create_item(1)")
    site.run("python", site.app, app=False)
    assert {file.name for file in path.parent.glob("0.db*")} == {"0.db", "0.db-qs-lock"}


def test_using_many_files_leaks_no_descriptors(tmp_path):
    before = len(os.listdir("/dev/fd"))
    for n in range(10):
        make_backup(tmp_path / f"{n}.db", n)
    gc.collect()
    assert len(os.listdir("/dev/fd")) <= before + 4


def test_a_fork_that_outlives_the_runner_loses_nothing(site, path, journal):
    site.write("""
        import sqlalchemy
        engine = sqlalchemy.create_engine(service.database.engine.url)

        @service.worker("q")
        def work(n):
            sqlalchemy.inspect(engine).get_table_names()  # the app has a connection open too
            if not os.fork():
                os.setsid()
                os.closerange(0, 3)
                for n in range(3):
                    wait_for(f"go{n}")
                    note(service.queue("later").create_item(n))
                os._exit(0)
            note("forked")

        work.queue.create_item(0)
        service.run_queues()
        engine.dispose()
    """)
    try:
        assert site.run("python", "-Wignore", site.app, app=False).returncode == 0
        for n in range(3):
            site.raise_flag(f"go{n}")
            site.wait_for_notes(n + 2)
            assert payloads(path) == list(range(n + 1))
    finally:
        for n in range(3):
            site.raise_flag(f"go{n}")


def test_forks_made_while_other_threads_write_can_enqueue(site, path, journal):
    site.write("""
        import threading
        queue, go = service.queue("q"), threading.Event()
        queue.create_queue()

        def produce():
            while go.wait():
                queue.create_items(["thread"] * 20)

        for _ in range(2):
            threading.Thread(target=produce, daemon=True).start()
        for n in range(8):
            go.set()
            time.sleep(0.005)
            if not (pid := os.fork()):
                signal.alarm(10)
                queue.create_item(n)
                os._exit(0)
            go.clear()
            if os.waitpid(pid, 0)[1]:
                break
        os._exit(0)
    """)
    done = site.run("python", "-Wignore", site.app, app=False)
    assert (done.stderr, [n for n in payloads(path) if n != "thread"]) == ("", list(range(8)))


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_fork_made_inside_a_transaction_is_refused_at_once_and_harms_nothing(site, path, mode):
    ask(path, f"PRAGMA journal_mode = {mode}", "CREATE TABLE ledger (n)")
    site.write("""
        @service.worker("q")
        def work(n, connection):
            connection.execute(text("INSERT INTO ledger VALUES (zeroblob(5000000))"))
            if not (pid := os.fork()):
                signal.alarm(5)
                try:
                    service.queue("later").create_item(1)
                except UsageError as error:
                    note(error)
                service.close()
                sys.exit()
            os.waitpid(pid, 0)

        work.queue.create_item(0)
        note(service.run_queues().processed)
    """)
    site.run("python", "-Wignore", site.app, app=False, timeout=20)
    refusal, processed = site.notes()
    assert ("forked during a transaction" in refusal, processed) == (True, "1")
    assert (payloads(path), ask(path, "SELECT length(n) FROM ledger")) == ([], [5000000])


def delete_the_file(path):
    path.unlink()
    return []


def delete_every_file(path):
    for file in path.parent.glob(f"{path.name}*"):
        file.unlink()
    return []


def move_a_backup_in(path):
    make_backup(path.with_name("backup"), "restored").rename(path)
    return ["restored"]


def swap_the_folder(path):
    folder = path.parent.resolve()
    (fresh := folder.with_name("fresh")).mkdir()
    make_backup(fresh / path.name, "restored")
    folder.rename(folder.with_name("old"))
    fresh.rename(folder)
    return ["restored"]


def swap_the_symlink(path):
    (fresh := path.parent.with_name("fresh")).mkdir()
    make_backup(fresh / path.name, "restored")
    path.parent.with_name("next").symlink_to(fresh)
    path.parent.with_name("next").rename(path.parent)
    return ["restored"]


@pytest.mark.parametrize(
    "change",
    [delete_the_file, delete_every_file, move_a_backup_in, swap_the_folder, swap_the_symlink],
)
class TestWhenThePathNamesAnotherFile:
    @pytest.fixture
    def url(self, backend, tmp_path):
        (tmp_path / "data").mkdir()
        (tmp_path / "current").symlink_to("data")
        return f"sqlite:///{tmp_path}/current/site.db"

    def test_a_producer_follows(self, path, queue, journal, change, caplog):
        queue.create_item("before")
        expected = change(path)
        queue.create_item("after")
        assert payloads(path) == [*expected, "after"]
        assert "was deleted or replaced" in caplog.text

    def test_a_newcomer_ignores_the_log_of_the_old_file(self, site, path, queue, change):
        queue.create_items(["before"] * 100)
        expected = change(path)
        site.write("service.queue('q').create_item('newcomer')")
        assert site.run("python", site.app, app=False).stderr == ""
        queue.create_item("after")
        assert payloads(path) == [*expected, "newcomer", "after"]

    def test_a_daemon_follows_and_says_so(self, site, url, path, change):
        site.write("service.worker('q')(lambda data: note(data))")
        make_backup(path, "before")
        daemon = site.start("queue-service", "run")
        site.wait_for_notes()
        wait_until(lambda: not payloads(path))
        expected = change(path)
        make_backup(path, "after")
        wait_until(lambda: site.notes() == ["before", *expected, "after"], timeout=10)
        daemon.terminate()
        assert "was deleted or replaced" in site.finish(daemon).stderr


@pytest.mark.parametrize("mode", ["delete", "wal"])
@pytest.mark.parametrize("moment", ["database_list", "sqlite_master", "BEGIN", "INSERT", "COMMIT"])
def test_a_write_during_which_the_file_is_replaced_follows_or_says_so(path, url, mode, moment):
    ask(path, f"PRAGMA journal_mode = {mode}", "CREATE TABLE ledger (n)")
    swaps = []

    def connect():
        connection = sqlite3.connect(path, check_same_thread=False)
        connection.set_trace_callback(lambda sql: moment in sql and swaps and swaps.pop()())
        return connection

    backup = make_backup(path.with_name("backup"), "restored")
    with QueueService(create_engine(url, creator=connect)) as service:
        service.queue("q").create_item("before")
        service.close()
        swaps.append(lambda: backup.rename(path))
        try:
            service.queue("q").create_item("during")
            acknowledged = ["during"]
        except DatabaseUnavailable as error:
            acknowledged = [] if "replaced" in str(error) else [error]
        service.queue("q").create_item("after")
    assert payloads(path) == ["restored", *acknowledged, "after"]


def test_an_enqueue_on_the_apps_connection_to_a_replaced_file_is_refused(path, engine, queue):
    ask(path, "PRAGMA journal_mode = WAL")
    with engine.begin() as connection:
        queue.create_item("before", connection=connection)
    delete_every_file(path)
    move_a_backup_in(path)
    with pytest.raises(DatabaseUnavailable, match="old file"), engine.begin() as connection:
        queue.create_item("refused", connection=connection)
    with engine.begin() as connection:
        queue.create_item("after", connection=connection)
    assert payloads(path) == ["restored", "after"]


def test_a_file_that_is_moved_aside_gets_all_its_items(path, queue):
    queue.create_item("before")
    path.rename(aside := path.with_name("aside"))
    queue.create_item("after")
    assert (payloads(aside), payloads(path)) == (["before"], ["after"])


@pytest.mark.parametrize("suffixes", [["-wal"], ["-shm"], ["-qs-lock"], ["-wal", "-shm"]])
def test_items_survive_the_deletion_of_the_files_beside_the_database(path, queue, suffixes):
    queue.create_item(0)
    for suffix in suffixes:
        os.unlink(f"{path}{suffix}")
    for n in (1, 2):
        queue.create_item(n)
        assert payloads(path) == list(range(n + 1))


@with_ofd_locks
class TestTheLogOfAKilledProcess:
    @pytest.fixture(autouse=True)
    def _killed(self, site):
        site.write("service.queue('q').create_item('before'); os._exit(0)")
        site.run("python", site.app, app=False)

    @pytest.mark.parametrize("has_index", [True, False])
    def test_is_never_applied_to_another_file(self, path, queue, has_index):
        if not has_index:
            os.unlink(f"{path}-shm")
        move_a_backup_in(path)
        with pytest.raises(SetupError, match="written for another file"):
            queue.create_item("after")
        os.unlink(f"{path}-wal")
        queue.create_item("after")
        assert payloads(path) == ["restored", "after"]

    def test_is_applied_in_a_copy_of_the_folder(self, path, tmp_path_factory):
        copy = shutil.copytree(path.parent, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
        assert payloads(make_backup(copy / path.name, "after")) == ["before", "after"]


def test_an_engine_whose_creator_opens_another_file_is_judged_by_that_file(url, path):
    def engine_on(name):
        return create_engine(url, creator=lambda: sqlite3.connect(name, check_same_thread=False))

    with QueueService(engine_on(real := path.with_name("real"))) as service:
        service.queue("q").create_item(1)
    assert (payloads(real), list(path.parent.glob(f"{path.name}*"))) == ([1], [])
    with pytest.raises(SetupError, match="in-memory"):
        QueueService(engine_on(":memory:")).migrate()


def test_a_sqlite_that_is_too_old_is_refused_at_first_use(queue, path, monkeypatch):
    monkeypatch.setattr(sqlite3.dbapi2, "sqlite_version_info", (3, 31, 1))
    with pytest.raises(SetupError, match=r"SQLite 3\.32 or later"):
        queue.create_item(1)
    assert not path.exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
class TestTwoUsersOfOneGroup:
    GROUP = 54320

    @pytest.fixture
    def path(self, backend):
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "site.db")).touch()
            for each, mode in [(folder, 0o770), (path, 0o660)]:
                os.chown(each, 54321, self.GROUP)
                os.chmod(each, mode)
            yield path

    def run_as(self, user, path, code):
        script = f"""
            import os, sqlite3
            from queue_service import QueueService
            QueueService("memory://").queue("q").create_item(0)  # import while we may
            os.setgroups([{self.GROUP}]), os.setgid({user}), os.setuid({user})
            queue = QueueService("sqlite:///{path}").queue("q")
            {code}
            os._exit(0)  # this leaves the -wal and -shm files behind
        """
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, "-c", dedent(script)]
            return subprocess.run(command, env={"TMPDIR": scratch}, capture_output=True, text=True)

    def test_share_a_file(self, path):
        for user in (54321, 54322, 54321):
            assert self.run_as(user, path, f"queue.create_item({user})").stderr == ""
        assert payloads(path) == [54321, 54322, 54321]

    def test_are_told_when_the_apps_own_log_shuts_one_out(self, path):
        script = "PRAGMA journal_mode = WAL; CREATE TABLE ledger (n)"
        self.run_as(54321, path, f"(app := sqlite3.connect('{path}')).executescript({script!r})")
        assert "chmod g+s" in self.run_as(54322, path, "queue.create_item(1)").stderr
