"""The extension itself. It gives the service its database, and each call an app context."""

import os
from contextlib import ExitStack
from contextvars import copy_context
from typing import Any, Never

from flask import Flask, appcontext_pushed
from flask_sqlalchemy import SQLAlchemy

from queue_service.backends.sql.schema import include_name
from queue_service.contrib.flask import commands, sessions
from queue_service.errors import SetupError
from queue_service.service import QueueService

_NO_DATABASE = f"sqlite:///{os.devnull}"
_NO_APP = (
    "This FlaskService has no app yet. Call service.init_app(app, db) where the app is made, and"
    " give --app that app or its factory."
)


class FlaskService(QueueService):
    """It takes the options of `QueueService`, apart from the database and `session_factory`."""

    def __init__(self, *refused: Never, **options: Any) -> None:
        if refused or {"database", "session_factory"} & options.keys():
            raise SetupError(
                "A FlaskService gets its database and its sessions from the app. Write"
                " service = FlaskService(), and then service.init_app(app, db)."
            )
        super().__init__(_NO_DATABASE, **options)
        self.database.refusal = _NO_APP
        self._site: tuple[Flask, SQLAlchemy] | None = None
        self.around_call(self._app_context)

    def init_app(self, app: Flask, db: SQLAlchemy) -> None:
        """Use this app and its default database from now on, in place of any earlier app."""
        if not isinstance(db, SQLAlchemy) or app.extensions.get("sqlalchemy") is not db:
            raise SetupError(
                "This app does not have that Flask-SQLAlchemy. Call db.init_app(app) first, and"
                " then service.init_app(app, db)."
            )
        with app.app_context():
            engine = db.engines.get(None)
        if engine is None:
            raise SetupError("The app has no default database. Set SQLALCHEMY_DATABASE_URI.")
        self.database.close()
        try:
            self.database.move_to(engine, db.session)
        except SetupError as error:  # A test app on an in-memory SQLite works in the harness.
            self.database.move_to(_NO_DATABASE, db.session)
            self.database.refusal = str(error)
        self._site = app, db
        if app.extensions.get("queue_service") is not self:
            app.extensions["queue_service"] = self
            sessions.install(db)
            commands.add(app, db, self)
            _hide_tables_from_migrate(app)
            appcontext_pushed.connect(_hide_tables_from_migrate, app)  # Migrate may come later.

    def _app_context(self) -> ExitStack:
        if self._site is None:
            raise SetupError(_NO_APP)
        app, db = self._site
        with ExitStack() as stack:
            # The progress page runs steps within its own request, whose URLs are not the app's.
            for variable in copy_context():
                if variable.name == "flask.request_ctx":
                    stack.callback(variable.reset, variable.set(None))
            sessions.push_app_context(stack, app, db, self.database)
            return stack.pop_all()


def _hide_tables_from_migrate(app: Flask) -> None:
    """Otherwise `flask db migrate` would write a revision that drops them."""
    if migrate := app.extensions.get("migrate"):
        theirs = migrate.configure_args.get("include_name", include_name)
        if not isinstance(theirs, _BothFilters):
            migrate.configure_args["include_name"] = _BothFilters(theirs)


class _BothFilters:
    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs or include_name

    def __call__(self, *arguments: Any) -> bool:
        return include_name(*arguments) and bool(self._theirs(*arguments))
