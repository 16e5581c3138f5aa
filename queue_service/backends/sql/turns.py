"""Chooses the items of one claim on a queue that has groups. `groups.py` explains the tables.

Groups go in the order of their turns. Each gives a few consecutive items, and then goes to the back
of the line. The claim holds its queue's lock, so no other claim reads or changes these turns.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, starmap, takewhile
from math import ceil, inf
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import Integer, bindparam, literal_column, select

from queue_service.backends.records import ClaimedItem, ClaimRequest
from queue_service.backends.sql import groups, limits
from queue_service.backends.sql.expressions import (
    among,
    number,
    using_index,
)
from queue_service.backends.sql.tables import CLAIM_ORDER, failures, group_heads, group_turns, items
from queue_service.backends.sql.transaction import Row, Transaction

#: Backlogs of up to this many items are read together. Each longer one takes a query of its own.
_SHORT = 8
#: A claim looks at no fewer turns than the first number and, as a rule, no more than the second.
_FEWEST_TURNS, _MOST_TURNS = 16, 250
#: While other groups wait, one slot's share of a claim is divided among at least this many.
_GROUPS_PER_SLOT = 10
_MOST_DUPLICATES = 5000

_i, _t, _h = items.c, group_turns.c, group_heads.c
_IN_QUEUE = _i.queue == bindparam("name")
#: This is all that is read of an item until it is chosen.
_PLACE = select(_i.precedence, _i.position, _i.id)
_FIRST = using_index(_PLACE.where(_IN_QUEUE).order_by(*CLAIM_ORDER), items, "qs_items_claim")
_UNGROUPED = _FIRST.where(_i.expire == literal_column("0")).limit(number("limit"))
_UNGROUPED = _UNGROUPED.with_for_update(skip_locked=True)
_BACKLOG = _FIRST.where(_i.expire == number("group"), _i.precedence >= number("least"))
_BACKLOG = _BACKLOG.limit(number("limit"))
_SHORT_BACKLOGS = using_index(
    _PLACE.add_columns(_i.expire).where(_IN_QUEUE, among(_i.expire, "groups")),
    items,
    "qs_items_claim",
).limit(number("limit"))

_IS_LONG = _FIRST.with_only_columns(literal_column("1", Integer)).where(_i.expire == _t.group_hash)
_IS_LONG = _IS_LONG.limit(literal_column("1")).offset(literal_column(str(_SHORT)))
_OF_QUEUE = _t.queue == bindparam("name")
_TURNS = using_index(
    select(_t.id, _t.group_hash, _t.precedence, _t.position, _IS_LONG.scalar_subquery())
    .where(_OF_QUEUE)
    .order_by(_t.precedence, _t.position, _t.id)
    .limit(number("limit")),
    group_turns,
    "qs_group_turns_order",
)
# Written like this, the queue cannot draw the planner to the other index.
_ALL_OF_GROUPS = select(_t.id).where(
    among(_t.group_hash, "groups"), _t.queue.concat("") == bindparam("name")
)
_ALL_OF_GROUPS = _ALL_OF_GROUPS.limit(number("limit"))
_HEADS = (
    select(_h.group_hash, _h.id, _i.precedence, _i.position, _i.expire, _i.token, failures.c.id)
    .outerjoin_from(group_heads, items, (_i.id == _h.id) & (_i.group_hash == _h.group_hash))
    .outerjoin(failures, failures.c.id == _h.id)
    .where(among(_h.group_hash, "groups"), _h.queue == bindparam("name"))
)

#: An item's precedence, position and id.
Place = Row
_BY_AGE = itemgetter(1, 2)


@dataclass
class _Turn:
    id: int
    group: int
    precedence: int
    position: int
    #: It is None if the backlog is short.
    is_long: int | None
    #: The first items of its backlog, once they are read, with a few more than it offers.
    places: list[Place] | None = None
    #: Whether `places` is only the item that holds the group, which is leased by itself.
    is_head: bool = False
    #: Whether someone else has locked the items that it offered.
    is_locked: bool = False


class _Offer(NamedTuple):
    """Items that are taken together. They sort by the first field among the other offers."""

    place: Place
    ids: list[int]
    turn: _Turn | None
    #: The ids that follow those, in case they are locked.
    spare: list[int]


@dataclass
class Turns:
    tx: Transaction
    request: ClaimRequest
    now: int
    #: Locks and returns those items with these ids that are free.
    lock: Callable[[list[int]], list[ClaimedItem]]
    _turns: list[_Turn] = field(default_factory=list)
    _offered: set[int] = field(default_factory=set)
    #: Whether there are items or turns beyond those that were looked at.
    has_more: bool = False
    #: Whether further turns wait behind those that were read.
    _has_unread: bool = False
    #: Items of a later precedence must wait for a turn that this claim has corrected.
    _last_precedence: float = inf
    #: How many more items the claim can take, and how many of them one slot gets.
    _room: int = 0
    _share: int = 0
    #: How many leases each group has, and whether items without a group are ready.
    _leases: Counter[int] = field(default_factory=Counter)
    _has_ungrouped: bool = False

    def next_items(self, limit: int) -> list[ClaimedItem]:
        """Lock up to `limit` items, in the order in which they are to run."""
        self._room, self._share = limit, ceil(limit / self.request.slots)
        self._read_turns(limit)
        places = self.tx.rows(_UNGROUPED, name=self.request.queue, limit=limit)
        self._has_ungrouped = bool(places)
        ungrouped = (_Offer(place, [place[2]], None, []) for place in places)
        offers: Iterator[_Offer] = heapq.merge(ungrouped, self._offers(), key=itemgetter(0))
        ready: list[ClaimedItem] = []
        is_ordered = self.request.limits.ordered
        while chosen := self._fill(offers):
            free = {item.id: item for item in self.lock([n for o in chosen for n in o.ids])}
            for place, ids, turn, spare in chosen:
                # In an ordered group, nothing passes an item that someone else has locked.
                taken = list((takewhile if is_ordered else filter)(free.__contains__, ids))
                ready += map(free.__getitem__, taken)
                if turn:
                    turn.is_locked = not taken
                if spare and not (taken or is_ordered):
                    offers = chain([_Offer(place, spare[:1], turn, spare[1:])], offers)
            self._room = limit - len(ready)
        self.has_more |= len(ready) == limit
        return ready

    def end(self, leased: list[ClaimedItem]) -> bool:
        """Send the groups that were served to the back. Return whether more can be claimed now."""
        served, per_group = Counter(item.group for item in leased), self.request.limits.per_group
        ended = [turn for turn in self._turns if turn.group in served or turn.is_locked]
        ids, following = {item.id for item in leased}, {}
        for turn in ended:
            left = next((place for place in turn.places or () if place[2] not in ids), None)
            if left or turn.is_head:
                following[turn.group] = left[0] if left else turn.precedence
            may_start = self._leases[turn.group] + 1 < (per_group or inf)
            self.has_more |= bool(left) and may_start and not turn.is_locked
        self.tx.delete_ids(group_turns, [turn.id for turn in ended])
        groups.add_turns(self.tx, self.request.queue, following, self.now)
        return self.has_more or (self._has_unread and bool(leased))

    def _read_turns(self, limit: int) -> None:
        """Find the next groups that may start, and drop the turns of those that are held."""
        tx, request, name = self.tx, self.request, self.request.queue
        self._leases = limits.leases_by_group(tx, request, self.now)
        busy = {g for g, n in self._leases.items() if n >= (request.limits.per_group or inf)}
        most = limit if request.is_chunk else min(limit, max(_MOST_TURNS, request.slots))
        most = max(most, _FEWEST_TURNS) + len(busy)
        rows = tx.rows(_TURNS, name=name, limit=most)
        turns: dict[int, _Turn] = {}
        for turn in starmap(_Turn, rows):
            turns.setdefault(turn.group, turn)
        if not turns:
            return
        seen = tx.column(_ALL_OF_GROUPS, name=name, groups=list(turns), limit=_MOST_DUPLICATES)
        dropped = set(seen).difference(turn.id for turn in turns.values())
        turns = {group: turn for group, turn in turns.items() if group not in busy}
        dropped.update(self._apply_heads(turns))
        self._read_short([t for t in turns.values() if not (t.is_long or t.is_head)])
        dropped.update(turn.id for turn in turns.values() if turn.places == [])
        self._turns = [turn for turn in turns.values() if turn.places != []]
        self.tx.delete_ids(group_turns, list(dropped))
        self._has_unread = len(rows) == most
        self.has_more = self._has_unread and bool(dropped)

    def _apply_heads(self, turns: dict[int, _Turn]) -> list[int]:
        """Remove the groups that their heads hold. Return the turns that are no longer needed."""
        rows = self.tx.rows(_HEADS, name=self.request.queue, groups=list(turns)) if turns else []
        gone, unneeded = [], []
        for group, item_id, precedence, position, expire, token, failed in rows:
            if expire is None and failed is None:
                gone.append(item_id)
            elif (turn := turns.get(group)) is None:
                continue
            elif failed or expire > 0:
                del turns[group]
                unneeded += [] if token else [turn.id]  # A leased head adds no turn if it succeeds.
            else:
                places = [*(turn.places or ()), (precedence, position, item_id)]
                turn.places, turn.is_head = [min(places, key=_BY_AGE)], True
        self.tx.delete_ids(group_heads, gone)
        return unneeded

    def _read_short(self, turns: list[_Turn]) -> None:
        if not turns:
            return
        most, backlogs = _SHORT * len(turns) + 1, defaultdict(list)
        wanted = [turn.group for turn in turns]
        rows = self.tx.rows(_SHORT_BACKLOGS, name=self.request.queue, groups=wanted, limit=most)
        for row in rows:
            backlogs[row[3]].append(row[:3])
        for turn in turns if len(rows) < most else ():  # Otherwise one has just become long.
            by = _BY_AGE if self.request.limits.ordered else None
            turn.places = sorted(backlogs[turn.group], key=by)

    def _read_long(self, group: int, count: int) -> list[Place]:
        """The index sorts by priority first. An ordered group's oldest may be under any of them."""
        places: set[Place] = set()
        name, least, limit = self.request.queue, groups.EARLIEST, count
        while page := self.tx.rows(_BACKLOG, name=name, group=group, least=least, limit=limit):
            if not self.request.limits.ordered:
                return page
            places.update(page)
            if len(page) < limit:
                break
            least, limit = page[-1][0] + (page[0][0] == page[-1][0]), max(count, 100)
        return sorted(places, key=_BY_AGE)[:count]

    def _offers(self) -> Iterator[_Offer]:
        for index, turn in enumerate(self._turns):
            others = len(self._turns) - 1 - index + self._has_ungrouped
            length = self._length(others)
            if turn.places is None:
                turn.places = self._read_long(turn.group, length + _SHORT)
            if not turn.places or turn.places[0][0] > turn.precedence:
                self._correct(turn)
                continue
            places, (precedence, _, first_id) = turn.places, turn.places[0]
            if others or self._has_unread:  # An item of a lower priority waits for the others.
                later = (n for n, place in enumerate(places) if place[0] > precedence)
                places = places[: next(later, None)]
            place, ids = (precedence, turn.position, first_id), [place[2] for place in places]
            yield _Offer(place, ids[:length], turn, ids[length:])
        if self.request.is_chunk and not self.request.limits.ordered:
            yield from self._further_offers()

    def _further_offers(self) -> Iterator[_Offer]:
        """Short backlogs may have left room in a chunk, which is one call however full it is."""
        for turn in self._turns:
            if turn.is_long and turn.places:
                count = len(turn.places) + self._room
                turn.places = self._read_long(turn.group, count)
            if left := [place for place in turn.places or () if place[2] not in self._offered]:
                ids = [item_id for _, _, item_id in left]
                yield _Offer((left[0][0], self.now, ids[0]), ids[: self._room], None, [])

    def _length(self, others: int) -> int:
        """How many items a group may offer, if so many others come after it in this claim."""
        request = self.request
        length = max(1, self._share // _GROUPS_PER_SLOT, ceil(self._room / (others + 1)))
        if not request.limits.per_group:
            return length
        is_one_each = request.by_hand or (request.is_chunk and request.limits.ordered)
        return 1 if is_one_each else min(length, self._share)

    def _fill(self, offers: Iterator[_Offer]) -> list[_Offer]:
        chosen = []
        while self._room and (offer := next(offers, None)):
            if offer.place[0] > self._last_precedence:
                break
            offer.ids[:] = [n for n in offer.ids if n not in self._offered][: self._room]
            self._room -= len(offer.ids)
            self._offered.update(offer.ids)
            chosen.append(offer)
        return chosen

    def _correct(self, turn: _Turn) -> None:
        """The item that gave the group this turn is gone, or is not its next."""
        self.tx.delete_ids(group_turns, [turn.id])
        if turn.places:
            precedence = {turn.group: turn.places[0][0]}
            groups.add_turns(self.tx, self.request.queue, precedence, turn.position)
            self._last_precedence = min(self._last_precedence, turn.places[0][0])
        turn.places = []
        self.has_more = True
