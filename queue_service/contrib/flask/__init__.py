"""A service for a Flask app whose models are Flask-SQLAlchemy's."""

from importlib.util import find_spec

from queue_service.errors import SetupError

if not find_spec("flask_sqlalchemy"):
    raise SetupError(
        "FlaskService needs Flask-SQLAlchemy. Install queue-service with its [flask] extra."
    )

from queue_service.contrib.flask.service import FlaskService

__all__ = ["FlaskService"]
