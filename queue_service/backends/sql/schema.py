"""Checks the schema's version in plain SQL, and loads Alembic only to change it."""

import threading
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, select

from queue_service.backends.sql import tables
from queue_service.backends.sql.transaction import Transaction
from queue_service.errors import SetupError

#: The latest revision that this code knows. Revisions are numbered, so that they compare.
REVISION = "0005"
VERSION_TABLE = "qs_alembic_version"

_OLDEST_CODE = select(tables.schema.c.oldest_code)
_ALEMBIC_CONTEXT = threading.Lock()  # Alembic keeps its context in a global.


def include_name(name: str | None, type_: str, parent_names: Any) -> bool:
    """A filter for the app's own Alembic `env.py`, so that autogenerate leaves our tables be."""
    return type_ != "table" or not (name or "").startswith("qs_")


def is_current(tx: Transaction, database: str) -> bool:
    """Whether this code can use the schema as it is. A newer one usually still serves."""
    if not tx.send(tx.dialect.has_schema).rows[0][0]:
        return False
    versions = tx.send(f"SELECT version_num FROM {VERSION_TABLE}").rows
    stored: str = versions[0][0] if versions else ""
    if stored > REVISION and (needed := max(tx.column(_OLDEST_CODE))) > REVISION:
        raise SetupError(
            f"The schema in {database} needs a release that knows revision {needed}, and this"
            f" one stops at {REVISION}. Upgrade queue-service on this host."
        )
    return stored >= REVISION


def upgrade(connection: Connection, revision: str = "head") -> None:
    from alembic import command, context, op
    from alembic.config import Config

    # Our queries ignore a `schema_translate_map`, so it must not move our new tables.
    if (connection.get_execution_options().get("schema_translate_map") or {}).get(None):
        raise SetupError(
            "The engine's schema_translate_map moves tables that have no schema, but the queue's"
            " stay in the connection's default schema. To keep them there, run: queue-service"
            " --database URL migrate. To keep them elsewhere, name that schema in the URL."
        )
    package = Path(__file__).parents[2]
    in_wheel = package / "migrations"
    scripts = in_wheel if in_wheel.is_dir() else package.parent / "alembic"
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    with _ALEMBIC_CONTEXT:
        # We may be inside one of the app's own revisions, which needs those globals back.
        theirs = [(vars(module), vars(module).copy()) for module in (context, op)]
        try:
            command.upgrade(config, revision)
        finally:
            for namespace, before in theirs:
                namespace.update(before)
