"""The page of hooks and repeating items, and "run now"."""

from concurrent.futures import Future
from threading import Thread

from flask import Blueprint, render_template, request, url_for
from werkzeug import Response

from queue_service.backends.records import HOOK_QUEUES, QUEUED_STATES, Filter
from queue_service.operations.search import Query, Search
from queue_service.queues.item import ItemInfo
from queue_service.runner.report import Report
from queue_service.service import QueueService
from queue_service.web.context import redirect_with_notice, service, settings
from queue_service.web.templating import Pager

pages = Blueprint("schedules", __name__)

#: Seconds that a request waits for a hook. A longer one goes on in the background.
_WAIT = 3.0


@pages.get("/schedules")
def hooks() -> str:
    pager = Pager()
    search = Search(service(), Query(states=QUEUED_STATES, repeating=True))
    repeating, has_more = search.page(pager.offset)
    return render_template(
        "schedules.html",
        hooks=service().schedules(),
        ticks=_ticks(),
        repeating=repeating,
        pager=pager,
        has_more=has_more,
        has_app=settings().has_app,
    )


@pages.post("/schedules/run")
def run() -> Response:
    name = request.args.get("name", "")
    service().crontab.named([name])
    if notice := _reason_not_to_run(name):
        return redirect_with_notice(url_for(".hooks"), notice)
    outcome: Future[Report] = Future()
    # If this process ends first, the tick's lease lapses and the next cron run takes it.
    Thread(target=_run_hook, args=(service(), name, outcome), daemon=True).start()
    try:
        report = outcome.result(_WAIT)
    except TimeoutError:
        notice = f"Started {name}."
    else:
        if report.hooks_failed:
            notice = f"{name} ran and failed."
        elif report.hooks_run:
            notice = f"{name} ran."
        else:
            notice = f"Queued a run of {name}."
    return redirect_with_notice(url_for(".hooks"), notice)


def _reason_not_to_run(name: str) -> str | None:
    """A form says which run was the last when it was shown, so sending it twice runs one hook."""
    if name in (ticks := _ticks()) and ticks[name].state == "leased":
        return f"{name} was already running, so it was not started again."
    [hook] = (hook for hook in service().schedules() if hook.name == name)
    if request.form.get("last_run") not in (None, str(hook.last_run)):
        return f"{name} had run since the page was shown, so it was not started again."
    return None


def _ticks() -> dict[str, ItemInfo]:
    """The tick that each hook is running or, if none, is waiting to run or to retry."""
    backend, queues = service().backend, [HOOK_QUEUES + name for name in service().crontab.hooks]
    found = backend.find(queues, Filter(states=QUEUED_STATES), 2**31) if queues else []
    ticks = backend.get_items([tick.id for tick in found])
    return {
        tick.queue.removeprefix(HOOK_QUEUES): ItemInfo.of(tick)
        for tick in sorted(ticks, key=lambda tick: tick.state == "leased")
        if tick.state in QUEUED_STATES
    }


def _run_hook(service: QueueService, name: str, outcome: Future[Report]) -> None:
    try:
        outcome.set_result(service.run_cron(only=name, force=True))
    except Exception as error:
        outcome.set_exception(error)
