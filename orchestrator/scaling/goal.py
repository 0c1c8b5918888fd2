"""What the user asked for: targets and bounds, and nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass

from orchestrator.pools import PoolKey


@dataclass(frozen=True)
class LatencyTargets:
    ttft_s: float
    itl_s: float
    attainment: float


@dataclass(frozen=True)
class Bounds:
    least: int
    most: int
    gpus: int = 1  # per worker


@dataclass(frozen=True)
class Goal:
    targets: Mapping[str, LatencyTargets]
    bounds: Mapping[PoolKey, Bounds]
    gpu_budget: int | None = None
