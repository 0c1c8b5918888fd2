"""The autoscaler: each model says what it wants, and bounds and budget say what it gets."""

import math
from collections.abc import Mapping
from dataclasses import replace

from orchestrator.pools import PoolKey, Role, WorkerCounts
from orchestrator.scaling.allocation import within_budget
from orchestrator.scaling.decision import Decision, PoolDecision, Reason
from orchestrator.scaling.goal import Goal
from orchestrator.scaling.model import ModelScaler
from orchestrator.scaling.observation import Observation

# Each move of a GPU costs a start-up. A pool that has had to give workers up does not take others' for this long.
_TRUCE_S = 900


class Policy:
    def __init__(self, goal: Goal) -> None:
        self._cut_s: dict[PoolKey, float] = {}
        self._models: dict[str, ModelScaler] = {}
        self.retarget(goal)

    def retarget(self, goal: Goal) -> None:
        """What it has learned of a model is kept, unless that model's targets or pools are others now."""
        self.goal, known = goal, self._models
        self._models = {}
        for name, targets in goal.targets.items():
            roles = list(goal.bounds_of(name))
            is_same = name in known and (known[name].targets, known[name].roles) == (targets, roles)
            self._models[name] = known[name] if is_same else ModelScaler(targets, roles)

    def expected_load(self, key: PoolKey) -> float:
        """In workers."""
        return self._models[key.model].expected_load(key.role) if key.model in self._models else 0

    def decide(self, observation: Observation) -> Decision:
        decision, workers = {}, {}
        for name, scaler in self._models.items():
            seen, bounds = observation.models[name], self.goal.bounds_of(name)
            for role, wish in scaler.decide(observation.time_s, seen, bounds).items():
                key = PoolKey(name, role)
                workers[key] = seen.pools[role].workers
                decision[key] = self._bounded(key, wish, workers[key])
        for name, ratio in self.goal.ratios.items():
            self._keep_ratio(decision, name, ratio)
        if budget := self.goal.gpu_budget:
            self._share_out(observation.time_s, decision, workers, budget)
            self._wait_for_free_gpus(decision, workers, budget)
        return decision

    def _bounded(self, key: PoolKey, wish: PoolDecision, workers: WorkerCounts) -> PoolDecision:
        bounds = self.goal.bounds[key]
        if not bounds.least <= wish.desired <= bounds.most:
            size = min(max(wish.desired, bounds.least), bounds.most)
            return PoolDecision(size, Reason.BOUNDS, f"{bounds.least} to {bounds.most} workers")
        if workers.pending and wish.reason is Reason.STEADY:
            return replace(wish, reason=Reason.NO_ROOM, detail=f"{workers.pending} workers wait for a GPU or memory")
        return wish

    def _keep_ratio(self, decision: dict[PoolKey, PoolDecision], model: str, ratio: Mapping[Role, int]) -> None:
        parts, bounds = {PoolKey(model, role): part for role, part in ratio.items()}, self.goal.bounds
        multiple = max(math.ceil(decision[key].desired / part) for key, part in parts.items())
        if budget := self.goal.gpu_budget:
            others = sum(pool.least * pool.gpus for key, pool in bounds.items() if key not in parts)
            multiple = min(multiple, (budget - others) // sum(part * bounds[key].gpus for key, part in parts.items()))
        for key, part in parts.items():
            decision[key] = PoolDecision(multiple * part, Reason.RATIO, f"{multiple} times {part}")

    def _share_out(
        self, now_s: float, decision: dict[PoolKey, PoolDecision], workers: dict[PoolKey, WorkerCounts], gpus: int
    ) -> None:
        bounds = self.goal.bounds
        if sum(pool.desired * bounds[key].gpus for key, pool in decision.items()) <= gpus:
            return
        options = {}
        for key, pool in decision.items():
            known = self._models[key.model].options.get(key.role)
            if known and pool.reason not in (Reason.NO_METRICS, Reason.BOUNDS, Reason.RATIO):
                current, is_resting = workers[key].desired, now_s < self._cut_s.get(key, -math.inf) + _TRUCE_S
                options[key] = known.cut_to(pool.desired, current, may_take=not is_resting)
            else:
                gpus -= pool.desired * bounds[key].gpus
        for key, size in (within_budget(options, gpus) if options else {}).items():
            if size < min(decision[key].desired, workers[key].desired):
                self._cut_s[key] = now_s
            if size < decision[key].desired:
                decision[key] = PoolDecision(size, Reason.BUDGET, f"{decision[key].desired} workers are wanted")

    def _wait_for_free_gpus(
        self, decision: dict[PoolKey, PoolDecision], workers: dict[PoolKey, WorkerCounts], gpus: int
    ) -> None:
        """A worker holds its GPUs until it has drained."""
        bounds = self.goal.bounds
        free = gpus - sum((counts.desired + counts.draining) * bounds[key].gpus for key, counts in workers.items())
        for key, wanted in decision.items():
            current = workers[key].desired
            if wanted.desired > current:
                granted = min(wanted.desired - current, max(free, 0) // bounds[key].gpus)
                free -= granted * bounds[key].gpus
                if current + granted < wanted.desired:
                    decision[key] = PoolDecision(current + granted, Reason.BUDGET, "it waits for GPUs to be freed")
