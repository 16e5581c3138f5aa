import asyncio
import gc
from concurrent.futures import Future
from contextlib import suppress

import pytest

from queue_service.backends import greenlets


@pytest.mark.parametrize(("cancelled_after", "timeout"), [(0.01, None), (None, 0.01)])
def test_a_threads_error_is_not_logged_once_nobody_waits_for_it(caplog, cancelled_after, timeout):
    async def give_up():
        work = Future()
        with suppress(TimeoutError):
            async with asyncio.timeout(cancelled_after):
                await greenlets.run_sync(greenlets.result, work, timeout)
        work.set_exception(OSError("The query was stopped."))
        await asyncio.sleep(0.01)

    asyncio.run(give_up())
    gc.collect()
    assert "The query was stopped" not in caplog.text
