"""Runs workers in child processes, so that a timeout holds and a crash costs only one child."""

import select
import signal
from collections.abc import Sequence
from math import inf
from time import monotonic

from queue_service.errors import DatabaseUnavailable
from queue_service.runner.post import Post
from queue_service.runner.processes import adopt_orphans, reap, signal_group
from queue_service.runner.report import Report
from queue_service.runner.signals import handling, stop_signals

#: Seconds that a running item gets after SIGTERM, unless `grace` says otherwise.
DEFAULT_GRACE = 8.0
#: Seconds that a last child gets to put back the items of one that was killed.
_CLEANUP_TIME = 10.0
_INTERVAL = 0.1


class Supervisor:
    """`grace`, if given, also bounds how long an item may run past the shifts' deadline."""

    def __init__(self, posts: Sequence[Post], grace: float | None) -> None:
        self._posts = posts
        self._grace = DEFAULT_GRACE if grace is None else grace
        self._kill_at = inf if grace is None else posts[0].shift.deadline + grace
        self._signals = 0
        self.report = Report()

    def run(self) -> Report:
        self._posts[0].start_at = 0
        adopt_orphans()
        try:
            with handling(stop_signals(), self._count), handling([signal.SIGCONT], self._resume):
                while not all(post.over for post in self._posts):
                    self._step()
        finally:
            for post in self._posts:
                post.close()
                self.report.add(post.shift.report)
        if error := next((post.error for post in self._posts if post.error), None):
            raise error
        return self.report

    def _step(self) -> None:
        now, first = monotonic(), self._posts[0]
        if self._signals or any(post.error for post in self._posts):
            self._kill_at = min(self._kill_at, now + self._grace * (self._signals < 2))
        if self._signals or now >= self._kill_at or any(post.error for post in self._posts):
            for post in self._posts:
                post.stop()
        if now >= self._kill_at + _CLEANUP_TIME:
            raise DatabaseUnavailable("Gave up on putting items back. Their leases will lapse.")
        endings, has_loaded = reap(), any(post.has_loaded for post in self._posts)
        for post in self._posts:
            if now >= self._kill_at:
                post.cut_short()
            # The first child migrates, reports a broken app once, and runs the hooks that go first.
            if post.start_at == inf and (first.queues_open or first.over):
                post.start_at = now
            post.tend(now, endings, app_has_loaded=has_loaded)
        self._wait()

    def _wait(self) -> None:
        live = [post for post in self._posts if not post.over]
        processes = [child.process for post in live for child in post.children]
        waits = [post.start_at - monotonic() for post in live if not post.children]
        waits += [0.001 for process in processes if process.silent]
        if self._posts[0].queues_open and any(post.start_at == inf for post in live):
            return
        if live:
            talking = [process for process in processes if not process.silent]
            select.select(talking, [], [], max(0, min([_INTERVAL, *waits])))

    def _count(self, *_: object) -> None:
        self._signals += 1
        for post in self._posts:
            post.stop()

    def _resume(self, *_: object) -> None:
        for post in self._posts:
            for child in post.children:
                signal_group(child.process.pid, signal.SIGCONT)
