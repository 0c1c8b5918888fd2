"""Moves a public name's traffic to one of its variants in steps, for as long as that variant does well. No I/O."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Annotated

import msgspec

from orchestrator.control.slis import Counts
from orchestrator.pools import PoolKey, WorkerCounts
from orchestrator.scaling.goal import Goal, LatencyTargets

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
    ended = seen.answered + seen.failed
    # A variant that hangs reports no latency at all.
    overdue = max(seen.arrived * (1 - 2 * targets.ttft_s / max(watched_s, 1e-9)) - ended - _MIN_REQUESTS / 2, 0)
    if (count := ended + overdue) < _MIN_REQUESTS:
        return rollout
    is_due = watched_s >= rollout.hold_s
    checks = {
        "failed": (seen.failed / count, _MAX_ERRORS),
        "missed a latency target": ((seen.missed + seen.failed + overdue) / count, 1 - targets.attainment),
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
