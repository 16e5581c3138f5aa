import pytest

from tests.soak import ledger
from tests.soak.run import Soak


@pytest.mark.only("postgresql")
@pytest.mark.timeout(400)
def test_a_short_soak_breaks_no_guarantee(backend, server):
    figures, broken = Soak(backend, items=2000, faults=6, crashes=1).run()
    assert (broken, figures["items"]) == ([], 2860)


@pytest.mark.parametrize(
    ("runs", "skips"), [([1, 2, 4], 0), ([1, 2, 1, 2, 4], 0), ([2, 1, 4], 2), ([1, 2, 1, 4], 1)]
)
def test_the_audit_allows_a_replay_but_no_item_out_of_order(runs, skips):
    promises = ledger.Promises({"ordered": {1, 2, 4}})
    lines = [["ordered", str(n), str(lease)] for lease, n in enumerate(runs)]
    assert ledger._skips(lines, promises) == skips


def test_the_audit_notices_a_group_over_its_limit():
    spans = [["span/limited/0", str(began), str(began + 10)] for began in (0, 5, 9, 15)]
    assert (ledger._excesses(spans), ledger._excesses(spans[1:])) == (1, 0)
