"""With `roleChange`, a pool that lacks workers first gets those that the other pool can spare.

The policy only says so by its sizes: one pool shrinks as the other grows, and every backend then moves workers.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace

from orchestrator.pools import MOVABLE, Role
from orchestrator.scaling.decision import PoolDecision, Reason
from orchestrator.scaling.estimate import Demand, Tick
from orchestrator.scaling.size import staffed_for
from orchestrator.scaling.stabilize import is_missing
from orchestrator.scaling.state import ModelState

_READING_SHARE = 0.25  # that a pool at work shows at least. It is low, as a worker reports a step only when that ends
_LEAST_TRUST = 0.3
_IDLE_UTILIZATION = 0.55


def with_role_changes(
    decided: dict[Role, PoolDecision],
    state: ModelState,
    tick: Tick,
    demands: Mapping[Role, Demand],
    floors: Mapping[Role, int],
) -> dict[Role, PoolDecision]:
    """A tick that moves workers starts none. The next one sees what is still lacking."""
    if not demands or any(pool.reason is Reason.IDLE for pool in decided.values()):
        return decided
    workers = {role: pool.workers for role, pool in tick.seen.pools.items()}
    if _decode_is_the_bottleneck(demands):  # more prefill would only lengthen decode's queue, and take its GPUs
        prefill = decided[Role.PREFILL]
        most = max(workers[Role.PREFILL].desired, tick.bounds[Role.PREFILL].least, floors[Role.PREFILL], 1)
        if prefill.desired > most:
            held = replace(prefill, desired=most, reason=Reason.STEADY, detail="", needed=min(prefill.needed, most))
            decided = decided | {Role.PREFILL: held}
    is_suffering = {role: is_missing(state.pools[role].missing, tick) for role in MOVABLE}
    for giver, taker in itertools.permutations(MOVABLE):
        in_use = _in_use(giver, state, demands[giver])
        # A first token that waited for room on decode is late too, and that is no fault of an idle pool's.
        is_idle = not demands[giver].waiting and in_use <= _IDLE_UTILIZATION * workers[giver].ready
        if not (advice := state.pools[giver].recommendation) or (is_suffering[giver] and not is_idle):
            continue
        least = max(tick.bounds[giver].least, floors[giver], 1)
        # It keeps the size that it would shrink to, so that it does not want the worker back at the next forecast.
        shrinks_to = round(max(size for _, size in advice.window) + advice.recurring_excess)
        keeps = keeps_ready = max(least, decided[giver].needed, shrinks_to, staffed_for(demands[giver].in_use))

        # A worker that comes within seconds can answer what decode holds now, before any forecast has seen it.
        at_hand, needs_ready, is_urgent = demands[taker].in_use, decided[taker].needed, is_suffering[taker]
        if taker.decodes:
            at_hand += demands[taker].waiting * demands[taker].request_share
            needs_ready = max(needs_ready, math.ceil(at_hand / tick.tuning.usable_kv_share))
            is_urgent |= at_hand > tick.tuning.usable_kv_share * workers[taker].ready
        # Then the other pool gives up its reserve too, but only if it is so idle that it will not ask for it back.
        if is_urgent and not demands[taker].out_of_reach:
            keeps_ready = min(max(least, staffed_for(in_use), math.ceil(in_use / _IDLE_UTILIZATION)), keeps)
            if taker.decodes and _decode_is_the_bottleneck(demands):
                keeps_ready = min(max(least, math.ceil(in_use)), keeps)

        ready = min(workers[giver].ready - keeps_ready, needs_ready - workers[taker].ready)
        # A pool gives up its starting workers before any ready one. It gets them back at the next tick.
        with_the_starting = ready + workers[giver].desired - workers[giver].ready if ready > 0 else 0
        in_any_state = min(workers[giver].desired - keeps, decided[taker].needed - workers[taker].desired)
        if (count := min(max(with_the_starting, in_any_state), tick.bounds[taker].most - workers[taker].desired)) > 0:
            details = {
                giver: f"{taker} has more need",
                taker: f"it has work for {at_hand:.1f} workers at hand, and wants {needs_ready}",
            }
            sizes = {giver: workers[giver].desired - count, taker: workers[taker].desired + count}
            return {
                role: replace(pool, desired=sizes[role], reason=Reason.ROLE_CHANGE, detail=details[role])
                for role, pool in decided.items()
            }
    return decided


def _decode_is_the_bottleneck(demands: Mapping[Role, Demand]) -> bool:
    return bool(demands[Role.DECODE].waiting and not demands[Role.PREFILL].waiting)


def _in_use(role: Role, state: ModelState, demand: Demand) -> float:
    """A prompt's length is learned when its answer ends, so prefill's estimate lags when work moves to long answers."""
    if role.decodes or demand.waiting:
        return demand.in_use
    return demand.in_use * min(max(state.estimates.reading_share.mean / _READING_SHARE, _LEAST_TRUST), 1)
