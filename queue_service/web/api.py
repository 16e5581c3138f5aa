"""The URLs that programs call: health, metrics, and cron for hosts with no crontab."""

from contextlib import suppress

from flask import Blueprint, Response, abort, jsonify
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest

from queue_service.backends.records import STATES, Totals
from queue_service.errors import DatabaseError
from queue_service.operations import Health, Problem
from queue_service.runner.report import Report
from queue_service.web.access import matches, refusal, self_guarded
from queue_service.web.context import service, settings

pages = Blueprint("api", __name__)

#: Seconds after which a run starts no item. Proxies and cron services commonly give up at 30.
_TIME_LIMIT = 20


@pages.get("/health")
@self_guarded
def health() -> tuple[Response, int]:
    try:
        problems = settings().health().problems
    except DatabaseError as error:
        problems = [Problem("unreachable", "database", str(error))]
    answer: dict[str, object] = {"ok": not problems}
    with suppress(Exception):  # whatever `authorize` makes of a probe, the probe gets its answer
        if refusal() is None:
            answer["problems"] = problems
    return jsonify(answer), 503 if problems else 200


@pages.get("/metrics")
def metrics() -> Response:
    registry = _gauges(settings().health())
    return Response(generate_latest(registry), content_type=CONTENT_TYPE_LATEST)


@pages.route("/cron/<path:key>", methods=["GET", "POST"])
@self_guarded
def cron(key: str) -> Response:
    _check_key(key)
    return _summary(service().run_cron(_TIME_LIMIT))


@pages.route("/queue-cron/<path:key>", methods=["GET", "POST"])
@self_guarded
def queue_cron(key: str) -> Response:
    _check_key(key)
    return _summary(service().run_queues(time_limit=_TIME_LIMIT))


def _check_key(key: str) -> None:
    if not matches(key, settings().cron_key):
        abort(404)


def _summary(report: Report) -> Response:
    """Counts only: whoever calls these URLs is no operator."""
    names = ("ok", *Totals._fields, "hooks_run", "hooks_failed")
    return jsonify({name: getattr(report, name) for name in names})


def _gauges(found: Health) -> CollectorRegistry:
    """Everything is read from the database, so every web process tells the same."""
    registry = CollectorRegistry()

    def gauge(name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"queue_service_{name}", text, labels, registry=registry)

    gauge("healthy", "1 if health finds no problem.").set(found.ok)
    problem = gauge("problem", "1 for each problem that health finds.", "kind", "subject")
    for each in found.problems:
        problem.labels(each.kind, each.subject).set(1)
    last_run = gauge("last_run_timestamp_seconds", "When it last ran, or 0.", "command")
    runs = {"cron": found.status.last_cron, "queue-cron": found.status.last_queue_cron}
    for command, moment in runs.items():
        last_run.labels(command).set(moment.timestamp() if moment else 0)

    items = gauge("items", "Items in each state.", "queue", "state")
    wait = gauge("oldest_wait_seconds", "How long the oldest waiting item has been due.", "queue")
    rate = gauge("results_per_minute", "Recent results.", "queue", "result")
    paused = gauge("paused", "1 if the queue is paused.", "queue")
    missing = gauge("missing_worker", "1 if the app has no worker for the queue.", "queue")
    for queue in found.status.queues:
        for state in STATES:
            items.labels(queue.name, state).set(getattr(queue, state))
        for result in Totals._fields:
            rate.labels(queue.name, result).set(getattr(queue, f"{result}_per_minute"))
        wait.labels(queue.name).set(queue.oldest_wait.total_seconds() if queue.oldest_wait else 0)
        paused.labels(queue.name).set(queue.paused)
        if queue.missing_worker is not None:
            missing.labels(queue.name).set(queue.missing_worker)
    return registry
