"""Stores what became of claimed items. Every change checks the holder's token, never the clock."""

from collections.abc import Sequence
from itertools import groupby

import msgspec
from sqlalchemy import BigInteger, bindparam, case, func, literal_column, null, select

from queue_service.backends.records import KEPT_ERRORS, Action, Change, StoredError
from queue_service.backends.sql import failures, history, limits, queues
from queue_service.backends.sql.expressions import (
    NOW,
    among,
    as_bytes,
    delete_by_id,
    number,
    update_by_id,
    using_index,
    values_of,
)
from queue_service.backends.sql.tables import items
from queue_service.backends.sql.transaction import Transaction
from queue_service.times import micros

_c = items.c
_ZERO, _DELAY = literal_column("0", BigInteger), number("delay")
_IN_QUEUE = _c.queue == bindparam("name")
_HELD = among(_c.id, "ids") & (_c.token == number("holder"))

_DELETE = delete_by_id(items).where(among(_c.id, "ids"))
_DELETE_HELD = delete_by_id(items).where(_HELD)
_IDS = select(_c.id).where(_IN_QUEUE).limit(number("limit"))
_UNLEASED_IDS = _IDS.where(_c.token.is_(None)).with_for_update()

_UPDATE = update_by_id(items).where(_HELD)
_RENEW = _UPDATE.values(expire=NOW + _DELAY)
_CLEAR_ATTEMPTS = _UPDATE.values(attempts=_ZERO, errors=null())
_RELEASE = _UPDATE.values(
    token=null(),
    suspect=_ZERO,
    expire=case((_DELAY > _ZERO, NOW + _DELAY), else_=_ZERO),
    due=case((_DELAY > _ZERO, NOW + _DELAY), else_=_c.due),
)
_LAST_PRECEDENCE = select(func.max(_c.precedence)).where(_IN_QUEUE, _c.expire == _ZERO)
_REQUEUE = _RELEASE.values(
    queue=bindparam("name"),
    position=number("back"),
    precedence=case((_c.precedence < number("last"), number("last")), else_=_c.precedence),
)
_ERRORS = using_index(select(_c.id, as_bytes(_c.errors)).where(_HELD).with_for_update(), items)
_STORE_ERRORS = _RELEASE.values(values_of(items, "attempts", "errors", "suspect"))


def end_items(
    tx: Transaction, ids: list[int], *, token: int | None = None, failed: bool = False
) -> int:
    """The one function through which every item leaves its queue. It returns how many did.

    With a `token`, only items that are leased under it end. `failed` ones are kept elsewhere.
    """
    if not ids:
        return 0
    if failed:
        failures.keep(tx, ids)
    return tx.change(_DELETE if token is None else _DELETE_HELD, ids=ids, holder=token)


def end_some(tx: Transaction, queue: str, limit: int, *, spare_leased: bool = False) -> int:
    ids = tx.column(_UNLEASED_IDS if spare_leased else _IDS, name=queue, limit=limit)
    end_items(tx, ids)
    return len(ids)


def record(tx: Transaction, changes: Sequence[Change]) -> list[int]:
    """Make the changes, and return for each how many of its items were still its holder's."""
    failed = [change for change in changes if change.outcome.action in (Action.RETRY, Action.FAIL)]
    stored = {
        (token, item_id)
        for token, own in groupby(failed, lambda change: change.token)
        for item_id in _store_errors(tx, token, list(own))
    }
    matched = [_apply(tx, change, stored) for change in changes]
    history.record(tx, changes, matched)
    return matched


def clear_attempts(tx: Transaction, token: int, item_id: int) -> bool:
    """Work that commits in steps does this with each. It returns False if the lease is lost."""
    return bool(tx.change(_CLEAR_ATTEMPTS, holder=token, ids=[item_id]))


def _apply(tx: Transaction, change: Change, stored_errors: set[tuple[int, int]]) -> int:
    queue, token, ids, outcome, duration = change
    delay = micros(outcome.delay or 0)
    match outcome.action:
        case Action.DONE:
            return end_items(tx, ids, token=token)
        case Action.COMMITTED:
            return len(ids)
        case Action.RETRY | Action.FAIL:
            return sum((token, item_id) in stored_errors for item_id in ids)
        case Action.RENEW | Action.LAPSE:
            if duration is None:
                limits.note_lease(tx, queue, delay)
            return tx.change(_RENEW, holder=token, ids=ids, delay=delay)
        case Action.RELEASE | Action.SUSPEND:
            if outcome.action is Action.SUSPEND and delay:
                queues.suspend(tx, queue, delay)
                delay = 0
            tx.announce()
            return tx.change(_RELEASE, holder=token, ids=ids, delay=delay)
        case Action.REQUEUE:
            # It goes behind every ready item, and gives up priority if it must.
            name = outcome.move_to or queue
            [last] = tx.column(_LAST_PRECEDENCE, name=name)
            place = {"back": tx.now() + delay + 1, "last": -(2**62) if last is None else last}
            return tx.change(_REQUEUE, holder=token, ids=ids, name=name, delay=delay, **place)
    return 0


def _store_errors(tx: Transaction, token: int, changes: list[Change]) -> list[int]:
    """Record failed attempts, and return the ids of the items that were still this holder's."""
    outcomes = {item_id: change.outcome for change in changes for item_id in change.ids}
    earlier, now = tx.mapping(_ERRORS, holder=token, ids=list(outcomes)), tx.now()
    for item_id, stored in earlier.items():
        outcome = outcomes[item_id]
        errors = [*failures.read_errors(stored), StoredError(outcome.attempt, now, outcome.error)]
        del errors[1 : max(1, len(errors) - KEPT_ERRORS + 1)]
        tx.run(
            _STORE_ERRORS,
            holder=token,
            ids=[item_id],
            delay=micros(outcome.delay or 0),
            attempts=outcome.attempt,
            errors=msgspec.json.encode(errors),
            suspect=int(outcome.isolate),
        )
    end_items(tx, [n for n in earlier if outcomes[n].action is Action.FAIL], failed=True)
    return list(earlier)
