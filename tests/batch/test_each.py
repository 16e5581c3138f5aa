import sqlite3
import time
from contextlib import closing

import pytest
from sqlalchemy import insert, select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from tests.support.batches import enter

sqlite = pytest.mark.only("sqlite")


class Base(DeclarativeBase):
    pass


class Seat(Base):
    __tablename__ = "seats"
    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    number: Mapped[int] = mapped_column(unique=True)


@pytest.fixture
def seats(engine):
    Base.metadata.create_all(engine)

    def read():
        with engine.connect() as connection:
            return connection.scalars(select(Seat.id).order_by(Seat.id)).all()

    return read


def add(context, n, bad):
    """Fails at the flush, which nothing here asks for."""
    context.session.add(Seat(id=n, number=0 if bad else n))


def execute(context, n, bad):
    context.connection.execute(insert(Seat).values(id=n, number=0 if bad else n))


def add_then_raise(context, n, bad):
    context.session.add(Seat(id=n, number=n))
    if bad:
        context.session.flush()
        raise ValueError(f"no seat {n}")


def query_then_add(context, n, bad):
    """A bad row's error surfaces in the next row's autoflush."""
    context.session.get(Seat, -1)
    add(context, n, bad)


WRITERS = pytest.mark.parametrize("write", [add, execute, add_then_raise, query_then_add])


@WRITERS
def test_tolerated_rows_are_rolled_back_alone_and_named(service, run, seats, outcomes, write):
    bad = [1, 2, 10, 55, 56, 119]

    def seat_all(context):
        def seat(n):
            context.results.append(n)
            context.sandbox["seated"] = context.sandbox.get("seated", 0) + 1
            write(context, n, n in bad)

        if context.each(range(120), seat, max_errors=len(bad)):
            context.results.append(context.sandbox)

    progress = run(seat_all, finished="report")
    good = [n for n in range(120) if n not in bad]
    assert (progress.success, progress.current, progress.error_count) == (True, 120, 6)
    assert seats() == good
    assert outcomes[0].results == [*good, {"seated": 114}]
    errors = service.batch_errors(progress.batch_id)
    assert [error.row for error in errors] == bad
    assert all("IntegrityError" in e.error or e.error.endswith(f"seat {e.row}") for e in errors)
    assert outcomes[0].errors == errors
    assert service.batch_errors(progress.batch_id, 2, 1) == errors[1:3]


@WRITERS
def test_by_default_the_first_bad_row_stops_the_batch_and_resuming_retries_it(
    service, run, seats, write
):
    bad = {37}

    def seat_all(context):
        context.each(range(100), lambda n: write(context, n, n in bad))

    progress = run(seat_all)
    assert (progress.state, progress.current, seats()) == ("failed", 37, list(range(37)))
    assert "Stopped at row 37." in progress.error
    assert [error.row for error in service.batch_errors(progress.batch_id)] == [37]

    bad.clear()
    service.resume_batch(progress.batch_id)
    progress = service.process_batch(progress.batch_id, None)
    assert (progress.success, progress.error_count, seats()) == (True, 0, list(range(100)))


@sqlite
def test_one_error_too_many_fails_the_operation_even_if_it_catches_everything(service, run):
    def divide(context):
        try:
            context.each(range(1, 100), lambda n: 1 / (n % 20), max_errors=2)
        except BaseException:
            context.finished = 1

    progress = run(divide)
    assert "more than max_errors=2" in progress.error
    assert [error.row for error in service.batch_errors(progress.batch_id)] == [19, 39, 59]


@sqlite
def test_a_row_that_fails_only_once_is_still_reported(run, ledger):
    faults = {37: ValueError("once")}

    def write(context):
        def row(n):
            enter(context.connection, n)
            if n in faults:
                raise faults.pop(n)

        context.each(range(100), row)

    assert "once" in run(write).error
    assert ledger() == list(range(37))


@sqlite
def test_rows_that_use_no_database_hold_no_lock_and_never_run_twice(run, url, ledger):
    seen = []

    def row(n):
        seen.append(n)
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=4)) as other:
            other.execute("BEGIN IMMEDIATE")
        assert n != 37

    assert run(lambda context: context.each(range(100), row)).current == 37
    assert seen == list(range(38))


@pytest.mark.parametrize("through", ["session", "connection"])
def test_a_rollback_within_a_row_takes_no_other_row_with_it(run, seats, through):
    def seat_all(context):
        def seat(n):
            (add if through == "session" else execute)(context, n, False)
            if n % 25 == 24:
                getattr(context, through).rollback()

        context.each(range(100), seat)

    assert run(seat_all).success
    assert seats() == [n for n in range(100) if n % 25 != 24]


def test_writes_around_each_survive_its_bad_rows(run, ledger):
    def write(context):
        enter(context.session, 1)
        context.each([0], lambda n: 1 / n, max_errors=None)
        enter(context.session, 2)

    assert run(write).success
    assert ledger() == [1, 2]


@sqlite
def test_chunks_stay_short_when_every_row_fails(service, ledger):
    @service.operation
    def hopeless(context):
        def row(n):
            enter(context.connection, n)
            time.sleep(0.01 * (n >= 10))
            raise ValueError

        context.each(range(1000), row, max_errors=None)

    batch_id = service.batch("T").add_operation(hopeless).start()
    service.process_batch(batch_id, 0)
    assert service.process_batch(batch_id, 0).current < 30


@sqlite
def test_setting_finished_does_not_skip_the_remaining_rows(run):
    seen = []

    def hasty(context):
        context.each(range(500), seen.append)
        context.finished = 1

    assert run(hasty).total == 500
    assert seen == list(range(500))


@sqlite
def test_progress_counts_rows_and_then_operations_again(service):
    service.operation(name="rows")(lambda context, n: context.each(range(n), abs))
    batch = service.batch("T").add_operation("rows", 20).add_operation("rows", 0)
    batch_id = batch.start()
    progress = service.process_batch(batch_id, 0)
    assert progress.total == 20
    assert progress.percentage == round(50 * progress.current / 20 + 0.01)
    while progress.total == 20:
        progress = service.process_batch(batch_id, 0)
    assert (progress.current, progress.total) == (1, 2)
    assert service.process_batch(batch_id, 0).success


@sqlite
@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda context, left: context.each(left, left.remove), "had 100 rows and now has"),
        (lambda context, left: context.each(iter(left), abs), "cannot resume a list_iterator"),
        (lambda context, left: context.each("abc", len), "cannot resume a str"),
        (lambda context, left: [context.each([], abs) for _ in "12"], "called twice"),
        (lambda c, left: c.each(left, abs) and setattr(c, "finished", 0.5), "called twice"),
        (lambda context, left: context.each([], abs, max_errors=-1), "max_errors is -1"),
    ],
)
def test_what_cannot_be_resumed_is_refused(run, misuse, complaint):
    left = list(range(100))
    assert complaint in run(lambda context: misuse(context, left)).error


@pytest.mark.parametrize("max_errors", [0, None])
def test_rows_that_one_of_them_committed_as_sql_are_not_replayed(run, ledger, max_errors):
    def write(context):
        def row(n):
            enter(context.connection, n)
            if n == 13:
                context.connection.exec_driver_sql("COMMIT")
                raise ValueError

        context.each(range(100), row, max_errors=max_errors)

    assert run(write).state == "failed"
    assert len(ledger()) == len(set(ledger()))
