"""An app's own async engine."""

from sqlalchemy import make_url

ASYNC_DRIVERS = {"sqlite": "aiosqlite", "postgresql": "asyncpg", "mysql": "aiomysql"}


def async_url(url):
    name = make_url(url).get_backend_name()
    named = make_url(url).set(drivername=f"{name}+{ASYNC_DRIVERS[name]}")
    return named.render_as_string(hide_password=False)
