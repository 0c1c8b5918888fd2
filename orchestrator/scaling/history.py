"""A pool's past load, in bounded memory: one series of the last hours, and a coarser one of the last weeks."""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Values = NDArray[Any]
_SAMPLE = np.dtype("<f2")
_MAX_SAMPLE = float(np.finfo(_SAMPLE).max)


class Series(Struct, frozen=True):
    bin_s: float
    span_s: float
    samples: bytes = b""  # each bin's mean, oldest first
    open_s: float = 0  # of the bin that is being filled
    open_total: float = 0

    def extended(self, load: float, elapsed_s: float) -> "Series":
        closed, open_s = divmod(self.open_s + elapsed_s, self.bin_s)
        if not closed:
            return Series(self.bin_s, self.span_s, self.samples, open_s, self.open_total + load * elapsed_s)
        limit, mean = int(self.span_s / self.bin_s), load + (self.open_total - load * self.open_s) / self.bin_s
        first, later = (np.array(min(max(x, -_MAX_SAMPLE), _MAX_SAMPLE), _SAMPLE).tobytes() for x in (mean, load))
        samples = self.samples + first + later * min(int(closed) - 1, limit)
        return Series(self.bin_s, self.span_s, samples[-limit * _SAMPLE.itemsize :], open_s, load * open_s)

    def values(self) -> Values:
        return np.frombuffer(self.samples, _SAMPLE).astype(float)

    def bins(self, seconds: float) -> int:
        return max(round(seconds / self.bin_s), 1)


def running_total(loads: Values) -> Values:
    return np.concatenate([[0], np.cumsum(loads)])


def root_mean(totals: Values, ends: Values, bins: Values | int) -> Any:
    """Of the `bins` before each end. In roots, the noise of a small load and of a large one is about the same."""
    starts = np.maximum(ends - bins, 0)
    return np.sqrt(np.maximum((totals[ends] - totals[starts]) / (ends - starts), 0))
