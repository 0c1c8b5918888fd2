"""The autoscaler: one pure step in four stages, and a `Policy` that carries its state from one step to the next.

Each second it estimates the load, forecasts it one start-up ahead, sizes each pool for that, and stabilizes the result.
Its duties, in order, are to hold the target, to use few GPUs, and to change little.
"""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from orchestrator.pools import PoolKey, Role, WorkerCounts
from orchestrator.scaling import estimate, size, stabilize
from orchestrator.scaling.budget import with_ratios, within_budget
from orchestrator.scaling.decision import Decision, Forecast, PoolDecision
from orchestrator.scaling.estimate import Demand, Tick
from orchestrator.scaling.forecast import outlooks_of
from orchestrator.scaling.goal import Cache, Goal
from orchestrator.scaling.observation import ModelObservation, Observation, Outcomes, Traffic
from orchestrator.scaling.recurrence import find_period
from orchestrator.scaling.roles import with_role_changes
from orchestrator.scaling.state import COARSE, ModelState, PoolState, Recommendation, kept
from orchestrator.scaling.tuning import Tuning

State = Mapping[str, ModelState]
_UNTIMED_LEAD_S = 600  # for a schedule's workers, until a start has been timed; large models take this long


class Policy:
    def __init__(self, goal: Goal, tuning: Tuning | None = None, state: State | None = None) -> None:
        self.goal, self.tuning, self.state = goal, tuning or Tuning(), state or {}

    def retarget(self, goal: Goal) -> None:
        """What it has learned of a model is kept, unless that model's pools are others now."""
        self.goal = goal

    def expected_load(self, key: PoolKey) -> float:
        """In workers: the last minute's, which is steadier than a forecast."""
        pool = self.state[key.model].pools.get(key.role) if key.model in self.state else None
        return pool.fine.last_minute() if pool else 0

    def decide(self, observation: Observation) -> Decision:
        decision, self.state = step(observation, self.goal, self.state, self.tuning)
        return decision


def step(observation: Observation, goal: Goal, state: State, tuning: Tuning) -> tuple[Decision, State]:
    wanted: dict[PoolKey, PoolDecision] = {}
    states = {}
    for name in goal.targets:
        pools, states[name] = _step_model(name, observation, goal, state.get(name), tuning)
        wanted |= {PoolKey(name, role): decision for role, decision in pools.items()}
    workers = {key: observation.models[key.model].pools[key.role].workers for key in wanted}
    rates = {name: known.estimates.usual_rate.mean for name, known in states.items()}
    return within_budget(with_ratios(wanted, workers, goal), workers, rates, goal, tuning), states


def _step_model(
    name: str, observation: Observation, goal: Goal, old: ModelState | None, tuning: Tuning
) -> tuple[dict[Role, PoolDecision], ModelState]:
    seen, time_s = observation.models[name], observation.time_s
    if not old or old.pools.keys() != seen.pools.keys():
        pools = {role: PoolState(pool.workers.desired) for role, pool in seen.pools.items()}
        old = ModelState(pools, time_s, idle_s=0 if all(pool.found for pool in pools.values()) else None)
    traffic, elapsed_s = seen.trusted_traffic, max(time_s - old.time_s, 0)
    state = replace(old, time_s=time_s, age_s=old.age_s + elapsed_s, idle_s=_idle_s(old.idle_s, seen, traffic))

    state, timed_s = _time_startups(state, seen, goal, name)
    startup_s = tuning.usual_startup_s if timed_s is None else max(timed_s, tuning.min_startup_s)
    cache, changes_roles = goal.caches.get(name, Cache.ENGINE), name in goal.changing_roles
    tick = Tick(
        seen,
        goal.targets[name],
        goal.bounds_of(name),
        startup_s,
        tuning,
        cache,
        changes_roles,
        name in goal.speculating,
    )

    demands: Mapping[Role, Demand] = {}
    if traffic:
        state = replace(state, estimates=estimate.update(state.estimates, tick, traffic))
        demands = estimate.demands(state.estimates, tick, traffic)
        state = _count_misses(state, tick, traffic, demands)
        state = _remember_costs(state, tick, traffic, demands)
    state = _remember_loads(state, traffic, demands, elapsed_s)

    if old.age_s // COARSE.bin_s != state.age_s // COARSE.bin_s:
        state = _look_for_a_period(state, tuning)
    if traffic and _is_time_to_plan(state, tick):
        state = _recommend(state, tick, demands)

    # Some workers start more slowly than the median.
    lead_s = _UNTIMED_LEAD_S if timed_s is None else startup_s * 1.25
    floors = {
        role: stabilize.scheduled_floor(goal.schedules.get(name, ()), role, time_s, lead_s) for role in seen.pools
    }
    decided = stabilize.decide_sizes(state, tick, demands, floors, goal.idle_after_s.get(name, math.inf))
    return (with_role_changes(decided, state, tick, demands, floors) if changes_roles else decided), state


def _idle_s(idle_s: float | None, seen: ModelObservation, traffic: Traffic | None) -> float | None:
    if seen.held or (traffic and traffic.arrivals):
        return 0
    if not traffic:
        return idle_s
    if any(pool.backlog or any(step.decode_requests for step in pool.steps) for pool in seen.pools.values()):
        return 0
    return idle_s if traffic.is_partial or idle_s is None else idle_s + traffic.duration_s


def _time_startups(state: ModelState, seen: ModelObservation, goal: Goal, name: str) -> tuple[ModelState, float | None]:
    """Also gives the start-up of the slowest pool, if any has been timed."""
    pools, timed_s = {}, []
    # A change of role is no start, and it does not show in the sum of both pools.
    together = sum((pool.workers for pool in seen.pools.values()), WorkerCounts())
    for role, pool in state.pools.items():
        startup = pool.startup.after(state.age_s, together if name in goal.changing_roles else seen.pools[role].workers)
        pools[role] = replace(pool, startup=startup, found=max(pool.found, goal.bounds[PoolKey(name, role)].least))
        timed_s.append(startup.learned_s or seen.pools[role].first_startup_s)
    return replace(state, pools=pools), max(filter(None, timed_s), default=None)


def _count_misses(state: ModelState, tick: Tick, traffic: Traffic, demands: Mapping[Role, Demand]) -> ModelState:
    outcomes, tuning = tick.seen.outcomes or _judged_by_the_means(traffic, tick), tick.tuning
    # The latest requests count, but in thin traffic enough of them to give a share.
    keep = max(kept(traffic.duration_s, tuning.shortest_window_s), kept(outcomes.judged, tuning.min_sample_requests))
    keep = min(keep, kept(traffic.duration_s, tick.startup_s))
    missed_share = min(outcomes.late + outcomes.slow, outcomes.missed) / (outcomes.judged or 1)  # for their latency
    model_missing = state.missing.added(missed_share, outcomes.judged, keep)
    pools = {}
    for role, missed in _blame(outcomes, demands).items():
        pool = state.pools[role]
        missing = pool.missing.added(missed / (outcomes.judged or 1), outcomes.judged, keep)
        # Misses that no further worker could prevent add no margin.
        is_helpless = demands[role].out_of_reach or (pool.recommendation and pool.recommendation.is_capped)
        # Each request has its say once, so the margin stands still in a silence.
        for_s = min(outcomes.judged / (state.estimates.usual_rate.mean or math.inf), tuning.shortest_window_s)
        margin = size.next_margin(pool.margin, 0 if is_helpless else missing.mean, model_missing.mean, for_s, tick)
        pools[role] = replace(pool, missing=missing, margin=margin)
    at_once = max(
        sum(s.decode_requests or bool(s.prefill_tokens) for s in pool.steps) for pool in tick.seen.pools.values()
    )
    at_once += sum(demand.waiting for demand in demands.values())
    return replace(
        state,
        pools=pools,
        missing=model_missing,
        spent=state.spent.added(missed_share, outcomes.judged, kept(traffic.duration_s, tuning.budget_memory_s)),
        concurrency=max(state.concurrency * kept(traffic.duration_s, tuning.error_memory_s), at_once),
    )


def _judged_by_the_means(traffic: Traffic, tick: Tick) -> Outcomes:
    late = traffic.measured * ((traffic.mean_ttft_s or 0) > tick.targets.ttft_s)
    slow = traffic.measured * ((traffic.mean_itl_s or 0) > tick.targets.itl_s)
    return Outcomes(answered=traffic.measured, judged=traffic.measured, missed=max(late, slow), late=late, slow=slow)


def _blame(outcomes: Outcomes, demands: Mapping[Role, Demand]) -> dict[Role, float]:
    """A slow answer is decode's miss. A late first token is the miss of the pool with the longest queue."""
    queues = {role: (demand.waiting, role.prefills) for role, demand in demands.items()}
    late_role = max(queues, key=queues.__getitem__)
    return {role: outcomes.slow * role.decodes + outcomes.late * (role is late_role) for role in demands}


def _remember_loads(
    state: ModelState, traffic: Traffic | None, demands: Mapping[Role, Demand], elapsed_s: float
) -> ModelState:
    if (
        not state.estimates.input_tokens.mean
    ):  # the history begins with the first lengths, or it would begin with a rise
        return state
    # What was not seen is taken to have been as it last was, so that periods stay in step.
    seen_s = min(traffic.duration_s, elapsed_s) if traffic and elapsed_s > 2 * traffic.duration_s else elapsed_s
    pools = {}
    for role, pool in state.pools.items():
        load = last = pool.recommendation.forecast.load if pool.recommendation else pool.fine.last_minute()
        if traffic:
            load = max(demands[role].load, last) if traffic.is_partial else demands[role].load
        fine, coarse = pool.fine, pool.coarse
        if seen_s < elapsed_s:
            fine, coarse = fine.extended(last, elapsed_s - seen_s), coarse.extended(last, elapsed_s - seen_s)
        pools[role] = replace(pool, fine=fine.extended(load, seen_s), coarse=coarse.extended(load, seen_s))
    return replace(state, pools=pools)


def _remember_costs(state: ModelState, tick: Tick, traffic: Traffic, demands: Mapping[Role, Demand]) -> ModelState:
    pools, memory_s = {}, tick.tuning.capacity_memory_s
    for role, pool in state.pools.items():
        worker_s = pool.worker_s.added(demands[role].worker_s, traffic.arrivals, kept(traffic.duration_s, memory_s / 2))
        highest_s, since_s = pool.costliest
        is_record = worker_s.mean >= highest_s or state.age_s - since_s > tick.tuning.mix_memory_s
        has_settled = state.age_s > memory_s  # the first estimates of a worker's speed are rough
        costliest = (worker_s.mean, state.age_s) if is_record and has_settled else pool.costliest
        pools[role] = replace(pool, worker_s=worker_s, costliest=costliest)
    return replace(state, pools=pools)


def _look_for_a_period(state: ModelState, tuning: Tuning) -> ModelState:
    periods_s = (find_period(pool.fine, pool.coarse, tuning) for pool in state.pools.values())
    first_s, last_s = state.period_found_s
    if period_s := next(filter(None, periods_s), None):
        is_the_same = abs(period_s - (state.period_s or 0)) < max(tuning.period_blur_s, period_s / 20)
        return replace(state, period_s=period_s, period_found_s=(first_s if is_the_same else state.age_s, state.age_s))
    # Noise can hide a period for part of a cycle.
    return replace(state, period_s=None) if state.age_s - last_s > (state.period_s or 0) else state


def _is_time_to_plan(state: ModelState, tick: Tick) -> bool:
    pool = next(iter(state.pools.values()))
    if not pool.recommendation:
        return bool(pool.fine.samples)
    every_s = max(tick.tuning.plan_every_startups * tick.startup_s, pool.fine.bin_s)
    return state.age_s >= pool.recommendation.window[-1][0] + every_s


def _recommend(state: ModelState, tick: Tick, demands: Mapping[Role, Demand]) -> ModelState:
    tuning, attainment = tick.tuning, tick.targets.attainment
    outlooks = outlooks_of(state, tick, demands)
    options = {
        role: size.options(role, outlooks[role], demands[role], pool.margin, tick) for role, pool in state.pools.items()
    }
    target_miss_rate = size.target_miss_rate(tick.targets.allowed_misses, state.spent.mean, tuning)
    grow_to = size.cheapest(options, target_miss_rate)
    strictly = size.cheapest(options, target_miss_rate * tuning.shrink_strictness_share)
    shrink_to = {role: size.worth_keeping(grow_to[role], strictly[role], outlooks[role].level) for role in options}

    pools = {}
    for role, pool in state.pools.items():
        outlook, sizes = outlooks[role], options[role]
        # There is no time to correct a job's size once it runs, so it gets the size that a steady load settles at.
        needed = shrink_to[role] if outlook.is_for_a_job else grow_to[role]
        # Nobody waits while each request has a worker to itself.
        most_useful = max(math.ceil(max(state.concurrency, 2 * outlook.recurring_excess)), 1)
        since_s = state.age_s - tuning.stabilization_startups * tick.startup_s
        window = tuple(one for one in pool.recommendation.window if one[0] >= since_s) if pool.recommendation else ()
        recurring = outlook.expected if outlook.recurring_excess > 0 else 0
        recommendation = Recommendation(
            Forecast(state.time_s, outlook.level, tick.startup_s, outlook.expected, recurring, state.period_s),
            grow_to=min(needed, most_useful),
            is_capped=bool(
                sizes.sizes[0] >= tick.bounds[role].most and sizes.miss_shares[0] > tick.targets.allowed_misses
            ),
            window=(*window, (state.age_s, min(shrink_to[role], most_useful) - outlook.recurring_excess)),
            recurring_excess=outlook.recurring_excess,
            peak=outlook.load_for(attainment),
        )
        pools[role] = replace(pool, recommendation=recommendation)
    return replace(state, pools=pools)
