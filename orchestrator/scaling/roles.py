"""With `roleChange`, a pool that lacks workers first gets those that the other pool can spare.

The policy only says so by its sizes: one pool shrinks as the other grows, and every backend then moves workers.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from orchestrator.pools import MOVABLE, Role
from orchestrator.scaling.decision import PoolDecision, Reason
from orchestrator.scaling.estimate import Demand, Tick
from orchestrator.scaling.size import staffed_for
from orchestrator.scaling.stabilize import is_missing
from orchestrator.scaling.state import ModelState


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
    is_suffering = {role: is_missing(state.pools[role].missing, tick) for role in MOVABLE}
    for giver, taker in itertools.permutations(MOVABLE):
        if not (advice := state.pools[giver].recommendation) or is_suffering[giver]:
            continue
        least = max(tick.bounds[giver].least, floors[giver], staffed_for(demands[giver].in_use), 1)
        # It keeps the size that it would shrink to, so that it does not want the worker back at the next forecast.
        keeps = max(least, decided[giver].needed, round(advice.window[-1][1] + advice.recurring_excess))
        # But a reserve is of more use where requests miss now, until the workers that start there are ready.
        is_urgent = is_suffering[taker] and not demands[taker].out_of_reach
        keeps_ready = min(max(least, staffed_for(advice.forecast.load)), keeps) if is_urgent else keeps

        ready = min(workers[giver].ready - keeps_ready, decided[taker].needed - workers[taker].ready)
        in_any_state = min(workers[giver].desired - keeps, decided[taker].needed - workers[taker].desired)
        if (count := min(max(ready, in_any_state), tick.bounds[taker].most - workers[taker].desired)) > 0:
            details = {giver: f"{taker} has more need", taker: decided[taker].detail}
            sizes = {giver: workers[giver].desired - count, taker: workers[taker].desired + count}
            return {
                role: replace(pool, desired=sizes[role], reason=Reason.ROLE_CHANGE, detail=details[role])
                for role, pool in decided.items()
            }
    return decided
