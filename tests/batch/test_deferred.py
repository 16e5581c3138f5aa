"""A bad row is a row error, whether the driver, the statement or the commit notices."""

import pytest
from sqlalchemy import column, event, table, text

from queue_service import QueueService

deferring = pytest.mark.only("sqlite", "postgresql")
staff = table("staff", column("id"), column("boss"))


@pytest.fixture
def service(engine, backend):
    if backend == "sqlite":
        event.listen(engine, "connect", lambda raw, _: raw.execute("PRAGMA foreign_keys = ON"))
    with QueueService(engine) as service:
        yield service


@pytest.fixture
def hired(service, engine):
    with engine.begin() as connection:
        connection.exec_driver_sql(
            "CREATE TABLE staff (id INTEGER PRIMARY KEY,"
            " boss INTEGER REFERENCES staff (id) DEFERRABLE INITIALLY DEFERRED)"
        )

    def read():
        with engine.connect() as connection:
            return connection.scalars(text("SELECT id FROM staff ORDER BY id")).all()

    return read


def hire(count, bosses, max_errors, through="connection", commit=False, calls=None):
    def hire_all(context):
        def add(n):
            context.results.append(n)
            getattr(context, through).execute(staff.insert(), {"id": n, "boss": bosses.get(n)})
            if commit:
                getattr(context, through).commit()
            if calls is not None:
                calls.append(n)

        context.each(range(count), add, max_errors=max_errors)

    return hire_all


def bad_rows(service, progress):
    return [error.row for error in service.batch_errors(progress.batch_id)]


@deferring
@pytest.mark.parametrize("commit", [False, True])
@pytest.mark.parametrize("through", ["session", "connection"])
def test_rows_that_break_a_deferred_key_are_named_and_tolerated(
    service, run, hired, outcomes, through, commit
):
    bad = list(range(3, 100, 10))
    progress = run(hire(100, dict.fromkeys(bad, 999), 10, through, commit), finished="report")
    assert (progress.success, bad_rows(service, progress)) == (True, bad)
    assert hired() == outcomes[0].results == [n for n in range(100) if n not in bad]
    assert all("foreign key" in error.error.lower() for error in outcomes[0].errors)


@deferring
def test_by_default_such_a_row_stops_the_batch_and_resuming_retries_it(service, run, hired):
    bosses = {37: 999}
    progress = run(hire(100, bosses, 0))
    assert "Stopped at row 37." in progress.error
    assert (hired(), bad_rows(service, progress)) == (list(range(37)), [37])
    bosses.clear()
    service.resume_batch(progress.batch_id)
    assert service.process_batch(progress.batch_id, None).success
    assert hired() == list(range(100))


@deferring
def test_clean_rows_run_once_even_if_they_refer_ahead(run, hired):
    calls = []
    assert run(hire(10, {0: 1, 1: 0, 2: 3}, None, calls=calls)).success
    assert calls == hired() == list(range(10))


@deferring
@pytest.mark.parametrize("ahead", [{0: 2, 2: 4, 4: 5}, {0: 4, 4: 0}])
def test_rows_that_refer_ahead_are_not_blamed_with_a_bad_one(service, run, hired, ahead):
    progress = run(hire(6, {**ahead, 1: 999, 3: 1}, None))
    assert (bad_rows(service, progress), hired()) == ([1, 3], [0, 2, 4, 5])


@deferring
def test_the_row_that_stops_a_batch_is_named_even_if_earlier_rows_need_later_ones(run, hired):
    assert "Stopped at row 1." in run(hire(4, {0: 2, 1: 999}, 0)).error
    assert hired() == []


@deferring
@pytest.mark.parametrize("first", [False, True])
def test_a_key_that_is_broken_outside_the_rows_blames_none_of_them(service, run, hired, first):
    def operation(context):
        if not first:
            hire(3, {}, None)(context)
        context.connection.execute(staff.insert(), {"id": 50, "boss": 999})
        if first:
            hire(3, {}, None)(context)

    progress = run(operation)
    assert "foreign key" in progress.error.lower()
    assert (bad_rows(service, progress), hired()) == ([], [])


@pytest.mark.only("postgresql")
def test_of_two_rows_with_one_deferred_unique_value_the_later_is_the_error(
    service, run, hired, engine
):
    with engine.begin() as connection:
        connection.exec_driver_sql("ALTER TABLE staff ADD UNIQUE (boss) INITIALLY DEFERRED")
    assert bad_rows(service, run(hire(5, {1: 0, 3: 0}, 1))) == [3]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), {}, "\ud800"], ids=ascii)
def test_a_value_that_the_driver_refuses_is_a_row_error(service, run, ledger, backend, value):
    if backend == "sqlite" and isinstance(value, float):
        value = 2**64  # SQLite takes any float

    def write(context):
        insert = text("INSERT INTO ledger VALUES (:n)")
        rows = [1, value, 3]
        context.each(rows, lambda n: context.connection.execute(insert, {"n": n}), max_errors=1)

    progress = run(write)
    assert (progress.success, bad_rows(service, progress), ledger()) == (True, [1], [1, 3])
