import inspect
import itertools
import re
from dataclasses import fields, replace

import pytest

from orchestrator.pools import PoolKey, Role, WorkerCounts
from orchestrator.scaling.decision import Reason
from orchestrator.scaling.goal import Bounds, Cache
from orchestrator.scaling.observation import ModelObservation, Observation, PoolObservation, Step, Traffic
from orchestrator.scaling.policy import step
from orchestrator.scaling.tuning import Tuning
from tests.support.fleet import Fleet


def with_pool(role, **changes):
    return lambda seen: replace(seen, pools={**seen.pools, role: replace(seen.pools[role], **changes)})


def test_it_jumps_to_the_size_needed_and_counts_starting_workers():
    fleet = Fleet(2, 2)
    fleet.run(600, rate=4)
    sizes = fleet.run(600, rate=50)
    assert min(sizes[15]) >= 9  # long before the first new worker is ready
    assert all(11 <= size <= 15 for size in fleet.run(600, rate=50)[-1])


def test_measured_latency_and_backlog_override_the_estimate():
    fleet = Fleet(5, 6)
    fleet.hidden_slowdown = 2.5
    fleet.run(1200, rate=20)
    assert fleet.sizes()[0] >= 10 and fleet.backlog["m"] < 100


def test_zero_traffic_shrinks_to_the_minimum():
    fleet = Fleet(6, 6)
    fleet.run(600, rate=20)
    sizes = fleet.run(510, rate=0)
    assert max(sizes[90]) <= 2  # three start-ups
    # The last spare worker stays until the slow average of the rate has faded, in case the silence is only a lull.
    assert sizes[-1] == (1, 1)


def test_a_failed_scrape_holds_and_alerts():
    fleet = Fleet(6, 10)
    assert set(fleet.run(2000, 0, lambda seen: replace(seen, traffic=None))) == {(6, 10)}
    assert fleet.reason(Role.DECODE) is Reason.NO_METRICS and Reason.NO_METRICS.is_alert
    assert not fleet.decision[PoolKey("m", Role.DECODE)].detail


def test_a_first_start_is_told_apart_from_a_failed_scrape():
    def starting(seen):
        return ModelObservation({role: PoolObservation(WorkerCounts(starting=1)) for role in seen.pools}, None)

    fleet = Fleet()
    fleet.run(1, 0, starting)
    assert str(fleet.decision[PoolKey("m", Role.DECODE)]) == "no metrics: no worker is ready yet"


def test_a_new_controller_shrinks_nothing_until_it_has_seen_enough():
    assert set(Fleet(20, 20).run(240, rate=1)) == {(20, 20)}


def test_load_just_above_one_worker_does_not_flap():
    assert set(Fleet(2, 2).run(3000, rate=5.2)[300:]) == {(2, 2)}


def test_nothing_shrinks_while_requests_wait():
    sizes = Fleet(9, 9).run(1500, 1, with_pool(Role.PREFILL, router_backlog=2))
    assert [min(pool) for pool in zip(*sizes, strict=True)] == [9, 9]


def test_a_pool_with_a_silent_worker_does_not_shrink_but_the_other_does():
    assert Fleet(9, 9).run(1500, 1, with_pool(Role.DECODE, steps=[]))[-1] == (1, 9)


def test_a_pool_without_room_does_not_freeze_the_other_and_says_so():
    fleet = Fleet(4, 1)
    fleet.pools[PoolKey("m", Role.PREFILL)].room = 4
    fleet.run(600, rate=19)
    assert fleet.reason(Role.PREFILL) is Reason.NO_ROOM
    assert fleet.pools[PoolKey("m", Role.DECODE)].ready >= 5


def test_kv_that_is_stranded_on_prefill_workers_is_not_demand():
    def stranded(seen):
        steps = [step._replace(kv_tokens=149_000) for step in seen.pools[Role.PREFILL].steps]
        return with_pool(Role.PREFILL, steps=steps)(seen)

    assert Fleet(4, 4).run(900, 6, stranded) == Fleet(4, 4).run(900, 6)


def test_bursts_shorter_than_a_start_up_keep_a_floor():
    fleet = Fleet(8, 8, startup_s=90)
    for _ in range(8):
        fleet.run(15, rate=40)
        between = fleet.run(185, rate=2)
    assert between[-1][0] >= 6


@pytest.mark.parametrize(("targets", "role"), [({"itl_s": 0.01}, Role.DECODE), ({"ttft_s": 0.1}, Role.PREFILL)])
def test_a_target_that_no_size_meets_is_reported_and_not_chased(targets, role):
    fleet = Fleet(3, 5, **targets)
    assert max(map(max, fleet.run(2000, rate=10))) <= 7
    assert fleet.reason(role) is Reason.OUT_OF_REACH


def test_a_short_budget_goes_to_the_model_with_the_requests_and_stays_there():
    fleet = Fleet(5, 5, models="ab", gpu_budget=20)
    sizes = fleet.run(1200, {"a": 45, "b": 2})
    assert fleet.sizes("b") == (1, 1) and sum(fleet.sizes("a")) == 18 and min(fleet.sizes("a")) >= 8
    assert len(set(sizes[400:900])) == 1
    assert Reason.BUDGET in (fleet.reason(Role.PREFILL, "a"), fleet.reason(Role.DECODE, "a"))


def test_a_step_changes_nothing_that_it_is_given():
    fleet = Fleet(2, 2)
    fleet.run(100, rate=8)
    arguments = (Observation(160, {"m": fleet.serve("m", 30)}), fleet.goal, fleet.policy.state, Tuning())
    before = repr(arguments)
    assert step(*arguments) == step(*arguments) and repr(arguments) == before


@pytest.mark.parametrize("is_growing", [False, True])
def test_a_worker_that_is_unready_for_a_moment_is_not_taken_for_a_quick_start(is_growing):
    def one_unready(seen):
        counts = seen.pools[Role.DECODE].workers
        return with_pool(Role.DECODE, workers=WorkerCounts(counts.ready - 1, counts.starting + 1))(seen)

    fleet = Fleet(3, 3, startup_s=300)
    fleet.run(900, rate=50)
    fleet.run(20, rate=90 if is_growing else 50)
    fleet.run(4, 50, one_unready)
    fleet.run(300, rate=50)
    assert fleet.decision[PoolKey("m", Role.DECODE)].forecast.ahead_s == pytest.approx(300, abs=3)
    assert min(fleet.run(40, rate=2)[-1]) >= 11


def test_partial_data_grows_a_pool_and_never_shrinks_one():
    def partial(seen):
        return replace(seen, traffic=replace(seen.traffic, is_partial=True))

    fleet = Fleet(2, 2)
    grown = fleet.run(200, 40, partial)[-1]
    assert min(grown) >= 8 and set(fleet.run(1500, 1, partial)) == {grown}
    assert fleet.reason(Role.DECODE) is Reason.NO_METRICS


def test_it_shrinks_although_one_scrape_in_25_fails():
    ticks = itertools.count()
    sizes = Fleet(9, 9).run(1500, 1, lambda seen: seen if next(ticks) % 25 else replace(seen, traffic=None))
    assert sizes[-1] == Fleet(9, 9).run(1500, 1)[-1] == (1, 1)


def test_it_shrinks_although_kv_in_transit_counts_as_queued():
    def in_transit(seen):
        steps = [s._replace(queued_decodes=1, queued_kv_tokens=2000) for s in seen.pools[Role.DECODE].steps]
        return with_pool(Role.DECODE, steps=steps)(seen)

    assert Fleet(9, 9).run(1500, 6, in_transit)[-1] == Fleet(9, 9).run(1500, 6)[-1] == (2, 2)


@pytest.mark.parametrize(
    ("fleet", "reason"), [({"startup_s": 300}, Reason.STARTING), ({"most": 2}, Reason.AT_MAX)], ids=["starting", "max"]
)
def test_pools_whose_requests_wait_say_what_holds_them_back(fleet, reason):
    fleet, reasons = Fleet(1, 1, **fleet), set()
    fleet.run(20, rate=12)
    for _ in range(200):
        fleet.run(1, rate=12)
        reasons |= {fleet.reason(Role.PREFILL), fleet.reason(Role.DECODE)}
    assert reason in reasons and Reason.STEADY not in reasons


@pytest.mark.parametrize(("every_s", "answer_s"), [(10, 2), (10, 9), (3, 2), (60, 30)])
@pytest.mark.parametrize("step_s", [0.02, 0.049, 0.08])
def test_one_request_at_a_time_needs_one_worker_in_each_pool(every_s, answer_s, step_s):
    ticks = itertools.count()

    def one_client(seen):
        age_s = next(ticks) % every_s
        seen = with_pool(Role.PREFILL, steps=[Step(0.5, 3000) if age_s == 0 else Step()])(seen)
        seen = with_pool(Role.DECODE, steps=[Step(step_s, 0, 1, 3000 + age_s) if 0 < age_s <= answer_s else Step()])(
            seen
        )
        ended = Traffic(1, 0, 1, 3000, answer_s / step_s, 0, 0.5, step_s)
        return replace(seen, traffic=ended if age_s == answer_s else Traffic(1, age_s == 0))

    assert set(Fleet().run(600, 0, one_client)) == {(1, 1)}


def test_longer_prompts_that_are_served_behind_a_queue_are_believed():
    def longer(seen):
        prefill = replace(seen.pools[Role.PREFILL], router_backlog=500)
        traffic = replace(seen.traffic, mean_input_tokens=tokens)
        return replace(seen, traffic=traffic, pools={**seen.pools, Role.PREFILL: prefill})

    believed = {}
    for tokens in (500, 8000):
        fleet = Fleet(3, 3)
        fleet.run(200, 10)
        fleet.run(25, 10, longer)
        believed[tokens] = fleet.policy.state["m"].estimates.input_tokens.mean
    assert believed[500] > 1900 and believed[8000] > 7000


def test_a_full_worker_gets_help_before_thin_traffic_shows_that_answers_have_grown():
    fleet = Fleet(1, 1)
    fleet.run(600, rate=0.1)
    assert fleet.sizes() == (1, 1)
    full = Step(0.03, decode_requests=4, kv_tokens=40_000, queued_decodes=4)
    assert fleet.run(20, 0.1, with_pool(Role.DECODE, steps=[full], most_requests=4))[-1] == (1, 2)


def test_a_steady_climb_is_foreseen():
    fleet = Fleet(5, 5, startup_s=60)
    fleet.run(1200, 20)
    for second in range(300):
        fleet.run(1, 20 + second / 5)
    told = fleet.decision[PoolKey("m", Role.PREFILL)].forecast
    assert told.expected > 80 / 5  # the load now


@pytest.mark.slow
def test_a_silence_does_not_poison_what_is_known_of_the_workers():
    fleet = Fleet(7, 7, most=48, startup_s=297)
    before = fleet.run(1500, rate=25)[-1]
    fleet.run(1200, rate=0)
    after = fleet.run(4 * 297, rate=25)
    assert max(decode for _, decode in after) < 3 * before[1]  # it has a queue to clear
    assert all(abs(now - then) <= 2 for now, then in zip(after[-1], before, strict=True))


def with_misses(share, **blame):
    def distort(seen):
        missed = share * (seen.outcomes.judged if seen.outcomes else 0)
        kinds = {kind: missed * part for kind, part in blame.items()}
        return replace(seen, outcomes=seen.outcomes and seen.outcomes._replace(missed=missed, **kinds))

    return distort


@pytest.mark.parametrize("kind", ["late", "slow"])
def test_while_requests_miss_no_pool_shrinks_and_no_start_is_called_off(kind):
    fleet = Fleet(3, 3, startup_s=120)
    fleet.run(900, rate=8)
    grown = fleet.run(40, rate=60)[-1]
    assert all(pool.starting for pool in fleet.pools.values())
    sizes = fleet.run(600, 3, with_misses(0.15, **{kind: 1}))
    assert all(min(pool) >= size for pool, size in zip(zip(*sizes, strict=True), grown, strict=True))
    assert max(fleet.run(900, rate=3)[-1]) < min(grown) / 2


def test_only_the_pool_at_fault_is_blamed():
    def limited(most_prefill):
        fleet = Fleet(3, 6, itl_s=0.1)
        fleet.goal.bounds[PoolKey("m", Role.PREFILL)] = Bounds(1, most_prefill)
        reasons = set()
        for _ in range(900):
            fleet.run(1, rate=17)
            reasons.add(fleet.reason(Role.DECODE))
        return fleet, reasons

    (starved, reasons), (served, _) = limited(3), limited(40)
    assert starved.reason(Role.PREFILL) is Reason.AT_MAX and Reason.MISSED_TARGET not in reasons
    assert starved.sizes()[1] <= max(served.sizes()[1], 6)


def test_misses_beyond_the_aim_make_the_sizes_more_cautious_and_none_never_make_them_bolder():
    def mean_size(share):
        sizes = Fleet(9, 9).run(1500, 40, with_misses(share, late=0.5, slow=0.5))[600:]
        return sum(map(sum, sizes)) / len(sizes)

    assert mean_size(0.08) > mean_size(0.015) == mean_size(0)


def test_there_are_few_settings_and_each_has_a_reason():
    documented = re.findall(r'^    (\w+): float = \S+\n    """', inspect.getsource(Tuning), re.MULTILINE)
    assert documented == [field.name for field in fields(Tuning)] and len(documented) <= 35


def test_a_pool_whose_workers_would_take_their_caches_along_shrinks_less():
    def mostly_cached(seen):
        return replace(seen, traffic=replace(seen.traffic, mean_input_tokens=10_000, cached_share=0.8))

    def first_recommendation(cache):
        fleet = Fleet(30, 30)
        fleet.policy.retarget(replace(fleet.goal, caches={"m": cache}))
        fleet.run(200, 50, mostly_cached)
        return fleet.policy.state["m"].pools[Role.PREFILL].recommendation.grow_to

    assert first_recommendation(Cache.WORKER) > first_recommendation(Cache.SHARED) + 1


def test_a_stricter_target_gets_more_workers_and_even_100_percent_gets_finitely_many():
    def gpus(attainment):
        fleet = Fleet(9, 9)
        fleet.policy.retarget(
            replace(fleet.goal, targets={"m": replace(fleet.goal.targets["m"], attainment=attainment)})
        )
        return sum(fleet.run(700, 40)[-1])

    assert gpus(0.95) < gpus(0.99) < gpus(1) < 32
