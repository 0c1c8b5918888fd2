"""How long a pool's workers take to start, learned from their counts."""

from collections import deque
from statistics import median

from orchestrator.pools import WorkerCounts


class Startup:
    def __init__(self) -> None:
        self.learned_s: float | None = None
        self._began_s: deque[float | None] = deque()  # oldest first; None for a start that was not seen
        self._durations_s: deque[float] = deque(maxlen=9)
        self._last: WorkerCounts | None = None

    def observe(self, now_s: float, workers: WorkerCounts) -> None:
        last, self._last = self._last, workers
        if last is None:
            self._began_s.extend([None] * workers.starting)
            return
        for _ in range(workers.ready - last.ready):
            # A worker that is ready without having been seen starting took less than a tick.
            began_s = self._began_s.popleft() if self._began_s else now_s
            if began_s is not None:
                self._durations_s.append(now_s - began_s)
                self.learned_s = median(self._durations_s)
        while len(self._began_s) > workers.starting:  # called off, newest first
            self._began_s.pop()
        self._began_s.extend([now_s] * (workers.starting - len(self._began_s)))
