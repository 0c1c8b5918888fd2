"""Fits what the models want into what they must share: ratios that an operator has pinned, and the GPU budget."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from orchestrator.pools import MOVABLE, PoolKey, WorkerCounts
from orchestrator.scaling.decision import Decision, PoolDecision, Reason
from orchestrator.scaling.goal import Bounds, Goal
from orchestrator.scaling.size import least_harm_first
from orchestrator.scaling.state import Values
from orchestrator.scaling.tuning import Tuning

_LEAST_LOAD, _LEAST_RATE = 0.1, 0.01  # so that idle pools still have an order among them
_STEEPNESS = 4  # any power above one ranks a pool that is nearly full far above one that is half idle


def with_ratios(wanted: Decision, workers: Mapping[PoolKey, WorkerCounts], goal: Goal) -> Decision:
    decision, bounds = dict(wanted), goal.bounds
    for model, ratio in goal.ratios.items():
        parts = {PoolKey(model, role): part for role, part in ratio.items()}
        multiple = max(math.ceil(decision[key].desired / part) for key, part in parts.items())
        if model in goal.changing_roles:  # what one pool has too many of is the other's
            staying = sum(min(decision[key].desired, workers[key].desired) for key in parts)
            needed = max(math.ceil(decision[key].needed / part) for key, part in parts.items())
            multiple = min(max(round(staying / sum(parts.values())), needed), multiple)
        if goal.gpu_budget:
            free = goal.gpu_budget - sum(pool.least * pool.gpus for key, pool in bounds.items() if key not in parts)
            multiple = min(multiple, free // sum(part * bounds[key].gpus for key, part in parts.items()))
        for key, part in parts.items():
            detail = f"{multiple} times {part}"
            decision[key] = replace(decision[key], desired=multiple * part, reason=Reason.RATIO, detail=detail)
    return decision


def within_budget(
    wanted: Decision, workers: Mapping[PoolKey, WorkerCounts], rates: Mapping[str, float], goal: Goal, tuning: Tuning
) -> Decision:
    if not goal.gpu_budget:
        return wanted
    cut = _cut_to_the_budget(wanted, workers, rates, goal, tuning)
    return _as_gpus_come_free(cut, workers, goal)


def _cut_to_the_budget(
    wanted: Decision, workers: Mapping[PoolKey, WorkerCounts], rates: Mapping[str, float], goal: Goal, tuning: Tuning
) -> Decision:
    """Takes workers away where the fewest requests suffer for each GPU."""
    surplus = sum(pool.desired * goal.bounds[key].gpus for key, pool in wanted.items()) - (goal.gpu_budget or 0)
    if surplus <= 0:
        return wanted
    keys = list(wanted)
    _, owners = least_harm_first(
        [_harms(wanted[key], workers[key], rates[key.model], goal.bounds[key], tuning) for key in keys]
    )
    freed_gpus = np.array([goal.bounds[key].gpus for key in keys])[owners]
    losses = np.bincount(owners[np.cumsum(freed_gpus) - freed_gpus < surplus])
    decision = dict(wanted)
    for key, lost in zip(keys, losses, strict=False):
        if lost:
            size, detail = wanted[key].desired - int(lost), f"{wanted[key].desired} workers are wanted"
            decision[key] = replace(wanted[key], desired=size, reason=Reason.BUDGET, detail=detail)
    return decision


def _harms(wanted: PoolDecision, workers: WorkerCounts, rate: float, bounds: Bounds, tuning: Tuning) -> Values:
    """Of losing each of a pool's workers in turn, in requests a second for each GPU."""
    # A pool that nothing is known of keeps its workers, and no pool is emptied.
    is_fixed = wanted.reason in (Reason.NO_METRICS, Reason.RATIO)
    sizes = np.arange(wanted.desired, wanted.desired if is_fixed else max(bounds.least, min(workers.desired, 1)), -1)
    load = max(wanted.forecast.expected if wanted.forecast else 0, _LEAST_LOAD)
    # A worker serves `rate / load` requests, and is missed the more, the higher the utilization without it.
    served_per_gpu = max(rate, _LEAST_RATE) / load / bounds.gpus
    harms = served_per_gpu * (load / (sizes - 0.5)) ** _STEEPNESS
    harms = np.where(sizes <= workers.desired, tuning.incumbency_ratio * harms, harms)
    return np.where((sizes == 1) | (wanted.reason is Reason.SCHEDULE), np.inf, harms)


def _as_gpus_come_free(wanted: Decision, workers: Mapping[PoolKey, WorkerCounts], goal: Goal) -> Decision:
    """A worker holds its GPUs until it has drained. Empty pools are served first."""
    decision, bounds = dict(wanted), goal.bounds
    held = sum((counts.desired + counts.draining) * bounds[key].gpus for key, counts in workers.items())
    free = (goal.gpu_budget or 0) - held
    for key, pool in sorted(wanted.items(), key=lambda item: bool(workers[item[0]].desired)):
        current = workers[key].desired
        if key.model in goal.changing_roles and key.role in MOVABLE:  # a worker that changes its role brings its GPUs
            (other,) = (PoolKey(key.model, role) for role in MOVABLE if role is not key.role)
            current += max(min(pool.desired - current, workers[other].desired - wanted[other].desired), 0)
        granted = max(min(pool.desired - current, free // bounds[key].gpus), 0)
        free -= granted * bounds[key].gpus
        if current + granted < pool.desired:
            detail = "it waits for GPUs to be freed"
            decision[key] = replace(pool, desired=current + granted, reason=Reason.BUDGET, detail=detail)
    return decision
