"""Forecast, second half: quantiles of the load one start-up ahead.

The prediction is the recurring load, plus a learned trend of the rest. Its errors on the pool's own past, laid on
today's prediction, give the quantiles: noise, bursts and surprises, as often as they came.
"""

import math
from typing import NamedTuple

import numpy as np

from orchestrator.scaling.history import Series, Values, root_mean, running_total
from orchestrator.scaling.recurrence import recurring_load, series_for
from orchestrator.scaling.tuning import Tuning


class Quantiles(NamedTuple):
    loads: Values
    shares: Values  # of the requests, those that come at each load
    expected: float
    latest: float
    recurring: float  # the highest load that the period foretells within the start-up


def forecast(
    fine: Series, coarse: Series, period_s: float | None, startup_s: float, tolerance_s: float, tuning: Tuning
) -> Quantiles:
    loads, ahead_s = fine.values(), startup_s * (1 + tuning.plan_every)
    count, totals, foreseen, recurring = len(loads), running_total(loads), None, 0.0
    if period_s:
        series = series_for(period_s, fine, coarse)
        blur = fine.bins(max(tuning.recurrence_blur_s, series.bin_s))
        times_s = np.arange(-count - blur, fine.bins(ahead_s) + blur) * fine.bin_s
        foretold = recurring_load(series, period_s, times_s, tuning)
        early, late = foretold[:count], foretold[2 * blur : 2 * blur + count]
        foreseen = running_total(np.clip(loads, np.minimum(early, late), np.maximum(early, late)))
        recurring = foretold[count + blur :].max()

    def rest(ends: Values, bins: Values | int) -> Values:
        return root_mean(totals, ends, bins) - (0 if foreseen is None else root_mean(foreseen, ends, bins))

    memory = fine.bins(tuning.error_memory_s * math.sqrt(startup_s / tuning.usual_startup_s))
    lag = min(fine.bins(ahead_s), count // 3)  # a young history is paired at a shorter distance
    span = min(3 * memory, count - 2 * lag)
    ends = np.arange(count, count - span, -max(span // tuning.errors_kept, 1))
    windows = np.array([[fine.bins(window * startup_s)] for window in tuning.trend_windows])
    came, weights = rest(ends, fine.bins(tolerance_s)), np.exp((ends - count) / memory)
    means = rest(np.concatenate([[count], ends - lag]), windows)
    predicted = tuning.trend_weights @ means
    lead = means[0] - predicted  # of the latest load. It counts as far as it has lately foretold what came
    gain = (weights * lead[1:]) @ (came - predicted[1:]) / (weights @ (lead[1:] ** 2 + tuning.lead_doubt**2))
    now, then = np.split(predicted + min(max(gain, 0), tuning.max_lead_gain) * lead, [1])
    noise = np.average(np.abs(came - rest(ends, windows[0])), weights=weights)
    # A jump from nothing to ten workers is no reason to expect one from ten to forty.
    base, highest = now + math.sqrt(recurring), root_mean(totals, ends, fine.bins(tolerance_s)).max()
    roots = np.minimum(base + came - then, max(highest, base + tuning.noise_reach * noise))
    gaps = np.diff(np.flatnonzero(loads[-memory:] > 0), append=min(count, memory))
    if not len(gaps) or gaps[-1] > max(fine.bins(tuning.silence * startup_s), 2 * gaps[:-1].max(initial=0)):
        roots[:] = math.sqrt(recurring)
    ahead = np.maximum(roots, 0) ** 2 + 1e-9
    bins, requests = (ahead * ((tuning.quantiles - 1) / ahead.max())).astype(int), weights * ahead
    shares, moments = np.bincount(bins, requests), np.bincount(bins, requests * ahead)
    latest = root_mean(totals, np.array(count), windows[0, 0]) ** 2
    used, expected = shares > 0, float(requests.sum() / weights.sum())
    return Quantiles(moments[used] / shares[used], shares[used] / shares.sum(), round(expected, 6), latest, recurring)
