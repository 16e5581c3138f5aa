"""Tasks, their arguments and their results."""

import asyncio
import subprocess
import threading
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from sqlalchemy import text

from queue_service import Fail, ItemFailed, NotFoundError, PayloadError, QueueService, UsageError
from tests.support.site import BIN

DAY = 86400


@dataclass
class Invoice:
    total: Decimal
    day: date


def test_arguments_arrive_typed_and_so_does_the_result(service, ledger):
    @service.task(max_attempts=3)
    def bill(session, user_id: int, day: date, plan: str = "pro", *, item) -> Invoice:
        session.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": user_id})
        return Invoice(Decimal(len(plan) * item.attempts), day)

    day = date(2030, 1, 2)
    first, second = bill.enqueue(7, day), bill.enqueue(day=day, user_id=8, plan="team")
    assert bill.queue.name == "bill"
    assert bill.queue.get_item(first).json == '{"user_id":7,"day":"2030-01-02"}'
    bill.queue.create_items([{"user_id": 9, "day": day}])
    assert service.run_queues().processed == 3
    assert bill.queue.get_result(first) == Invoice(Decimal(3), day)
    assert bill.queue.get_result(second) == Invoice(Decimal(4), day)
    assert ledger() == [7, 8, 9]


@pytest.mark.only("sqlite")
def test_a_task_may_be_bare_async_without_parameters_or_with_any(service):
    @service.task
    def nothing():
        return "ran"

    @service.task(name="sum")
    async def add(self: int, function: int = 0, **others: int) -> int:
        return self + function + sum(others.values())

    async def use():
        later = await add.using(delay=60).using(key="k").aenqueue(1)
        item_id = await add.aenqueue(self=1, function=2, session=3)
        assert await add.using(key="k").aenqueue(1) is None
        waiting = asyncio.create_task(add.queue.aget_result(item_id, timeout=30))
        await asyncio.to_thread(service.run_queues)
        assert await add.queue.acancel_item(later) == 1
        assert (await add.queue.aget_item(later)).state == "cancelled"
        assert len(await add.queue.afind_items(key="k")) == 1
        return await waiting

    item_id = nothing.enqueue()
    assert asyncio.run(use()) == 6
    assert nothing.queue.get_result(item_id) == nothing() == "ran"


@pytest.mark.only("sqlite")
@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((), {}, "'user_id' is missing"),
        (("7",), {}, "user_id: Expected `int`, got `str`"),
        ((7,), {"tags": [1]}, r"at `tags\[0\]`"),
        ((7, [], None, 4), {}, "4 are too many"),
        ((7,), {"user_id": 8}, "'user_id' is given twice"),
        ((7,), {"plan": 1}, "takes no argument 'plan'"),
        ((7,), {"session": 1}, "whose session the runner supplies"),
        ((7,), {"extra": date(2030, 1, 1)}, "annotate the parameter"),
        ((7,), {"extra": object()}, "cannot be stored"),
    ],
)
def test_bad_arguments_are_refused_at_enqueue(service, args, kwargs, cause):
    @service.task
    def send(session, user_id: int, tags: list[str] = (), extra=None): ...

    with pytest.raises(PayloadError, match=cause):
        send.enqueue(*args, **kwargs)
    assert send.queue.number_of_items() == 0


@pytest.mark.only("sqlite")
def test_functions_that_cannot_be_tasks_are_refused(service):
    for function, cause in [
        (lambda *numbers: None, "by name"),
        (lambda n, /: None, "by name"),
        ("mail", "name='mail'"),
    ]:
        with pytest.raises(UsageError, match=cause):
            service.task(function)
    service.task(name="twice")(lambda: None)
    with pytest.raises(UsageError, match="different names"):
        service.task(name="twice")(lambda: None)


def test_a_new_release_may_add_a_default_and_fails_only_items_that_no_longer_fit(service, url):
    old = service.task(name="send")(lambda user, gone=None: None)
    fits, stale = old.enqueue(1), old.enqueue(2, gone=3)
    with QueueService(url) as later:
        new = later.task(name="send")(lambda user, plan="pro": plan)
        assert later.run_queues().failed == 1
        assert new.queue.get_result(fits) == "pro"
        with pytest.raises(ItemFailed, match="takes no argument 'gone'"):
            new.queue.get_result(stale)


def test_get_result_says_why_there_is_no_value(service, advance):
    runs = []

    @service.task
    def work(how: str):
        runs.append(how)
        if how == "fails":
            raise Fail("no such user")
        return {"odd": object(), "huge": "x" * 2**21, "none": None}[how]

    ids = {how: work.enqueue(how) for how in ("fails", "odd", "huge", "none", "cancelled")}
    ids["expired"] = work.using(deadline=60).enqueue("expired")
    with pytest.raises(TimeoutError):
        work.queue.get_result(ids["none"], timeout=0.02)
    work.queue.cancel_item(ids["cancelled"])
    advance(61)
    service.run_queues()
    assert runs == ["fails", "odd", "huge", "none"]
    assert work.queue.get_result(ids["none"]) is None
    for how, cause in [("odd", "not JSON"), ("huge", "the limit is")]:
        assert work.queue.get_item(ids[how]).state == "done"
        with pytest.raises(PayloadError, match=cause):
            work.queue.get_result(ids[how])
    for how, cause in [("fails", "no such user"), ("cancelled",) * 2, ("expired",) * 2]:
        with pytest.raises(ItemFailed, match=cause):
            work.queue.get_result(ids[how])
    with pytest.raises(NotFoundError):
        service.queue("another").get_result(ids["none"])


def test_get_result_waits_for_a_runner(service):
    double = service.task(name="double")(lambda n: 2 * n)
    item_id = double.enqueue(4)
    runner = threading.Thread(target=service.run_queues)
    runner.start()
    assert double.queue.get_result(item_id, timeout=30) == 8
    runner.join()


def test_items_are_kept_as_long_as_their_worker_says_and_runs_prune_them(service, engine, advance):
    plain = service.worker("plain")(lambda n: n)
    short = service.worker("short", keep=3600)(lambda n: n)
    task = service.task(name="task")(lambda n: n)
    ids = {plain: plain.queue.create_item(1), short: short.queue.create_item(1)}
    ids[task] = task.enqueue(1)
    task.queue.create_items({"n": n} for n in range(2500))

    def kept():
        service.run_queues()
        return [each.queue.name for each in ids if each.queue.find_items(state="done")]

    assert kept() == ["short", "task"]
    assert (task.queue.stats().done, short.queue.get_result(ids[short])) == (2501, 1)
    advance(3601)
    with pytest.raises(NotFoundError, match="keep"):
        short.queue.get_item(ids[short])
    assert kept() == ["task"]
    advance(DAY)
    assert kept() == []
    while service.backend.prune():  # A run prunes only for a second.
        pass
    assert task.queue.stats().done == 0
    with engine.connect() as connection:
        for table in ("qs_ended", "qs_results"):
            assert connection.scalar(text(f"SELECT count(*) FROM {table}")) == 0


TYPED = """\
from queue_service import Item, QueueService

service = QueueService()

@service.task
def bare(user_id: int, plan: str = "pro") -> None: ...

@service.task(max_attempts=3)
def supplied(session, item: Item, user_id: int):
    return ""

async def use() -> None:
    supplied.queue.get_result(supplied.enqueue(7), timeout=5)
    bare.using(delay=60).enqueue(7, plan="team")
    await bare.aenqueue(user_id=7)
    bare.enqueue("7")  # wrong
    bare.enqueue(7, plain="team")  # wrong
    supplied.enqueue()  # wrong
    supplied.using(key="k").enqueue("7")  # wrong
    supplied.using(dalay=60)  # wrong
    await supplied.aenqueue(7, 8)  # wrong
"""


@pytest.mark.parametrize(
    "command",
    [
        ["mypy", "--config-file=", "--follow-imports=silent", "--python-executable"],
        ["pyright", "--pythonpath"],
    ],
    ids=lambda command: command[0],
)
def test_type_checkers_flag_exactly_the_wrong_arguments(tmp_path, command, pytestconfig):
    (tmp_path / "app.py").write_text(TYPED)
    (tmp_path / "queue_service").symlink_to(pytestconfig.rootpath / "queue_service")
    program, *options = command
    arguments = [BIN / program, *options, BIN / "python", "app.py"]
    output = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True).stdout
    errors = [line for line in output.splitlines() if "app.py:" in line and "error:" in line]
    wrong = {n for n, line in enumerate(TYPED.splitlines(), 1) if line.endswith("# wrong")}
    assert {int(line.split(":")[1]) for line in errors} == wrong, output
