"""Finds load that comes back with a period, such as a scheduled job or a day, and says when it is next due.

Loads are compared as square roots throughout the forecast. Arrivals are random, so a load's noise grows as its root,
and in roots a small load and a large one are equally noisy.
"""

import math
from typing import NamedTuple

import numpy as np

from orchestrator.scaling.state import Series, Values
from orchestrator.scaling.tuning import Tuning

_CYCLES_KEPT = 3  # their median forgets a job that has failed to come twice, and forgives one holiday
_MIN_OVERLAP = 0.8  # of a period, that must have been compared with the period before


class Recurrence(NamedTuple):
    """The load that recurs, above the usual one, over the period that has just passed."""

    period_s: float
    times_s: Values  # from minus the period to 0, which is now
    excess: Values
    known_for_s: float  # how far back it describes the load

    def at(self, times_s: Values) -> Values:
        return np.interp(times_s % self.period_s - self.period_s, self.times_s, self.excess)


def running_total(values: Values) -> Values:
    return np.concatenate([[0], np.cumsum(values)])


def root_mean(totals: Values, ends: Values, bins: Values | int) -> Values:
    """Of the `bins` before each end, from a `running_total`."""
    starts = np.maximum(ends - bins, 0)
    return np.sqrt(np.maximum((totals[ends] - totals[starts]) / (ends - starts), 0))


def noise_of(loads: Values, bins: int) -> float:
    """The standard deviation of the root of a mean over so many bins, where the load is steady."""
    if (count := len(loads) // bins) < 3:
        return 0
    roots = np.sqrt(np.maximum(loads[-count * bins :].reshape(count, bins).mean(axis=1), 0))
    # Second differences leave trends out, and their median leaves jumps out. For normal noise it is 1.65 deviations.
    bends = np.abs(np.diff(roots, 2))[roots[1:-1] > 0]
    return float(np.median(bends)) / 1.65 if len(bends) else 0


def find_period(fine: Series, coarse: Series, tuning: Tuning) -> float | None:
    coarse_s = _period_in(coarse, fine.span_s, tuning) if len(coarse.values()) > coarse.bins(fine.span_s) else None
    if coarse_s and _series_for(coarse_s, fine, coarse) is coarse:
        return coarse_s
    return _period_in(fine, fine.span_s / 4, tuning) or coarse_s


def recurrence_of(fine: Series, coarse: Series, period_s: float, tuning: Tuning) -> Recurrence:
    series = _series_for(period_s, fine, coarse)
    loads, bins = series.values()[-series.bins((_CYCLES_KEPT + 1) * period_s) :], series.bins(2 * tuning.period_blur_s)
    ends = np.arange(1, len(loads) + 1)
    roots = root_mean(running_total(loads), ends, bins)
    centres_s = (ends - len(loads) - bins / 2) * series.bin_s - series.open_s
    times_s = np.arange(-period_s, 0, max(series.bin_s, tuning.period_blur_s / 4))

    # The last cycles, laid over each other. Where history has only two, the third is their mean.
    last, second, third, fourth = (
        np.interp(times_s - cycle * period_s, centres_s, roots, left=math.nan) for cycle in range(_CYCLES_KEPT + 1)
    )
    last = np.where(np.isnan(last), np.median(roots), last)
    second = np.where(np.isnan(second), last, second)
    third = np.where(np.isnan(third), (last + second) / 2, third)
    typical = np.clip(last, np.minimum(second, third), np.maximum(second, third))

    # What differs from the usual load by less than the noise is not taken to recur.
    usual, noise = np.median(typical), noise_of(loads, bins)
    recurring = typical - np.clip(typical - usual, -noise, noise)

    # The last runs of a job that has stopped were foreseen, so they must not be remembered as surprises.
    has_stopped = (np.minimum(third, fourth) - typical > 2 * tuning.change_deviations * noise).any()
    cycles = _CYCLES_KEPT - 1 if has_stopped else _CYCLES_KEPT
    return Recurrence(period_s, times_s, recurring**2 - usual**2, cycles * period_s)


def _series_for(period_s: float, fine: Series, coarse: Series) -> Series:
    return fine if 2 * period_s < fine.span_s else coarse


def _period_in(series: Series, min_window_s: float, tuning: Tuning) -> float | None:
    """Tries all of the series first, and then ever less of it, in which a new pattern stands out."""
    loads, min_lag = series.values(), max(series.bins(tuning.min_period_s), 3)
    if (window := len(loads)) < 2 * min_lag:
        return None
    bins = series.bins(2 * tuning.period_blur_s)
    noise = noise_of(loads, bins)
    moves = _moves(loads, bins, min_lag, tuning.change_deviations / 2 * noise)
    beyond_chance = tuning.change_deviations * noise
    while window == len(loads) or window >= series.bins(min_window_s):
        if np.abs(moves[-window:]).max() <= beyond_chance:
            return None
        # Each further try gives chance another go, so it must show more.
        needed = tuning.min_period_correlation if window == len(loads) else (1 + tuning.min_period_correlation) / 2
        if lag := _best_lag(moves[-window:], min_lag, needed):
            return lag * series.bin_s
        window //= 2
    return None


def _moves(loads: Values, bins: int, delay: int, threshold: float) -> Values:
    """The rises and falls that stand out from the noise, each against the load just before it."""
    totals, ends = running_total(loads), np.arange(1, len(loads) + 1)
    changes = root_mean(totals, ends, bins) - root_mean(totals, np.maximum(ends - bins, delay), delay)
    changes[:delay] = 0
    return changes - np.clip(changes, -threshold, threshold)


def _best_lag(moves: Values, min_lag: int, needed: float) -> int | None:
    """The shortest at which the moves repeat about as well as at any, since its multiples do too."""
    count, energy = len(moves), running_total(moves**2)
    if not len(lags := np.arange(min_lag, int(count / (1 + _MIN_OVERLAP)) + 1)):
        return None
    spectrum = np.fft.rfft(moves, 1 << (2 * count).bit_length())
    products = np.fft.irfft(spectrum * spectrum.conj())[lags]
    later_energy, earlier_energy = energy[count] - energy[lags], energy[count - lags]
    # Moves in the middle that neither part repeats count against a lag, as do moves of unlike size.
    correlations = 2 * products / np.maximum(later_energy + earlier_energy, energy[count])
    # A smooth wave is like itself at any short lag, so a period begins only after the likeness has gone once.
    correlations[np.minimum.accumulate(correlations) > needed / 2] = 0
    if (best := correlations.max()) < needed:
        return None
    first = int(np.argmax(correlations >= max(0.8 * best, needed)))
    peak = first + int(correlations[first : first + lags[first] // 2].argmax())
    return int(lags[peak]) if peak < len(lags) - 1 else None
