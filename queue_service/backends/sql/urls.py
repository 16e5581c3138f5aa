"""Turns what the user names as a database into an engine, without connecting."""

import os
from typing import Any, NamedTuple

from sqlalchemy import URL, Engine, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, NoSuchModuleError

from queue_service.backends.memory import MemoryFolder
from queue_service.backends.sql.dialects.base import Dialect
from queue_service.backends.sql.dialects.mysql import MySQL
from queue_service.backends.sql.dialects.postgresql.dialect import PostgreSQL
from queue_service.backends.sql.dialects.sqlite.dialect import SQLite
from queue_service.backends.sql.dialects.sqlite.location import IN_MEMORY
from queue_service.backends.sql.engines import customisations
from queue_service.errors import SetupError


class Resolved(NamedTuple):
    """Unlike other targets, it may be an in-memory SQLite, whose one connection we borrow."""

    engine: Engine
    dialect: Dialect


Target = str | URL | Engine | Resolved

_DIALECTS: dict[str, type[Dialect]] = {
    "sqlite": SQLite,
    "postgres": PostgreSQL,
    "postgresql": PostgreSQL,
    "mysql": MySQL,
    "mariadb": MySQL,
}
_ASYNC_DRIVERS = {"aiosqlite", "asyncpg", "psycopg_async", "aiomysql", "asyncmy"}
_EXAMPLES = (
    "sqlite:////srv/site/site.db, postgresql://user:password@host/name, "
    "mysql://user:password@host/name or memory://"
)


def resolve(target: Target) -> tuple[Engine, Dialect]:
    if isinstance(target, Resolved):
        return target
    target = getattr(target, "sync_engine", target)
    if isinstance(target, Engine):
        engine, dialect = _like_async(target) if target.dialect.is_async else of_engine(target)
    else:
        engine, dialect = _from_url(target)
    if isinstance(dialect, SQLite) and dialect.is_in_memory:
        raise SetupError(IN_MEMORY)
    return engine, dialect


def of_engine(engine: Engine) -> Resolved:
    return Resolved(engine, dialect_of(engine.url)(engine.url, own_engine=False))


def _like_async(theirs: Engine) -> tuple[Engine, Dialect]:
    """Our connections are sync, so they can follow an async engine only as far as its URL."""
    engine, dialect = _from_url(
        theirs.url,
        echo=theirs.echo,
        logging_name=theirs.logging_name,
        hide_parameters=theirs.hide_parameters,
        execution_options=theirs.get_execution_options(),
        json_serializer=getattr(theirs.dialect, "_json_serializer", None),
        json_deserializer=getattr(theirs.dialect, "_json_deserializer", None),
    )

    @event.listens_for(engine, "do_connect")
    def refuse_what_would_be_lost(*_: Any) -> None:
        if lost := customisations(theirs, global_listeners=False):
            raise SetupError(
                f"The AsyncEngine of {display(theirs.url)} has {' and '.join(lost)}, which our"
                " sync connections cannot use. Give QueueService a sync Engine or a URL with the"
                " same settings. You can still pass an AsyncSession as connection=."
            )

    return engine, dialect


def _from_url(target: Any, **options: Any) -> tuple[Engine, Dialect]:
    url = _parse(target)
    if url.drivername == "memory":
        folder = MemoryFolder()
        url = URL.create("sqlite", database=os.path.join(folder.path, "memory.db"))
        return create_engine(url), SQLite(url, own_engine=True, folder=folder)
    kind = dialect_of(url)
    driver = url.drivername.partition("+")[2]
    if not driver or driver in _ASYNC_DRIVERS:
        url = url.set(drivername=kind.default_driver)
    if driver == "asyncpg":
        renamed = {"sslmode": url.query["ssl"]} if "ssl" in url.query else {}
        only_its_own = ["ssl", "prepared_statement_cache_size"]
        url = url.difference_update_query(only_its_own).update_query_dict(renamed)
    dialect = kind(url, own_engine=True)
    return _create_engine(url, dialect, **options), dialect


def display(url: URL) -> str:
    """The URL without its secrets, which the query string may hold too."""
    return url.set(query={}).render_as_string(hide_password=True)


def _parse(target: Any) -> URL:
    # The text is never echoed: a password in a malformed URL cannot be found and hidden.
    try:
        url = make_url(target)
    except (ArgumentError, ValueError):
        raise SetupError(
            f"The database is neither an Engine nor a valid URL. Write it like {_EXAMPLES}."
        ) from None
    if "@" in (url.host or "") or (url.host and "@" in (url.database or "")):
        raise SetupError("The database URL has a stray @. In a password, write it as %40.")
    return url


def dialect_of(url: URL) -> type[Dialect]:
    name = url.get_backend_name()
    if name not in _DIALECTS:
        raise SetupError(f"{name!r} databases are not supported. Use a URL like {_EXAMPLES}.")
    return _DIALECTS[name]


def _create_engine(url: URL, dialect: Dialect, **options: Any) -> Engine:
    try:
        defaults = dialect.connect_args(url.get_driver_name())
        connect_args = {key: defaults[key] for key in defaults if key not in url.query}
        return create_engine(url, connect_args=connect_args, **options)
    except ImportError as error:
        extra, _, our_driver = dialect.default_driver.partition("+")
        is_ours = url.get_driver_name() == our_driver
        remedy = f"queue-service with its [{extra}] extra" if is_ours else "it"
        raise SetupError(
            f"The driver for {display(url)} is missing ({error}). Install {remedy}."
        ) from None
    except (ArgumentError, NoSuchModuleError, ValueError):
        raise SetupError(f"{display(url)} is not usable. Write it like {_EXAMPLES}.") from None
