"""The rows of a query, in the order of a key."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
from sqlalchemy import Select

from queue_service.backends.sql.keyset import Keyset
from queue_service.batch.sources.base import Page, ReadContext, Source

#: JSON cannot tell these types of key apart. A server reads any other key from its text.
_KINDS = {kind.__name__: kind for kind in (bytes, date, datetime, time, timedelta, Decimal, UUID)}


class QueryRows(Source[Any]):
    """For `context.each`. `key` is a column or a list of them. The primary key breaks its ties."""

    def __init__(self, select: Select[Any], key: Any = None) -> None:
        columns = key if isinstance(key, list | tuple) else [] if key is None else [key]
        self._keyset = Keyset(select, columns)

    def start(self, context: ReadContext) -> tuple[Any, int]:
        return None, self._keyset.count(context.session())

    def read(self, context: ReadContext, cursor: Any, limit: int) -> Page:
        after = cursor and tuple(msgspec.convert(v, _KINDS.get(kind, Any)) for kind, v in cursor)
        rows, keys = self._keyset.page(context.session(), after, limit)

        def label(index: int) -> Any:
            values = list(map(_as_json, keys[index]))
            return values if len(values) > 1 else values[0]

        def cursor_after(count: int) -> Any:
            return [(type(value).__name__, _as_json(value)) for value in keys[count - 1]]

        identities = [_as_json(one) for one in map(self._keyset.identity, keys) if one]
        # A collection that a rollback has expired would be loaded again without the query's filter.
        expires = self._keyset.loads_collections(context.session())
        return Page(rows, label, cursor_after, identities, expires)


def _as_json(value: Any) -> Any:
    return msgspec.to_builtins(value, enc_hook=str)
