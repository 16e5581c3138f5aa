"""How an app's engine connects, beyond what its URL says. SQLAlchemy has no public way to ask."""

import inspect
from typing import Any

from sqlalchemy import Engine

_BUILT_IN = ("create_engine.", "only_once.", "DefaultDialect.")


def customisations(engine: Engine, *, global_listeners: bool = True) -> list[str]:
    """Which of `connect_args`, a `creator` and connect `listeners` the engine has."""
    pool: Any = engine.pool
    found = []
    if getattr(pool._creator, "__qualname__", "") != "create_engine.<locals>.connect":
        found.append("creator")
    elif (
        inspect.getclosurevars(pool._creator).nonlocals["cparams"]
        != engine.dialect.create_connect_args(engine.url)[1]
    ):
        found.append("connect_args")
    events = pool.dispatch.connect, engine.dialect.dispatch.do_connect
    listeners = [one for each in events for one in (each if global_listeners else each.listeners)]
    if any(not getattr(one, "__qualname__", "").startswith(_BUILT_IN) for one in listeners):
        found.append("listeners")
    return found
