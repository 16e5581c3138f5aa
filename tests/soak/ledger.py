"""Compares what was promised with what happened."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from sqlalchemy import text

LEASE_TIME = 1
PLAIN_ITEM_TIME = 0.0005
#: The guarantee: a fault repeats the running item and 20 ms of quick ones, in each slot it hits.
REPEATS_PER_SLOT = 1 + round(0.02 / PLAIN_ITEM_TIME)
PLAIN = ("plain", "apart")
TRANSACTIONAL = ("transactional", "slow", "misbehaving")
QUEUES = PLAIN + TRANSACTIONAL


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
    for kind, n, lease in map(str.split, journal.read_text().splitlines()):
        latest_lease[kind, int(n)] = max(latest_lease[kind, int(n)], int(lease))
        plain[kind, int(n)] += kind in PLAIN
    with engine.connect() as connection:
        rows = connection.execute(text("SELECT kind, n, lease FROM writes")).all()
    writes = Counter((kind, n) for kind, n, _ in rows)
    promised = {(kind, n) for kind in (*TRANSACTIONAL, "batch") for n in promises.numbers[kind]}
    promised |= {("second write", n) for n in promises.numbers["misbehaving"]}

    must_be_zero = {
        "lost": sum(not plain[kind, n] for kind in PLAIN for n in promises.numbers[kind]),
        "stuck": stuck,
        "writes missing": len(promised - writes.keys()),
        "writes doubled": sum(n - 1 for (kind, _), n in writes.items() if kind != "tick"),
        "stale commits": sum(lease < latest_lease[kind, n] for kind, n, lease in rows),
        "ticks doubled": sum(n - 1 for (kind, _), n in writes.items() if kind == "tick"),
    }
    figures = {
        "items": sum(len(promises.numbers[kind]) for kind in QUEUES),
        "misbehaving items": len(promises.numbers["misbehaving"]),
        "errors swallowed": sum(kind == "swallowed" for kind, _ in latest_lease),
        "batch rows": len(promises.numbers["batch"]),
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
