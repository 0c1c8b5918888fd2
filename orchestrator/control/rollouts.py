"""Moves a public name's traffic to one of its variants in steps, for as long as that variant does well."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Annotated

import msgspec

from orchestrator.control.slis import Counts, Slis
from orchestrator.errors import InputError
from orchestrator.pools import PoolKey, Serving, WorkerCounts
from orchestrator.scaling.goal import Goal, LatencyTargets
from orchestrator.spec.model import Spec

_HEADROOM = 1.4
_MAX_SIZING_S = 1800
_MIN_REQUESTS = 20
_MAX_ERRORS = 0.01
Share = Annotated[float, msgspec.Meta(ge=0, le=1 + 1e-9)]  # of the traffic; weights can add up to a hair more


class Phase(StrEnum):
    SIZING = "sizing"
    WATCHING = "watching"
    DONE = "done"
    ROLLED_BACK = "rolled back"


@dataclass(frozen=True)
class Rollout:
    variant: str
    steps: Annotated[tuple[Share, ...], msgspec.Meta(min_length=1)]  # those that are done are dropped
    hold_s: float
    spec_weight: float  # once the spec says otherwise, this rollout is history
    first_share: Share
    share: Share
    since_s: float  # on the wall clock
    phase: Phase = Phase.SIZING
    reason: str = ""

    @property
    def is_running(self) -> bool:
        return self.phase in (Phase.SIZING, Phase.WATCHING)

    def rolled_back(self, reason: str) -> "Rollout":
        return replace(self, phase=Phase.ROLLED_BACK, share=self.first_share, reason=reason)

    def __str__(self) -> str:
        doing = {
            Phase.SIZING: f"sizes its pools for {self.steps[0]:.0%}",
            Phase.WATCHING: f"is watched at {self.share:.0%}",
            Phase.DONE: f"is done, at {self.share:.0%}",
            Phase.ROLLED_BACK: f"is rolled back to {self.share:.0%}: {self.reason}",
        }
        return f"The rollout of {self.variant} {doing[self.phase]}"


def sizes_for_step(rollout: Rollout, goal: Goal, loads: Mapping[PoolKey, float]) -> dict[PoolKey, int]:
    """`loads` has the work, in workers, of every pool behind the public name."""
    sizes = {}
    for role, bounds in goal.bounds_of(rollout.variant).items():
        alike = (
            load
            for key, load in loads.items()
            if key.role is role or (key.role.prefills and role.prefills) or (key.role.decodes and role.decodes)
        )
        sizes[PoolKey(rollout.variant, role)] = min(
            max(math.ceil(_HEADROOM * rollout.steps[0] * sum(alike)), bounds.least, 1), bounds.most
        )
    return sizes


def with_floors(goal: Goal, floors: Mapping[PoolKey, int], workers: Mapping[PoolKey, WorkerCounts]) -> Goal:
    """Unless they would take GPUs from the pools that serve now."""
    gpus = sum(max(floors.get(key, 0), counts.desired) * goal.bounds[key].gpus for key, counts in workers.items())
    if goal.gpu_budget and gpus > goal.gpu_budget:
        return goal
    raised = {
        key: replace(goal.bounds[key], least=size) for key, size in floors.items() if key.model not in goal.ratios
    }
    return replace(goal, bounds={**goal.bounds, **raised})


def after_sizing(rollout: Rollout, now_s: float, *, is_ready: bool) -> Rollout:
    if is_ready:
        return replace(rollout, phase=Phase.WATCHING, share=rollout.steps[0], since_s=now_s)
    if now_s - rollout.since_s > _MAX_SIZING_S:
        return rollout.rolled_back("its pools did not reach their size; look at `status` and the GPU budget")
    return rollout


def after_watching(rollout: Rollout, now_s: float, watched_s: float, seen: Counts, targets: LatencyTargets) -> Rollout:
    """`seen` is what the variant has done in `watched_s`."""
    ended = max(seen.answered + seen.failed, seen.judged)
    # A variant that hangs reports no latency at all.
    overdue = max(seen.arrived * (1 - 2 * targets.ttft_s / max(watched_s, 1e-9)) - ended - _MIN_REQUESTS / 2, 0)
    if (count := ended + overdue) < _MIN_REQUESTS:
        return rollout
    is_due = watched_s >= rollout.hold_s
    checks = {
        "failed": (seen.failed / count, _MAX_ERRORS),
        "missed a latency target": ((seen.missed + overdue) / (seen.judged + overdue or 1), 1 - targets.attainment),
    }
    for what, (share, limit) in checks.items():
        chance = 0 if is_due else 3 * math.sqrt(limit / count)  # early on, it takes more than bad luck
        if share > limit + chance:
            return rollout.rolled_back(f"about {share:.0%} of {count:.0f} requests {what}, and {limit:.0%} may")
    if not is_due:
        return rollout
    if len(rollout.steps) == 1:
        return replace(rollout, phase=Phase.DONE)
    return replace(rollout, phase=Phase.SIZING, steps=rollout.steps[1:], since_s=now_s)


def still_valid(rollouts: Sequence[Rollout], spec: Spec) -> tuple[Rollout, ...]:
    return tuple(
        r
        for r in rollouts
        if (model := spec.models.get(r.variant)) and model.variant_of and model.weight == r.spec_weight
    )


def shares_of(spec: Spec, rollouts: Sequence[Rollout]) -> dict[str, dict[str, float]]:
    """By public name. What a rollout gains, the others lose in proportion."""
    shares = spec.shares()
    for rollout in rollouts:
        variants = shares[spec.public_name(rollout.variant)]
        others = 1 - variants[rollout.variant]
        for name, share in variants.items():
            is_base = name == spec.public_name(name)
            variants[name] = (share / others if others > 1e-9 else is_base) * (1 - rollout.share)
        variants[rollout.variant] = rollout.share
    return shares


def start(
    rollouts: Sequence[Rollout], spec: Spec, variant: str, shares: tuple[float, ...], hold_s: float, now_s: float
) -> tuple[Rollout, ...]:
    variants = [name for name, model in spec.models.items() if model.variant_of]
    if variant not in variants:
        raise InputError(f"{variant} is no variant; the models with `variantOf` are {', '.join(variants) or 'none'}")
    public_name = spec.public_name(variant)
    if running := [r for r in rollouts if r.is_running and spec.public_name(r.variant) == public_name]:
        raise InputError(f"{running[0]}; wait for it, or use --abort")
    if not (shares and list(shares) == sorted(set(shares)) and all(0 < share <= 1 for share in shares) and hold_s > 0):
        raise InputError("The steps must rise from above 0 to at most 100%, and each be held for longer than 0 s")
    share = shares_of(spec, rollouts)[public_name][variant]
    begun = Rollout(variant, shares, hold_s, spec.models[variant].weight, share, share, now_s)
    return (*(rollout for rollout in rollouts if rollout.variant != variant), begun)


def abort(rollouts: Sequence[Rollout], variant: str) -> tuple[Rollout, ...]:
    if all(rollout.variant != variant for rollout in rollouts):
        raise InputError(f"{variant} has no rollout")
    return tuple(r.rolled_back("it was aborted") if r.variant == variant else r for r in rollouts)


class Progress:
    def __init__(self, load_of: Callable[[PoolKey], float]) -> None:
        self._load_of = load_of
        # A new controller watches the step in hand from its beginning.
        self._began: dict[Rollout, tuple[float, Counts]] = {}

    def floors(self, rollout: Rollout, spec: Spec, goal: Goal) -> dict[PoolKey, int]:
        family = [key for key in goal.bounds if spec.public_name(key.model) == spec.public_name(rollout.variant)]
        return sizes_for_step(rollout, goal, {key: self._load_of(key) for key in family})

    def advance(
        self, rollout: Rollout, now_s: float, spec: Spec, goal: Goal, serving: Serving, slis: Mapping[str, Slis]
    ) -> Rollout:
        if rollout.phase is Phase.SIZING:
            is_sized = all(
                serving.pools[key.role].ready >= size for key, size in self.floors(rollout, spec, goal).items()
            )
            return after_sizing(rollout, now_s, is_ready=is_sized and bool(serving.frontends))
        counts = slis[rollout.variant].counts
        began_s, before = self._began.setdefault(rollout, (now_s, counts))
        later = after_watching(rollout, now_s, now_s - began_s, counts.since(before), goal.targets[rollout.variant])
        if later != rollout:
            del self._began[rollout]
        return later
