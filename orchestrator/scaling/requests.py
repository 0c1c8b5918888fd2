"""What a model's requests look like of late."""

import math

from orchestrator.scaling.averages import Fading, kept
from orchestrator.scaling.observation import Traffic

_LEAST_REQUESTS = 40  # behind a mean, however thin the traffic


class RecentRequests:
    def __init__(self) -> None:
        self.fresh_share = 1.0  # of the requests now served; the rest come from a queue that is clearing
        self._arrived, self._released, self._ttft, self._backlog = Fading(), Fading(), Fading(), 0
        self._rate, self._latest_rate, self._input, self._output, self._cached = (Fading() for _ in range(5))

    def learn(self, traffic: Traffic, backlog: int, pace_s: float) -> None:
        arrived = self._arrived.follow(traffic.arrivals / traffic.duration_s, traffic.duration_s, pace_s / 4)
        released = self._released.follow((self._backlog - backlog) / traffic.duration_s, traffic.duration_s, pace_s / 4)
        self._backlog = backlog
        self.fresh_share = arrived / (arrived + released) if released > 0 else 1.0
        self._rate.follow(traffic.arrivals / traffic.duration_s, traffic.duration_s, 2 * pace_s)
        self._latest_rate.follow(traffic.arrivals / traffic.duration_s, traffic.duration_s, max(pace_s / 8, 3))
        by_time = kept(traffic.duration_s, pace_s / 4)
        for mean, value, count in (
            (self._input, traffic.mean_input_tokens, traffic.measured),
            (self._output, traffic.mean_output_tokens, traffic.measured),
            (self._ttft, traffic.mean_ttft_s, traffic.measured),
            (self._cached, traffic.cached_share, traffic.arrivals),
        ):
            if value is not None:
                mean.add(value, count, max(by_time, kept(count, _LEAST_REQUESTS)))

    @property
    def per_s(self) -> float:
        return self._rate.mean

    @property
    def latest_per_s(self) -> float:
        return self._latest_rate.mean

    @property
    def uncached_tokens(self) -> float:
        return self._input.mean * max(1 - self._cached.mean, 0.02)

    @property
    def output_tokens(self) -> float:
        return self._output.mean

    @property
    def context_tokens(self) -> float:
        """Held by a request, on average, while it is answered."""
        return self._input.mean + self._output.mean / 2

    @property
    def ttft_s(self) -> float:
        return self._ttft.mean or math.inf
