"""The ports that one worker listens on."""

from dataclasses import dataclass

from cache import lmcache


@dataclass(frozen=True)
class WorkerPorts:
    system: int  # /health and /metrics
    kv_events: int
    side_channel: int
    step_timings: int
    cache_requests: int
    cache_http: int
    cache_metrics: int
    cache_stats: int  # the little of LMCache's admin API that the controller needs

    @property
    def cache(self) -> lmcache.CachePorts:
        return lmcache.CachePorts(self.cache_requests, self.cache_http, self.cache_metrics)
