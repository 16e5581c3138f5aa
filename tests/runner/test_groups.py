import random
import threading
from collections import Counter, defaultdict

import pytest
from sqlalchemy import text

from queue_service import Fail, QueueService, Requeue, UsageError, operations
from queue_service.backends.records import DONE, Change, ClaimRequest, Limits
from queue_service.runner.claim_sizes import LARGEST_CLAIM
from tests.support.waiting import wait_until

ORDERED = Limits(per_group=1, ordered=True)


def first_letter(data):
    return data[0]


def add(queue, names, **options):
    """Each name is an item, and its first letter is its group."""
    return [queue.create_item(name, group=name[0], **options) for name in names.split()]


def claim_all(queue):
    return [item.data for item in queue.claim_items(100)]


@pytest.fixture
def ordered(service):
    """An ordered queue whose worker notes each call in `seen`, and raises what `errors` holds."""

    @service.worker("q", ordered=True, keep=60)
    def work(name):
        queue.seen.append(name)
        if name in queue.errors:
            raise queue.errors.pop(name)

    queue = work.queue
    queue.seen, queue.errors = [], {}
    return queue


def test_groups_take_turns_with_each_other_and_with_items_that_have_none(queue):
    queue.create_items([f"a{n}" for n in range(30)], group=first_letter)
    add(queue, "b0 b1 c0")
    queue.create_item("plain")
    order = []
    while item := queue.claim_item():
        order.append(item.data)
    assert set(order[:8]) >= {"a0", "b0", "b1", "c0", "plain"}
    assert [name for name in order if name[0] == "a"] == [f"a{n}" for n in range(30)]


def test_a_new_group_starts_within_one_claim_behind_a_deep_one(service):
    seen = []

    @service.worker("q")
    def work(name):
        seen.append(name)
        if name == "a2000":
            add(work.queue, "b0")

    work.queue.create_items((f"a{n}" for n in range(12_000)), group=first_letter)
    assert service.run_queues(time_limit=100).processed == 12_001
    # The claim that was running ends first, and the new group has its turn in the next.
    assert seen.index("b0") <= 2000 + 2 * LARGEST_CLAIM


def test_priority_holds_among_groups_and_within_one_that_is_not_ordered(queue):
    add(queue, "a0 b0")
    queue.create_item("plain", priority=3)
    add(queue, "b1", priority=5)
    queue.cancel_item(*add(queue, "a1", priority=9))
    add(queue, "a2", priority=1)
    assert [queue.claim_item().data for _ in range(3)] == ["b1", "plain", "a2"]


@pytest.mark.parametrize("length", [3, 40])
def test_priority_orders_ordered_groups_but_never_their_items(service, ordered, length):
    for n in range(length):
        add(ordered, f"a{n}", priority=n % 3 * 5)
    add(ordered, "b0", priority=1)
    service.run_queues()
    assert ordered.seen == ["b0", *(f"a{n}" for n in range(length))]


def test_ordered_items_run_in_the_order_in_which_they_became_due(service, ordered, advance):
    add(ordered, "a3", delay=20)
    add(ordered, "a2", delay=10)
    add(ordered, "a1")
    advance(30)
    add(ordered, "a4")
    service.run_queues()
    assert ordered.seen == ["a1", "a2", "a3", "a4"]


@pytest.mark.parametrize("error", [ValueError(), Requeue(5)])
def test_an_item_that_will_run_again_holds_only_its_group(service, ordered, advance, error):
    ordered.create_items([f"{g}{n}" for n in range(20) for g in "ab"], group=first_letter)
    ordered.errors["a7"] = error
    assert service.run_queues().processed == 27
    add(ordered, "a20")
    assert service.run_queues().processed == 0
    assert (ordered.stats().waiting, ordered.stats().held_groups) == (13, 0)
    advance(11)
    assert service.run_queues().processed == 14
    assert [n for n in ordered.seen if n[0] == "a"] == [f"a{n}" for n in sorted([7, *range(21)])]


@pytest.mark.parametrize("repair", ["retry_failed", "discard_failed"])
def test_a_failed_item_holds_its_group_until_it_is_repaired(service, ordered, repair):
    head = ordered.create_item("a0", group="a", key="k")
    add(ordered, "a1 b0")
    ordered.errors["a0"] = Fail("no")
    assert service.run_queues().processed == 1
    ordered.create_item("a2", group="a", key="k")
    assert service.run_queues().processed == 0
    assert operations.held_groups(service, "q") == [("q", "a", head)]
    [problem] = operations.health(service).problems
    assert (problem.kind, f"'a' by item {head}" in problem.message) == ("held-groups", True)

    getattr(ordered, repair)(head)
    service.run_queues()
    assert ordered.seen == ["a0", "b0", *["a0"] * (repair == "retry_failed"), "a1", "a2"]
    assert operations.health(service).ok


@pytest.mark.parametrize("way", ["cancel", "delete", "expire", "replace"])
def test_removing_the_head_frees_its_group(service, ordered, advance, engine, way):
    head = ordered.create_item("a0", group="a", key="k", deadline=30)
    add(ordered, "a1")
    ordered.errors["a0"] = ValueError()
    assert service.run_queues().processed == 0
    if way == "cancel":
        with engine.begin() as connection:
            ordered.cancel_item(head, connection=connection)
    elif way == "delete":
        operations.delete(service, head)
    elif way == "expire":
        advance(31)
    else:
        ordered.create_item("b0", group="b", key="k", replace=True, delay=60)
    service.run_queues()
    assert ordered.seen == ["a0", "a1"]


def test_a_replaced_item_takes_the_place_of_the_call_that_replaced_it(service, ordered):
    names = [f"a{n}" for n in range(30)]
    ordered.create_items(names[::-2], group=first_letter, key=str)
    for name in names[:20]:
        ordered.create_item(name, group="a", key=name, replace=True)
    ordered.create_items(names[20:], group=first_letter, key=str, replace=True)
    service.run_queues()
    assert ordered.seen == names


def test_a_chunk_is_filled_from_deep_groups_if_the_others_are_short(service):
    chunks = []
    queue = service.worker("q", chunk_size=100)(lambda names: chunks.append(names)).queue
    queue.create_items([f"a{n}" for n in range(250)] + list("bcdefg"), group=first_letter)
    service.run_queues()
    assert list(map(len, chunks)) == [100, 100, 56]
    assert set("bcdefg") < set(chunks[0])


def test_a_started_item_never_merges_but_one_that_was_only_claimed_does(service, ordered):
    ordered.create_items([f"a{n}" for n in range(50)], group=first_letter, key=str)
    ordered.errors["a20"] = ValueError()
    service.run_queues()
    assert ordered.create_item("a21", group="a", key="a21") is None
    assert ordered.create_item("a20", group="a", key="a20") is not None


def test_after_a_lapse_the_group_is_replayed_in_order_whatever_its_holder_does(
    service, ordered, advance
):
    ids = add(ordered, "a0 a1 a2")
    frozen = service.backend.claim(ClaimRequest("q", 3, lambda _: 5, ORDERED))
    assert (len(frozen.items), ordered.claim_item()) == (3, None)
    advance(6)
    again = ordered.claim_item()
    [late] = service.backend.record([Change("q", frozen.token, ids, DONE, ordered=True)])
    assert (again.data, late.applied) == ("a0", 0)
    ordered.delete_item(again)
    service.run_queues()
    assert ordered.seen == ["a1", "a2"]


def test_claims_by_hand_keep_to_the_limit_of_each_group(service, advance):
    queue = service.worker("q", group_concurrency=3)(lambda _: None).queue
    add(queue, "a0 a1 a2 a3 a4 b0")
    queue.create_items(list("wxyz"))
    items = queue.claim_items(100)
    assert sorted(item.data for item in items) == ["a0", "a1", "a2", "b0", *"wxyz"]
    queue.delete_item(next(item for item in items if item.data == "a1"))
    assert claim_all(queue) == ["a3"]
    advance(31)  # Leases that nobody ends must not count for ever.
    assert sum(name[0] == "a" for name in claim_all(queue)) == 3


@pytest.mark.parametrize("options", [{"ordered": True}, {"group_concurrency": 2}])
def test_racing_runners_keep_each_group_within_its_limit(url, service, options):
    running, most, seen, lock = Counter(), Counter(), defaultdict(list), threading.Lock()
    failed, chance = set(), random.Random(1)

    def work(data):
        group, n = data
        with lock:
            running[group] += 1
            most[group] = max(most[group], running[group])
        threading.Event().wait(0.0002)
        with lock:
            running[group] -= 1
            if n % 25 == 7 and (group, n) not in failed:
                failed.add((group, n))
                raise ValueError
            seen[group].append(n)

    def run():
        with QueueService(url) as own:
            queue = own.worker("q", backoff=0, **options)(work).queue
            wait_until(lambda: own.run_queues(threads=3) and not queue.number_of_items(), 100)

    groups = [chance.choice("aaaabbcdefgh") for _ in range(600)]
    service.queue("q").create_items(
        [(group, groups[:n].count(group)) for n, group in enumerate(groups)], group=first_letter
    )
    threads = [threading.Thread(target=run) for _ in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert max(most.values()) <= options.get("group_concurrency", 1)
    arrange = list if "ordered" in options else sorted
    assert {g: arrange(ns) for g, ns in seen.items()} == {
        group: list(range(count)) for group, count in Counter(groups).items()
    }


def test_one_runner_uses_all_the_leases_that_a_group_may_have(service):
    together = threading.Barrier(3, timeout=30)
    worker = service.worker("q", group_concurrency=3)(lambda _: together.wait() and None)
    add(worker.queue, "a0 a1 a2")
    assert service.run_queues(threads=8).processed == 3


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.parametrize("commits", ["before the end", "before the next claim", "after it"])
def test_an_item_that_is_added_just_as_its_groups_last_one_ends_is_not_lost(
    ordered, engine, commits
):
    add(ordered, "a0")
    with engine.connect() as producer:
        add(ordered, "a1", connection=producer)
        last = ordered.claim_item()
        if commits == "before the end":
            producer.commit()
        ordered.delete_item(last)
        if commits == "before the next claim":
            producer.commit()
        early = claim_all(ordered)
        producer.commit()
    assert early + claim_all(ordered) == ["a1"]


@pytest.mark.only("postgresql", "mysql")
@pytest.mark.parametrize("statements_before", range(3, 12))
def test_a_producer_may_commit_between_any_two_statements_of_a_claim(
    service, ordered, engine, monkeypatch, statements_before
):
    from queue_service.backends.sql.transaction import OwnTransaction

    add(ordered, "a0")
    sent, send = [], OwnTransaction.send
    with engine.connect() as producer, monkeypatch.context() as patch:
        add(ordered, "a1", connection=producer)

        def sending(tx, *arguments):
            if len(sent) == statements_before:
                producer.commit()
            sent.append(arguments)
            return send(tx, *arguments)

        patch.setattr(OwnTransaction, "send", sending)
        ordered.delete_item(ordered.claim_item())
    assert service.backend.poll(["q"]) == {"q": 0}
    assert claim_all(ordered) == ["a1"]


@pytest.mark.only("postgresql", "mysql")
def test_a_locked_item_stops_only_its_own_ordered_group(service, ordered, engine):
    ordered.create_items(["a0", "a1", "b0"], group=first_letter, key=str)
    with engine.begin() as producer:
        ordered.create_item("a0", group="a", key="a0", connection=producer)
        service.run_queues()
        assert ordered.seen == ["b0"]
    service.run_queues()
    assert ordered.seen == ["b0", "a0", "a1"]


@pytest.mark.only("postgresql", "mysql")
def test_a_locked_item_does_not_stop_a_group_that_is_not_ordered(queue, engine):
    queue.create_items(["a0", "a1"], group=first_letter, key=str)
    with engine.begin() as producer:
        queue.create_item("a0", group="a", key="a0", connection=producer)
        assert queue.claim_item().data == "a1"


@pytest.mark.only("postgresql", "mysql")
def test_no_end_is_stored_while_that_of_an_earlier_item_waits_for_a_lock(service, ordered, engine):
    ids = add(ordered, "a0 a1 a2")
    token = service.backend.claim(ClaimRequest("q", 3, lambda _: 60, ORDERED)).token
    with engine.connect() as caller:
        ordered.cancel_item(ids[0], connection=caller)
        [answer] = service.backend.record([Change("q", token, ids, DONE, ordered=True)])
    assert (answer.applied, answer.locked) == (0, ids)


def test_an_item_that_wrote_nothing_ends_before_the_next_one_commits(service, ledger):
    early = []

    @service.worker("q", ordered=True)
    def credit(n, connection):
        early.append(credit.queue.number_of_items() - (40 - n))
        if n % 2:
            connection.execute(text("INSERT INTO ledger VALUES (:n)"), {"n": n})

    credit.queue.create_items(range(40), group=lambda _: "a")
    service.run_queues()
    assert early == [0] * 40


def test_a_chunk_has_one_item_of_an_ordered_group_and_many_of_another_kind(service):
    chunks = defaultdict(list)
    for name, options in {"ordered": {"ordered": True}, "fair": {"group_concurrency": 1}}.items():
        worker = service.worker(name, chunk_size=4, **options)(
            lambda names, seen=chunks[name]: seen.append(" ".join(sorted(names)))
        )
        worker.queue.create_items(["a0", "a1", "a2", "b0", "b1", "c0"], group=first_letter)
    service.run_queues()
    assert chunks == {"ordered": ["a0 b0 c0", "a1 b1", "a2"], "fair": ["a0 a1 b0 c0", "a2 b1"]}


def test_an_item_that_kills_its_process_is_found_without_breaking_the_order(site, queue):
    site.write("""
        @service.worker("q", ordered=True, max_attempts=1)
        def work(n):
            note(n)
            if n == 30:
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    queue.create_items(range(50), group=lambda _: "a")
    site.run("queue-cron")
    seen = list(map(int, site.notes()))
    replay = seen[seen.index(30) + 1 :]
    assert replay == list(range(replay[0], 31))
    assert [item.data for item in queue.failed_items()] == [30]
    assert "1 held group" in site.run("queue-service", "status").stdout
    assert site.run("queue-service", "health").returncode == 1


def test_an_async_ordered_worker_skips_the_rest_of_a_group_that_failed(service):
    seen = []

    @service.worker("q", ordered=True)
    async def work(name):
        seen.append(name)
        assert name != "a30"

    work.queue.create_items([f"{g}{n}" for g in "ab" for n in range(60)], group=first_letter)
    assert service.run_queues(tasks=1).processed == 90
    assert sorted(seen) == sorted([f"a{n}" for n in range(31)] + [f"b{n}" for n in range(60)])


def test_a_repeating_item_stays_in_its_group(service, ordered, advance):
    ordered.create_item("a0", group="a", key="k", repeat="@hourly")
    advance(3600)
    service.run_queues()
    ordered.errors["a1"] = Fail("no")
    add(ordered, "a1")
    advance(3600)
    service.run_queues()
    assert ordered.seen == ["a0", "a1"]


def test_groups_leave_nothing_behind(service, ordered, advance, engine):
    add(ordered, "a0 a1 b0 b1 c0 c1")
    ordered.errors |= {"a1": ValueError(), "b0": Fail("no")}
    service.run_queues()
    advance(11)
    service.run_queues()
    ordered.purge()
    service.run_queues()
    with engine.connect() as connection:
        for table in ("qs_group_turns", "qs_group_heads"):
            assert connection.scalar(text(f"SELECT count(*) FROM {table}")) == 0


@pytest.mark.only("sqlite")
def test_mistakes_about_groups_are_refused(service, ordered):
    with pytest.raises(UsageError, match="needs a group"):
        ordered.create_item("a")
    with pytest.raises(UsageError, match="needs a group"):
        ordered.create_items(["a", ""], group=lambda name: name or None)
    assert ordered.number_of_items() == 0
    with pytest.raises(UsageError, match="group_concurrency cannot be 2"):
        service.worker("other", ordered=True, group_concurrency=2)
