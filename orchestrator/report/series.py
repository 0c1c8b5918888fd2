"""A run's requests, gathered into stretches of time for the charts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.scaling.goal import LatencyTargets
from orchestrator.traffic.request import Outcome

_MAX_STRETCHES = 240
_MIN_REQUESTS = 12  # in the average stretch


@dataclass(frozen=True)
class Series:
    times_s: list[float]
    requests_per_s: list[float]
    missed_per_s: list[float]
    ttft_ms: dict[str, list[float]]  # by percentile
    itl_ms: dict[str, list[float]]


def series_of(outcomes: Sequence[Outcome], targets: LatencyTargets) -> Series:
    count = min(max(len(outcomes) // _MIN_REQUESTS, 2), _MAX_STRETCHES)
    width_s = max(max((outcome.due_s for outcome in outcomes), default=0), 1) / count
    stretches: list[list[Outcome]] = [[] for _ in range(count)]
    for outcome in outcomes:
        stretches[min(int(outcome.due_s / width_s), count - 1)].append(outcome)

    def percentiles(seconds: list[list[float | None]]) -> dict[str, list[float]]:
        known = [[value * 1000 for value in values if value is not None] for values in seconds]
        pairs = np.array([np.percentile(values, (50, 95)) if values else (math.nan, math.nan) for values in known])
        return {"median": pairs[:, 0].tolist(), "p95": pairs[:, 1].tolist()}

    return Series(
        times_s=[(index + 0.5) * width_s for index in range(count)],
        requests_per_s=[len(stretch) / width_s for stretch in stretches],
        missed_per_s=[sum(not outcome.attains(targets) for outcome in stretch) / width_s for stretch in stretches],
        ttft_ms=percentiles([[outcome.ttft_s for outcome in stretch] for stretch in stretches]),
        itl_ms=percentiles([[outcome.itl_s for outcome in stretch] for stretch in stretches]),
    )
