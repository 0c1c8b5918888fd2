"""How long a pool must have had workers to spare before they go."""

import math
from collections import deque

from orchestrator.scaling.averages import Fading, kept

_SAME_LOAD = 0.06  # a shrink that had to be taken back says nothing about a load that differs by more
# The rest are in paces.
_DELAY = 0.6
_REGRET_WITHIN = 3
_MOST_PATIENCE = 20
_PATIENCE_MEMORY = 30
_WARM_UP = 3


class Shrinking:
    def __init__(self, found: int) -> None:
        self._found, self._last_size = found, found
        self._needs: deque[tuple[float, int]] = deque()  # falling sizes: when each was last needed
        self._watched = self._patience = 0.0
        self._shrunk_s = -math.inf
        self._load, self._regretted_load = Fading(), 0.0

    def least_size(self, now_s: float, elapsed_s: float, pace_s: float, load: float, needed: int, size: int) -> int:
        self._watched += elapsed_s / pace_s
        self._load.follow(load, elapsed_s, 2 * pace_s)
        self._learn_from_regret(now_s, elapsed_s, pace_s, size)
        while self._needs and self._needs[-1][1] <= needed:
            self._needs.pop()
        self._needs.append((now_s, needed))
        while self._needs[0][0] < now_s - (_DELAY + self._patience) * pace_s:
            self._needs.popleft()
        lately = next(need for time_s, need in self._needs if time_s >= now_s - _DELAY * pace_s)
        # Patience holds back only the last worker or few, so that a real fall is still followed.
        patient = min(self._needs[0][1], lately + math.ceil(lately / 20))
        # Whoever chose the sizes found at the start may know of load that has not come yet.
        return max(patient, math.ceil(self._found * min(2 - self._watched / _WARM_UP, 1)))

    def _learn_from_regret(self, now_s: float, elapsed_s: float, pace_s: float, size: int) -> None:
        self._patience *= kept(elapsed_s, _PATIENCE_MEMORY * pace_s)
        if abs(self._load.mean - self._regretted_load) > _SAME_LOAD * self._regretted_load:
            self._patience = 0
        if size < self._last_size:
            self._shrunk_s = now_s
        elif size > self._last_size and now_s - self._shrunk_s < (_REGRET_WITHIN + self._patience) * pace_s:
            self._patience, self._shrunk_s = min(2 * self._patience + 1, _MOST_PATIENCE), -math.inf
            self._regretted_load = self._load.mean
        self._last_size = size
