"""Size: the fewest workers at which few enough of the forecast's requests would miss.

A pool's *utilization* is its load over its size. What a request meets is scattered around that, because requests differ
in length and the router cannot balance them exactly. The scatter follows the square-root staffing rule of queueing
theory: it shrinks as the root of the requests that share a pool or a worker. No curve here is fitted to data.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from orchestrator.pools import Role
from orchestrator.scaling.estimate import Demand, Tick
from orchestrator.scaling.forecast import Outlook
from orchestrator.scaling.state import Values
from orchestrator.scaling.tuning import Tuning

_LOGISTIC_SCALE = math.sqrt(3) / math.pi  # of a logistic distribution with a standard deviation of one
_HPA_TOLERANCE = 1.1
_SURGE = 3  # times the allowed share of misses


class Options(NamedTuple):
    sizes: Values  # falling, one worker at a time
    miss_shares: Values
    gpus: int  # per worker


def options(role: Role, outlook: Outlook, demand: Demand, margin: float, tick: Tick) -> Options:
    bounds, tuning = tick.bounds[role], tick.tuning
    # Below the expected load a queue would grow for good, however few requests miss at first.
    smallest = max(bounds.clamp(math.floor(outlook.expected) + 1), 1)
    ample = max(bounds.clamp(2 * math.ceil(outlook.loads.max()) + 1), smallest)
    sizes = np.arange(ample, smallest - 1, -1)
    # An hour's errors cannot show a surge that comes once in five, so a stricter target starts with part of the margin.
    margin += tuning.max_margin_share * (1 - tick.targets.strictness**-0.5)
    rewarming = demand.rewarming * np.abs(sizes - tick.seen.pools[role].workers.ready)
    utilization = (outlook.loads * (1 + margin) + rewarming[:, None]) / sizes[:, None]
    if role.decodes:
        missing = _decode_misses(utilization, _decode_deviation(role, demand, sizes[:, None], tuning))
    else:
        deviation = tuning.prefill_spread * np.sqrt(demand.request_share / sizes[:, None])
        # A queue lasts until the spare capacity has cleared it, and others wait meanwhile.
        spare_share = np.maximum(1 - outlook.level / sizes[:, None], tuning.min_correction_share)
        missing = np.minimum(_queue_misses(utilization, deviation) / spare_share, 1)
    return Options(sizes, missing @ outlook.shares, bounds.gpus)


def target_miss_rate(allowed_share: float, spent_share: float, tuning: Tuning) -> float:
    """The share of misses to size for. `spent_share` have missed over the last hours, and only ever lower it."""
    is_reserve_half_gone = spent_share > allowed_share * (1 + tuning.aim_share) / 2
    return allowed_share * tuning.aim_share * (tuning.shrink_strictness_share if is_reserve_half_gone else 1)


def staffed_for(busy_workers: float) -> int:
    """The least that a pool keeps, by the square-root staffing rule."""
    return math.ceil(busy_workers + math.sqrt(busy_workers) / 2)


def worth_keeping(needed: int, strictly_needed: int, load: float) -> int:
    """The size above which a pool shrinks. Under bursts, a stricter miss rate would cost more than calm is worth."""
    return max(min(strictly_needed, math.ceil(needed * _HPA_TOLERANCE)), staffed_for(load))


def next_margin(margin: float, pool_misses: float, model_misses: float, elapsed_s: float, tick: Tick) -> float:
    """An integral controller on the measured shares of misses. It only ever adds to what this module expects."""
    tuning, allowed = tick.tuning, tick.targets.allowed_misses
    # A surge is the forecast's to learn from, so it counts only as a few times the allowed share.
    beyond_the_aim = min(model_misses / allowed, _SURGE) - tuning.aim_share
    blame = min(pool_misses / model_misses, 1) if beyond_the_aim > 0 else 1
    change = tuning.margin_gain_per_s * beyond_the_aim * blame * elapsed_s
    return min(max(margin + change, 0), tuning.max_margin_share)


def cheapest(pools: Mapping[Role, Options], miss_rate: float) -> dict[Role, int]:
    """Takes workers away, the least missed first, until the pools together would pass the miss rate."""
    harms = [np.maximum(np.diff(pool.miss_shares), 0) for pool in pools.values()]
    order, owners = least_harm_first([harm / pool.gpus for harm, pool in zip(harms, pools.values(), strict=True)])
    # What one pool misses even at its max is not all for the others to make up.
    unavoidable = sum(pool.miss_shares[0] for pool in pools.values())
    spare = max(miss_rate - unavoidable, miss_rate / len(pools))
    taken = np.bincount(owners[np.cumsum(np.concatenate(harms)[order]) <= spare], minlength=len(pools))
    return {role: int(pool.sizes[count]) for (role, pool), count in zip(pools.items(), taken, strict=True)}


def least_harm_first(harms: list[Values]) -> tuple[Values, Values]:
    """The order in which to take workers, and the pool of each. Within a pool they go from the top."""
    order = np.argsort(np.concatenate([np.maximum.accumulate(harm) for harm in harms]), kind="stable")
    return order, np.repeat(np.arange(len(harms)), [len(harm) for harm in harms])[order]


def _queue_misses(utilization: Values, deviation: Values) -> Values:
    """The work that does not fit waits. That is the longest prompts, which are fewer than their share of the work."""
    scale = deviation * _LOGISTIC_SCALE + 1e-9
    overload = scale * np.logaddexp((utilization - 1) / scale, 0)
    waiting_work = overload / (1 + overload)
    missing: Values = 1 - np.sqrt(1 - waiting_work)  # exact for evenly spread lengths, and cautious for skewed ones
    return missing


def _decode_misses(utilization: Values, deviation: Values) -> Values:
    """All requests on an overloaded worker slow down together, so the misses are the share of such workers."""
    overloaded: Values = (1 + np.tanh((utilization - 1) / (2 * deviation * _LOGISTIC_SCALE))) / 2
    return overloaded


def _decode_deviation(role: Role, demand: Demand, sizes: Values, tuning: Tuning) -> Values:
    # The router evens out the KV that requests bring, which averages over the pool, but not what they add later.
    unbalanced_share = demand.growing_share + tuning.decode_spread / np.sqrt(sizes)
    deviation: Values = tuning.decode_spread * math.sqrt(demand.request_share) * unbalanced_share
    return deviation + tuning.aggregated_spread if role is Role.AGGREGATED else deviation
