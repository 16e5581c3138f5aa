"""Shows a batch as it runs: a live bar on a terminal, and plain lines anywhere else."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from queue_service.batch.manager import Watcher
from queue_service.batch.progress import Progress
from queue_service.cli.output import plain, say
from queue_service.runner.signals import handling, stop_signals

#: The exit code after Ctrl-C, as shells have it.
INTERRUPTED = 130

#: Seconds between plain lines.
_INTERVAL = 2.0


@contextmanager
def watching(*, every_message: bool = False) -> Iterator[Watcher]:
    """Yield a function that shows progress. Meanwhile SIGTERM interrupts as Ctrl-C does."""
    show = _bar if sys.stdout.isatty() else _lines
    with handling(stop_signals(), signal.default_int_handler), show(every_message) as watch:
        yield watch


@contextmanager
def _lines(every_message: bool) -> Iterator[Watcher]:
    line, message, due_at = "", "", 0.0

    def watch(progress: Progress) -> None:
        nonlocal line, message, due_at
        latest = f"{progress.percentage:>3}% {_words(progress)}"
        is_new = every_message and progress.message != message
        if latest != line and (is_new or progress.done or monotonic() >= due_at):
            say(latest)
            line, message, due_at = latest, progress.message, monotonic() + _INTERVAL

    yield watch


@contextmanager
def _bar(every_message: bool) -> Iterator[Watcher]:
    import rich.progress
    from rich.table import Column

    words = Column(ratio=1, no_wrap=True, overflow="ellipsis")
    bar = rich.progress.Progress(
        rich.progress.BarColumn(24),
        rich.progress.TextColumn("{task.completed}%"),
        rich.progress.TextColumn("{task.description}", markup=False, table_column=words),
        expand=True,
    )
    task, message = bar.add_task(""), ""

    def watch(progress: Progress) -> None:
        nonlocal message
        if every_message and progress.message != message:
            message = progress.message
            bar.console.out(plain(message, one_line=True), highlight=False)
        bar.update(task, completed=progress.percentage, description=_words(progress))

    with bar:
        yield watch


def _words(progress: Progress) -> str:
    errors = f"Row errors: {progress.error_count}." if progress.error_count else ""
    words = " ".join(filter(None, (progress.text, progress.time_left, errors, progress.message)))
    return plain(words, one_line=True)
