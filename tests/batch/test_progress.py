import re
from dataclasses import replace
from datetime import timedelta
from time import monotonic

import pytest
from sqlalchemy import text

from queue_service import Fail, UsageError
from queue_service.batch import each, executor
from queue_service.batch.sources.base import Page, Source
from queue_service.times import from_stamp

HOSTILE = "nul\0 \ud800 🎉 <b>{0.__class__} {nope} %s \x1b[31m"


@pytest.mark.only("sqlite")
def test_a_percentage_never_shows_100_before_the_end(service, outcomes):
    shares = iter([1 / 3, 2 / 3, 199 / 200, 1999 / 2000, 1 - 1e-15, 1])

    @service.operation
    def creep(context):
        context.finished = next(shares)

    batch_id = service.batch("T", finished="report").add_operation(creep).start()
    shown = [str(service.process_batch(batch_id, 0).percentage) for _ in range(7)]
    assert shown == ["33", "67", "99.5", "99.95", "99.99", "99.99", "100"]


def test_messages_tell_how_far_a_batch_is(service):
    @service.operation
    def speak(context, words):
        context.message = words

    batch = service.batch(
        "Title",
        init_message="{total} to do",
        progress_message="{current}/@total, {remaining} left, @percentage% me@totally",
        redirect="/done",
    )
    for words in "abcd":
        batch.add_operation(speak, words)
    before = service.batch_progress(batch_id := batch.start())
    assert (before.text, before.message, before.estimate) == ("4 to do", "", None)

    progress = service.process_batch(batch_id, 0)
    assert (progress.text, progress.message) == ("1/4, 3 left, 25% me@totally", "a")
    assert (progress.title, progress.redirect, progress.done) == ("Title", "/done", False)
    assert progress.estimate / progress.elapsed == pytest.approx(3, rel=0.01)


@pytest.mark.only("sqlite")
def test_a_batch_waits_until_a_process_takes_it_up(service):
    seen = []
    look = service.operation(name="look")(lambda _: seen.append(service.batches()[0].status))
    batch_id = service.batch("T").add_operation(look).start()
    assert service.batch_progress(batch_id).status == "waiting"
    assert (service.process_batch(batch_id).status, seen) == ("succeeded", ["running"])


@pytest.mark.only("sqlite")
def test_a_lone_operation_is_not_counted_and_no_estimate_is_in_milliseconds(service):
    @service.operation
    def creep(context):
        context.finished = 0.5

    plain, own = (
        service.process_batch(service.batch("T", **options).add_operation(creep).start(), 0)
        for options in ({}, {"progress_message": "{current} of {total} in {estimate}"})
    )
    assert (plain.text, plain.time_left) == ("Working.", "A few seconds left.")
    assert re.fullmatch(r"0 of 1 in \d s", own.text)
    assert replace(plain, estimate=timedelta(seconds=200)).time_left == "About 3 min left."


@pytest.mark.only("sqlite")
def test_the_time_that_a_source_takes_to_open_is_left_out_of_the_estimate(service, monkeypatch):
    class SlowToOpen(Source):
        def start(self, context):
            for module in (each, executor):
                monkeypatch.setattr(module, "monotonic", lambda: monotonic() + 1000)
            return 0, 100

        def read(self, context, cursor, limit):
            return Page(range(limit), str, str)

    slow = service.operation(name="slow")(lambda context: context.each(SlowToOpen(), id))
    progress = service.process_batch(service.batch("T").add_operation(slow).start(), 0)
    assert progress.elapsed > timedelta(seconds=1000) > progress.estimate


def test_only_a_failed_batch_has_an_error_message_and_only_a_fail_gives_a_reason(service):
    errors = [ValueError("secret"), Fail(ValueError("secret")), Fail("Closed \ud800")]

    @service.operation
    def flaky(context):
        if errors:
            raise errors.pop()

    batch = service.batch("T", error_message="Stopped at {percentage}%.").add_operation(flaky)
    batch_id, told = batch.start(), []
    for _ in range(4):
        service.resume_batch(batch_id)
        assert service.batch_progress(batch_id).error_message == ""
        progress = service.process_batch(batch_id, None)
        told.append((progress.error_message, progress.reason))
    stopped = "Stopped at 0%."
    assert told == [(stopped, "Closed \\ud800"), (stopped, ""), (stopped, ""), ("", "")]


def test_any_text_is_stored_as_text(service):
    @service.operation
    def speak(context):
        context.message = HOSTILE + "x" * 100_000
        context.each([1], lambda row: _raise(HOSTILE * 1000), max_errors=1)

    batch = service.batch(HOSTILE, progress_message=HOSTILE)
    progress = service.process_batch(batch.add_operation(speak).start(), None)
    stored = HOSTILE.replace("\ud800", "\\ud800")
    assert progress.success
    assert progress.title == progress.text == stored
    assert progress.message.startswith(stored)
    assert len(progress.message.encode()) <= 8192
    assert stored in service.batch_errors(progress.batch_id)[0].error
    with pytest.raises(UsageError, match="redirect"):
        service.batch("T", redirect=HOSTILE)


def _raise(text):
    raise ValueError(text)


@pytest.mark.parametrize(
    ("time_limit", "options", "lease"), [(1, {}, 5), (None, {}, 30), (1, {"lease_time": 60}, 60)]
)
def test_a_slice_of_work_takes_a_short_lease_unless_the_batch_has_its_own(
    service, time_limit, options, lease
):
    @service.operation
    def look(context):
        expire = context.connection.scalar(text("SELECT expire FROM qs_items"))
        context.results.append((from_stamp(expire) - service.now()).total_seconds())

    batch_id = service.batch("T", **options).add_operation(look).start()
    service.process_batch(batch_id, time_limit)
    assert lease / 2 < service.batch_results(batch_id)[0] <= lease
