"""The dispatcher alone, on a clock that the tests move."""

from math import inf

import pytest

from queue_service.backends.records import (
    CLAIM_BYTES,
    COMMITTED,
    DONE,
    Action,
    ClaimedItem,
    ClaimResult,
    Outcome,
    Suspects,
)
from queue_service.runner.dispatcher import DEFAULT_BUDGET, Dispatcher, Pool, QueueSpec
from queue_service.runner.options import RunOptions


class Run:
    """Plays the loop's part, for queues that all have items."""

    def __init__(self, *specs, spent=None, hooks_first=False, **options):
        self.now = 0.0
        specs = [QueueSpec(spec) if isinstance(spec, str) else spec for spec in specs]
        self.dispatcher = Dispatcher(
            specs,
            RunOptions(**options),
            lambda: self.now,
            spent=spent or {},
            hooks_first=hooks_first,
        )
        self.dispatcher.found_items(spec.name for spec in specs)

    def plan(self):
        return self.dispatcher.plan(most_slots=1000)

    def planned(self):
        return [grant.queue for grant in self.plan()]

    def claim(self, grant, count=None, size=1, **result):
        count = grant.limit if count is None else count
        items = [ClaimedItem(n, b"", 0, 0, 0, None, size) for n in range(count)]
        result = ClaimResult(items, asked_at=self.now, **{"more": True, **result})
        return self.dispatcher.claimed(grant, result, self.now)

    def serve(self, seconds_each=1.0, outcome=DONE, **claim):
        """Claim and finish the one grant that is due, and return it."""
        [grant] = self.plan()
        [items] = self.claim(grant, **claim)
        self.now += seconds_each * len(items)
        self.dispatcher.finished(grant.queue, [outcome] * len(items), seconds_each * len(items))
        return grant


def test_queues_take_turns_starting_with_the_one_that_earlier_runs_served_longest_ago():
    run = Run("a", "b", "c")
    run.dispatcher.order_by({"a": 30, "c": 10})
    assert [run.serve().queue for _ in range(6)] == ["b", "c", "a", "b", "c", "a"]


def test_free_slots_are_shared_evenly_and_never_exceeded():
    run = Run("a", "b", "c", threads=8)
    grants = run.plan()
    assert [grant.slots for grant in grants] == [3, 3, 2]
    assert [len(run.claim(grant)) for grant in grants] == [3, 3, 2]
    assert run.plan() == []


@pytest.mark.parametrize(("seconds_each", "limit"), [(1, 1), (0.001, 17), (1e-7, 2000)])
def test_a_claim_is_sized_by_the_speed_of_the_last_one(seconds_each, limit):
    run = Run("a")
    assert [run.serve(seconds_each).limit for _ in range(2)] == [1, limit]


def test_queues_that_share_their_code_share_its_measured_speed():
    run = Run(QueueSpec("a", code=1), QueueSpec("b", code=1), QueueSpec("c", code=2))
    assert [run.serve(0.001).limit for _ in range(3)] == [1, 17, 1]


def test_large_payloads_make_claims_smaller():
    run = Run("a")
    run.serve(1e-7, size=CLAIM_BYTES // 4)
    assert run.serve().limit == 4


@pytest.mark.parametrize(
    ("budget", "options", "seconds"),
    [
        (None, {}, DEFAULT_BUDGET),
        (3, {}, 3),
        (None, {"deadline": 40}, 40),
        (50, {"deadline": 4}, 4),
    ],
)
def test_a_queue_is_served_until_its_budget_or_the_run_is_over(budget, options, seconds):
    run = Run(QueueSpec("a", budget=budget), **options)
    while run.dispatcher.has_work(unpolled=True):
        run.serve()
    assert (run.now, run.plan()) == (seconds, [])


def test_a_budget_goes_on_from_what_an_earlier_process_spent():
    run = Run(QueueSpec("a", budget=3), spent={"a": 2})
    run.serve()
    assert run.plan() == []


def test_in_a_daemon_a_queue_keeps_its_turn_for_its_budget():
    run = Run(QueueSpec("a", budget=3), "b", forever=True)
    assert "".join(run.serve().queue for _ in range(8)) == "aaabaaab"


def test_items_that_are_given_back_do_not_count_towards_the_limit():
    run = Run("a", items_limit=5)
    assert [run.serve(1e-7).limit for _ in range(2)] == [1, 4]
    assert not run.dispatcher.has_work(unpolled=True)
    run.dispatcher.returned("a", 2)
    assert run.serve().limit == 2


def test_hooks_go_first_one_at_a_time_for_half_of_the_run():
    hooks = [QueueSpec(name, Pool.HOOKS, largest_claim=1, counted=False) for name in "xy"]
    run = Run("a", *hooks, hooks_first=True, deadline=10)
    [first] = run.plan()
    run.claim(first, more=False)
    assert (first.queue, run.plan(), run.dispatcher.changes_at()) == ("x", [], 5)
    run.now = 5
    assert (run.planned(), run.dispatcher.queues_open) == (["y", "a"], True)


def test_a_suspended_queue_is_revisited_only_if_the_delay_fits_its_budget():
    run = Run("short", "long")
    run.serve(0, Outcome(Action.SUSPEND, 5))
    run.serve(0, Outcome(Action.SUSPEND, 20))
    assert (run.plan(), run.dispatcher.changes_at()) == ([], 5)
    run.now = 100
    assert run.planned() == ["short"]
    assert run.dispatcher.budget_end("long") == -inf


def test_an_item_that_only_requeues_itself_does_not_spin():
    run = Run("a")
    run.serve(0, Outcome(Action.REQUEUE), more=False)
    assert run.plan() == []
    run.now = run.dispatcher.changes_at()
    assert run.planned() == ["a"]


def meet_a_suspect_while_busy():
    run = Run("busy", "suspect", threads=2)
    busy, suspect = run.plan()
    run.claim(busy)
    run.claim(suspect, count=0, met_suspect=True)
    assert run.plan() == []
    return run


def test_a_suspect_waits_for_the_process_to_fall_idle_and_then_runs_alone():
    run = meet_a_suspect_while_busy()
    run.dispatcher.finished("busy", [DONE], 1)
    [grant] = run.plan()
    assert (grant.queue, grant.suspects) == ("suspect", Suspects.ISOLATE)
    run.claim(grant, count=1, met_suspect=True, isolated=True)
    assert run.plan() == []


def test_a_suspect_does_not_wait_for_ever():
    run = meet_a_suspect_while_busy()
    run.now = run.dispatcher.changes_at()
    assert [(grant.queue, grant.suspects) for grant in run.plan()] == [("suspect", Suspects.TAKE)]


def test_a_suspect_that_has_waited_leaves_the_other_kind_of_slot_open():
    run = Run("sync", QueueSpec("async", Pool.ASYNC), tasks=1)
    sync, other = run.plan()
    run.claim(sync)
    run.claim(other, count=0)
    run.claim(sync, count=0, met_suspect=True)
    assert run.plan() == []
    run.now = run.dispatcher.changes_at()
    assert run.planned() == ["async"]


def test_a_queue_that_is_held_back_leaves_its_slots_to_the_others():
    run = Run("down", "up")
    run.dispatcher.hold_back(["down"], until=3)
    assert [run.serve().queue for _ in range(4)] == ["up", "up", "up", "down"]
    run.dispatcher.hold_back(["down", "up"], until=inf)
    assert not run.dispatcher.has_work(unpolled=True)


def sharing(*names, **options):
    return [QueueSpec(name, shares_slots=True, **options) for name in names]


def test_items_that_commit_their_own_ends_are_claimed_for_longer():
    run = Run("a")
    assert [run.serve(0.001, COMMITTED).limit for _ in range(2)] == [1, 81]


def test_the_queues_that_get_no_slot_follow_in_their_order_up_to_one_that_cannot():
    run = Run(*sharing("a", "b", "c", "d", code=1), "alone", *sharing("e", code=1))
    assert run.serve(0.001).followers == ()  # Their speed was not known.
    [grant] = run.plan()
    assert (grant.queue, [each.queue for each in grant.followers]) == ("b", ["c", "d"])


def shared_by_b_and_c(**options):
    run = Run(*sharing("a", "b", "c", code=1, **options))
    run.serve(0.001)
    follower = ClaimResult([ClaimedItem(9, b"", 0, 0, 0, None, 1)], more=True)
    run.claim(*run.plan(), 1, more=False, followers=[follower])
    return run


def test_each_queue_on_a_slot_pays_only_for_its_own_time():
    run = shared_by_b_and_c(budget=2)
    run.now += 5
    run.dispatcher.finished("b", [Outcome(Action.SUSPEND, 0.5)], 1, is_shared=True)
    run.dispatcher.finished("c", [DONE], 4, is_shared=True)
    assert [run.dispatcher.spent(name) for name in "bc"] == pytest.approx([1.5, 4])
    assert run.plan() == []
    run.dispatcher.free_shared_slot()
    assert run.planned() == ["a"]


@pytest.mark.parametrize(("outcomes", "first"), [([], "c"), ([DONE], "a")])
def test_a_follower_keeps_its_place_unless_it_has_run(outcomes, first):
    run = shared_by_b_and_c()
    run.dispatcher.finished("b", [DONE], 0.001, is_shared=True)
    run.dispatcher.finished("c", outcomes, 0.001, is_shared=True)
    run.dispatcher.free_shared_slot()
    assert run.planned() == [first]


def test_a_follower_that_never_started_waits_for_no_budget_of_one_behind_it():
    run = Run(*sharing("a", "b", "c", code=1), *sharing("d", code=1, budget=3), forever=True)
    run.serve(0.001)
    item = ClaimedItem(9, b"", 0, 0, 0, None, 1)
    followers = [ClaimResult([item], more=False), ClaimResult([item], more=True)]
    run.claim(*run.plan(), 1, more=False, followers=followers)
    for name, outcomes in ("b", [DONE]), ("c", []), ("d", []):
        run.dispatcher.finished(name, outcomes, 0.001, is_shared=True)
    run.dispatcher.free_shared_slot()
    assert run.planned() == ["c"]


@pytest.mark.parametrize(("slowest", "limit"), [(0.001, 17), (1, 1)])
def test_after_many_workers_a_new_one_is_taken_to_be_as_slow_as_the_slowest(slowest, limit):
    run = Run(*sharing(*"abcdefghi"))
    assert [run.serve(slowest if n == 3 else 1e-6).limit for n in range(9)] == [1] * 8 + [limit]
