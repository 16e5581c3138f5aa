"""The ORM session of a lent transaction. Importing this loads the ORM."""

import contextlib
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import InvalidRequestError, UnboundExecutionError
from sqlalchemy.orm import Session


def open_session(
    factory: Callable[..., Session] | None,
    connection: Callable[[], Connection],
    check_engine: Callable[[Any], None],
) -> Session:
    """A session of the app's own kind, all of whose models are bound to `connection`."""
    # A scoped_session would hand out the one session that the app goes on using.
    session: Session = getattr(factory, "session_factory", factory or Session)()
    their_bind = session.get_bind

    def get_bind(*arguments: Any, **options: Any) -> Connection:
        if factory:
            with contextlib.suppress(UnboundExecutionError):
                check_engine(their_bind(*arguments, **options).engine)
        return connection()

    session.get_bind = get_bind  # type: ignore[method-assign]
    session.join_transaction_mode = "control_fully"
    session.twophase = False  # there is one connection, and we commit it
    return session


def commit_session(session: Session) -> None:
    try:
        session.commit()
    except InvalidRequestError as error:
        # The user has committed the connection under the session, which is flushed by now.
        if not str(error).startswith("This transaction is inactive"):
            raise
