"""Tells an idle daemon that there may be new items. It is only a hint: polling is the truth."""

import threading
from collections.abc import Callable
from contextlib import suppress

from queue_service.storage.database import RUNNER_PATIENCE, Database

_RECONNECT_AFTER = 1.0


def listen(
    database: Database, on_news: Callable[[list[str]], None], stopped: threading.Event
) -> None:
    """Call `on_news` at each hint until `stopped`. Return early if this database gives none."""
    while not stopped.is_set():
        with suppress(Exception):  # the runner reports outages, and finds items without us
            link = database.connect(RUNNER_PATIENCE)
            try:
                gives_news = False
                for news in database.dialect.listen(link):
                    gives_news = True
                    if stopped.is_set():
                        break
                    if news is not None:
                        on_news(news)
                if not gives_news:
                    return
            finally:
                link.home.discard(link)
        stopped.wait(_RECONNECT_AFTER)
