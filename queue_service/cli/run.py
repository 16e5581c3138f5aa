"""The commands that run workers: `queue-cron`, `cron` and `run`."""

import gc
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

import click

from queue_service.backends.memory import sharing_memory
from queue_service.cli.app import Locator
from queue_service.cli.common import FAILED, SETTINGS, duration, options, size, with_app
from queue_service.cli.output import complain, log_to_stderr, plain, say
from queue_service.errors import SetupError
from queue_service.runner.executor import Executor
from queue_service.runner.options import MOST_TASKS, MOST_THREADS, RunOptions
from queue_service.runner.recovery import Supervision
from queue_service.runner.report import Report
from queue_service.runner.supervisor.supervisor import DEFAULT_GRACE, Restarter, Supervisor
from queue_service.runs import Plan
from queue_service.service import deadline_after

log = logging.getLogger("queue_service")


def _count_option(name: str, default: int, most: int, text: str) -> Any:
    kind = click.IntRange(1, most)
    return click.option(name, type=kind, default=default, show_default=True, metavar="N", help=text)


_time_limit = click.option(
    "--time-limit", type=duration, help="Start no item after this long, such as 50, 90s or 5m."
)
_runner_options = options(
    click.option(
        "--grace",
        type=duration,
        help=f"How long a running item gets after SIGTERM ({DEFAULT_GRACE:g}s) or, only if this is"
        " given, after the time limit. Then it is put back.",
    ),
    _count_option("--threads", RunOptions.threads, MOST_THREADS, "Sync items at once per process."),
    _count_option("--tasks", RunOptions.tasks, MOST_TASKS, "Async items at once per process."),
    _count_option("--processes", 1, 256, "Runner processes."),
    click.option("--max-memory", type=size, help="Replace a process that grows past this: 512M."),
    click.option("--verbose", "-v", count=True, help="Print a summary. Twice: log every item."),
    with_app,
)


@click.command("queue-cron", context_settings=SETTINGS)
@click.argument("queues", nargs=-1, metavar="[QUEUE]...")
@_time_limit
@click.option("--items-limit", type=click.IntRange(0), metavar="N", help="Start at most N items.")
@_runner_options
def queue_cron(
    locator: Locator, queues: tuple[str, ...], time_limit: float, items_limit: int, **options: Any
) -> int:
    """Drain the named queues, or all queues and batches, until nothing is ready or time is up."""
    plans = [Plan("queue-cron", queues)] * options.pop("processes")
    limits = RunOptions(deadline_after(time_limit), items_limit)
    return _supervise(locator, plans, limits, **options)


@click.command()
@_time_limit
@click.option("--only", multiple=True, metavar="NAME", help="Run only this hook, and no queues.")
@click.option("--force", is_flag=True, help="Run the hooks even if they are not due.")
@_runner_options
def cron(
    locator: Locator, time_limit: float, only: tuple[str, ...], force: bool, **options: Any
) -> int:
    """Run the hooks that are due, and then the queues."""
    others = options.pop("processes") - 1
    plans = [Plan("cron", None if only else (), only, force)]
    plans += [] if only else [Plan("cron")] * others
    return _supervise(locator, plans, RunOptions(deadline_after(time_limit)), **options)


@click.command()
@click.argument("queues", nargs=-1, metavar="[QUEUE]...")
@click.option("--no-cron", is_flag=True, help="Leave the hooks to another host.")
@_runner_options
def run(locator: Locator, queues: tuple[str, ...], no_cron: bool, **options: Any) -> int:
    """Fire the hooks and drain the queues until stopped."""
    plans = [Plan("run", queues)] * options.pop("processes")
    # Hooks get a process of their own, so that no item can delay a tick or take a hook down.
    plans += [] if no_cron else [Plan("run", None, hooks=())]
    return _supervise(locator, plans, RunOptions(forever=True), **options)


@dataclass
class _App:
    locator: Locator
    plan: Plan

    def load(self) -> list[Executor]:
        service = self.locator.service(needs_app=True)
        executors = service.runs.executors(self.plan)
        has_hooks = self.plan.kind != "queue-cron" and service.crontab.hooks
        if not (service.registry.workers or service.batch_manager.workers() or has_hooks):
            raise SetupError(
                f"{self.locator.app} registers no workers, so there is nothing to run. Import the"
                " modules that have them there, or name another module with --app."
            )
        return executors

    def run(self, options: RunOptions, supervision: Supervision) -> None:
        with self.locator.service(needs_app=True) as service:
            service.runs.run(self.plan, options, supervision)


def _supervise(
    locator: Locator,
    plans: Sequence[Plan],
    whole: RunOptions,
    *,
    grace: float | None,
    threads: int,
    tasks: int,
    max_memory: int | None,
    verbose: int,
) -> int:
    began = monotonic()
    if whole.forever or verbose > 1:
        log_to_stderr(logging.DEBUG if verbose > 1 else logging.INFO)
    restarters = []
    for place, plan in enumerate(plans):
        limit = whole.items_limit
        share = None if limit is None else (limit + len(plans) - 1 - place) // len(plans)
        own = replace(whole, items_limit=share, threads=threads, tasks=tasks)
        restarters.append(Restarter(_App(locator, plan), own, max_memory))
    gc.freeze()  # The collector then skips these objects, so children keep sharing their memory.
    supervisor = Supervisor(restarters, grace)
    if whole.forever:
        log.info("Started. SIGTERM or Ctrl-C stops it.")
    try:
        with sharing_memory():
            supervisor.run()
    finally:
        if not whole.forever:
            _print_problems(supervisor.report)
        if verbose and (supervisor.report.started or not sys.exception()):
            say(f"{_summary(supervisor.report)} in {monotonic() - began:.1f} s")
    return 0 if supervisor.report.ok or whole.forever else FAILED


def _summary(report: Report) -> str:
    items = f"{report.processed} processed, {report.retried} retried, {report.failed} failed"
    hooks = f"hooks: {report.hooks_run} run, {report.hooks_failed} raised; items: "
    return hooks + items if report.hooks_run or report.hooks_failed else items


def _print_problems(report: Report) -> None:
    for problem in report.problems:
        complain(plain(problem, one_line=True))
    if more := report.failed + report.hooks_failed - len(report.problems):
        complain(f"... and {more} more. See: queue-service status")
