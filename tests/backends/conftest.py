import pytest

from tests.support.beanstalkd import PROGRAM, Beanstalkd
from tests.support.servers import require


@pytest.fixture
def beanstalkd():
    require(PROGRAM, "beanstalkd")
    with Beanstalkd() as server:
        yield server
