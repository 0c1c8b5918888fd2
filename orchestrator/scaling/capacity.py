"""Estimate, first half: what one worker can do, learned from engine steps. A data-parallel rank counts as a worker."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from orchestrator.scaling.averages import Ewma, kept
from orchestrator.scaling.observation import PoolObservation, Step
from orchestrator.scaling.tuning import Tuning


class Capacity(Struct, frozen=True):
    prefill_tokens_per_s: Ewma = Ewma()
    # Of a decode step's KV tokens x and its duration y: x, y, x² and xy.
    moments: tuple[Ewma, ...] = (Ewma(),) * 4
    context_tokens: Ewma = Ewma()  # of a running request

    def step_line(self, tuning: Tuning) -> tuple[float, float]:
        """A decode step's seconds with no KV, and for each KV token."""
        x, y, xx, xy = (moment.mean for moment in self.moments)
        doubt, (usual, largest) = (tuning.slope_doubt * x) ** 2, tuning.kv_shares
        slope = (xy - x * y + doubt * usual * y / x) / (xx - x * x + doubt)
        slope = min(max(slope, 0), largest * y / x)
        return y - slope * x, slope


class Decoder(NamedTuple):
    """A worker whose step takes as long as the ITL target, or whose KV is full."""

    reads_per_s: float = math.inf  # KV tokens. Those held would be a poor measure: they pile up as steps slow down
    requests: float = 1
    alone_s: float = 0  # a step with one request
    spare_share: float = 1  # of a step, what that request leaves
    busy_workers: float = 0  # like it, to do what the pool does now


def learn(
    old: Capacity, reading: Sequence[Step], decoding: Sequence[Step], startups: float, trust: float, tuning: Tuning
) -> Capacity:
    """`startups` is the time that has passed. `trust` is how typical the running requests are, up to one."""
    # Steps are sampled by time, so the plain mean of their speeds is the throughput of a busy worker.
    speeds = [step.prefill_tokens / step.duration_s for step in reading if step.prefill_tokens and step.duration_s]
    # A step that also reads a prompt says nothing of decoding's own speed.
    points = [(s.kv_tokens, s.duration_s) for s in decoding if s.kv_tokens and s.duration_s and not reads_a_prompt(s)]
    sums = [sum(column) for column in zip(*((x, y, x * x, x * y) for x, y in points), strict=True)] or [0] * 4
    running, keep = sum(step.decode_requests for step in decoding), kept(startups, tuning.step_memory)
    context = sum(step.kv_tokens for step in decoding) / (running or 1)
    return Capacity(
        old.prefill_tokens_per_s.added(sum(speeds) / (len(speeds) or 1), len(speeds), kept(startups, 1)),
        tuple(m.added(x / (len(points) or 1), len(points), keep) for m, x in zip(old.moments, sums, strict=True)),
        old.context_tokens.added(context or None, trust * running, kept(trust * startups, tuning.length_memory)),
    )


def decoder(capacity: Capacity, pool: PoolObservation, itl_s: float, tuning: Tuning) -> Decoder:
    if not (capacity.moments[0].mean and (context := capacity.context_tokens.mean)):
        return Decoder()
    idle_s, per_token_s = capacity.step_line(tuning)
    alone_s = idle_s + per_token_s * context
    step_s = itl_s if alone_s < itl_s else tuning.unreachable_step * alone_s
    room = min(kv_room(pool, tuning), (pool.most_requests or tuning.usual_max_requests) * context)
    held = max(min((step_s - idle_s) / per_token_s if per_token_s else math.inf, room), context)
    reads_per_s = held / (idle_s + per_token_s * held)
    busy = sum(step.kv_tokens / (idle_s + per_token_s * step.kv_tokens) for step in pool.steps) / reads_per_s
    return Decoder(reads_per_s, held / context, alone_s, max(1 - alone_s / step_s, tuning.min_spare_share), busy)


def kv_room(pool: PoolObservation, tuning: Tuning) -> float:
    return tuning.usable_kv * (pool.kv_capacity_tokens or math.inf)


def reads_a_prompt(step: Step) -> bool:
    """After a handoff, vLLM computes a prompt's last token again."""
    return step.prefill_tokens > 1
