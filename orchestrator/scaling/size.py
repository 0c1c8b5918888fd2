"""Size: the fewest GPUs whose expected misses, over all pools of a model, fit the allowance."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from orchestrator.pools import Role
from orchestrator.scaling.estimate import Demand
from orchestrator.scaling.forecast import Quantiles
from orchestrator.scaling.goal import Bounds
from orchestrator.scaling.history import Values
from orchestrator.scaling.tuning import Tuning


class Options(NamedTuple):
    sizes: Values  # falling, one worker at a time
    miss_shares: Values
    gpus: int  # per worker


def options(role: Role, ahead: Quantiles, demand: Demand, bounds: Bounds, t: Tuning) -> Options:
    """The queueing rule of each role. Chance matters the less, the more requests a pool serves at once."""
    floor = math.ceil(ahead.expected + t.slack * math.sqrt(ahead.expected))
    ample = bounds.clamp(max(2 * math.ceil(ahead.loads.max()) + 1, floor))
    sizes = np.arange(max(ample, 1), max(bounds.clamp(floor), 1) - 1, -1)
    least, by_chance = t.decode_width if role.decodes else t.queue_width
    least += t.aggregated_width * (role is Role.AGGREGATED) + t.drift * demand.growth * math.sqrt(demand.lumpiness)
    width = least + by_chance * np.sqrt(demand.lumpiness / sizes[:, None])
    past_knee = (ahead.loads / sizes[:, None] - 1) / width
    excess = width * np.logaddexp(past_knee, 0)
    if role.decodes:  # all of a worker's requests slow down together
        missing = t.decode_cliff * (1 + np.tanh(past_knee / 2)) / 2 + t.decode_slope * excess
    else:  # the router lets the longest prompts wait, and they are fewer than their share of the work
        missing = t.queue_slopes[0] * excess + t.queue_slopes[1] * excess**2
    return Options(sizes, missing @ ahead.shares, bounds.gpus)


def allowance(attainment: float, error_budget: float, rate: float, t: Tuning) -> float:
    """The share of misses to size for. The error budget, in requests, is the one feedback on measured misses."""
    (least, usual, most), limit = t.allowances, 1 - attainment
    surplus = error_budget / (max(rate * t.payback_s, t.min_payback_requests) * limit)
    return limit * max(usual * math.exp(min(surplus, math.log(most / usual))), least)


def cheapest(pools: Mapping[Role, Options], allowed: float) -> dict[Role, int]:
    """Takes workers away, the least missed first. What a pool misses at its max is not all the others' to make up."""
    harms = [np.maximum(np.diff(pool.miss_shares), 0) for pool in pools.values()]
    order, owners = least_harm_first([harm / pool.gpus for harm, pool in zip(harms, pools.values(), strict=True)])
    spare = max(allowed - sum(pool.miss_shares[0] for pool in pools.values()), allowed / (len(pools) + 1))
    taken = np.bincount(owners[np.cumsum(np.concatenate(harms)[order]) <= spare], minlength=len(pools))
    return {role: int(pool.sizes[count]) for (role, pool), count in zip(pools.items(), taken, strict=True)}


def least_harm_first(harms: list[Values]) -> tuple[Values, Values]:
    """The order in which to take workers, and the pool of each. Within a pool they go from the top."""
    order = np.argsort(np.concatenate([np.maximum.accumulate(harm) for harm in harms]), kind="stable")
    return order, np.repeat(np.arange(len(harms)), [len(harm) for harm in harms])[order]
