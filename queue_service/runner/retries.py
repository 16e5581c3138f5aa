"""What becomes of an item whose attempt did not succeed."""

from queue_service.backends.records import LAPSED, RELEASED, Action, ClaimedItem, Outcome
from queue_service.queues.workers import WorkerOptions
from queue_service.runner.slot_table import Cause
from queue_service.tracebacks import describe, headline, storable


def retry_or_fail(
    options: WorkerOptions, item: ClaimedItem, error: str, *, isolate: bool = False
) -> Outcome:
    attempt = item.attempts + 1
    if attempt >= options.max_attempts:
        return Outcome(Action.FAIL, None, error, attempt)
    try:
        delay = options.delay_after(attempt)
    except BaseException as mistake:
        delay = WorkerOptions().delay_after(attempt)
        error = storable(f"The backoff function failed: {headline(describe(mistake))}\n{error}")
    return Outcome(Action.RETRY, delay, error, attempt, isolate)


def interrupted(options: WorkerOptions, item: ClaimedItem, cause: Cause) -> Outcome:
    """An attempt is used only if the item is known to be at fault."""
    if cause in (Cause.TIMED_OUT, Cause.BLOCKED):
        error = f"Timed out after {options.timeout:g} s."
        return retry_or_fail(options, item, error, isolate=cause is Cause.BLOCKED)
    return RELEASED if cause is Cause.NOT_AT_FAULT else LAPSED


def killed_its_process(options: WorkerOptions, item: ClaimedItem, ending: str) -> Outcome:
    error = f"The process {ending} while running only this item."
    return retry_or_fail(options, item, error, isolate=True)
