"""What an operator has taken out of the autoscaler's hands. It is stored, so that it outlives a controller."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import msgspec

from orchestrator.control.rollouts import Rollout
from orchestrator.errors import InputError, TrimtabError
from orchestrator.pools import PoolKey, Role, WorkerCounts
from orchestrator.scaling.decision import Decision, Reason
from orchestrator.scaling.goal import Goal

Size = Annotated[int, msgspec.Meta(ge=1)]


@dataclass(frozen=True)
class Pin:
    model: str
    pools: Annotated[dict[Role, Size], msgspec.Meta(min_length=1)]  # one pool's size, or a ratio
    is_ratio: bool = False
    until_s: float | None = None  # on the wall clock

    def pool_keys(self) -> set[PoolKey]:
        return {PoolKey(self.model, role) for role in self.pools}


@dataclass(frozen=True)
class Overrides:
    pins: tuple[Pin, ...] = ()
    is_paused: bool = False
    rollouts: tuple[Rollout, ...] = ()
    format: Literal[1] = 1

    @classmethod
    def from_json(cls, stored: str | None, place: str) -> "Overrides":
        try:
            return cls() if stored is None else msgspec.json.decode(stored, type=cls)
        except (msgspec.DecodeError, RecursionError) as error:
            raise TrimtabError(
                f"The stored pins and rollouts cannot be read, so the pools keep their sizes ({error}). Go back to the "
                f"release that wrote them, or delete {place}."
            ) from None

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def with_pin(self, pin: Pin, goal: Goal) -> "Overrides":
        if pin.is_ratio and all(pin.pools.values()):
            common = math.gcd(*pin.pools.values())
            pin = replace(pin, pools={role: part // common for role, part in pin.pools.items()})
        others = self.without(pin.pool_keys())
        if objection := _objection(pin, others.applied_to(goal)):
            raise InputError(objection)
        return replace(others, pins=(*others.pins, pin))

    def without(self, keys: set[PoolKey]) -> "Overrides":
        return replace(self, pins=tuple(pin for pin in self.pins if not pin.pool_keys() & keys))

    def in_force(self, goal: Goal, now_s: float) -> "Overrides":
        """Without the pins that have expired, or that a new spec leaves no room for."""
        kept = replace(self, pins=())
        for pin in self.pins:
            if now_s < (pin.until_s or math.inf) and not _objection(pin, kept.applied_to(goal)):
                kept = replace(kept, pins=(*kept.pins, pin))
        return kept

    def applied_to(self, goal: Goal) -> Goal:
        bounds, ratios = dict(goal.bounds), {pin.model: pin.pools for pin in self.pins if pin.is_ratio}
        for pin in self.pins:
            multiples = goal.multiples(pin.model, pin.pools) if pin.is_ratio else range(1, 2)
            for role, part in pin.pools.items():
                key = PoolKey(pin.model, role)
                bounds[key] = replace(bounds[key], least=multiples[0] * part, most=multiples[-1] * part)
        return replace(goal, bounds=bounds, ratios=ratios)

    def enforce(self, advice: Decision, workers: Mapping[PoolKey, WorkerCounts], *, is_advisory: bool) -> Decision:
        decision, fixed = dict(advice), {key for pin in self.pins if not pin.is_ratio for key in pin.pool_keys()}
        for key, advised in advice.items():
            if key in fixed:
                if advised.reason is not Reason.BUDGET:
                    decision[key] = replace(advised, reason=Reason.PINNED, detail="")
            elif (self.is_paused or is_advisory) and advised.desired != workers[key].desired:
                reason = Reason.ADVISORY if is_advisory else Reason.PAUSED
                size = workers[key].desired or 1  # an empty pool still wakes, or its requests would be lost
                detail = f"it would go to {advised.desired}, for {advised}"
                decision[key] = replace(advised, desired=size, reason=reason, detail=detail)
        return decision


def _objection(pin: Pin, goal: Goal) -> str | None:
    bounds = goal.bounds_of(pin.model)
    if missing := pin.pools.keys() - bounds.keys():
        return f"{pin.model} has no {missing.pop()} pool; its pools are {', '.join(bounds)}"
    limits = " and ".join(f"{role} {bounds[role].least} to {bounds[role].most}" for role in pin.pools)
    multiples = goal.multiples(pin.model, pin.pools) if all(pin.pools.values()) else range(0)
    if not (multiples if pin.is_ratio else 1 in multiples):
        return f"That is outside the spec's bounds, which are {limits}"
    needed = sum(pool.least * pool.gpus for key, pool in goal.bounds.items() if key not in pin.pool_keys())
    needed += sum(multiples[0] * part * bounds[role].gpus for role, part in pin.pools.items())
    if goal.gpu_budget and needed > goal.gpu_budget:
        return f"With the other pools' minimums and pins that needs {needed} GPUs, and the budget is {goal.gpu_budget}"
    return None
