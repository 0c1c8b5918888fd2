"""All that the policy can know. Live deployments and replay fill in the same values."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.pools import Role, WorkerCounts

TICK_S = 1.0  # between observations
_IMPLAUSIBLE = 1e15


class Step(NamedTuple):
    """The latest engine step of a worker, or of one of its data-parallel ranks. All zero when it is idle."""

    duration_s: float = 0.0
    prefill_tokens: int = 0  # computed in this step
    decode_requests: int = 0
    kv_tokens: int = 0  # held by the decoding requests
    queued_prefills: int = 0
    queued_decodes: int = 0
    queued_kv_tokens: int = 0  # what the queued decodes will hold

    @property
    def has_prefill(self) -> bool:
        """After a handoff, vLLM computes a prompt's last token again, which does not count."""
        return self.prefill_tokens > 1


@dataclass(frozen=True)
class PoolObservation:
    workers: WorkerCounts
    steps: Sequence[Step] = ()  # one for each rank of the ready workers; one that has not reported is left out
    kv_capacity_tokens: int | None = None  # per rank
    most_requests: int | None = None  # that one rank runs at once
    router_backlog: int = 0  # requests that the router holds back for this pool
    finished: float = 0  # requests since the last observation; encode only
    ranks: int = 1  # data-parallel ranks per worker
    first_startup_s: float | None = None  # of the workers that started before the policy did

    @property
    def backlog(self) -> int:
        return self.router_backlog + sum(step.queued_prefills + step.queued_decodes for step in self.steps)


@dataclass(frozen=True)
class Traffic:
    """Requests since the last observation. A mean is None when nothing was measured."""

    duration_s: float
    arrivals: float
    measured: float = 0  # requests behind the means
    mean_input_tokens: float | None = None
    mean_output_tokens: float | None = None
    cached_share: float | None = None  # of prompt tokens
    mean_ttft_s: float | None = None
    mean_itl_s: float | None = None
    shares_workers: bool = False  # with a batch, which is in the workers' steps but in none of these figures
    is_partial: bool = False  # some frontends are left out


class Outcomes(NamedTuple):
    """How the requests that ended since the last observation fared, each judged by itself, as its client saw it."""

    answered: float = 0
    failed: float = 0  # through no fault of the client, and not for overload
    judged: float = 0  # the failed ones, those that were refused for overload, and the answered ones that were timed
    missed: float = 0  # of the judged ones; so are the next two
    late: float = 0  # they missed the TTFT target, or were refused for overload
    slow: float = 0  # they missed the ITL target
    timed: float = 0  # behind the next
    total_ttft_s: float = 0

    def plus(self, other: "Outcomes") -> "Outcomes":
        return Outcomes(*map(operator.add, self, other))


@dataclass(frozen=True)
class ModelObservation:
    pools: Mapping[Role, PoolObservation]
    traffic: Traffic | None  # None when the scrape failed, which is not the same as no traffic
    held: int = 0  # requests that the gateway holds or has just let in, while the model is idle
    outcomes: Outcomes | None = None  # None if only the means of `traffic` are known

    @property
    def trusted_traffic(self) -> Traffic | None:
        """Figures that make no sense count as a failed scrape."""
        if self.traffic is None or not self.traffic.duration_s > 0:
            return None
        numbers = [value for value in vars(self.traffic).values() if value is not None]
        for pool in self.pools.values():
            numbers += [pool.router_backlog, pool.finished, pool.kv_capacity_tokens or 0, pool.most_requests or 0]
            for step in pool.steps:
                numbers += step
        # NaN passes through a sum, and a counter that was reset shows as a negative number.
        return self.traffic if sum(numbers) < _IMPLAUSIBLE and min(numbers) >= 0 else None


@dataclass(frozen=True)
class Observation:
    time_s: float  # since 1970, if there are schedules
    models: Mapping[str, ModelObservation]
