"""One pool's knowledge: its load, its outlook, and how far measured misses have corrected both."""

import math

import numpy as np

from orchestrator.pools import Role
from orchestrator.scaling.allocation import Options
from orchestrator.scaling.averages import Fading, Values
from orchestrator.scaling.demand import DEMANDS, Moment
from orchestrator.scaling.forecast import Forecast, Outlook
from orchestrator.scaling.goal import Bounds, LatencyTargets
from orchestrator.scaling.observation import PoolObservation
from orchestrator.scaling.startup import Startup

_HEADROOM_RANGE = (0.8, 4.0)
_HEADROOM_GAIN = 0.6  # per pace, and per share of requests that missed unforeseen
_OVERLOADED = 0.12  # a foreseen share of misses from which on the measured one says nothing about headroom
_AFTERMATH = 2  # paces in which the requests of an overload are still being answered
_HEADROOM_MEMORY = 15  # paces
_DEEP_OVERLOAD = 0.026
_SLACK = 0.25
_SURGE_MARGIN = 1.1
_CATCH_UP = 1.5  # paces
_MOST_OPTIONS = 256


class PoolModel:
    def __init__(self, role: Role, targets: LatencyTargets) -> None:
        self.demand = DEMANDS[role](targets)
        self.startup = Startup()
        self.headroom = 1.0
        self.load = 0.0  # in workers
        self._ranks = 1
        self.outlook = Outlook.certain(0)
        self.backlog = 0  # requests that wait for this pool
        self.missing = Fading()  # share of recent requests
        self._forecast = Forecast()
        self._foreseen, self._measured, self._arrivals = Fading(), Fading(), Fading()
        self._overloaded_s = -math.inf
        self._unplanned: list[tuple[float, float, float]] = []

    def observe(self, pool: PoolObservation, now: Moment) -> None:
        self.demand.observe(pool, now)
        self._ranks = max(pool.ranks, 1)
        self.load = self.demand.workers / self._ranks
        is_silent = not now.traffic.arrivals and not pool.backlog
        self._forecast.observe(self.load, now.traffic.duration_s, now.pace_s, is_silent=is_silent)
        self._unplanned.append((self.load, max(pool.workers.ready, 1), now.traffic.arrivals))

    def plan(self, now: Moment, elapsed_s: float, misses: float, ahead_s: float) -> None:
        self._correct_headroom(now, elapsed_s, misses)
        self.outlook = self._forecast.outlook(now.time_s, ahead_s, now.pace_s)

    def _miss_share(self, needed: Values, size: Values) -> Values:
        return self.demand.miss_share(needed * self._ranks, size * self._ranks)

    def _correct_headroom(self, now: Moment, elapsed_s: float, misses: float) -> None:
        needed, ready, arrivals = np.array(self._unplanned).T
        self._unplanned.clear()
        foreseen = float(self._miss_share(needed * self.headroom, ready) @ arrivals)
        rates = zip((self._foreseen, self._measured, self._arrivals), (foreseen, misses, arrivals.sum()), strict=True)
        foreseen, measured, requests = (mean.follow(count / elapsed_s, elapsed_s, now.pace_s) for mean, count in rates)
        requests = max(requests, measured, 5 / now.pace_s)  # a few requests prove little
        self.missing.add(measured / requests, 1, 0)
        if foreseen / requests > _OVERLOADED:
            self._overloaded_s = now.time_s
        if now.time_s - self._overloaded_s < _AFTERMATH * now.pace_s or (self.demand.out_of_reach and not self.backlog):
            return
        surprise = min((measured - foreseen) / requests, 0.3)
        change = _HEADROOM_GAIN * surprise - math.log(self.headroom) / _HEADROOM_MEMORY
        headroom = self.headroom * math.exp(change * min(elapsed_s / now.pace_s, 1))
        self.headroom = min(max(headroom, _HEADROOM_RANGE[0]), _HEADROOM_RANGE[1])

    def surge_size(self, requests_per_s: float, waiting: int, ready: int, ahead_s: float, pace_s: float) -> int:
        """Enough for requests at this rate, and to clear the queue that will stand when new workers are ready."""
        worker_s = self.demand.seconds_per_request / self._ranks
        load = requests_per_s * worker_s * self.headroom
        left_s = waiting * worker_s + (load - ready) * ahead_s
        return math.ceil(_SURGE_MARGIN * load + max(left_s, 0) / (_CATCH_UP * pace_s))

    def options(self, bounds: Bounds, requests_per_s: float) -> Options:
        loads = self.outlook.loads * self.headroom
        # No queue may grow for good, whatever the misses say.
        steady = self.outlook.expected
        floor = math.ceil(steady + _SLACK * math.sqrt(steady))
        top = max(math.ceil(2 * loads.max()) + 1, floor)
        top = min(max(top, bounds.least), bounds.most)
        sizes = np.arange(bounds.least, top + 1)
        probed: Values = sizes if len(sizes) <= _MOST_OPTIONS else np.linspace(sizes[0], top, _MOST_OPTIONS)
        shares = np.interp(sizes, probed, self._miss_share(loads, probed[:, None]) @ self.outlook.shares)
        # Attainment would allow a rare deep overload, but the requests that it holds up wait many times the target.
        deep = np.maximum(1 - probed[:, None] / np.maximum(loads, 1e-9), 0) ** 2 @ self.outlook.shares
        floor = max(floor, int(probed[min(np.count_nonzero(deep > _DEEP_OVERLOAD), len(probed) - 1)]))
        return Options(bounds.least, min(max(floor, bounds.least), top), shares, bounds.gpus, requests_per_s, steady)

    def describe_outlook(self) -> str:
        return f"work for {self.outlook.expected:.1f} workers is expected, with peaks to {self.outlook.loads.max():.1f}"

    def describe(self) -> str:
        parts = [self.describe_outlook()]
        if abs(self.headroom - 1) >= 0.05:
            parts.append(f"headroom {self.headroom - 1:+.0%}")
        if self.backlog:
            parts.append(f"{self.backlog} waiting")
        if self.missing.mean >= 0.01:
            parts.append(f"about {self.missing.mean:.0%} miss")
        return ", ".join(parts)
