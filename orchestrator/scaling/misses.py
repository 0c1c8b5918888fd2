"""How many requests have just missed a target, from the means that a replay and a live deployment both show."""

import math

from orchestrator.scaling.capacity import reads_a_prompt
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.scaling.observation import ModelObservation, Traffic
from orchestrator.scaling.tuning import Tuning


def late(traffic: Traffic, target_s: float, service_s: float, tuning: Tuning) -> float:
    """Beyond a part that every request takes, TTFTs are taken to be exponential."""
    if not (count := traffic.measured) or not traffic.mean_ttft_s:
        return 0
    fixed_s = min(service_s, traffic.mean_ttft_s) * tuning.fixed_ttft_share
    total_s, allowed_s = count * (traffic.mean_ttft_s - fixed_s), max(target_s - fixed_s, 0)
    if total_s <= allowed_s:
        return 0
    by_chance = count * math.pow(1 - allowed_s / total_s, max(count - 1, 0))
    return min(by_chance, 1 + total_s / (tuning.late_by * target_s))


def slow(seen: ModelObservation, traffic: Traffic, targets: LatencyTargets, tuning: Tuning) -> float:
    if not traffic.mean_itl_s:
        return 0
    share = 0.5 + 0.5 * math.tanh((traffic.mean_itl_s / targets.itl_s - 1) / tuning.itl_spread)
    # A fine mean can hide an overloaded worker.
    steps = [step for role, pool in seen.pools.items() if role.decodes for step in pool.steps]
    limit_s = (1 + tuning.itl_spread) * targets.itl_s
    behind = sum(step.decode_requests for step in steps if step.duration_s > limit_s and not reads_a_prompt(step))
    return traffic.measured * max(share, behind / (sum(step.decode_requests for step in steps) or 1))
