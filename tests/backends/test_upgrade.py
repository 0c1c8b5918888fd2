"""The upgrade's steps, against a toy cluster in which a pod starts or leaves in two ticks."""

import math

import pytest

from orchestrator.backends.upgrade import Deadline, RevisionState, plan_revisions
from orchestrator.pools import WorkerCounts


class Pods:
    def __init__(self, ready=0, can_start=True):
        self.ages, self.leaving, self.can_start = [9] * ready, [], can_start

    def counts(self):
        ready = sum(age >= 2 for age in self.ages) if self.can_start else 0
        return WorkerCounts(ready, len(self.ages) - ready, 0, len(self.leaving))

    def tick(self, size):
        self.leaving = [left - 1 for left in self.leaving if left > 1] + [2] * (len(self.ages) - size)
        self.ages = [age + 1 for age in self.ages[:size]] + [0] * (size - len(self.ages))


def replacing(pool, wanted, minimum, outdated, spare):
    """The pool's next size, or None if it is stuck."""
    state = RevisionState(WorkerCounts(1), *({"decode": value} for value in (pool, 1, wanted, minimum, outdated)))
    plan = plan_revisions(state, [], 1, spare, Deadline("spec", math.inf, 0))
    return None if plan.is_stuck else plan.new.pools["decode"]


def upgrade(wanted, budget, can_start=True, minimum=1, timeout_s=math.inf):
    old = {"frontend": Pods(2), **{role: Pods(size) for role, size in wanted.items()}}
    new = {part: Pods(can_start=can_start) for part in old}

    def state_of(pods):
        return RevisionState(
            pods["frontend"].counts(),
            {role: pods[role].counts() for role in wanted},
            dict.fromkeys(wanted, 1),
            wanted,
            dict.fromkeys(wanted, minimum),
        )

    def total(state):
        return sum(getattr(pods[role].counts(), state) for pods in (old, new) for role in wanted)

    min_ready, step = math.inf, None
    for now_s in range(300):
        deadline = Deadline("spec", timeout_s, now_s, step and step.attempt, "its image is missing")
        step = plan_revisions(state_of(new), [state_of(old)], 2, budget - total("running"), deadline)
        for pods, plan in ((new, step.new), (old, step.old[0])):
            for part, size in {"frontend": plan.frontends, **plan.pools}.items():
                pods[part].tick(size)
            assert not pods["frontend"].counts().running or all(pods[role].counts().ready for role in wanted)
        assert total("running") <= budget and any(pods["frontend"].counts().ready for pods in (old, new))
        min_ready = min(min_ready, total("ready"))
    return {role: new[role].counts().ready for role in wanted}, min_ready, step


@pytest.mark.parametrize("spare", [0, 1, 3, 100])
@pytest.mark.parametrize("sizes", [(2, 2), (1, 4), (7, 3), (16, 40)])
def test_it_finishes_within_the_budget_and_no_frontend_lacks_a_pool(sizes, spare):
    wanted = dict(zip(("prefill", "decode"), sizes, strict=True))
    ready, min_ready, _ = upgrade(wanted, sum(sizes) + spare)
    assert ready == wanted
    assert min_ready >= (sum(sizes) if spare == 100 else min(sum(sizes) * 0.7, sum(sizes) - 3))


def test_a_revision_that_never_starts_costs_the_old_one_a_step_at_most():
    _, min_ready, _ = upgrade({"prefill": 16, "decode": 16}, 32, can_start=False)
    assert min_ready == 28


def test_past_its_deadline_it_is_given_up_and_the_old_pools_get_their_gpus_back():
    wanted = {"prefill": 16, "decode": 16}
    _, _, step = upgrade(wanted, 32, can_start=False, timeout_s=100)
    assert step.attempt.given_up_for == "its image is missing"
    assert step.old[0].pools == wanted and not any(step.new.pools.values())


def test_without_room_for_a_second_pair_it_waits_and_says_so():
    _, min_ready, step = upgrade({"prefill": 1, "decode": 1}, 2)
    assert step.is_stuck and min_ready == 2


@pytest.mark.parametrize(("size", "minimum", "spare"), [(2, 2, 0), (2, 2, 1), (2, 2, 2), (16, 15, 0), (16, 16, 5)])
def test_a_revision_that_never_starts_leaves_the_old_pools_their_minimums(size, minimum, spare):
    _, min_ready, _ = upgrade({"prefill": size, "decode": size}, 2 * size + spare, can_start=False, minimum=minimum)
    assert min_ready == 2 * minimum


def test_pools_at_their_minimums_are_upgraded_with_room_for_one_more_pair():
    wanted = {"prefill": 4, "decode": 4}
    assert upgrade(wanted, 10, minimum=4)[0] == wanted
    assert upgrade(wanted, 8, minimum=4)[2].is_stuck


@pytest.mark.parametrize(("size", "minimum", "spare"), [(1, 1, 1), (4, 1, 0), (4, 4, 1), (20, 1, 0), (20, 1, 100)])
def test_a_pools_pods_are_replaced_within_the_budget_and_its_minimum(size, minimum, spare):
    pool, outdated = Pods(size), size
    for _ in range(300):
        before = pool.counts()
        after = replacing(before, size, minimum, outdated, size + spare - before.running)
        leaving = max(before.desired - after, 0)
        pool.ages = pool.ages[leaving:] + pool.ages[:leaving]  # the oldest go
        pool.tick(after)
        outdated -= leaving
        assert pool.counts().running <= size + spare and pool.counts().ready >= max(minimum, size * 0.75)
    assert outdated == 0 and pool.counts() == WorkerCounts(size)


def test_a_pool_at_its_minimum_waits_for_room_to_replace_a_pod():
    assert replacing(WorkerCounts(2), 2, 2, 2, 0) is None


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_old_revisions_the_one_that_serves_is_kept_and_not_one_whose_frontend_never_started(order):
    def revision(frontends, workers):
        return RevisionState(frontends, *({"aggregated": value} for value in (workers, 1, 1, 1)))

    serving, broken = revision(WorkerCounts(1), WorkerCounts(1)), revision(WorkerCounts(starting=1), WorkerCounts(1))
    new = revision(WorkerCounts(), WorkerCounts())
    plan = plan_revisions(new, [serving, broken][::order], 1, math.inf, Deadline("spec", math.inf, 0))
    assert [old.frontends for old in plan.old[::order]] == [1, 0]
