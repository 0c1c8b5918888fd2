"""What the user asked for: targets and bounds, and nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from orchestrator.pools import PoolKey, Role

# Short prompts go first, so long ones could starve while attainment looks fine. A run holds only if no more than this
# share of requests waits longer than this many times the TTFT target.
TAIL_SHARE, TAIL_FACTOR = 0.01, 8


@dataclass(frozen=True)
class LatencyTargets:
    ttft_s: float
    itl_s: float
    attainment: float

    @property
    def allowed_misses(self) -> float:
        """As a share. No finite pool misses nothing, so a target of 100% is sized for as 99.9%."""
        return max(1 - self.attainment, 0.001)

    @property
    def strictness(self) -> float:
        """How many times fewer requests may miss than by default, and at least 1."""
        return max(0.05 / self.allowed_misses, 1)


@dataclass(frozen=True)
class Bounds:
    least: int
    most: int
    gpus: int = 1  # per worker

    def clamp(self, size: int) -> int:
        return min(max(size, self.least), self.most)


@dataclass(frozen=True)
class Schedule:
    cron: str
    time_zone: str
    duration_s: float
    floors: Mapping[Role, int]


class Cache(Enum):
    """The furthest place in which a model's KV is kept."""

    ENGINE = auto()
    WORKER = auto()  # its own RAM or disk
    SHARED = auto()


@dataclass(frozen=True)
class Goal:
    targets: Mapping[str, LatencyTargets]
    bounds: Mapping[PoolKey, Bounds]
    gpu_budget: int | None = None
    ratios: Mapping[str, Mapping[Role, int]] = field(default_factory=dict)  # that an operator has pinned
    idle_after_s: Mapping[str, float] = field(default_factory=dict)  # without it, no pool of a model is emptied
    schedules: Mapping[str, Sequence[Schedule]] = field(default_factory=dict)
    caches: Mapping[str, Cache] = field(default_factory=dict)
    changing_roles: frozenset[str] = frozenset()  # the models whose workers can move between prefill and decode
    speculating: frozenset[str] = frozenset()  # the models whose steps write several tokens for a request

    def bounds_of(self, model: str) -> dict[Role, Bounds]:
        return {key.role: bounds for key, bounds in self.bounds.items() if key.model == model}

    def multiples(self, model: str, ratio: Mapping[Role, int]) -> range:
        """The multiples of a ratio that lie within the bounds."""
        bounds = self.bounds_of(model)
        least = max(-(-bounds[role].least // part) for role, part in ratio.items())
        return range(least, min(bounds[role].most // part for role, part in ratio.items()) + 1)
