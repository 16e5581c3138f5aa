"""A small model of one queue, in which time is a number of seconds and every series is hourly."""

import itertools
from dataclasses import dataclass, field, replace

HOUR = 3600
KEEP, SHORTEST_KEEP = 1.5 * HOUR, 24 * HOUR
_serials = itertools.count()


@dataclass(eq=False)
class Entry:
    data: int
    priority: int
    key: str | None
    due: float
    #: Its deadline, in seconds from when it is first due.
    within: float | None = None
    repeats: bool = False
    item_id: int | None = None
    serial: int = field(default_factory=lambda: next(_serials))

    def __post_init__(self):
        self.until, self.holder, self.mark, self.edit = self.due, None, None, None
        self.deadline = self.due + (float("inf") if self.within is None else self.within)


class Model:
    def __init__(self):
        self.now, self.paused_until = 0, 0
        self.entries, self.failed, self.kept = [], [], []

    @property
    def next_tick(self):
        return self.now + HOUR / 2

    def twins(self, key, *, repeats):
        return [e for e in self.entries if key and e.key == key and e.repeats == repeats]

    def add(self, new):
        twins = self.twins(new.key, repeats=new.repeats)
        merges = any(new.repeats or not (twin.holder or twin.deadline < self.now) for twin in twins)
        if not merges:
            self.entries.append(new)
        return not merges

    def replace(self, new):
        """Return the entry whose id the queue must return."""
        twins = self.twins(new.key, repeats=new.repeats)
        for twin in twins:
            if twin.holder:
                twin.mark = twin.mark or "replaced"
                if new.repeats:
                    twin.edit = new
                    return twin
        if unleased := sorted((e for e in twins if not e.holder), key=lambda e: e.serial):
            *older, newest = unleased
            due = min(new.due, newest.due) if new.repeats else new.due
            new = replace(new, due=due, item_id=newest.item_id, serial=newest.serial)
            self.entries.remove(newest)
            for twin in older:
                self.end(twin, "cancelled")
        self.entries.append(new)
        return new

    def cancel(self, matches):
        chosen = [e for e in self.entries if matches(e) and e.mark != "cancelled"]
        for entry in chosen:
            entry.mark, entry.repeats = "cancelled", False
            if self.state_of(entry) != "leased":
                self.end(entry, "cancelled")
        return len(chosen)

    def claim(self, limit):
        if self.paused_until > self.now:
            return []
        unwanted = [e for e in self.ready() if e.mark or e.deadline < self.now]
        if any(entry in unwanted for entry in self.ready()[:limit]):
            for entry in sorted(unwanted, key=lambda e: (not e.mark, e.serial)):
                self.end(entry, "cancelled" if entry.mark else "expired")
        return self.ready()[:limit]

    def finish(self, entry, state):
        self.end(entry, "cancelled" if entry.mark == "cancelled" else state)
        return entry.mark != "cancelled"

    def release(self, entry, delay):
        entry.holder, entry.until = None, self.now + delay
        entry.due = entry.until if delay else entry.due
        if entry.mark or entry.deadline < entry.until:
            self.end(entry, "cancelled" if entry.mark else "expired")
        return not entry.mark

    def end(self, entry, state):
        self.entries.remove(entry)
        if state == "failed":
            self.failed.append(entry)
        else:
            length = KEEP if state == "done" else SHORTEST_KEEP
            self.kept.append((entry.data, state, self.now + length))
        if entry.repeats:
            fresh = {"due": self.next_tick, "item_id": None, "serial": next(_serials)}
            self.entries.append(replace(entry.edit or entry, **fresh))

    def ready(self):
        due = [entry for entry in self.entries if entry.until <= self.now]
        return sorted(due, key=lambda entry: -entry.priority)

    def held(self, item):
        return next((entry for entry in self.entries if entry.holder is item), None)

    def state_of(self, entry):
        return "waiting" if entry.until <= self.now else "leased" if entry.holder else "delayed"

    def items(self):
        """The data and the state of every item that can be found."""
        return [
            *((entry.data, self.state_of(entry)) for entry in self.entries),
            *((entry.data, "failed") for entry in self.failed),
            *((data, state) for data, state, until in self.kept if until > self.now),
        ]
