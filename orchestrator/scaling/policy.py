"""Sizes each pool from how busy its workers are, and adds workers while a target is missed."""

import math
from collections import deque
from dataclasses import replace
from statistics import fmean

from orchestrator.pools import Role
from orchestrator.scaling.decision import Decision, PoolDecision, Reason
from orchestrator.scaling.goal import Bounds, Goal, LatencyTargets
from orchestrator.scaling.observation import Observation, PoolObservation, Step, Traffic

_UTILIZATION = 0.7
_AVERAGE_S = 8
_SHRINK_DELAY_S = 20


class Policy:
    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self._pools = {key: _PoolPolicy(key.role, goal.targets[key.model], b) for key, b in goal.bounds.items()}

    def decide(self, observation: Observation) -> Decision:
        seen = {key: observation.models[key.model].pools[key.role] for key in self._pools}
        decision = {
            key: pool.decide(observation.time_s, seen[key], observation.models[key.model].traffic)
            for key, pool in self._pools.items()
        }
        if self._goal.gpu_budget is None:
            return decision
        bounds = self._goal.bounds
        free = self._goal.gpu_budget - sum(
            (pool.workers.desired + pool.workers.draining) * bounds[key].gpus for key, pool in seen.items()
        )
        for key, wanted in decision.items():
            current = seen[key].workers.desired
            granted = min(wanted.desired - current, max(free, 0) // bounds[key].gpus)
            free -= max(granted, 0) * bounds[key].gpus
            if current + granted < wanted.desired:
                decision[key] = PoolDecision(current + granted, Reason.BUDGET, f"needs {wanted.desired} workers")
        return decision


class _PoolPolicy:
    def __init__(self, role: Role, targets: LatencyTargets, bounds: Bounds) -> None:
        self._role, self._targets, self._bounds = role, targets, bounds
        self._loads: deque[tuple[float, float]] = deque()
        self._needed_at_s = -math.inf

    def decide(self, now_s: float, pool: PoolObservation, traffic: Traffic | None) -> PoolDecision:
        current = pool.workers.desired
        if traffic is None or len(pool.steps) < pool.workers.ready or not pool.steps:
            self._needed_at_s = now_s
            return PoolDecision(current, Reason.STEADY if traffic else Reason.NO_METRICS)
        self._loads.append((now_s, sum(self._load(step, pool) for step in pool.steps)))
        while self._loads[0][0] < now_s - _AVERAGE_S:
            self._loads.popleft()
        load = fmean(load for _, load in self._loads)
        needed = PoolDecision(math.ceil(load / _UTILIZATION), Reason.LOAD, f"{load:.1f} workers' worth of work")
        if (miss := self._miss(pool, traffic)) and needed.desired <= pool.workers.ready:
            needed = PoolDecision(pool.workers.ready + 1, Reason.MISSED_TARGET, miss)
        if needed.desired > self._bounds.most:
            needed = PoolDecision(self._bounds.most, Reason.AT_MAX, needed.detail)
        if needed.desired >= current:
            self._needed_at_s = now_s
            return needed
        if now_s - self._needed_at_s < _SHRINK_DELAY_S or current <= self._bounds.least:
            return PoolDecision(current, Reason.STEADY)
        self._needed_at_s = now_s - _SHRINK_DELAY_S / 2
        return replace(needed, desired=max(needed.desired, self._bounds.least), reason=Reason.SPARE)

    def _load(self, step: Step, pool: PoolObservation) -> float:
        busy = float(step.prefill_tokens > 0) if self._role.prefills else 0
        kv = (step.kv_tokens + step.queued_kv_tokens) / (pool.kv_capacity_tokens or math.inf)
        slots = (step.decode_requests + step.queued_decodes) / (pool.most_requests or math.inf)
        return max(busy, kv, slots) if self._role.decodes else busy

    def _miss(self, pool: PoolObservation, traffic: Traffic) -> str | None:
        queued = pool.router_backlog + sum(step.queued_prefills + step.queued_decodes for step in pool.steps)
        if queued and (traffic.mean_ttft_s or 0) > self._targets.ttft_s:
            return f"TTFT is {traffic.mean_ttft_s:.1f} s, with {queued} requests waiting"
        shared = any(step.decode_requests > 1 for step in pool.steps)
        if self._role.decodes and shared and (itl_s := traffic.mean_itl_s or 0) > self._targets.itl_s:
            return f"ITL is {itl_s * 1000:.0f} ms"
        return None
