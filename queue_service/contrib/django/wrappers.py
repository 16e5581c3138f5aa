"""Changes for a while what one of Django's `DatabaseWrapper`s knows of its transaction."""

from collections.abc import Callable
from typing import Any

#: While a wrapper is overridden, this attribute of it has its real state.
_REAL = "_queue_service_real_state"


def override(wrapper: Any, **attributes: Any) -> Callable[[], None]:
    """Give it these attributes, and no savepoints, callbacks or errors. Return what undoes that."""
    state = vars(wrapper)
    attributes = {
        "atomic_blocks": [],
        "savepoint_ids": [],
        "commit_on_exit": True,
        "run_on_commit": [],
        "needs_rollback": False,
        "rollback_exc": None,
        "closed_in_transaction": False,
        "errors_occurred": False,
        "health_check_enabled": False,
        _REAL: state.get(_REAL) or dict(state),
        **attributes,
    }
    earlier = {name: state[name] for name in attributes if name in state}
    state.update(attributes)

    def restore() -> None:
        for name in attributes.keys() - earlier:
            del state[name]
        state.update(earlier)

    return restore


def real_connection(wrapper: Any) -> tuple[Any, bool]:
    """The driver's connection that Django opened itself, and whether it is in a transaction."""
    state = vars(wrapper).get(_REAL) or vars(wrapper)
    return state["connection"], state["in_atomic_block"] or not state["autocommit"]
