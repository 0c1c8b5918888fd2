"""What a column of plain numbers counts. A format has its unit, and many files in that format have another."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from orchestrator.traffic.choices import TimeUnit
from orchestrator.traffic.text_lines import BadLine

SECONDS_IN = dict(zip(TimeUnit, (1e-9, 1e-6, 1e-3, 1, 60, 3600, 86_400), strict=True))
DATES_S = (1e9, 4e9)  # the years 2001 to 2096
_RECENT_S = (1.42e9, 2.2e9)  # 2015 to 2039
_SINCE_1970 = (TimeUnit.SECONDS, TimeUnit.MILLISECONDS, TimeUnit.MICROSECONDS, TimeUnit.NANOSECONDS)
_SPREADSHEET_DAYS = (40_000, 51_000)  # those years as a spreadsheet stores dates, counted from 1900 or from 1904


def unit_of(times: Sequence[float], usual: TimeUnit) -> TimeUnit:
    """Raises `BadLine` if the times, in the format's `usual` unit, look more like another."""
    values = np.sort(times)
    for unit in _SINCE_1970:
        low, high = DATES_S if SECONDS_IN[unit] <= SECONDS_IN[usual] else _RECENT_S
        if low <= values[0] * SECONDS_IN[unit] <= values[-1] * SECONDS_IN[unit] <= high:
            return unit
    if other := _seconds_or(values) if usual is TimeUnit.SECONDS else _milliseconds_or(values):
        span = values[-1] - values[0]
        readings = (f"{span * SECONDS_IN[unit]:,.6g} s with --time-unit {unit}" for unit in (usual, other))
        raise BadLine(None, f"cannot tell the unit of its times: the trace lasts {', and '.join(readings)}")
    return usual


def _milliseconds_or(values: NDArray[np.float64]) -> TimeUnit | None:
    span_s = (values[-1] - values[0]) / 1000
    if DATES_S[0] <= values[0] <= DATES_S[1]:
        return TimeUnit.SECONDS
    if span_s < 0.005:  # one burst, in either unit
        return None
    rate = len(values) / span_s
    if (values % 1).any():  # as seconds usually are, and milliseconds seldom
        return TimeUnit.SECONDS if span_s < 1 or rate >= (50 if span_s < 10 else 500) else None
    return TimeUnit.SECONDS if span_s < 1 and rate >= 300 else None


def _seconds_or(values: NDArray[np.float64]) -> TimeUnit | None:
    is_date = _SPREADSHEET_DAYS[0] < values[0] < _SPREADSHEET_DAYS[1] and (values % 1).any()
    # A burst within one second is likelier than a time of day, unless it has finer digits than people give seconds.
    is_time_of_day = 0 <= values[0] <= values[-1] < 1 and (abs(values - values.round(3)) > 1e-9).any()
    if (is_date or is_time_of_day) and 0 < values[-1] - values[0] < 31:
        return TimeUnit.DAYS
    # Whole minutes are somebody's timetable.
    is_sparse = len(values) >= 50 and np.median(np.diff(values)) >= 100 and (values % 60).any()
    return TimeUnit.MILLISECONDS if is_sparse and not (values % 1).any() else None
