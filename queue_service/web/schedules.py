"""The page of hooks, and "run now"."""

from concurrent.futures import Future
from threading import Thread

from flask import Blueprint, render_template, request, url_for
from werkzeug import Response

from queue_service.runner.report import Report
from queue_service.service import QueueService
from queue_service.web.context import redirect_with_notice, service, settings

pages = Blueprint("schedules", __name__)

#: Seconds that a request waits for a hook. A longer one goes on in the background.
_WAIT = 3.0


@pages.get("/schedules")
def hooks() -> str:
    found = service().schedules()
    return render_template("schedules.html", hooks=found, has_app=settings().has_app)


@pages.post("/schedules/run")
def run() -> Response:
    name = request.args.get("name", "")
    outcome: Future[Report] = Future()
    # If this process ends first, the tick's lease lapses and the next cron run takes it.
    Thread(target=_run_hook, args=(service(), name, outcome), daemon=True).start()
    try:
        report = outcome.result(_WAIT)
    except TimeoutError:
        notice = f"{name} is running. Its result will show here."
    else:
        if report.hooks_failed:
            notice = f"{name} ran and failed."
        elif report.hooks_run:
            notice = f"{name} ran."
        else:
            notice = f"{name} is already running, and will run again after that."
    return redirect_with_notice(url_for(".hooks"), notice)


def _run_hook(service: QueueService, name: str, outcome: Future[Report]) -> None:
    try:
        outcome.set_result(service.run_cron(only=name, force=True))
    except Exception as error:
        outcome.set_exception(error)
