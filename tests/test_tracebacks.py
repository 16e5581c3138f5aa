import asyncio
import sys
import traceback
from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import text
from sqlalchemy.exc import StatementError

from queue_service.tracebacks import LONGEST_ERROR, describe, headline, storable

SECRET = "hunter" + "2"


@given(st.text(st.characters(codec=None)), st.integers(1, 3000))
def test_any_text_becomes_short_valid_utf8(part, times):
    assert len(storable(part * times).encode()) <= LONGEST_ERROR


def test_the_headline_names_the_last_exception():
    try:
        try:
            raise KeyError("inner")
        except KeyError as error:
            raise ValueError("outer\nsecond line") from error
    except ValueError as error:
        described = describe(error)
    assert headline(described) == "ValueError: outer"


@pytest.mark.parametrize("wrapped", [False, True])
def test_sql_parameters_are_left_out(engine, wrapped):
    insert = text("INSERT INTO accounts VALUES (:password)")
    with engine.connect() as connection:
        connection.execute(text("CREATE TABLE accounts (password VARCHAR(20) UNIQUE)"))
        connection.execute(insert, {"password": SECRET})
        try:
            try:
                connection.execute(insert, {"password": SECRET})
            except Exception as error:
                if wrapped:
                    raise RuntimeError(f"It went wrong: {error}") from error
                raise
        except Exception as error:
            described = describe(error)
    assert "IntegrityError" in described
    assert SECRET not in described


def refuse(*_):
    raise RuntimeError("not this either")


def odd(**attributes):
    return lambda: type("Odd", (Exception,), attributes)("boom")


def chain(length):
    error = None
    for n in range(length):
        cause, error = error, ValueError(n)
        error.__context__ = cause
    return error


def cycle():
    first, second = ValueError("first"), KeyError("second")
    first.__cause__, second.__cause__ = second, first
    return first


def nested_group(depth, width):
    error = ValueError("leaf")
    for _ in range(depth):
        error = ExceptionGroup("group", [error] * width)
    return error


def from_task_group():
    async def fail():
        raise ValueError("in a task")

    async def main():
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    asyncio.run(main())


def recurse():
    try:
        recurse()
    except RecursionError as error:
        raise RecursionError("again") from error


ODD_ERRORS = {
    "exceptions is None": (odd(exceptions=None), "Odd: boom"),
    "str raises": (odd(__str__=refuse, __repr__=refuse), "Odd"),
    "str is no text": (odd(__str__=lambda _: 5), "Odd"),
    "notes raise": (odd(__notes__=property(refuse)), "Odd: boom"),
    "any attribute raises": (odd(__getattr__=refuse), "Odd: boom"),
    "truth raises": (odd(__bool__=refuse, __eq__=refuse, __hash__=None), "Odd: boom"),
    "cause raises": (odd(__cause__=property(refuse)), "Odd: boom"),
    "traceback raises": (odd(__traceback__=property(refuse)), "Odd: boom"),
    "cycle": (cycle, "ValueError: first"),
    "long chain": (lambda: chain(5000), "ValueError: 4999"),
    "recursion": (recurse, "RecursionError: again"),
    "long message": (lambda: ValueError("x" * 10**7), "ValueError: xxx"),
    "task group": (from_task_group, "ValueError: in a task"),
    "wide group": (lambda: ExceptionGroup("g", [KeyError(1) for _ in range(10**4)]), "KeyError: 1"),
    "deep group": (lambda: nested_group(2000, 2), "ValueError: leaf"),
}


@pytest.mark.only("sqlite")
@pytest.mark.parametrize("kind", ODD_ERRORS)
@pytest.mark.parametrize("has_hooks", [False, True])
def test_any_exception_is_recorded_and_holds_up_nothing(service, kind, has_hooks):
    make, expected = ODD_ERRORS[kind]
    if has_hooks and kind == "traceback raises" and sys.version_info >= (3, 13):
        expected = "RuntimeError: not this either"  # `ExitStack` reads that attribute.
    if has_hooks:
        service.around_call(nullcontext)
        service.around_item(nullcontext)

    def fail(n=0):
        if not n:
            raise make()

    work = service.worker("q", max_attempts=1)(fail)
    work.queue.create_items([0, 1])
    service.cron(name="hook", max_attempts=1)(fail)
    step = service.operation(name="step")(lambda context: fail())
    rows = service.operation(name="rows")(lambda context: context.each([0, 1], fail, max_errors=1))
    step_id, rows_id = (service.batch("T").add_operation(one).start() for one in (step, rows))

    report = service.run_cron(time_limit=5)
    assert (report.processed, report.failed, report.hooks_failed) == (1, 2, 1)
    assert [expected in problem for problem in report.problems] == [True] * 3
    assert expected in service.batch_progress(step_id).error
    assert service.batch_progress(rows_id).success
    assert ODD_ERRORS[kind][1] in service.batch_errors(rows_id)[0].error


def test_an_exception_is_named_even_on_a_nearly_full_stack():
    def descend():
        try:
            return descend()
        except RecursionError:
            try:
                (lambda: (lambda: (lambda: None)())())()
            except RecursionError:
                raise
            return [describe(ValueError("boom"))]

    assert "ValueError" in descend()[0]


def test_the_headline_of_a_group_in_pythons_own_format_names_a_member():
    with pytest.raises(ExceptionGroup) as caught:
        from_task_group()
    stored = "".join(traceback.format_exception(caught.value)).rstrip()
    assert headline(stored) == "ValueError: in a task"


@pytest.mark.parametrize("wrap", [lambda error: ExceptionGroup("g", [error]), RuntimeError])
def test_sql_parameters_are_left_out_of_groups_and_of_quotes_without_a_cause(wrap):
    error = StatementError("refused", "SELECT ?", [SECRET], ValueError("refused"))
    assert SECRET in str(error)
    described = describe(wrap(error))
    assert "refused" in described
    assert SECRET not in described
