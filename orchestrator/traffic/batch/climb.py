"""Looks for the fewest requests under way that give a server's whole throughput, from noisy rates."""

from collections import deque
from statistics import fmean
from typing import NamedTuple

_WORTHWHILE, _CLEAR = 1.04, 1.25
_REST_WINDOWS = 8  # before it tries a step up again, and so finds workers that have been added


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
