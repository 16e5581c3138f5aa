import subprocess
import sys
from pathlib import Path

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import MetaData, inspect, text

from queue_service import QueueService, SetupError, include_name
from queue_service.backends.sql import claim, plain_claim, schema, tables
from tests.support.site import BIN

ROOT = Path(__file__).parents[3]


def execute(engine, *statements):
    with engine.begin() as connection:
        for statement in statements:
            connection.execute(text(statement))


def alembic(url, *arguments):
    words = [BIN / "alembic", "-x", f"url={url}", *arguments]
    subprocess.run(words, cwd=ROOT, check=True)


def test_the_code_knows_the_latest_revision():
    assert ScriptDirectory(str(ROOT / "alembic")).get_heads() == [schema.REVISION]


@pytest.mark.filterwarnings("ignore:.*expression")
def test_the_migrations_match_the_tables(service, engine):
    def compared(_, name, kind, *__):
        # On the servers, the claim index has an ending of their own: its plan is tested below.
        if name == "qs_items_group":
            return engine.name != "mysql"
        return name != "qs_items_claim" or engine.name == "sqlite"

    service.migrate()
    with engine.connect() as connection:
        options = {"version_table": schema.VERSION_TABLE, "include_object": compared}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, tables.metadata) == []
    for name, table in tables.metadata.tables.items():
        key = inspect(engine).get_pk_constraint(name)["constrained_columns"]
        assert key == [column.name for column in table.primary_key]


@pytest.mark.parametrize("analysed", ["while empty", "while full"])
def test_a_claim_reads_its_index_in_order(service, queue, engine, backend, analysed):
    analyse = {"sqlite": "ANALYZE", "postgresql": "ANALYZE", "mysql": "ANALYZE TABLE qs_items"}
    queue.create_item(0)
    for step in ("while empty", "while full"):
        if step == analysed:
            execute(engine, analyse[backend])
        queue.create_items(range(3000))
        queue.create_items(range(3000), delay=1000)

    def plans(tx):
        explain = "EXPLAIN QUERY PLAN " if backend == "sqlite" else "EXPLAIN "
        plain = plain_claim._LOCK_AND_LEASE if tx.dialect.updates_return_rows else plain_claim._LOCK
        values = dict.fromkeys(("now", "length", "holder", "isolated", "attempt"), 5)
        values |= {"name": "q", "limit": 1000}
        for statement in (claim.HEAD, claim._DUE, plain):
            sql, parameters = tx.render(statement, values)
            yield str(tx.send(explain + sql, parameters).rows)

    for plan in service.database.write(lambda tx: list(plans(tx))):
        assert "qs_items_claim" in plan
        assert not any(word in plan for word in ("TEMP B-TREE", "Sort", "filesort", "Seq Scan"))


def test_many_processes_can_start_at_once_on_an_empty_database(site, service):
    site.write("""
        import alembic.command
        note("ready")
        wait_for("go")
        service.queue("q").create_item(1)
    """)
    processes = [site.start("python", site.app, app=False) for _ in range(6)]
    site.wait_for_notes(6)
    site.raise_flag("go")
    assert [site.finish(process).stderr for process in processes] == [""] * 6
    assert service.queue("q").number_of_items() == 6


def test_alembic_itself_can_upgrade_and_downgrade(url, engine):
    with QueueService(url, auto_migrate=False) as service:
        with pytest.raises(SetupError, match="queue-service migrate"):
            service.queue("q").create_item(1)
        alembic(url, "upgrade", "head")
        assert service.queue("q").create_item(1)
    alembic(url, "downgrade", "base")
    assert inspect(engine).get_table_names() == [schema.VERSION_TABLE]


def test_an_upgrade_that_was_killed_midway_is_finished_by_the_next(url, service, engine):
    service.queue("q").create_item("kept")
    execute(engine, "DELETE FROM qs_alembic_version", "DROP TABLE qs_counts")
    with QueueService(url) as later:
        later.worker("q")(lambda data: None)
        assert later.run_queues().processed == 1


def test_an_old_runner_survives_a_newer_schema_unless_that_shuts_it_out(url, service, engine):
    service.migrate()
    execute(engine, "UPDATE qs_alembic_version SET version_num = '9000'")
    with QueueService(url) as old:
        old.migrate()
        assert old.queue("q").create_item(1)
    execute(engine, "UPDATE qs_schema SET oldest_code = '9000'")
    with QueueService(url) as old, pytest.raises(SetupError, match="Upgrade queue-service"):
        old.queue("q").create_item(1)


def test_a_host_app_keeps_its_own_alembic_history(service, engine):
    execute(
        engine,
        "CREATE TABLE alembic_version (version_num VARCHAR(32) PRIMARY KEY)",
        "INSERT INTO alembic_version VALUES ('theirs')",
    )
    service.migrate()
    with engine.connect() as connection:
        filtered = MigrationContext.configure(connection, opts={"include_name": include_name})
        assert filtered.get_current_revision() == "theirs"
        assert compare_metadata(filtered, MetaData()) == []


@pytest.mark.only("sqlite")
def test_importing_and_using_it_loads_nothing_heavy(url, service):
    service.migrate()
    script = (
        f"import sys, queue_service.cli.run; queue_service.QueueService({url!r}).run_queues();"
        "print({'alembic', 'apscheduler', 'flask', 'rich', 'sqlalchemy.orm'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_first_enqueue_may_be_in_a_revision_of_the_apps_own_alembic(url, engine, queue, tmp_path):
    (tmp_path / "versions").mkdir()
    (tmp_path / "env.py").write_text(
        "from alembic import context\n"
        "context.configure(connection=context.config.attributes['connection'])\n"
        "context.run_migrations()\n"
    )
    for name, earlier in [("a", None), ("b", "a")]:
        (tmp_path / "versions" / f"{name}.py").write_text(
            "from alembic import context, op\n"
            f"revision, down_revision = {name!r}, {earlier!r}\n"
            "def upgrade():\n"
            "    queue = context.config.attributes['queue']\n"
            "    queue.create_item(revision, connection=op.get_bind())\n"
            "    op.execute(f'CREATE TABLE {revision} (n INTEGER)')\n"
        )
    with engine.begin() as connection:
        config = Config(attributes={"connection": connection, "queue": queue})
        config.set_main_option("script_location", str(tmp_path))
        command.upgrade(config, "head")
    assert {"a", "b"} <= set(inspect(engine).get_table_names())
    assert [item.data for item in queue.claim_items(5)] == ["a", "b"]
