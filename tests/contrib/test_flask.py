import subprocess
import sys
from dataclasses import dataclass
from textwrap import dedent

import pytest
from flask import Flask, current_app, g, url_for
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import inspect, text, update
from sqlalchemy.orm import Mapped, mapped_column

from queue_service import QueryRows, SetupError
from queue_service.contrib.flask import FlaskService
from queue_service.testing import Harness
from queue_service.web import create_app, progress_path
from tests.support.site import BIN

on_sqlite = pytest.mark.only("sqlite")
db = SQLAlchemy()
ENGINES = []


class Entry(db.Model):
    n: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    note: Mapped[int] = mapped_column(default=0)


class Elsewhere(db.Model):
    __bind_key__ = "other"
    n: Mapped[int] = mapped_column(primary_key=True)


def make_app(url, other="sqlite://"):
    app = Flask("site")
    app.config.update(SQLALCHEMY_DATABASE_URI=url, SQLALCHEMY_BINDS={"other": other})
    db.init_app(app)
    with app.app_context():
        ENGINES.extend(db.engines.values())
    return app


@pytest.fixture(autouse=True)
def _close_engines():
    yield
    while ENGINES:
        ENGINES.pop().dispose()


@pytest.fixture
def app(url, new_url):
    app = make_app(url, new_url())
    with app.app_context():
        db.create_all()
    return app


@pytest.fixture
def service(app):
    with FlaskService() as service:
        service.init_app(app, db)
        yield service


@pytest.fixture
def entries(app):
    def read():
        with app.app_context():
            return [entry.n for entry in Entry.query.order_by(Entry.n)]

    return read


@on_sqlite
def test_every_call_has_an_app_context_of_its_own(service):
    seen = []

    def look(*_):
        seen.append((current_app.name, g.get("used")))
        g.used = True

    async def look_async():
        look()

    service.worker("q")(lambda data: look()).queue.create_items([1, 2])
    service.task(look_async).enqueue()
    service.cron(name="hook")(lambda: look())
    service.operation(name="step")(look)
    service.batch_finished(name="end")(lambda outcome: look())
    service.batch("Batch", finished="end").add_operation("step").add_operation("step").start()
    assert service.run_cron().ok
    assert seen == [("site", None)] * 7


@pytest.mark.parametrize("fails", [False, True])
def test_the_sites_own_code_commits_with_the_item(service, app, entries, fails):
    mail = service.queue("mail")

    @service.task(max_attempts=1)
    def task(session):
        assert db.session() is session
        db.session.add(Entry(n=1))
        db.session.commit()
        db.session.add(Entry(n=2))
        with app.app_context():
            db.session.add(Entry(n=Entry.query.count() + 1))
        mail.create_item("ended", connection=db.session)
        assert not fails

    task.enqueue()
    service.run_queues()
    assert (entries(), mail.number_of_items()) == (([], 0) if fails else ([1, 2, 3], 1))


def test_a_step_undoes_a_bad_row_that_was_written_through_db_session(service, entries):
    @service.operation
    def fill(context):
        context.each([*range(30), 7, 30], lambda n: db.session.add(Entry(n=n)), max_errors=1)

    @service.operation
    def thin_out(context):
        context.each(QueryRows(db.select(Entry).where(Entry.n > 2)), db.session.delete)

    batch_id = service.batch("Batch").add_operation(fill).add_operation(thin_out).start()
    progress = service.process_batch(batch_id, None)
    assert (progress.state, progress.error_count, entries()) == ("succeeded", 1, [0, 1, 2])


def in_own_context():
    with current_app.app_context():
        db.session.add(Entry(n=2))


WRITES = [
    lambda: db.session.add(Entry(n=2)),
    lambda: (db.session.add(Entry(n=2)), db.session.flush()),
    lambda: setattr(db.session.get(Entry, 1), "note", 1),
    lambda: db.session.delete(db.session.get(Entry, 1)),
    lambda: db.session.execute(update(Entry).values(note=1)),
    lambda: db.session.execute(text("/* tag */ DELETE\nFROM entry")),
    lambda: db.session.add(Elsewhere(n=1)),
    in_own_context,
    lambda: (db.session.add(Entry(n=2)), db.session.remove()),
]
NO_LOSS = [
    lambda: db.session.get(Entry, 1, with_for_update=True),
    lambda: db.session.execute(text("WITH t AS (SELECT 1) SELECT replace('a', 'a', 'update ')")),
    lambda: setattr(db.session.get(Entry, 1), "note", 0),
    lambda: (db.session.add(Entry(n=3)), db.session.flush(), db.session.rollback()),
    lambda: (db.session.add(Entry(n=4)), db.session.commit(), Entry.query.all()),
]


@on_sqlite
def test_a_call_that_leaves_writes_uncommitted_fails_once_and_says_why(service, app, entries):
    with app.app_context():
        db.session.add(Entry(n=1))
        db.session.commit()
    worker = service.worker("q")(lambda n: [*WRITES, *NO_LOSS][n]() and None)
    worker.queue.create_items(range(len(WRITES) + len(NO_LOSS)))
    service.cron(name="hook")(lambda: WRITES[0]())
    report = service.run_cron()
    assert (report.processed, report.retried, report.hooks_failed) == (len(NO_LOSS), 0, 1)
    failed = worker.queue.failed_items()
    assert sorted(item.data for item in failed) == list(range(len(WRITES)))
    assert all("parameter named session" in item.errors[-1].text for item in failed)
    assert entries() == [1, 4]


@on_sqlite
@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("ending", ["commit", "remove", "close", "rollback"])
def test_the_apps_own_teardown_neither_hides_lost_writes_nor_has_saved_ones_fail(
    app, entries, ending, is_early
):
    with FlaskService() as service:
        steps = [
            lambda: service.init_app(app, db),
            lambda: app.teardown_appcontext(lambda _: getattr(db.session, ending)()),
        ]
        for step in steps[::-1] if is_early else steps:
            step()
        service.task(name="t")(lambda: db.session.add(Entry(n=1))).enqueue()
        failed = service.run_queues().failed
    assert (failed, entries()) == ((0, [1]) if ending == "commit" else (1, []))


@pytest.mark.parametrize(
    ("sql", "options"),
    [
        ("DELETE FROM entry", {}),
        ("DELETE FROM entry", {"isolation_level": "AUTOCOMMIT"}),
        ("WITH one AS (SELECT 1) DELETE FROM entry", {}),
        ("DROP TABLE entry", {}),
    ],
)
def test_a_statement_fails_its_call_exactly_if_it_is_lost(service, app, backend, sql, options):
    if backend == "mysql":  # MariaDB has no WITH before a DELETE.
        sql = sql.removeprefix("WITH one AS (SELECT 1) ")

    @service.task
    def task():
        db.session.connection(execution_options=options)
        db.session.execute(text(sql))

    with app.app_context():
        db.session.add(Entry(n=1))
        db.session.commit()
    task.enqueue()
    failed = service.run_queues().failed
    with app.app_context():
        assert failed == (inspect(db.engine).has_table("entry") and Entry.query.count())


@on_sqlite
def test_remove_drops_uncommitted_writes_within_a_transaction_too(service, entries):
    @service.task
    def task(session):
        for n in range(4):
            db.session.add(Entry(n=n))
            db.session.commit() if n % 2 else db.session.flush()
            db.session.remove()

    task.enqueue()
    assert (service.run_queues().ok, entries()) == (True, [1, 3])


@on_sqlite
def test_an_error_that_cannot_be_changed_passes_through_the_app_context(service):
    @dataclass(frozen=True)
    class Declined(Exception):
        code: int

    @service.task(max_attempts=1)
    def task():
        raise Declined(402)

    task.enqueue()
    assert service.run_queues().problems[0].endswith("Declined: 402")


def test_a_model_on_another_database_is_refused_within_a_transaction(service):
    service.task(name="t", max_attempts=1)(lambda session: db.session.add(Elsewhere(n=1))).enqueue()
    assert "One transaction cannot span both" in service.run_queues().problems[0]


@on_sqlite
def test_a_step_that_the_progress_page_runs_builds_the_sites_urls(service, app):
    app.config["SERVER_NAME"] = "example.org"
    app.add_url_rule("/members", "members")
    service.operation(name="link")(lambda context: context.results.append(url_for("members")))
    batch_id = service.batch("Batch").add_operation("link").start()
    client = create_app(service, token="t" * 32).test_client()
    client.set_cookie("qs_csrf", "same")
    client.post(progress_path(service, batch_id), data={"csrf": "same"})
    assert service.batch_results(batch_id) == ["http://example.org/members"]


@on_sqlite
def test_it_follows_the_latest_app_and_works_in_the_harness(service, new_url, entries):
    task = service.task(name="t")(lambda session: db.session.add(Entry(n=1)))
    service.init_app(second := make_app(new_url()), db)
    with second.app_context(), Harness(service, db.engine) as harness:
        db.create_all(None)
        task.enqueue()
        harness.drain()
        assert (Entry.query.count(), entries()) == (1, [])
        db.session.remove()
        db.engine.dispose()


def test_an_app_on_an_in_memory_sqlite_is_tested_within_its_sessions_transaction():
    service = FlaskService()
    service.init_app(app := make_app("sqlite://"), db)
    task = service.task(name="t")(lambda session: db.session.add(Entry(n=1)))
    with app.app_context():
        db.create_all()
        with Harness(service, db.session) as harness:
            task.using(connection=db.session).enqueue()
            harness.drain()
            assert Entry.query.count() == 1
        db.session.rollback()
        assert Entry.query.count() == 0


@pytest.fixture(params=["stored", "in memory"])
def tested_app(request, app, service):
    if request.param == "in memory":
        service.init_app(app := make_app("sqlite://"), db)
    with app.app_context():
        db.create_all()
        with Harness(service, db.session) as harness:
            yield app, harness


def test_in_a_tests_transaction_a_plain_call_shares_it_and_cannot_end_it(service, tested_app):
    @service.task
    def read():
        write.enqueue(Entry.query.count() + 1)

    @service.task
    def write(n: int):
        for end in (db.session.rollback, db.session.commit):
            db.session.add(Entry(n=n))
            db.session.flush()
            end()

    db.session.add(Entry(n=1))
    db.session.flush()
    read.enqueue()
    assert (tested_app[1].drain().processed, Entry.query.count()) == (2, 2)
    db.session.rollback()
    assert Entry.query.count() == 0


def test_the_harness_goes_on_after_a_view_has_committed_the_tests_session(service, tested_app):
    app, harness = tested_app
    task = service.task(name="t")(lambda session: db.session.add(Entry(n=Entry.query.count())))

    @app.post("/")
    def view():
        task.using(connection=db.session).enqueue()
        db.session.commit()
        return ""

    for count in (1, 2):
        assert app.test_client().post("/").status_code == 200
        assert (harness.drain().processed, Entry.query.count()) == (1, count)


@on_sqlite
def test_a_wrong_set_up_is_refused_with_its_cause(app):
    service = FlaskService()
    with app.app_context():
        for options in ({}, {"connection": db.session}):
            with pytest.raises(SetupError, match=r"service\.init_app\(app, db\)"):
                service.queue("q").create_item(1, **options)
    with pytest.raises(SetupError, match=r"db\.init_app\(app\) first"):
        service.init_app(Flask("bare"), db)
    with pytest.raises(SetupError, match="from the app"):
        FlaskService("sqlite:///site.db")
    service.init_app(make_app("sqlite://"), db)
    with pytest.raises(SetupError, match="memory"):
        service.queue("q").create_item(1)


def test_importing_the_core_imports_no_framework():
    code = "import sys, queue_service.cli.main, queue_service.testing; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"flask", "django", "fastapi", "sqlalchemy.ext.asyncio"}.isdisjoint(modules)


SITE = """
    from flask import Flask
    from flask_migrate import Migrate
    from flask_sqlalchemy import SQLAlchemy
    from queue_service.contrib.flask import FlaskService

    db, service = SQLAlchemy(), FlaskService()
    db.Table("members", db.Column("id", db.Integer, primary_key=True))

    @service.task
    def greet(session):
        print("greeted")

    def create_app(file="site.db", initialised=True):
        app = Flask(__name__)
        app.config["SQLALCHEMY_DATABASE_URI"] = f"sqlite:///{file}"
        db.init_app(app)
        if initialised:
            service.init_app(app, db)
        Migrate(app, db, include_name=lambda name, *_: name != "legacy")
        with app.app_context(), db.engine.begin() as connection:
            connection.exec_driver_sql("CREATE TABLE IF NOT EXISTS legacy (n INT)")
        return app
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "shop.py").write_text(dedent(SITE))

    def run(line, expected=0):
        program, *arguments = line.split()
        done = subprocess.run(
            [BIN / program, *arguments], cwd=tmp_path, env={}, capture_output=True, text=True
        )
        assert done.returncode == expected, done.stderr
        return done.stdout + done.stderr

    return run


def test_the_commands_find_the_app_as_flask_does(run, tmp_path):
    (tmp_path / "wsgi.py").write_text("from shop import create_app\napp = create_app()")
    run("flask --app shop queue-service enqueue greet {}")
    assert run("flask queue-cron") == "greeted\n"
    run("queue-service --app wsgi:app enqueue greet {}")
    assert run("queue-cron --app shop:create_app('other.db')") == ""
    assert run("queue-cron --app shop.py") == "greeted\n"
    for app in ("shop:service", "shop:create_app(initialised=False)"):
        assert "init_app(app, db)" in run(f"queue-cron --app {app}", expected=2)


def test_flask_migrate_leaves_our_tables_alone_and_keeps_the_apps_filter(run, tmp_path):
    for line in ("queue-service migrate", "db init", "db migrate"):
        run(f"flask --app shop {line}")
    [revision] = (tmp_path / "migrations" / "versions").glob("*.py")
    assert [word in revision.read_text() for word in ("members", "qs_", "legacy")] == [1, 0, 0]
