"""Whatever an operation, a callback or a row's function does, the batch's outcome is true."""

import asyncio
from contextvars import ContextVar

import pytest

pytestmark = pytest.mark.only("sqlite")


def generator(*_):
    yield


async def async_generator(*_):
    yield


def wrapped_generator(first):
    return generator()


async def returns_generator(first):
    return generator()


UNRUNNABLE = [wrapped_generator, returns_generator, lambda first: async_generator()]


@pytest.mark.parametrize("function", UNRUNNABLE)
def test_an_operation_whose_body_did_not_run_fails(run, function):
    assert "has not run" in run(function).error


@pytest.mark.parametrize("function", UNRUNNABLE)
def test_a_callback_whose_body_did_not_run_fails(service, run, function):
    service.batch_finished(name="report")(function)
    assert "has not run" in run(lambda context: None, finished="report").error


def test_a_coroutine_that_a_coroutine_returns_is_awaited_too(run):
    seen = []

    async def inner(n):
        seen.append(n)

    async def outer(n):
        return inner(n)

    assert run(lambda context: context.each(range(3), outer)).success
    assert seen == [0, 1, 2]


def test_each_step_starts_with_clean_context_variables(service, run):
    tenant, seen = ContextVar("tenant", default=None), []

    def look(context):
        seen.append(tenant.get())
        tenant.set("acme")
        context.finished = len(seen) / 3

    service.batch_finished(name="report")(lambda outcome: seen.append(tenant.get()))
    assert run(look, finished="report").success
    assert [*seen, tenant.get()] == [None] * 5


@pytest.mark.parametrize("leave", ["return", "sys.exit(0)", "raise ValueError"])
def test_a_fork_never_goes_on_with_the_batch(site, leave):
    site.write(f"""
        def fork(name):
            if not (child := os.fork()):
                {leave}
            os.waitpid(child, 0)
            note(name)

        service.operation(name="once")(lambda context: fork("once"))
        service.batch_finished(name="report")(lambda outcome: fork(outcome.success))

        @service.operation
        def rows(context):
            if context.each(range(3), fork, max_errors=None):
                context.add_operation("once")
    """)
    done = site.run("queue-service", "batch", "run", "rows", "--finished", "report", timeout=30)
    assert (done.returncode, site.notes()) == (0, ["0", "1", "2", "once", "True"])


@pytest.mark.parametrize("function", [generator, async_generator, *UNRUNNABLE, lambda: None, None])
def test_a_row_function_whose_body_cannot_run_fails_the_batch_and_no_row(run, function):
    progress = run(lambda context: context.each(range(3), function, max_errors=None))
    assert (progress.state, progress.error_count) == ("failed", 0)


def test_an_async_operation_cannot_skip_the_rows_of_an_async_function(run):
    async def operation(context):
        context.each(range(3), asyncio.sleep, max_errors=None)

    assert "await context.aeach" in run(operation).error
