"""Runs the revisions on the connection that the library provides, or on a URL."""

from contextlib import closing

from alembic import context
from alembic.util import CommandError
from sqlalchemy import Connection

from queue_service.backends.sql.database import Database
from queue_service.backends.sql.schema import VERSION_TABLE
from queue_service.backends.sql.tables import metadata
from queue_service.errors import QueueServiceError


def run_revisions(connection: Connection) -> None:
    context.configure(
        connection=connection,
        target_metadata=metadata,
        version_table=VERSION_TABLE,
        include_name=lambda name, kind, _: kind != "table" or name in metadata.tables,
    )
    context.run_migrations()


def run_on_url() -> None:
    given = context.get_x_argument(as_dictionary=True).get("url")
    url = given or context.config.get_main_option("sqlalchemy.url")
    if not url:
        raise CommandError("Name the database: alembic -x url=sqlite:///site.db upgrade head")
    try:
        with closing(Database(url)) as database, database.altering_schema() as connection:
            run_revisions(connection)
    except QueueServiceError as error:
        raise CommandError(str(error)) from None


if context.is_offline_mode():
    raise CommandError("The revisions inspect the live database: run them without --sql.")
if "connection" in context.config.attributes:
    run_revisions(context.config.attributes["connection"])
else:
    run_on_url()
