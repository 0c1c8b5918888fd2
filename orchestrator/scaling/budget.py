"""Stabilize, second half: pinned ratios, and the GPU budget that all models share."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from orchestrator.pools import PoolKey, WorkerCounts
from orchestrator.scaling.decision import Decision, Reason
from orchestrator.scaling.goal import Goal
from orchestrator.scaling.size import least_harm_first
from orchestrator.scaling.tuning import Tuning


def with_ratios(wishes: Decision, goal: Goal) -> Decision:
    decision, bounds = dict(wishes), goal.bounds
    for model, ratio in goal.ratios.items():
        parts = {PoolKey(model, role): part for role, part in ratio.items()}
        multiple = max(math.ceil(decision[key].desired / part) for key, part in parts.items())
        if goal.gpu_budget:
            free = goal.gpu_budget - sum(pool.least * pool.gpus for key, pool in bounds.items() if key not in parts)
            multiple = min(multiple, free // sum(part * bounds[key].gpus for key, part in parts.items()))
        for key, part in parts.items():
            detail = f"{multiple} times {part}"
            decision[key] = replace(decision[key], desired=multiple * part, reason=Reason.RATIO, detail=detail)
    return decision


def within_budget(
    wishes: Decision, workers: Mapping[PoolKey, WorkerCounts], rates: Mapping[str, float], goal: Goal, t: Tuning
) -> Decision:
    """Takes workers where the fewest requests suffer per GPU. A worker holds its GPUs until it has drained."""
    decision, bounds, budget = dict(wishes), goal.bounds, goal.gpu_budget or math.inf
    if (surplus := sum(wish.desired * bounds[key].gpus for key, wish in wishes.items()) - budget) > 0:
        keys, harms = list(wishes), []
        for key, wish in wishes.items():
            # A pool that nothing is known of keeps its workers, and no pool is emptied.
            is_fixed = wish.reason in (Reason.NO_METRICS, Reason.RATIO)
            floor = wish.desired if is_fixed else max(bounds[key].least, min(workers[key].desired, 1))
            sizes, load = np.arange(wish.desired, floor, -1), max(wish.forecast.expected if wish.forecast else 0, 0.1)
            harm = rates[key.model] / load * (load / (sizes - 0.5)) ** t.budget_steepness / bounds[key].gpus
            harm = np.where(sizes <= workers[key].desired, t.incumbency * harm, harm)
            harms.append(np.where((sizes == 1) | (wish.reason is Reason.SCHEDULE), np.inf, harm))
        _, owners = least_harm_first(harms)
        freed = np.array([bounds[key].gpus for key in keys])[owners]
        for key, count in zip(keys, np.bincount(owners[np.cumsum(freed) - freed < surplus]), strict=False):
            if count:
                size, detail = wishes[key].desired - int(count), f"{wishes[key].desired} workers are wanted"
                decision[key] = replace(wishes[key], desired=size, reason=Reason.BUDGET, detail=detail)
    free = budget - sum((counts.desired + counts.draining) * bounds[key].gpus for key, counts in workers.items())
    for key, wish in sorted(decision.items(), key=lambda item: bool(workers[item[0]].desired)):
        current = workers[key].desired
        granted = int(max(min(wish.desired - current, free / bounds[key].gpus), 0))
        free -= granted * bounds[key].gpus
        if current + granted < wish.desired:
            detail = "it waits for GPUs to be freed"
            decision[key] = replace(wish, desired=current + granted, reason=Reason.BUDGET, detail=detail)
    return decision
