"""All that the policy can know. Live deployments and replay fill in the same values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.pools import Role, WorkerCounts

TICK_S = 1.0  # between observations


class Step(NamedTuple):
    """The latest engine step of a worker, or of one of its data-parallel ranks. All zero when it is idle."""

    duration_s: float = 0.0
    prefill_tokens: int = 0  # computed in this step
    decode_requests: int = 0
    kv_tokens: int = 0  # held by the decoding requests
    queued_prefills: int = 0
    queued_decodes: int = 0
    queued_kv_tokens: int = 0  # what the queued decodes will hold


@dataclass(frozen=True)
class PoolObservation:
    workers: WorkerCounts
    steps: Sequence[Step] = ()  # one for each rank of the ready workers; one that has not reported is left out
    kv_capacity_tokens: int | None = None  # per rank
    most_requests: int | None = None  # that one rank runs at once
    router_backlog: int = 0  # requests that the router holds back for this pool
    finished: float = 0  # requests since the last observation; encode only
    ranks: int = 1  # data-parallel ranks per worker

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
    ttft_miss_share: float | None = None  # of requests; live only
    itl_miss_share: float | None = None  # of tokens; live only
    failed: float = 0  # through no fault of the client; live only
    shares_workers: bool = False  # with a batch, which is in the workers' steps but in none of these figures


@dataclass(frozen=True)
class ModelObservation:
    pools: Mapping[Role, PoolObservation]
    traffic: Traffic | None  # None when the scrape failed, which is not the same as no traffic


@dataclass(frozen=True)
class Observation:
    time_s: float
    models: Mapping[str, ModelObservation]
