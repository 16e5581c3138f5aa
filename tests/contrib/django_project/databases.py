from importlib.util import find_spec

from sqlalchemy import make_url


def database_at(text):
    if text.startswith("mysql") and not find_spec("MySQLdb"):  # Django's driver needs a compiler.
        import pymysql

        pymysql.install_as_MySQLdb()
    return settings_for(text)


def settings_for(text):
    """An entry of Django's DATABASES for one of SQLAlchemy's URLs."""
    url = make_url(text)
    name = url.get_backend_name()
    return {
        "ENGINE": f"django.db.backends.{'sqlite3' if name == 'sqlite' else name}",
        "NAME": url.database,
        "USER": url.username or "",
        "PASSWORD": url.password or "",
        "HOST": url.host or "",
        "PORT": url.port or "",
    }
