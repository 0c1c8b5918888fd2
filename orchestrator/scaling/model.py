"""One model's way through the four stages, as if GPUs were plentiful."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from orchestrator.pools import Role
from orchestrator.scaling import estimate, misses, size, stabilize
from orchestrator.scaling.averages import kept
from orchestrator.scaling.decision import Forecast, PoolDecision
from orchestrator.scaling.estimate import Demand, Tick
from orchestrator.scaling.forecast import forecast
from orchestrator.scaling.goal import Goal
from orchestrator.scaling.history import Series
from orchestrator.scaling.observation import ModelObservation, Traffic
from orchestrator.scaling.recurrence import find_period
from orchestrator.scaling.schedule import scheduled_floor
from orchestrator.scaling.state import ModelState, Plan, PoolState
from orchestrator.scaling.tuning import Tuning


def step_model(
    name: str, seen: ModelObservation, time_s: float, goal: Goal, old: ModelState | None, tuning: Tuning
) -> tuple[dict[Role, PoolDecision], ModelState]:
    if not old or old.pools.keys() != seen.pools.keys():
        series = Series(tuning.bins_s[0], tuning.spans_s[0]), Series(tuning.bins_s[1], tuning.spans_s[1])
        pools = {role: PoolState(pool.workers.desired, *series) for role, pool in seen.pools.items()}
        old = ModelState(pools, time_s, idle_s=0 if all(pool.found for pool in pools.values()) else None)
    traffic, elapsed_s = seen.trusted_traffic, max(time_s - old.time_s, 0)
    state = replace(old, time_s=time_s, age_s=old.age_s + elapsed_s, idle_s=_idle_s(old.idle_s, seen, traffic))
    timed = {role: old.pools[role].startup.after(state.age_s, now.workers, tuning) for role, now in seen.pools.items()}
    timed_s = max(timed[role].learned_s or pool.first_startup_s or -1 for role, pool in seen.pools.items())
    startup_s = tuning.usual_startup_s if timed_s < 0 else max(timed_s, tuning.min_startup_s)
    tick = Tick(seen, goal.targets[name], goal.bounds_of(name), startup_s, tuning)
    demands: Mapping[Role, Demand] = {}
    if traffic:
        state = replace(state, estimates=estimate.update(old.estimates, tick, traffic))
        demands = estimate.demands(state.estimates, tick, traffic)
        state = _count_misses(state, tick, traffic, demands)
    pools = {}
    for role, pool in old.pools.items():
        # What was not seen is taken to have been as it last was, so that periods stay in step.
        load = pool.plan.forecast.load if pool.plan else 0
        load = max(demands[role].load, load if traffic.is_partial else -math.inf) if traffic else load
        seen_s = min(traffic.duration_s, elapsed_s) if traffic and elapsed_s > 2 * traffic.duration_s else elapsed_s
        # The history begins with the first lengths, or its start would pass for a steep rise.
        fine, coarse = (
            series.extended(pool.plan.forecast.load if pool.plan else 0, elapsed_s - seen_s).extended(load, seen_s)
            if state.estimates.input_tokens.mean
            else series
            for series in (pool.fine, pool.coarse)
        )
        pools[role] = PoolState(max(pool.found, tick.bounds[role].least), fine, coarse, timed[role], pool.plan)
    state = replace(state, pools=pools)
    if old.age_s // tuning.search_every_s != state.age_s // tuning.search_every_s:
        periods_s = (find_period(pool.fine, pool.coarse, startup_s, tuning) for pool in pools.values())
        state = replace(state, period_s=next(filter(None, periods_s), None))
    plan, every_s = pool.plan, max(tuning.plan_every * startup_s, fine.bin_s)
    if traffic and fine.samples and (not plan or state.age_s >= plan.wishes[-1][0] + every_s):
        state = _planned(state, tick, demands)
    lead_s = tuning.untimed_lead_s if timed_s < 0 else tuning.schedule_lead * startup_s
    floors = {role: scheduled_floor(goal.schedules.get(name, ()), role, time_s, lead_s) for role in pools}
    return stabilize.wishes(state, tick, demands, floors, goal.idle_after_s.get(name, math.inf)), state


def _idle_s(idle_s: float | None, seen: ModelObservation, traffic: Traffic | None) -> float | None:
    running = any(step.decode_requests for pool in seen.pools.values() for step in pool.steps)
    if seen.held or (traffic and (traffic.arrivals or running or any(pool.backlog for pool in seen.pools.values()))):
        return 0
    return idle_s + traffic.duration_s if traffic and not traffic.is_partial and idle_s is not None else idle_s


def _count_misses(state: ModelState, tick: Tick, traffic: Traffic, demands: Mapping[Role, Demand]) -> ModelState:
    (seen, targets, _, startup_s, t), count = tick, traffic.measured
    late = misses.late(traffic, targets.ttft_s, estimate.prompt_s(state.estimates, t), t)
    missed = min(late + misses.slow(seen, traffic, targets, t), count)
    budget = state.error_budget * kept(traffic.duration_s, t.budget_memory_s) + t.aim * (1 - targets.attainment) * count
    # Misses that no further worker could prevent are not saved up again.
    is_capped = any(pool.plan and pool.plan.is_capped for pool in state.pools.values())
    budget = 0 if any(demand.out_of_reach for demand in demands.values()) else budget - missed * (not is_capped)
    at_once = max(sum(s.decode_requests or bool(s.prefill_tokens) for s in pool.steps) for pool in seen.pools.values())
    at_once += sum(demand.waiting for demand in demands.values())
    return replace(
        state,
        error_budget=budget,
        missing=state.missing.added(missed / (count or 1), count, kept(traffic.duration_s, startup_s)),
        concurrency=max(state.concurrency * kept(traffic.duration_s, t.error_memory_s), at_once),
    )


def _planned(state: ModelState, tick: Tick, demands: Mapping[Role, Demand]) -> ModelState:
    (_, _, bounds, startup_s, t), attainment = tick, tick.targets.attainment
    ahead = {
        role: forecast(pool.fine, pool.coarse, state.period_s, startup_s, demands[role].tolerance_s, t)
        for role, pool in state.pools.items()
    }
    options = {role: size.options(role, ahead[role], demands[role], bounds[role], t) for role in ahead}
    allowed = size.allowance(attainment, state.error_budget, state.estimates.usual_rate.mean, t)
    wanted, kept_sizes = size.cheapest(options, allowed), size.cheapest(options, allowed * t.shrink_strictness)
    pools = {}
    for role, pool in state.pools.items():
        q, since_s = ahead[role], state.age_s - t.stabilization_window * startup_s
        # Nobody waits while each request has a worker to itself.
        enough = max(math.ceil(max(state.concurrency, 2 * q.recurring)), 1)
        wishes = tuple(wish for wish in pool.plan.wishes if wish[0] >= since_s) if pool.plan else ()
        wishes += ((state.age_s, min(kept_sizes[role], enough) - float(q.recurring)),)
        told = Forecast(state.time_s, float(q.latest), startup_s, q.expected, float(q.recurring), state.period_s)
        is_capped = options[role].sizes[0] >= bounds[role].most and options[role].miss_shares[0] > 1 - attainment
        pools[role] = replace(pool, plan=Plan(told, min(wanted[role], enough), bool(is_capped), wishes))
    return replace(state, pools=pools)
