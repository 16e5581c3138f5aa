"""Lets code notice that it is now running in a fork, more cheaply than by asking for its pid."""

import os

#: How many forks lie between the first process and this one.
depth = 0


def _count_fork() -> None:
    global depth
    depth += 1


os.register_at_fork(after_in_child=_count_fork)
