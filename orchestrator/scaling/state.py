"""All that the autoscaler remembers of a model, as plain data that a controller stores and the next one reads.

The names of the fields are that stored format. A field may be added with a default, or dropped, but never renamed.
"""

import math
from statistics import median
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from orchestrator.pools import Role, WorkerCounts
from orchestrator.scaling.decision import Forecast

Values = NDArray[Any]
_SAMPLE = np.dtype("<f2")
_MAX_SAMPLE = float(np.finfo(_SAMPLE).max)
_STARTS_KEPT = 9  # their median outvotes one that hung


class Ewma(NamedTuple):
    """A weighted mean whose samples fade."""

    mean: float = 0.0  # it stays through a time without samples
    weight: float = 0.0

    def added(self, value: float | None, weight: float, keep: float) -> "Ewma":
        """`keep` is the share of the older samples' weight that stays."""
        if value is None or weight <= 0:
            return Ewma(self.mean, self.weight * keep)
        total = self.weight * keep + weight
        return Ewma(self.mean + (value - self.mean) * weight / total, total)

    def followed(self, value: float, elapsed_s: float, memory_s: float) -> "Ewma":
        """For a value that has held for `elapsed_s`."""
        return self.added(value, elapsed_s, kept(elapsed_s, memory_s))


def kept(elapsed: float, memory: float) -> float:
    return math.exp(-elapsed / memory)


class Series(Struct, frozen=True):
    """A pool's past load in workers, in bounded memory."""

    bin_s: float
    span_s: float
    samples: bytes = b""  # each bin's mean, oldest first
    open_s: float = 0  # of the bin that is being filled
    open_total: float = 0

    def extended(self, load: float, elapsed_s: float) -> "Series":
        closed, open_s = divmod(self.open_s + elapsed_s, self.bin_s)
        if not closed:
            return Series(self.bin_s, self.span_s, self.samples, open_s, self.open_total + load * elapsed_s)
        limit = int(self.span_s / self.bin_s)
        first_mean = load + (self.open_total - load * self.open_s) / self.bin_s
        samples = self.samples + _packed(first_mean) + _packed(load) * min(int(closed) - 1, limit)
        return Series(self.bin_s, self.span_s, samples[-limit * _SAMPLE.itemsize :], open_s, load * open_s)

    def values(self) -> Values:
        return np.frombuffer(self.samples, _SAMPLE).astype(float)

    def plus(self, other: "Series") -> "Series":
        """Of another pool of the same model, whose bins begin at the same moments."""
        count = min(len(self.samples), len(other.samples))
        ours, theirs = (np.frombuffer(one.samples[len(one.samples) - count :], _SAMPLE) for one in (self, other))
        totals = np.clip(ours.astype(float) + theirs, -_MAX_SAMPLE, _MAX_SAMPLE).astype(_SAMPLE)
        return Series(self.bin_s, self.span_s, totals.tobytes(), self.open_s, self.open_total + other.open_total)

    def last_minute(self) -> float:
        recent = np.frombuffer(self.samples[-self.bins(60) * _SAMPLE.itemsize :], _SAMPLE)
        return float(recent.mean(dtype=float)) if len(recent) else 0

    def bins(self, seconds: float) -> int:
        return max(round(seconds / self.bin_s), 1)


def _packed(load: float) -> bytes:
    return np.array(min(max(load, -_MAX_SAMPLE), _MAX_SAMPLE), _SAMPLE).tobytes()


FINE = Series(bin_s=2, span_s=3 * 3600)  # shows a burst
COARSE = Series(bin_s=60, span_s=15 * 86_400)  # shows a week twice


class Startup(Struct, frozen=True):
    """How long a pool's workers take to start, timed for each new one."""

    ready: int | None = None
    began_s: tuple[float | None, ...] = ()  # of each starting worker, oldest first; None if it cannot be timed
    durations_s: tuple[float, ...] = ()
    learned_s: float | None = None

    def after(self, now_s: float, workers: WorkerCounts) -> "Startup":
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
        durations_s = (*self.durations_s, *timed_s)[-_STARTS_KEPT:]
        starting = tuple(began_s[finished : finished + workers.starting])  # the newest are called off first
        return Startup(workers.ready, starting, durations_s, median(durations_s) if durations_s else None)


class Capacity(Struct, frozen=True):
    """What one worker can do, learned from its engine's steps. A data-parallel rank counts as a worker."""

    prefill_tokens_per_s: Ewma = Ewma()
    moments: tuple[Ewma, ...] = (Ewma(),) * 4  # of a decode step's KV tokens x and its duration y: x, y, x² and xy
    context_tokens: Ewma = Ewma()  # of a running request


class Estimates(Struct, frozen=True):
    capacity: Capacity = Capacity()
    input_tokens: Ewma = Ewma()
    served_tokens: Ewma = Ewma()  # of prompts, whatever the queue. Those that come are at least as long
    output_tokens: Ewma = Ewma()
    cached_share: Ewma = Ewma()
    ttft_s: Ewma = Ewma()
    usual_rate: Ewma = Ewma()  # requests a second, as are the next two
    latest_rate: Ewma = Ewma()
    answered_rate: Ewma = Ewma()  # at which the requests that are being answered now left the router
    efficiency: Ewma = Ewma(1)  # of saturated prefill workers, against what their steps promise
    itl_stretch: Ewma = Ewma(1)  # measured ITL over decode's step time
    local_share: Ewma = Ewma()  # of prompt tokens, those that decode workers prefill themselves
    encoding: tuple[Ewma, Ewma] = (Ewma(), Ewma())  # busy encode workers, and the requests a second behind that
    reading_share: Ewma = Ewma()  # of prefill workers, those whose latest step read a prompt
    backlog: int = 0  # in the router, at the last observation


class Recommendation(Struct, frozen=True):
    """What the last forecast asks of a pool."""

    forecast: Forecast
    grow_to: int  # a smaller pool grows to this
    is_capped: bool  # even its max would miss the target
    # The stabilization window: ages, each with the size that a larger pool could have shrunk to, less recurring load.
    window: tuple[tuple[float, float], ...]
    recurring_excess: float = 0  # the recurring load that is due within a start-up, in workers
    peak: float = 0  # the load above which only the allowed share of requests is forecast to come


class PoolState(Struct, frozen=True):
    found: int  # its size at first sight, or a pin's
    fine: Series = FINE
    coarse: Series = COARSE
    startup: Startup = Startup()
    recommendation: Recommendation | None = None
    missing: Ewma = Ewma()  # share of recent requests that missed through this pool's fault
    margin: float = 0  # share of its load that is added, since it has missed more than was aimed for
    worker_s: Ewma = Ewma()  # that a request takes
    costliest: tuple[float, float] = (0, 0)  # the highest that `worker_s` has lately been, and at what age


class ModelState(Struct, frozen=True):
    pools: dict[Role, PoolState]
    time_s: float  # of the last observation
    age_s: float = 0  # since the first
    idle_s: float | None = None  # since the last request; None if there was none, and a pool was found empty
    period_s: float | None = None  # of the recurring load, in whichever pool it shows
    period_found_s: tuple[float, float] = (0, 0)  # the ages at which it first and last stood out
    estimates: Estimates = Estimates()
    missing: Ewma = Ewma()  # share of recent requests
    spent: Ewma = Ewma()  # the same over hours, which is the error budget
    concurrency: float = 0  # the recent peak of requests in one pool
    format: Literal[1] = 1
