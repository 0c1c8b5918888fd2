"""A request to send or replay, what became of it, and how a run of them scores against its targets and in money."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orchestrator.scaling.goal import TAIL_FACTOR, TAIL_SHARE, LatencyTargets

TRACE_BLOCK_TOKENS = 512
HOURS_PER_MONTH = 730


class Request(NamedTuple):
    due_s: float
    input_tokens: int
    output_tokens: int
    # One id per block of the prompt. Requests whose ids begin alike share that prefix; no ids, no sharing.
    block_ids: tuple[int, ...] = ()
    block_tokens: int = TRACE_BLOCK_TOKENS

    @property
    def blocks(self) -> int:
        return -(-self.input_tokens // self.block_tokens)


@dataclass(frozen=True, slots=True)
class Outcome:
    due_s: float
    input_tokens: int
    output_tokens: int = 0
    cached_tokens: int = 0
    ttft_s: float | None = None  # from the time when the request was due
    itl_s: float | None = None  # mean; None for an answer of one token
    error: str | None = None
    lateness_s: float = 0  # of the client, in sending it

    def attains(self, targets: LatencyTargets) -> bool:
        if self.error or self.ttft_s is None:
            return False
        return self.ttft_s <= targets.ttft_s and (self.itl_s or 0) <= targets.itl_s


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


@dataclass(frozen=True)
class Cost:
    total: float
    per_hour: float
    per_month: float  # if the same load came again and again
    per_million_tokens: float | None  # prompts and answers, of the requests that were answered
    per_million_output_tokens: float | None

    @classmethod
    def of(cls, total: float, hours: float, input_tokens: int, output_tokens: int) -> "Cost":
        def per_million(tokens: int) -> float | None:
            return total / tokens * 1e6 if tokens else None

        per_hour = total / hours if hours else 0
        both = per_million(input_tokens + output_tokens)
        return cls(total, per_hour, per_hour * HOURS_PER_MONTH, both, per_million(output_tokens))
