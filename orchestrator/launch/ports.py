"""The ports that one worker listens on."""

from dataclasses import astuple, dataclass, fields, replace
from typing import Self

from cache import lmcache
from orchestrator.spec.gpus import MAX_GPUS_PER_NODE

_PER_RANK = ("kv_events", "side_channel", "step_timings")  # each data-parallel rank adds its number to these


@dataclass(frozen=True)
class WorkerPorts:
    """A worker owns a run of `PORTS_PER_WORKER` ports, which begins with these."""

    system: int  # /health and /metrics
    kv_events: int
    side_channel: int
    step_timings: int
    cache_requests: int
    cache_http: int
    cache_metrics: int
    cache_stats: int  # the little of LMCache's admin API that the controller needs

    def cache(self, sockets: str) -> lmcache.CachePorts:
        return lmcache.CachePorts(self.cache_requests, self.cache_http, self.cache_metrics, sockets)

    def for_ranks(self, ranks: int) -> Self:
        """Several ranks would run into the next port, so theirs move to the rest of the run. The others stay."""
        if ranks == 1:
            return self
        first_free = max(astuple(self)) + 1
        return replace(self, **{name: first_free + index * ranks for index, name in enumerate(_PER_RANK)})


PORTS_PER_WORKER = len(fields(WorkerPorts)) + len(_PER_RANK) * MAX_GPUS_PER_NODE
