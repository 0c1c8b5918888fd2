"""The loads that a pool may face one start-up from now, each with its likelihood.

A regression on the pool's own past learns whether load follows its trend or falls back to its mean. That regression's
past errors, laid on today's prediction, are the scenarios: noise, bursts and surprises, as often as they came.
All of it works on square roots, in which the noise of a small load and of a large one is about the same.
"""

import math
from dataclasses import dataclass

import numpy as np

from orchestrator.scaling.averages import Fading, Values, kept

_AVERAGES = (1 / 3, 1, 3, 10)  # memories, in paces
_PRIOR = np.array([0.2, 0.3, 0.0])  # a damped trend, as weights of the gaps between neighbouring averages
_PRIOR_DOUBT = 0.7
_SAMPLES_PER_SURPRISE = 8  # neighbouring samples are far from independent
_SAMPLES_KEPT = 900
_SCENARIOS = 48
_NOISE_REACH = 3
_YOUTH = 8  # paces
_SILENCE = 4  # paces without load, after which bursts are no longer expected


def _memory_s(pace_s: float) -> float:
    """Eighteen minutes at a pace of 90 s. Bursts come no more often because workers start faster, hence the root."""
    return 12 * math.sqrt(90 * pace_s)


@dataclass(frozen=True)
class Outlook:
    expected: float
    loads: Values
    shares: Values  # of requests that come at each load

    @classmethod
    def certain(cls, load: float) -> "Outlook":
        return cls(load, np.array([load]), np.ones(1))


class Forecast:
    def __init__(self) -> None:
        self._averages = [Fading() for _ in _AVERAGES]
        self._rows: Values = np.empty((0, 2 + len(_AVERAGES)))  # time, and the roots of the load and its averages
        self._load = self._age_s = self._silent_s = self._longest_silence_s = 0.0

    def observe(self, load: float, elapsed_s: float, pace_s: float, *, is_silent: bool) -> None:
        self._load = load
        self._age_s += elapsed_s
        for average, paces in zip(self._averages, _AVERAGES, strict=True):
            # The pools are empty at first. With a long memory from the start, their filling would pass for a trend.
            average.follow(load, elapsed_s, min(paces * pace_s, self._age_s / 4))
        if is_silent:
            self._silent_s += elapsed_s
        else:
            ended_s = min(self._silent_s, _memory_s(pace_s) / 2)
            self._longest_silence_s = max(self._longest_silence_s * kept(elapsed_s, _memory_s(pace_s)), ended_s)
            self._silent_s = 0

    def outlook(self, now_s: float, ahead_s: float, pace_s: float) -> Outlook:
        row = [now_s, *np.sqrt([self._load, *(average.mean for average in self._averages)])]
        rows = self._rows = np.vstack([self._rows[1 - _SAMPLES_KEPT :], row])
        times, roots = rows[:, 0], rows[:, 1]
        if self._silent_s > max(_SILENCE * pace_s, 1.5 * self._longest_silence_s):
            return Outlook.certain(self._load)
        # A young history is paired at a shorter distance. Its start, with the pools still filling, is left out.
        lag_s = min(ahead_s, (now_s - times[0]) / 3)
        later = np.flatnonzero(times >= times[0] + 2 * lag_s)
        earlier = np.searchsorted(times, times[later] - lag_s)
        base, gaps = rows[:, 3], rows[:, 2:-1] - rows[:, 3:]
        weights = np.exp((times[later] - now_s) / _memory_s(pace_s))
        change = roots[later] - base[earlier]
        slopes = _regress(gaps[earlier], change, weights)
        errors = change - gaps[earlier] @ slopes
        predicted = base[-1] + gaps[-1] @ slopes
        loads = np.maximum(predicted + errors, 0) ** 2
        expected = float(np.average(loads, weights=weights))
        # While the history is young, each fall that it holds is taken as a sign that load can rise as fast.
        loads = np.concatenate([loads, np.maximum(base[-1] - change, 0) ** 2])
        weights = np.concatenate([weights, weights * math.exp(-self._age_s / (_YOUTH * pace_s))])
        # A jump from nothing to ten workers is no reason to expect one from ten to forty.
        noise = np.sort(np.abs(roots[later] - rows[later, 2]))[len(later) // 2]  # np.median would load numpy.ma
        loads = np.minimum(loads, max(roots[later].max(), predicted + _NOISE_REACH * noise) ** 2)
        return _condense(min(expected, loads.max()), loads, weights * loads)


def _regress(inputs: Values, outputs: Values, weights: Values) -> Values:
    weighted = inputs.T * weights
    noise = np.average((outputs - inputs @ _PRIOR) ** 2, weights=weights)
    pull = noise * _SAMPLES_PER_SURPRISE / _PRIOR_DOUBT**2 + 1e-9
    return np.linalg.solve(weighted @ inputs + pull * np.eye(len(_PRIOR)), weighted @ outputs + pull * _PRIOR)


def _condense(expected: float, loads: Values, requests: Values) -> Outlook:
    if not (total := requests.sum()) > 0:
        return Outlook.certain(0)
    bins = (loads * ((_SCENARIOS - 1) / loads.max())).astype(int)
    shares, moments = np.bincount(bins, requests), np.bincount(bins, requests * loads)
    used = shares > 0
    return Outlook(expected, moments[used] / shares[used], shares[used] / total)
