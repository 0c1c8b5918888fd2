"""How long a pool's workers take to start, timed for each new one."""

from statistics import median

from msgspec import Struct

from orchestrator.pools import WorkerCounts
from orchestrator.scaling.tuning import Tuning


class Startup(Struct, frozen=True):
    ready: int | None = None
    began_s: tuple[float | None, ...] = ()  # of each starting worker, oldest first; None if it cannot be timed
    durations_s: tuple[float, ...] = ()
    learned_s: float | None = None

    def after(self, now_s: float, workers: WorkerCounts, tuning: Tuning) -> "Startup":
        if (workers.ready, workers.starting) == (self.ready, len(self.began_s)):
            return self
        if self.ready is None:
            return Startup(workers.ready, (None,) * workers.starting, self.durations_s, self.learned_s)
        added = workers.ready + workers.starting - self.ready - len(self.began_s)
        began_s = [*self.began_s, *[now_s] * added]
        finished = max(workers.ready - self.ready, 0)
        # A worker that was ready before may be back within seconds, and counts do not tell it from the new ones.
        if len(began_s) - finished < workers.starting:
            began_s = [None] * (finished + workers.starting)
        elif None in began_s:
            began_s = [*[None] * len(self.began_s), *began_s[len(self.began_s) :]]
        timed_s = [now_s - start_s for start_s in began_s[:finished] if start_s is not None]
        durations_s = (*self.durations_s, *timed_s)[-tuning.startups_kept :]
        starting = tuple(began_s[finished : finished + workers.starting])  # the newest are called off first
        return Startup(workers.ready, starting, durations_s, median(durations_s) if durations_s else None)
