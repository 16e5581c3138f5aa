"""Compares what was promised with what happened."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf

from sqlalchemy import text

LEASE_TIME = 1
PLAIN_ITEM_TIME = 0.0005
#: The guarantee: a fault repeats the running item and 20 ms of quick ones, in each slot it hits.
REPEATS_PER_SLOT = 1 + round(0.02 / PLAIN_ITEM_TIME)
PLAIN = ("plain", "apart", "ordered", "limited")
TRANSACTIONAL = ("transactional", "slow", "misbehaving", "chunked", "ordered-writes")
QUEUES = PLAIN + TRANSACTIONAL
#: The queues whose items have groups, with the leases that each group may have.
GROUP_LIMITS = {"ordered": 1, "ordered-writes": 1, "limited": 2}
GROUPS = 10


def group_of(n):
    """Most items are in the first group, so that it is deep and runners compete for it."""
    return str(n % GROUPS if n % 3 == 0 else 0)


def backends(folder):
    """One queue is in a SQLite file of its own, and so in WAL mode."""
    return {"apart": f"sqlite:///{folder}/apart.db"}


@dataclass
class Promises:
    """For each kind of work, the numbers whose creation was acknowledged."""

    numbers: dict = field(default_factory=lambda: defaultdict(set))
    slots_hit: int = 0


def audit(promises, engine, journal, stuck):
    """The figures, and the names of those that break a guarantee."""
    plain, latest_lease = Counter(), defaultdict(int)
    lines = list(map(str.split, journal.read_text().splitlines()))
    for kind, n, lease in (line for line in lines if not line[0].startswith("span/")):
        latest_lease[kind, int(n)] = max(latest_lease[kind, int(n)], int(lease))
        plain[kind, int(n)] += kind in PLAIN
    with engine.connect() as connection:
        rows = connection.execute(text("SELECT kind, n, lease FROM writes")).all()
    writes = Counter((kind, n) for kind, n, _ in rows)
    kinds = (*TRANSACTIONAL, "batch", "fanned", "callback")
    promised = {(kind, n) for kind in kinds for n in promises.numbers[kind]}
    promised |= {("second write", n) for n in promises.numbers["misbehaving"]}

    must_be_zero = {
        "lost": sum(not plain[kind, n] for kind in PLAIN for n in promises.numbers[kind]),
        "stuck": stuck,
        "writes missing": len(promised - writes.keys()),
        "writes doubled": sum(n - 1 for (kind, _), n in writes.items() if kind != "tick"),
        "stale commits": sum(lease < latest_lease[kind, n] for kind, n, lease in rows),
        "ticks doubled": sum(n - 1 for (kind, _), n in writes.items() if kind == "tick"),
        "out of order": _skips(lines, promises) + sum(kind == "overtaken" for kind, _ in writes),
        "groups over limit": _excesses(lines),
        "early callbacks": sum(kind == "early callback" for kind, _ in writes),
    }
    figures = {
        "items": sum(len(promises.numbers[kind]) for kind in QUEUES),
        "misbehaving items": len(promises.numbers["misbehaving"]),
        "errors swallowed": sum(kind == "swallowed" for kind, _ in latest_lease),
        "batch rows": len(promises.numbers["batch"]),
        "rows fanned out": len(promises.numbers["fanned"]),
        "callbacks": sum(kind == "callback" for kind, _ in writes),
        "ticks": sum(kind == "tick" for kind, _ in writes),
        **must_be_zero,
        "plain repeats": sum(max(0, runs - 1) for runs in plain.values()),
        "repeats allowed": promises.slots_hit * REPEATS_PER_SLOT,
    }
    broken = [name for name, number in must_be_zero.items() if number]
    if figures["plain repeats"] > figures["repeats allowed"]:
        broken.append("plain repeats")
    if not figures["ticks"]:
        broken.append("ticks")
    return figures, broken


def _skips(lines, promises):
    """How often a plain ordered item ran although the one before it had not just run.

    A replay may go back, but must go on from there without leaving any out.
    """
    promised, expected = defaultdict(list), {}
    for n in sorted(promises.numbers["ordered"]):
        promised[group_of(n)].append(n)
    following = {a: b for each in promised.values() for a, b in pairwise([*each, inf])}
    runs = [(int(lease), int(n)) for kind, n, lease in lines if kind == "ordered"]
    skips = 0
    for _, n in sorted(runs, key=lambda run: run[0]):
        if n in following:
            group = group_of(n)
            skips += n > expected.get(group, promised[group][0])
            expected[group] = following[n]
    return skips


def _excesses(lines):
    """How often an item started while its group had as many running as it may."""
    events, running, excesses = [], Counter(), 0
    for kind, began, ended in lines:
        if kind.startswith("span/") and int(began) < int(ended):
            events += [(int(began), 1, kind), (int(ended), -1, kind)]
    for _, change, kind in sorted(events):
        running[kind] += change
        excesses += change > 0 and running[kind] > GROUP_LIMITS[kind.split("/")[1]]
    return excesses
