"""Forecast, first half: the period with which surprises return, and what the last periods say of the next."""

import numpy as np

from orchestrator.scaling.history import Series, Values, root_mean, running_total
from orchestrator.scaling.tuning import Tuning


def find_period(fine: Series, coarse: Series, ahead_s: float, tuning: Tuning) -> float | None:
    coarse_s = _period_in(coarse, ahead_s, fine.span_s / 2, tuning)
    if coarse_s and series_for(coarse_s, fine, coarse) is coarse:
        return coarse_s
    return _period_in(fine, ahead_s, tuning.min_window_s, tuning) or coarse_s


def series_for(period_s: float, fine: Series, coarse: Series) -> Series:
    return fine if 2 * period_s < fine.span_s else coarse


def recurring_load(series: Series, period_s: float, times_s: Values, tuning: Tuning) -> Values:
    """At times before or after now. The median of three periods forgets a job that has failed to come twice."""
    loads, bins = series.values(), series.bins(tuning.recurrence_blur_s)
    ends = np.arange(1, len(loads) + 1)
    smooth = root_mean(running_total(loads), ends, bins) ** 2
    centres_s = (ends - len(loads) - bins / 2) * series.bin_s - series.open_s
    last_s = times_s - period_s * np.maximum(np.ceil(times_s / period_s), 1)
    last = np.interp(last_s, centres_s, smooth, np.median(smooth))
    second, third = (
        np.where(then_s < centres_s[0], last, np.interp(then_s, centres_s, smooth))
        for then_s in (last_s - period_s, last_s - 2 * period_s)
    )
    return np.clip(last, np.minimum(second, third), np.maximum(second, third))


def _period_in(series: Series, ahead_s: float, min_window_s: float, tuning: Tuning) -> float | None:
    """Tries the whole series first, and then ever less of it, in which a new pattern stands out."""
    loads, delay = series.values(), series.bins(ahead_s)
    if (window := len(loads)) < 2 * max(series.bins(tuning.min_period_s), delay):
        return None
    rises, noise = _rises(loads, series.bins(tuning.recurrence_blur_s), delay)
    surprises = np.maximum(rises - tuning.surprise_deviations * noise - tuning.min_surprise, 0)
    moves = rises - np.clip(rises, -tuning.min_surprise, tuning.min_surprise)  # days of noise would drown one job
    while surprises[-window:].any() and (window == len(loads) or window >= series.bins(min_window_s)):
        if lag := _best_lag(surprises, window, series.bins(tuning.min_period_s), tuning):
            # Among many bursts, the two largest are always some period apart.
            came, foretold = moves[-window:][lag:], moves[-window:][:-lag]
            is_alike = came @ foretold > tuning.min_likeness * np.sqrt((came @ came) * (foretold @ foretold))
            if is_alike and not _has_stopped(surprises, lag, delay, tuning):
                return lag * series.bin_s
        window //= 2
    return None


def _rises(loads: Values, bins: int, delay: int) -> tuple[Values, float]:
    """Over the load of one start-up before, and the deviation of their noise."""
    totals, ends = running_total(loads), np.arange(1, len(loads) + 1)
    roots = root_mean(totals, ends, bins)
    # Second differences leave a smooth wave out of the noise. For normal noise, their median is 1.65 deviations.
    noise = float(np.median(np.abs(np.diff(roots[::bins], 2)))) / 1.65
    return roots - root_mean(totals, np.maximum(ends - delay, delay), delay), noise


def _best_lag(surprises: Values, window: int, min_lag: int, tuning: Tuning) -> int | None:
    """The shortest that foretold the window's surprises about as well as any, since its multiples do too."""
    count, energy = len(surprises), running_total(surprises**2)
    lags = np.arange(min_lag, int(window / (1 + tuning.min_overlap)) + 1)
    size, recent = 1 << (count + window).bit_length(), surprises * (np.arange(count) >= count - window)
    matched = np.fft.irfft(np.fft.rfft(recent, size) * np.fft.rfft(surprises, size).conj())[lags]
    starts = np.maximum(count - window, lags)
    came, foretold = energy[count] - energy[starts], energy[count - lags] - energy[starts - lags]
    wrong = (came + foretold - 2 * matched + 1e-6) / (came + 1e-6)
    if (least := wrong.min(initial=1)) > tuning.max_unexplained:
        return None
    first = np.argmax(wrong <= min(2 * least + tuning.max_unexplained / 10, tuning.max_unexplained))
    return int(lags[first + wrong[first : first + lags[first] // 2].argmin()])


def _has_stopped(surprises: Values, lag: int, delay: int, tuning: Tuning) -> bool:
    """Whether, counting back from now, the period has done more harm than its largest surprise is worth."""
    came, foretold = surprises[lag:], surprises[:-lag]
    harm = np.cumsum((foretold * (foretold - 2 * came))[::-1]).max()
    return bool(harm > tuning.missed_returns * np.convolve(foretold[-lag:] ** 2, np.ones(2 * delay)).max())
