"""The rows of a `QuerySet`, in the order of their primary keys."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import msgspec
from django.db.models import F, QuerySet
from django.db.models import query as iterables

from queue_service.batch.sources.base import Page, ReadContext, Source, SourceError


class QuerySetRows(Source[Any]):
    """Each page is a query of its own, which starts after the last key of the one before."""

    def __init__(self, rows: QuerySet[Any]) -> None:
        query = rows.query
        has_window = any(each.contains_over_clause for each in query.annotations.values())
        if query.is_sliced or query.combinator or query.distinct_fields or has_window:
            raise SourceError(
                "A QuerySet with a slice, a union, distinct fields or a window function cannot be"
                " read in pages. Use it as a subquery, as in Model.objects.filter(pk__in=...)."
            )
        # The effect of `reverse` outlasts `order_by`.
        self._rows = (rows if query.standard_ordering else rows.reverse()).order_by("pk")
        #: Django has no public way to ask what `values` or `values_list` has made of the rows.
        self._shape = rows._iterable_class
        self._has_objects = issubclass(self._shape, iterables.ModelIterable)
        fields = rows.model._meta.pk_fields
        self._key = {f"qs_key_{n}": F(field.attname) for n, field in enumerate(fields)}

    def start(self, context: ReadContext) -> tuple[Any, int]:
        rows = self._rows.order_by()
        total = rows.values("pk").distinct().count()
        may_differ = not self._has_objects or rows.query.annotation_select
        if may_differ and rows.count() != total:
            raise SourceError(
                "These values() or annotations do not have one row for each object, so no key tells"
                " where to go on. Select the model that has one object for each row. If a filter"
                " only repeats rows, add distinct()."
            )
        return None, total

    def read(self, context: ReadContext, cursor: Any, limit: int) -> Page:
        found: dict[tuple[Any, ...], Any] = {}
        after = cursor
        while wanted := limit - len(found):  # A join may repeat an object, which we give once.
            page = self._keyed_rows(after, wanted)
            for after, row in page:
                found.setdefault(after, row)
            if len(page) < wanted:
                break
        keys = list(found)

        def as_json(index: int) -> list[Any]:
            return [msgspec.to_builtins(part, enc_hook=str) for part in keys[index]]

        def label(index: int) -> Any:
            return as_json(index) if len(self._key) > 1 else as_json(index)[0]

        return Page(list(found.values()), label, lambda count: as_json(count - 1))

    def _keyed_rows(self, after: Any, limit: int) -> list[tuple[tuple[Any, ...], Any]]:
        rows, size = self._rows, len(self._key)
        if after is not None:
            rows = rows.filter(pk__gt=tuple(after) if size > 1 else after[0])
        if self._has_objects:
            return [(row.pk if size > 1 else (row.pk,), row) for row in rows[:limit]]
        rows = rows.annotate(**self._key)
        if self._shape is iterables.ValuesIterable:
            return [(tuple(map(row.pop, self._key)), row) for row in rows[:limit]]
        rows._iterable_class = iterables.ValuesListIterable
        return [(row[-size:], self._as_asked(row[:-size])) for row in rows[:limit]]

    def _as_asked(self, values: tuple[Any, ...]) -> Any:
        if self._shape is iterables.NamedValuesListIterable:
            return self._named(*values)
        return values[0] if self._shape is iterables.FlatValuesListIterable else values

    @cached_property
    def _named(self) -> Any:
        return type(self._rows.first())
