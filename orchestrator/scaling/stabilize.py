"""Stabilize, first half: from a model's plans to wishes, by panic mode, the stabilization window, floors and bounds."""

import math
from collections.abc import Mapping

from orchestrator.pools import Role
from orchestrator.scaling.decision import PoolDecision, Reason
from orchestrator.scaling.estimate import Demand, Tick
from orchestrator.scaling.state import ModelState


def wishes(
    state: ModelState, tick: Tick, demands: Mapping[Role, Demand], floors: Mapping[Role, int], idle_after_s: float
) -> dict[Role, PoolDecision]:
    """`demands` is empty after a failed scrape. `floors` are the schedule's."""
    decided, t = {}, tick.tuning
    forecasts = {role: pool.plan.forecast if pool.plan else None for role, pool in state.pools.items()}
    is_due = any(floors.values()) or any(told and told.recurring >= t.wake_load for told in forecasts.values())
    is_idle = not is_due and (state.idle_s is None or state.idle_s >= idle_after_s)
    for role, bounds in tick.bounds.items():
        (size, reason, detail), workers = _wish(role, state, tick, demands), tick.seen.pools[role].workers
        if is_idle and not bounds.least:
            size, reason, detail = 0, Reason.IDLE, "the next request wakes it"
        elif floors[role] >= max(size, 1):
            size, reason, detail = floors[role], Reason.SCHEDULE, f"at least {floors[role]} workers"
        elif not size and not bounds.least:
            size, reason, detail = 1, Reason.WAKE, ""
        if bounds.clamp(size) != size:
            size, reason, detail = bounds.clamp(size), Reason.BOUNDS, f"{bounds.least} to {bounds.most} workers"
        elif workers.pending and size == workers.desired and not reason.is_alert:
            reason, detail = Reason.NO_ROOM, f"{workers.pending} workers wait for a GPU or memory"
        decided[role] = PoolDecision(size, reason, detail, forecasts[role])
    return decided


def _wish(role: Role, state: ModelState, tick: Tick, demands: Mapping[Role, Demand]) -> tuple[int, Reason, str]:
    seen, targets, _, startup_s, t = tick
    pool, plan, bounds = seen.pools[role], state.pools[role].plan, tick.bounds[role]
    current, ready = pool.workers.desired, pool.workers.ready
    if not (demands and seen.traffic):
        is_up = any(pool.workers.ready for pool in seen.pools.values())
        return current, Reason.NO_METRICS, "" if is_up else "no worker is ready yet"
    demand, waiting = demands[role], sum(demand.waiting for demand in demands.values())
    wanted, expected = (plan.wanted, plan.forecast.expected) if plan else (1, 0)
    rate = state.estimates.latest_rate.mean
    if is_panic := waiting > max(t.panic_queue * rate * targets.ttft_s, t.panic_requests):
        # For every pool that the queue will pass. It is not remembered: if it clears, the new workers are called off.
        load = max(rate * demand.worker_s, demand.in_use * bool(demand.waiting))  # mean lengths lag in thin traffic
        queued_s = max(waiting * demand.worker_s + (load - ready) * startup_s, 0)
        wanted = max(wanted, math.ceil(t.panic_margin * load + queued_s / (t.catch_up * startup_s)))
    is_missing = state.missing.weight >= 1 and state.missing.mean > 1 - targets.attainment
    facts = {
        f"work for {expected:.1f} workers is expected": plan,
        f"{waiting} waiting": waiting,
        f"about {state.missing.mean:.0%} miss": is_missing,
    }
    detail = ", ".join(fact for fact, is_so in facts.items() if is_so)
    if bounds.clamp(wanted) > current:
        recurs = plan and plan.forecast.recurring > max(plan.forecast.load, current) and not is_panic
        reason = Reason.RECURRING if recurs else Reason.MISSED_TARGET if is_missing else Reason.LOAD
        return bounds.clamp(wanted), reason, detail
    windowed = round(max(size for _, size in plan.wishes) + plan.forecast.recurring) if plan else 1
    age = state.age_s / min(startup_s, math.sqrt(startup_s * t.usual_startup_s))
    found, doubt = state.pools[role].found * min(2 - age / t.initial_hold, 1), t.youth[0] * math.exp(-age / t.youth[1])
    usual = max(expected, min(state.estimates.usual_rate.mean * demand.worker_s, windowed))
    busy = max(demand.in_use + t.shrink_margin * math.sqrt(demand.in_use), usual + doubt * math.sqrt(usual))
    keep = bounds.clamp(max(wanted, windowed, math.ceil(max(found, busy))))
    # A worker or a frontend that has not reported may be the busiest.
    if keep < current and not (waiting or seen.traffic.is_partial or len(pool.steps) < ready * pool.ranks):
        return keep, Reason.SPARE, detail
    holds_back = [
        (demand.out_of_reach, Reason.OUT_OF_REACH, demand.out_of_reach or ""),
        (current >= bounds.most and (wanted > current or (plan and plan.is_capped)), Reason.AT_MAX, detail),
        (seen.traffic.is_partial and keep < current, Reason.NO_METRICS, "from some frontends, so it may only grow"),
        (pool.workers.starting and (waiting or is_missing), Reason.STARTING, detail),
        (is_missing, Reason.MISSED_TARGET, f"{detail}; this pool is large enough for that"),
    ]
    return next(((current, reason, why) for is_so, reason, why in holds_back if is_so), (current, Reason.STEADY, ""))
