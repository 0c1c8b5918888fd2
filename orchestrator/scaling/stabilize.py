"""Stabilize: from each pool's recommendation to a size, with a reason. A pool grows at once, and shrinks with care."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

from croniter import croniter

from orchestrator.pools import Role
from orchestrator.scaling.decision import PoolDecision, Reason
from orchestrator.scaling.estimate import Demand, Tick
from orchestrator.scaling.goal import Schedule
from orchestrator.scaling.size import staffed_for
from orchestrator.scaling.state import Ewma, ModelState, Recommendation

_Choice = tuple[int, Reason, str]  # a size, with its reason and the figures behind that
_FEWEST_IN_A_QUEUE = 3  # requests; fewer wait by chance
_PANIC_MISS_SHARE = 0.3  # an unlucky worker or two make fewer miss


def decide_sizes(
    state: ModelState, tick: Tick, demands: Mapping[Role, Demand], floors: Mapping[Role, int], idle_after_s: float
) -> dict[Role, PoolDecision]:
    """As if GPUs were plentiful. `demands` is empty after a failed scrape, and `floors` are the schedule's."""
    recommendations = {role: pool.recommendation for role, pool in state.pools.items()}
    job_is_due = any(
        one and one.recurring_excess >= tick.tuning.min_correction_share for one in recommendations.values()
    )
    is_idle = not (job_is_due or any(floors.values())) and (state.idle_s is None or state.idle_s >= idle_after_s)
    decided = {}
    for role, bounds in tick.bounds.items():
        workers, for_the_queue = tick.seen.pools[role].workers, size_for_the_queue(role, state, tick, demands)
        wanted = max(one.grow_to if (one := recommendations[role]) else 1, for_the_queue)
        size, reason, detail = _size_for_the_load(role, state, tick, demands, wanted, bool(for_the_queue))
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
        forecast = recommendation.forecast if (recommendation := recommendations[role]) else None
        decided[role] = PoolDecision(size, reason, detail, forecast, bounds.clamp(max(wanted, floors[role])))
    return decided


def scheduled_floor(schedules: Sequence[Schedule], role: Role, now_s: float, lead_s: float) -> int:
    """A floor begins `lead_s` before its time, so that its workers are ready by then."""
    due = (s for s in schedules if _next_s(s.cron, s.time_zone, int((now_s - s.duration_s) // 60)) <= now_s + lead_s)
    return max((schedule.floors.get(role, 0) for schedule in due), default=0)


@lru_cache(maxsize=4096)
def _next_s(cron: str, time_zone: str, after_minute: int) -> float:
    return croniter(cron, datetime.fromtimestamp(60 * after_minute, ZoneInfo(time_zone))).get_next(float)


def _size_for_the_load(
    role: Role, state: ModelState, tick: Tick, demands: Mapping[Role, Demand], wanted: int, has_queue: bool
) -> _Choice:
    pool, bounds, traffic = tick.seen.pools[role], tick.bounds[role], tick.seen.traffic
    current, recommendation = pool.workers.desired, state.pools[role].recommendation
    if not (demands and traffic):
        is_up = any(pool.workers.ready for pool in tick.seen.pools.values())
        return current, Reason.NO_METRICS, "" if is_up else "no worker is ready yet"

    waiting = sum(demand.waiting for demand in demands.values())
    is_at_fault = is_missing(state.pools[role].missing, tick)
    # Where no size can meet the target, misses say nothing about the size.
    model_is_missing = is_missing(state.missing, tick) and not any(one.out_of_reach for one in demands.values())
    facts = [_forecast_in_words(recommendation)] if recommendation else []
    facts += [f"{waiting} waiting"] if waiting else []
    facts += [f"{min(state.pools[role].missing.mean, 1):.0%} miss"] if is_at_fault and model_is_missing else []
    detail = ", ".join(facts)

    if wanted < bounds.least > current:
        return bounds.least, Reason.BOUNDS, f"its min is {bounds.least}"
    if bounds.clamp(wanted) > current:
        if is_at_fault:
            return bounds.clamp(wanted), Reason.MISSED_TARGET, detail
        is_for_a_job = recommendation and recommendation.recurring_excess > 0 and not has_queue
        is_ahead_of_it = recommendation and recommendation.forecast.expected > recommendation.forecast.load + 0.5
        return bounds.clamp(wanted), Reason.RECURRING if is_for_a_job and is_ahead_of_it else Reason.LOAD, detail

    enough = bounds.clamp(max(wanted, _size_to_keep(role, state, tick, demands[role])))
    # A worker or a frontend that has not reported may be the busiest.
    sees_everything = not traffic.is_partial and len(pool.steps) >= pool.workers.ready * pool.ranks
    if enough < current and sees_everything and not (waiting or model_is_missing):
        return enough, Reason.SPARE, detail

    if cause := demands[role].out_of_reach:
        return current, Reason.OUT_OF_REACH, cause
    if current >= bounds.most and (wanted > current or (recommendation and recommendation.is_capped)):
        return current, Reason.AT_MAX, detail
    if traffic.is_partial and enough < current:
        return current, Reason.NO_METRICS, "from some frontends, so it may only grow"
    if pool.workers.starting and (waiting or model_is_missing):
        return current, Reason.STARTING, detail
    if is_at_fault:
        return current, Reason.MISSED_TARGET, f"{detail}; this pool is large enough for that"
    return current, Reason.STEADY, ""


def _forecast_in_words(recommendation: Recommendation) -> str:
    return (
        f"the forecast load is {recommendation.forecast.expected:.1f} workers, with peaks of {recommendation.peak:.1f}"
    )


def is_missing(missing: Ewma, tick: Tick) -> bool:
    return missing.weight >= 1 and missing.mean > tick.targets.allowed_misses


def size_for_the_queue(role: Role, state: ModelState, tick: Tick, demands: Mapping[Role, Demand]) -> int:
    if not demands:
        return 0
    return max(_size_to_clear_the_queue(role, state, tick, demands), _size_in_panic(role, state, tick, demands))


def _size_to_clear_the_queue(role: Role, state: ModelState, tick: Tick, demands: Mapping[Role, Demand]) -> int:
    """0 unless more requests wait than arrive within the TTFT target. This acts every tick, not only on a forecast."""
    demand, rate = demands[role], state.estimates.latest_rate.mean
    if sum(one.waiting for one in demands.values()) <= max(rate * tick.targets.ttft_s, _FEWEST_IN_A_QUEUE):
        return 0

    # A request passes the pools in the order of their roles, so a pool will get the queues of those before it.
    before = list(Role)[: list(Role).index(role)]
    waiting = demand.waiting + sum(demands[earlier].waiting for earlier in before if earlier in demands)
    arriving = rate * demand.worker_s
    if demand.waiting:  # in thin traffic the mean lengths lag, and the busy workers show more
        arriving = max(arriving, demand.in_use)
    shortfall = arriving - tick.seen.pools[role].workers.ready
    # By the time that a new worker is ready, each that is starting already has worked for as long as its head start.
    starting = state.pools[role].startup.began_s[: tick.seen.pools[role].workers.starting]
    began_s = (one for one in starting if one is not None)
    head_starts_s = sum(min(state.age_s - one, tick.startup_s) for one in began_s)
    queued_s = max(waiting * demand.worker_s + shortfall * tick.startup_s - head_starts_s, 0)
    size = arriving + queued_s / (tick.tuning.catch_up_startups * tick.startup_s)

    # But no faster than those can pass requests on at their max.
    for earlier in (one for one in before if one in demands and demands[one].worker_s and not demand.waiting):
        size = min(size, tick.bounds[earlier].most / demands[earlier].worker_s * demand.worker_s)
    return math.ceil(size)


def _size_in_panic(role: Role, state: ModelState, tick: Tick, demands: Mapping[Role, Demand]) -> int:
    """An overloaded pool cannot show how much work it is offered, so it takes one large step and not many late ones."""
    workers, missing = tick.seen.pools[role].workers, state.pools[role].missing
    is_overloaded = missing.weight >= _FEWEST_IN_A_QUEUE and missing.mean > _PANIC_MISS_SHARE
    if not (is_overloaded and demands[role].in_use > workers.ready) or demands[role].out_of_reach:
        return 0
    return min(workers.ready + math.floor(2 * math.sqrt(workers.ready)), math.ceil(state.concurrency))


def _size_to_keep(role: Role, state: ModelState, tick: Tick, demand: Demand) -> int:
    recommendation = state.pools[role].recommendation
    for_the_window = 1.0
    if recommendation:
        for_the_window = round(max(size for _, size in recommendation.window) + recommendation.recurring_excess)
    for_running_requests = staffed_for(demand.in_use)
    # The first sizes are kept at first, and then fade over as long again.
    holds = state.age_s / (tick.tuning.initial_hold_startups * tick.startup_s)
    for_the_first_sizes = state.pools[role].found * min(2 - holds, 1)
    return math.ceil(max(for_the_window, for_running_requests, for_the_first_sizes))
