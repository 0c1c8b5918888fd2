"""How many requests have just missed a target. Only the simulator's result knows for sure, so these are estimates."""

import math
from collections.abc import Sequence

from orchestrator.scaling.observation import Step, Traffic


def ttft_misses(traffic: Traffic, target_s: float, service_s: float) -> float:
    count = traffic.measured
    if traffic.ttft_miss_share is not None:
        return count * traffic.ttft_miss_share
    if not (count and traffic.mean_ttft_s):
        return 0
    # Only the mean is known. Beyond a part that every request takes, the times are taken to be exponential.
    fixed_s = min(service_s, traffic.mean_ttft_s) * 0.7
    total_s, allowed_s = count * (traffic.mean_ttft_s - fixed_s), max(target_s - fixed_s, 0)
    if total_s <= allowed_s:
        return 0
    # Behind the router's queue, a high mean is mostly a few long prompts that waited several times the target.
    return min(count * math.pow(1 - allowed_s / total_s, max(count - 1, 0)), 1 + total_s / (4 * target_s))


def itl_misses(traffic: Traffic, target_s: float, steps: Sequence[Step]) -> float:
    if not traffic.mean_itl_s:
        return 0
    share = 0.5 + 0.5 * math.tanh((traffic.mean_itl_s / target_s - 1) / 0.04)
    # A fine mean can hide an overloaded worker. A request's own mean evens out steps that are barely too slow.
    if running := sum(step.decode_requests for step in steps):
        slow = sum(s.decode_requests for s in steps if s.duration_s > 1.04 * target_s and s.prefill_tokens <= 1)
        share = max(share, min(slow / running, 1 if traffic.itl_miss_share is None else traffic.itl_miss_share))
    return traffic.measured * share
