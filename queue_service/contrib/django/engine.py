"""An engine whose connections Django opens, so that they have all of its settings and adapters."""

import threading
from typing import Any

from django.db import DEFAULT_DB_ALIAS, Error, connections
from sqlalchemy import URL, Engine, NullPool, create_engine

from queue_service.backends.sql import urls
from queue_service.errors import SetupError

_PSYCOPG_PREPARE_THRESHOLD = 5
_DRIVERS = {
    "sqlite3": "sqlite+pysqlite",
    "psycopg": "postgresql+psycopg",
    "psycopg2": "postgresql+psycopg2",
    "MySQLdb": "mysql+mysqldb",
    "pymysql": "mysql+pymysql",
}


def of_default_database() -> urls.Resolved:
    wrapper: Any = connections[DEFAULT_DB_ALIAS]
    url = _url_of(wrapper)
    plain = create_engine(url, creator=_connect, poolclass=NullPool)
    first_use = threading.Lock()

    # SQLAlchemy sets up each connection of its own engines, and on SQLite would replace some of
    # Django's SQL functions. So it gets only one, from which it learns about the server.
    def connect() -> Any:
        with first_use:
            if plain.dialect.server_version_info is None:
                plain.connect().close()
        return _connect()

    return urls.of_engine(Engine(NullPool(connect), plain.dialect, url))


def _url_of(wrapper: Any) -> URL:
    """It names the driver, and the database in messages. Nothing connects with it."""
    settings, module = wrapper.settings_dict, getattr(wrapper, "Database", None)
    driver = _DRIVERS.get(getattr(module, "__name__", "").partition(".")[0])
    if driver is None:
        raise SetupError(
            f"The default database has the ENGINE {settings['ENGINE']}, and queue-service needs"
            " Django's own for SQLite, PostgreSQL or MySQL, or one that is built on them."
        )
    if wrapper.vendor == "sqlite":
        name = ":memory:" if wrapper.is_in_memory_db() else str(settings["NAME"])
        if name.startswith("file:"):
            name = name.removeprefix("file:").partition("?")[0]
        return URL.create(driver, database=name)
    return URL.create(driver, host=settings["HOST"] or None, database=settings["NAME"])


def _connect() -> Any:
    wrapper: Any = connections.create_connection(DEFAULT_DB_ALIAS)
    options = {**wrapper.settings_dict["OPTIONS"]}
    options.pop("pool", None)  # We keep these connections in a pool of our own.
    if wrapper.Database.__name__ == "psycopg" and not options.get("server_side_binding"):
        # Django turns this off in case there is a pooler, which we detect. Its cursors ignore it.
        options.setdefault("prepare_threshold", _PSYCOPG_PREPARE_THRESHOLD)
    wrapper.settings_dict = {**wrapper.settings_dict, "OPTIONS": options, "AUTOCOMMIT": True}
    try:
        wrapper.connect()
    except Error as error:
        raise (error.__cause__ or error) from None  # We classify the driver's errors.
    return wrapper.connection
