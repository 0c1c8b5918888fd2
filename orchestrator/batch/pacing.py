"""Decides how many requests a job keeps under way: the fewest that give a server's whole throughput. No I/O.

It grows while that brings throughput. Where it knows the live traffic's targets it grows until it nears them instead:
its own requests share steps and prefill workers with the live ones, so their latency is the live latency.
"""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import NamedTuple

_WORTHWHILE, _CLEAR = 1.04, 1.25
_REST_WINDOWS = 8  # before it tries a step up again, and so finds workers that have been added
MAX_REQUESTS = 16_384
_WINDOW_S = 1.0  # once the first climb has ended, and rates differ by little more than their noise
_MIN_TIMED = 4
# Shares of a target. A mean must leave room for the requests that are slower than it.
_ITL_ROOM, _ITL_LIMIT = 0.76, 0.83
_WAIT_ROOM, _WAIT_LIMIT = 0.1, 0.2


class _Rung(NamedTuple):
    limit: float
    rate: float


class Climb:
    """Each step up must go on paying for itself, or one lucky window after another would ratchet the limit up."""

    def __init__(self) -> None:
        self._below: list[_Rung] = []
        self._above: _Rung | None = None  # the one that it has just left
        self._rates: deque[float] = deque(maxlen=_REST_WINDOWS)
        self.has_levelled = False

    def next_limit(self, limit: float, rate: float, larger: float) -> float:
        """`rate` is that of a window at `limit`, and `larger` is where a step up would lead."""
        self._rates.append(rate)
        here, above, self._above = _Rung(limit, fmean(self._rates)), self._above, None
        gain = here.rate / self._below[-1].rate if self._below else None
        if above and above.rate >= here.rate * _CLEAR:
            # Rates had fallen for another cause, such as longer rows. One window may be unlucky, so it proves little.
            return self._step_up(_Rung(limit, above.rate / _WORTHWHILE**2), above.limit)
        if gain and gain < _WORTHWHILE:
            self._above, self.has_levelled = here, True
            self._rates.clear()
            return self._below.pop().limit
        is_steep = len(self._rates) == 1 and not above and (not gain or gain >= _CLEAR)
        # The first climb goes on while it gains at all: a rest below the knee is much of a short job.
        if larger > limit and (not self.has_levelled or is_steep or len(self._rates) == _REST_WINDOWS):
            return self._step_up(here, larger)
        self.has_levelled = True
        return limit

    def _step_up(self, here: _Rung, limit: float) -> float:
        self._below.append(here)
        self._rates.clear()
        return limit


@dataclass(frozen=True)
class LiveTargets:
    ttft_s: float
    itl_s: float


class Pacer:
    def __init__(self) -> None:
        self.targets: LiveTargets | None = None
        self._limit, self._changed_s, self._window_s, self._climb = 1.0, 0.0, 0.0, Climb()
        self._quickest_s = math.inf
        self._latencies_s: list[float] = []
        self._ttfts_s: list[float] = []
        self._itls_s: list[float] = []

    @property
    def limit(self) -> int:
        return round(self._limit)

    def refused(self, began_s: float, now_s: float) -> None:
        if began_s >= self._changed_s:  # a burst of refusals counts once
            self._back_off(0.7, now_s)

    def timed(self, began_s: float, now_s: float, ttft_s: float, itl_s: float | None) -> None:
        """From a streamed request."""
        if began_s < self._changed_s:
            return
        self._ttfts_s.append(ttft_s)
        self._itls_s += [itl_s] if itl_s else []
        if len(self._ttfts_s) >= min(self.limit, _MIN_TIMED) and not self._is_within(_WAIT_LIMIT, _ITL_LIMIT):
            self._back_off(0.8, now_s)

    def answered(self, began_s: float, now_s: float) -> None:
        if began_s < self._changed_s:  # it ran under another limit
            return
        self._latencies_s.append(now_s - began_s)
        if len(self._latencies_s) < self._limit or now_s - self._changed_s < self._window_s:
            return
        if not self._is_within(_WAIT_ROOM, _ITL_ROOM):
            self._change(self._limit, now_s)
        elif self.targets and self.targets.ttft_s < math.inf and self._ttfts_s:  # a full server then shows as waiting
            self._change(self._larger(), now_s)
        else:
            rate = self._limit / max(fmean(self._latencies_s), 1e-6)
            self._change(self._climb.next_limit(self._limit, rate, self._larger()), now_s)
            self._window_s = _WINDOW_S if self._climb.has_levelled else self._window_s

    def _larger(self) -> float:
        is_far = self._is_within(_WAIT_ROOM / 2, _ITL_ROOM * 0.88)
        factor = 2 if not self.targets else 1.5 if is_far else 1.15
        return min(max(self._limit * factor, self._limit + 1), MAX_REQUESTS)

    def _is_within(self, wait_share: float, itl_share: float) -> bool:
        if not self.targets or not self._ttfts_s:
            return True
        waited_s = fmean(self._ttfts_s) - min(self._quickest_s, *self._ttfts_s)
        # Long rows load the workers unevenly, so the mean ITL alone would hide the worker that has two of them.
        itl_s = fmean(self._itls_s) + pstdev(self._itls_s) if self._itls_s else 0
        return waited_s <= wait_share * self.targets.ttft_s and itl_s <= itl_share * self.targets.itl_s

    def _back_off(self, factor: float, now_s: float) -> None:
        self._climb, self._window_s = Climb(), _WINDOW_S
        self._change(min(self._limit * factor, self.limit - 1), now_s)

    def _change(self, limit: float, now_s: float) -> None:
        self._limit, self._changed_s = max(limit, 1), now_s
        self._quickest_s = min(self._quickest_s, fmean(self._ttfts_s)) if self._ttfts_s else self._quickest_s
        self._latencies_s, self._ttfts_s, self._itls_s = [], [], []
