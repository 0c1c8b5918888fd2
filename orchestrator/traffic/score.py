"""How well a run met its targets."""

from collections.abc import Iterable, Sequence

import numpy as np

from orchestrator.scaling.goal import TAIL_FACTOR, TAIL_SHARE, LatencyTargets
from orchestrator.traffic.request import Outcome


def percentile_ms(seconds: Iterable[float | None], percent: float) -> float | None:
    measured = [value for value in seconds if value is not None]
    return round(float(np.percentile(measured, percent)) * 1000, 1) if measured else None


def attainment(outcomes: Sequence[Outcome], targets: LatencyTargets) -> float | None:
    return sum(outcome.attains(targets) for outcome in outcomes) / len(outcomes) if outcomes else None


def holds(outcomes: Sequence[Outcome], targets: LatencyTargets) -> bool:
    tail_ms = percentile_ms((outcome.ttft_s for outcome in outcomes), 100 * (1 - TAIL_SHARE)) or 0
    return (attainment(outcomes, targets) or 0) >= targets.attainment and tail_ms <= TAIL_FACTOR * targets.ttft_s * 1000


def cached_share(outcomes: Sequence[Outcome]) -> float | None:
    prompt_tokens = sum(outcome.input_tokens for outcome in outcomes if not outcome.error)
    return sum(outcome.cached_tokens for outcome in outcomes) / prompt_tokens if prompt_tokens else None


def token_totals(outcomes: Sequence[Outcome]) -> dict[str, int]:
    """Of the requests that were answered. Cached tokens are part of the input."""
    answered = [outcome for outcome in outcomes if not outcome.error]
    return {kind: sum(getattr(one, f"{kind}_tokens") for one in answered) for kind in ("input", "cached", "output")}
