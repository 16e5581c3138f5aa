from importlib.util import find_spec

from sqlalchemy import make_url


def database_at(text):
    """An entry of Django's DATABASES for one of SQLAlchemy's URLs."""
    url = make_url(text)
    name = url.get_backend_name()
    if name == "mysql" and not find_spec("MySQLdb"):  # Django's own driver needs a compiler.
        import pymysql

        pymysql.install_as_MySQLdb()
    return {
        "ENGINE": f"django.db.backends.{'sqlite3' if name == 'sqlite' else name}",
        "NAME": url.database,
        "USER": url.username or "",
        "PASSWORD": url.password or "",
        "HOST": url.host or "",
        "PORT": url.port or "",
    }
