"""Forecast: the loads that a pool may see until a worker that is started now is ready, and how likely each is.

The prediction is the present level, plus any climb, plus the recurring load. The same prediction is then made
for moments in the pool's own past, and compared with what came. Those errors, laid on today's prediction, are the
forecast: noise, bursts and surges, each as often as it has happened here.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from orchestrator.pools import ROLE_CHANGE_S, Role
from orchestrator.scaling.estimate import Demand, Tick
from orchestrator.scaling.recurrence import Recurrence, noise_of, recurrence_of, root_mean, running_total
from orchestrator.scaling.state import ModelState, PoolState, Series, Values
from orchestrator.scaling.tuning import Tuning

_PAST_MOMENTS = 250  # at most; neighbouring errors are alike, so more would add only time
_DISTINCT_LOADS = 48  # to which the forecast is rounded; finer ones change no size
_ANOTHER_MIX = 1.5  # times a request's cost; by chance alone it differs less
_WINDOW_MULTIPLES = np.array([[64], [16], [4], [1]])  # of the shortest window


class Outlook(NamedTuple):
    """In workers."""

    loads: Values
    shares: Values  # of the requests, those that come at each load
    level: float  # now
    expected: float  # the highest that is predicted within the start-up
    recurring_excess: float  # the part of that which recurs

    @property
    def is_for_a_job(self) -> bool:
        return self.recurring_excess > self.expected / 4

    def load_for(self, share: float) -> float:
        """At or below which that share of the requests comes."""
        return float(self.loads[np.searchsorted(np.cumsum(self.shares)[:-1], share)])

    def times(self, part: float) -> "Outlook":
        return Outlook(self.loads * part, self.shares, *(load * part for load in self[2:]))


def outlooks_of(state: ModelState, tick: Tick, demands: Mapping[Role, Demand]) -> dict[Role, Outlook]:
    def foreseen(pools: Sequence[PoolState], role: Role, wait_s: float) -> Outlook:
        fine, coarse = (
            reduce(Series.plus, series) for series in zip(*((p.fine, p.coarse) for p in pools), strict=True)
        )
        period_s, (first_s, last_s) = state.period_s, state.period_found_s
        recurrence = recurrence_of(fine, coarse, period_s, tick.tuning) if period_s else None
        outlook = forecast(fine, recurrence, tick, demands[role].tolerance_s, wait_s)
        # Any two bursts look like a period. Until it has lasted a cycle, it may add workers but not take any away.
        if period_s and last_s - first_s < period_s and not outlook.is_for_a_job:
            return higher(outlook, forecast(fine, None, tick, demands[role].tolerance_s, wait_s))
        return outlook

    def higher(*outlooks: Outlook) -> Outlook:
        return max(outlooks, key=lambda one: one.load_for(tick.targets.attainment))

    if not tick.changes_roles:
        return {
            role: _with_returning_mix(foreseen([pool], role, tick.startup_s), _costlier(pool, demands[role]), tick)
            for role, pool in state.pools.items()
        }

    # Only their sum must wait for a start-up, so the pools keep one reserve, and each holds its part of that.
    soon = {role: foreseen([pool], role, ROLE_CHANGE_S) for role, pool in state.pools.items()}
    in_all = sum(outlook.expected for outlook in soon.values())
    parts = {role: soon[role].expected / in_all if in_all else 1 / len(soon) for role in soon}
    both = list(state.pools.values())
    return {role: higher(foreseen(both, role, tick.startup_s).times(parts[role]), soon[role]) for role in soon}


def _costlier(pool: PoolState, demand: Demand) -> float:
    return pool.costliest[0] / (max(demand.worker_s, pool.worker_s.mean) or math.inf)


def forecast(series: Series, recurrence: Recurrence | None, tick: Tick, tolerance_s: float, wait_s: float) -> Outlook:
    """`wait_s` is how long a pool must wait for one more worker."""
    startup_s, tuning = tick.startup_s, tick.tuning
    loads = series.values()[-series.bins(4 * tuning.error_memory_s) :]
    horizon_s = wait_s + startup_s * tuning.plan_every_startups
    # The first rise of a history may be only the estimates settling. A stricter target cannot wait as long to know.
    settling = series.bins(horizon_s / tick.targets.strictness)
    past = _Past(loads, series, recurrence, horizon_s, settling, tuning)
    recurring = _due_within(recurrence, horizon_s, tuning)
    if _is_silent(loads, series.bins(tuning.silence_startups * startup_s)):
        return Outlook(np.array([recurring]), np.ones(1), 0, recurring, recurring)

    # A young history is judged at a shorter distance.
    count = len(loads)
    lag = min(series.bins(horizon_s), count // 3)
    span = min(count - 2 * lag, series.bins(recurrence.known_for_s) if recurrence else count)
    moments = np.arange(count, count - span, -max(span // _PAST_MOMENTS, 1))
    weights = np.exp((moments - count) * series.bin_s / tuning.error_memory_s) * past.is_clear(moments)

    # Each error has two parts: the level had drifted from the prediction, and the load was scattered around the level.
    levels, predictions = past.level_and_prediction(np.concatenate([moments, moments - lag]))
    excess = past.excess_at(moments)
    level_then = _root(levels[: len(moments)] + excess)
    drift = level_then - _root(predictions[len(moments) :] + excess)
    drift[moments - lag < settling] = 0
    came = root_mean(past.totals, moments, series.bins(tolerance_s))
    scatter = came - level_then

    # A jump from nothing to ten workers is no reason to expect one from ten to forty.
    predicted = math.sqrt(max(predictions[0] + recurring, 0))
    drifted = np.minimum(predicted + drift, max(level_then.max(), predicted + _usual_size(drift, tuning)))
    possible = np.minimum(drifted + scatter, max(came.max(), predicted + _usual_size(drift + scatter, tuning)))
    distinct, shares = _rounded(np.maximum(possible, 0) ** 2, weights)
    return Outlook(distinct, shares, float(level_then[0] ** 2), predicted**2, recurring)


def _with_returning_mix(outlook: Outlook, costlier: float, tick: Tick) -> Outlook:
    """Work that has moved to the other pool may move back. A request then costs `costlier` times as much."""
    if costlier < _ANOTHER_MIX:
        return outlook
    chance = min(tick.startup_s / tick.tuning.mix_memory_s, 1)  # that it does so before a new worker could be ready
    loads, shares = np.append(outlook.loads, outlook.level * costlier), np.append(outlook.shares * (1 - chance), chance)
    order = np.argsort(loads)
    return outlook._replace(loads=loads[order], shares=shares[order])


class _Past:
    """A pool's past load, and what would have been predicted at any moment of it. A moment is a count of bins."""

    def __init__(
        self,
        loads: Values,
        series: Series,
        recurrence: Recurrence | None,
        horizon_s: float,
        settling: int,
        tuning: Tuning,
    ) -> None:
        self.totals, self._settling, self._tuning = running_total(loads), settling, tuning
        self._shortest, self._horizon = series.bins(tuning.shortest_window_s), series.bins(horizon_s)
        self._noise = noise_of(loads, self._shortest)
        self._excess: Values = np.zeros(len(loads))
        self._is_clear: Values = np.ones(len(loads))
        if recurrence:
            times_s = (np.arange(len(loads)) - len(loads) + 0.5) * series.bin_s - series.open_s
            early, self._excess, late = (recurrence.at(times_s + k * tuning.period_blur_s) for k in (-1, 0, 1))
            # Where a job begins or ends, a few seconds decide the load, and it tells nothing of the level.
            is_edge = np.abs(late - early) > np.ptp(recurrence.excess) / 3
            self._is_clear = np.where(is_edge, 1e-3, 1)
            # A job that failed to come is no fall of the level, which would then seem to jump back.
            came = root_mean(self.totals, np.arange(1, len(loads) + 1), self._shortest) ** 2
            self._excess = np.where((came < self._excess / 2) & ~is_edge, 0, self._excess)
        self._base_totals = running_total((loads - self._excess) * self._is_clear)
        self._clear_totals = running_total(self._is_clear)

    def is_clear(self, moments: Values) -> Values:
        return self._is_clear[moments - 1]

    def excess_at(self, moments: Values) -> Values:
        return self._excess[moments - 1]

    def level_and_prediction(self, moments: Values) -> tuple[Values, Values]:
        """Both without the recurring load."""
        # A climb is a rise in each of the last two spans. A step or a spike shows in only one of them.
        span = max(self._horizon // 3, self._shortest)
        earliest = np.minimum(moments, self._settling)
        then = np.concatenate([np.maximum(moments - spans * span, earliest) for spans in (0, 1, 2)])
        level, one_ago, two_ago = self._level(then).reshape(3, -1)
        rise = np.maximum(np.minimum(level - one_ago, one_ago - two_ago), 0)
        return level, level + rise * self._horizon / span

    def _level(self, moments: Values) -> Values:
        """The mean of the longest window, moved only as far as each shorter window proves that the load has changed.

        So the level is steady while the load is, and yet follows a jump within seconds.
        """
        starts = np.maximum(moments - _WINDOW_MULTIPLES * self._shortest, 0)
        bins = self._clear_totals[moments] - self._clear_totals[starts]
        means = (self._base_totals[moments] - self._base_totals[starts]) / bins
        # The noise of a load is twice its root times the noise of that root.
        noise = 2 * _root(means + self._excess[moments - 1]) * self._noise * np.sqrt(self._shortest / bins)
        doubts = (
            self._tuning.change_deviations * noise
            + (self._tuning.change_deviations * self._noise) ** 2 * self._shortest / bins
        )
        level: Values = means[0]
        for mean, doubt in zip(means[1:], doubts[1:], strict=True):
            # The further a mean is beyond doubt, the more it is believed. This is Breiman's non-negative garrote.
            belief = np.maximum(1 - (doubt / np.maximum(np.abs(mean - level), 1e-9)) ** 2, 0)
            level = level + belief * (mean - level)
        return level


def _due_within(recurrence: Recurrence | None, horizon_s: float, tuning: Tuning) -> float:
    if not recurrence:
        return 0
    blur_s = tuning.period_blur_s
    return float(recurrence.at(np.arange(-blur_s, horizon_s + blur_s, blur_s / 4)).max())


def _is_silent(loads: Values, min_bins: int) -> bool:
    """Whether the present pause is long, and far longer than the pauses before it."""
    pauses = np.diff(np.flatnonzero(loads > 0), append=len(loads))
    return not len(pauses) or bool(pauses[-1] > max(min_bins, 2 * pauses[:-1].max(initial=0)))


def _usual_size(errors: Values, tuning: Tuning) -> float:
    """That few of them pass, leaving surges out. The median size of normal errors is two thirds of a deviation."""
    return float(np.median(np.abs(errors))) * 1.5 * tuning.change_deviations


def _root(loads: Values) -> Values:
    roots: Values = np.sqrt(np.maximum(loads, 0))
    return roots


def _rounded(loads: Values, weights: Values) -> tuple[Values, Values]:
    """A few distinct loads, and the share of the requests at each. More requests come at a higher load."""
    loads = loads + 1e-9
    groups, requests = (loads * ((_DISTINCT_LOADS - 1) / loads.max())).astype(int), weights * loads
    shares, totals = np.bincount(groups, requests), np.bincount(groups, requests * loads)
    is_used = shares > 0
    return totals[is_used] / shares[is_used], shares[is_used] / shares.sum()
