import pytest

from tests.soak.run import Soak


@pytest.mark.only("postgresql")
@pytest.mark.timeout(400)
def test_a_short_soak_breaks_no_guarantee(backend, server):
    figures, broken = Soak(backend, items=2000, faults=6, crashes=1).run()
    assert (broken, figures["items"]) == ([], 2860)
