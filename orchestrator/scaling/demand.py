"""Load in workers: how many a pool needs at this moment, and what share of requests misses if it has fewer.

A data-parallel rank has its own queue and steps, so each counts as a worker here. `PoolModel` converts.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from orchestrator.pools import Role
from orchestrator.scaling.averages import Fading, Values, kept
from orchestrator.scaling.capacity import DecodeCurve, PrefillSpeed
from orchestrator.scaling.goal import LatencyTargets
from orchestrator.scaling.observation import PoolObservation, Traffic
from orchestrator.scaling.requests import RecentRequests

_USABLE_KV = 0.9  # requests come in lumps, so a worker is full before its last block is


@dataclass(frozen=True)
class Moment:
    time_s: float
    pace_s: float  # the time in which a pool can change; every memory is a multiple of it
    traffic: Traffic
    requests: RecentRequests


class Demand(ABC):
    def __init__(self, targets: LatencyTargets) -> None:
        self._targets = targets
        self.workers = 0.0
        self.seconds_per_request = 0.0  # of one worker
        self.is_full = False  # so that requests wait for this pool, wherever they queue
        self.out_of_reach: str | None = None  # why no number of workers meets the target

    @abstractmethod
    def observe(self, pool: PoolObservation, now: Moment) -> None: ...

    @abstractmethod
    def miss_share(self, needed: Values, size: Values) -> Values: ...


class QueueDemand(Demand):
    """For the pools that a request passes before its first token. They share the TTFT target."""

    def __init__(self, targets: LatencyTargets) -> None:
        super().__init__(targets)
        self.allowed_s = targets.ttft_s

    def miss_share(self, needed: Values, size: Values) -> Values:
        load = np.maximum(needed / size, 1e-9)
        # Below full load, queues form by chance: the less so, the more requests a pool serves within the target.
        reach = np.minimum(3 * np.sqrt(min(self.seconds_per_request / self.allowed_s, 1) / size) + 0.02, 0.9)
        by_chance = 0.05 * np.clip(1 + (load - 1) / reach, 0, 1) ** 2
        # Above it, the router lets the longest prompts wait, and they are fewer than their share of the work.
        excess = np.maximum(1 - 1 / load, 0)
        return by_chance + 0.15 * excess + 0.65 * excess**2


class PrefillDemand(QueueDemand):
    """Uncached tokens over a worker's speed, averaged over the time that a request may wait."""

    def __init__(self, targets: LatencyTargets) -> None:
        super().__init__(targets)
        self._speed, self._rate = PrefillSpeed(), Fading()

    def observe(self, pool: PoolObservation, now: Moment) -> None:
        elapsed_s = now.traffic.duration_s
        self._speed.learn(pool.steps, kept(elapsed_s, now.pace_s))
        # After a few tiny steps the speed looks far too low, but no prompt took longer than its TTFT.
        self.seconds_per_request = min(now.requests.uncached_tokens / self._speed.tokens_per_s, now.requests.ttft_s)
        patience_s = max(self.allowed_s, 2 * self.seconds_per_request)
        self.workers = self._rate.follow(now.traffic.arrivals / elapsed_s, elapsed_s, patience_s)
        self.workers *= self.seconds_per_request
        self.out_of_reach = None
        if self.seconds_per_request > self._targets.ttft_s:
            self.out_of_reach = f"an idle worker takes {self.seconds_per_request:.2g} s for the average prompt"


class EncodeDemand(QueueDemand):
    """Encode requests that arrive, times what one takes. Many requests to the model bring no image."""

    def __init__(self, targets: LatencyTargets) -> None:
        super().__init__(targets)
        self._busy, self._finished, self._arrived, self._work = (Fading() for _ in range(4))
        self._running = 0

    def observe(self, pool: PoolObservation, now: Moment) -> None:
        elapsed_s, busy = now.traffic.duration_s, sum(step.prefill_tokens for step in pool.steps)
        finished = self._finished.follow(pool.finished / elapsed_s, elapsed_s, now.pace_s)
        service_s = self._busy.follow(busy, elapsed_s, now.pace_s) / max(finished, 1 / now.pace_s)
        arrived, self._running = pool.finished + busy + pool.backlog - self._running, busy + pool.backlog
        rate = self._arrived.follow(arrived / elapsed_s, elapsed_s, max(self.allowed_s, 2 * service_s))
        self.workers = max(rate, 0) * service_s
        work = self._work.follow(self.workers, elapsed_s, 2 * now.pace_s)
        self.seconds_per_request = min(work / max(now.requests.per_s, 1e-9), now.requests.ttft_s)


class DecodeDemand(Demand):
    """KV tokens read per second, over what a worker reads when its step takes as long as the target.

    The tokens held would be a poor measure: they pile up as steps slow down, and so depend on the pool's size.
    """

    def __init__(self, targets: LatencyTargets) -> None:
        super().__init__(targets)
        self._curve, self._load, self._context = DecodeCurve(), Fading(), Fading()
        self._requests_per_worker = 1.0
        self.spare_share = 1.0  # of a step at the limit, what is not spent on reading the weights

    def observe(self, pool: PoolObservation, now: Moment) -> None:
        elapsed_s, curve = now.traffic.duration_s, self._curve
        curve.learn(pool.steps, kept(elapsed_s, 6 * now.pace_s))
        busy = [step for step in pool.steps if step.kv_tokens and step.decode_requests and step.duration_s]
        held, running = sum(step.kv_tokens for step in busy), sum(step.decode_requests for step in busy)
        self._context.add(held / running if running else 0, running, kept(elapsed_s, now.pace_s / 3))
        if not curve.idle_s or not (context := self._context.mean):
            return
        room = min(_USABLE_KV * (pool.kv_capacity_tokens or math.inf), (pool.most_requests or 1024) * context)
        limit = max(min(curve.kv_tokens_at(self._step_limit_s(context)), room), context)
        reads_per_s = limit / curve.step_s(limit)
        self._requests_per_worker = limit / context
        self.spare_share = max(1 - curve.step_s(context) / self._step_limit_s(context), 0.1)
        self.seconds_per_request = now.requests.output_tokens * context / reads_per_s
        # A step that also reads a prompt says nothing of decoding's own speed.
        load = sum(step.kv_tokens / curve.step_s(step.kv_tokens) for step in busy) / reads_per_s
        self.is_full = held + sum(step.queued_kv_tokens for step in busy) > 0.9 * room * len(pool.steps)
        load *= now.requests.fresh_share  # or the flood after an overload would be remembered as a burst
        asked = now.requests.latest_per_s * self.seconds_per_request
        if now.traffic.shares_workers:
            self.seconds_per_request *= now.requests.context_tokens / context
            load, self.is_full = now.requests.latest_per_s * self.seconds_per_request, False
        elif self.is_full:  # what it serves is then less than what is asked of it
            load = max(load, asked)
        # A request's ITL is a mean over its life, so peaks that are much shorter do no harm.
        answer_s = now.requests.output_tokens * self._targets.itl_s
        self.workers = self._load.follow(load, elapsed_s, min(max(answer_s / 2, 2), now.pace_s / 6))

    def _step_limit_s(self, context: float) -> float:
        alone_s = self._curve.step_s(context)
        self.out_of_reach = None
        if alone_s < self._targets.itl_s:
            return self._targets.itl_s
        self.out_of_reach = f"a worker with one request takes {alone_s * 1000:.0f} ms per token"
        return 1.5 * alone_s

    def miss_share(self, needed: Values, size: Values) -> Values:
        # Workers differ in load by about one request, which matters the more the fewer they hold.
        spread = max(0.12 / math.sqrt(self._requests_per_worker), 0.015)
        return 0.5 + 0.5 * np.tanh((needed / size - 1 - spread / 2) / spread / 2)


class AggregatedDemand(Demand):
    """Prompts take their time out of the same steps as answers."""

    def __init__(self, targets: LatencyTargets) -> None:
        super().__init__(targets)
        self._prefill, self._decode, self._prompts = PrefillDemand(targets), DecodeDemand(targets), Fading()

    def observe(self, pool: PoolObservation, now: Moment) -> None:
        prefill, decode = self._prefill, self._decode
        prefill.observe(pool, now)
        decode.observe(pool, now)
        answer_s = max(now.requests.output_tokens * self._targets.itl_s, 1)
        prompts = self._prompts.follow(prefill.workers, now.traffic.duration_s, answer_s / 2)
        self.workers = max(decode.workers + prompts / decode.spare_share, prefill.workers)
        self.seconds_per_request = decode.seconds_per_request + prefill.seconds_per_request / decode.spare_share
        self.out_of_reach = decode.out_of_reach or prefill.out_of_reach

    def miss_share(self, needed: Values, size: Values) -> Values:
        return 0.5 + 0.5 * np.tanh((needed / size - 1) / 0.2)


DEMANDS: dict[Role, type[Demand]] = {
    Role.ENCODE: EncodeDemand,
    Role.PREFILL: PrefillDemand,
    Role.DECODE: DecodeDemand,
    Role.AGGREGATED: AggregatedDemand,
}


def share_ttft(demands: Iterable[Demand], target_s: float) -> None:
    """In proportion to the time that each stage takes, but at least a fifth."""
    stages = [demand for demand in demands if isinstance(demand, QueueDemand)]
    if total_s := sum(stage.seconds_per_request for stage in stages):
        for stage in stages:
            stage.allowed_s = target_s * max(stage.seconds_per_request / total_s, 0.2)
