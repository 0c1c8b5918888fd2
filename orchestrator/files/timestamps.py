"""Reads a column of times: numbers in any unit, times of day, or dates in any usual spelling."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo

import numpy as np
from dateutil import parser
from numpy.typing import NDArray

from orchestrator.files.choices import TimeUnit
from orchestrator.files.numbers import number_of, proven_decimal_mark
from orchestrator.files.tables import BadLine, Line

SECONDS_IN = dict(zip(TimeUnit, (1e-9, 1e-6, 1e-3, 1, 60, 3600, 86_400), strict=True))
DATES_S = (1e9, 4e9)  # the years 2001 to 2096
_RECENT_S = (1.42e9, 2.2e9)  # 2015 to 2039
_SINCE_1970 = (TimeUnit.SECONDS, TimeUnit.MILLISECONDS, TimeUnit.MICROSECONDS, TimeUnit.NANOSECONDS)
_SPREADSHEET_DAYS = (40_000, 51_000)  # those years as a spreadsheet stores dates, counted from 1900 or from 1904
_NUMBER = re.compile(r"[+-]?[\d.,][\d.,' \u00a0\u202f]{0,30}(e[+-]?\d{1,2})?", re.IGNORECASE)
_CLOCK = re.compile(r"(\d{1,4}):(\d\d)(?::(\d\d))?(?:[.,](\d{1,9}))?")
_YEAR_LAST = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)\b")
_TIME_OF_DAY = re.compile(r"\d:\d\d|\dT\d{4}")
_MAX_DATE = 60
_NO_DAY = datetime(1970, 1, 1)
_DAY_S = 86_400
_CALENDAR = parser.parserinfo()
# Hours from UTC, of the names that mean one zone only. CST, IST and BST are not among them.
_ZONES = {"UTC": 0, "GMT": 0, "Z": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "KST": 9}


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


_ZONES |= {"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "AEST": 10, "AEDT": 11}
# Each of these is told by the other, where a column has both.
_PAIRED_ZONES = ({"CST": -6, "CDT": -5}, {"GMT": 0, "BST": 1})
_ZONE_NAME = re.compile(r"(?<=[\d ])(?![AP]M\b)([A-Z]{1,5})(?= \d{4}$|$)", re.IGNORECASE)
_OFFSET_AFTER_NAME = re.compile(r"(?:GMT|UTC) ?(?=[+-]\d)", re.IGNORECASE)


def column_seconds(cells: Sequence[Line], usual_mark: str, unit: TimeUnit | None) -> list[float]:
    """`usual_mark` is the decimal mark of files with that separator. `unit` is that of a cell's first number."""
    if not cells:
        return []
    if _NUMBER.fullmatch(cells[0][1]):
        numbers = _numbers(cells, usual_mark, unit)
        each_s = SECONDS_IN[unit or unit_of(numbers, TimeUnit.SECONDS)]
        return [number * each_s for number in numbers]
    if (clock := _CLOCK.fullmatch(cells[0][1])) and not clock[3]:
        return _two_part_seconds(cells, unit)
    day_first = _day_comes_first(cells)
    zones = _zones_of(cells)
    seconds = [_date_seconds(number, cell, zones, day_first=day_first) for number, cell in cells]
    undated = [abs(moment) < 500 * _DAY_S for moment in seconds]
    if any(undated) and not all(undated):
        number, cell = cells[undated.index(not undated[0])]
        raise BadLine(number, f"the time is {cell!r:.40}; give every row a date, or none")
    return _around_the_clock(cells, seconds, _DAY_S) if undated[0] else seconds


def _numbers(cells: Sequence[Line], usual_mark: str, unit: TimeUnit | None) -> list[float]:
    texts = [cell for _, cell in cells]
    if not (mark := proven_decimal_mark(texts)):
        mark = "," if usual_mark == "," and any("," in text for text in texts) else "."
        if mark == "." and all("," in text for text in texts) and not unit:
            fix = "--time-unit s if its comma groups thousands, and --time-unit ms if it is a decimal comma"
            raise BadLine(cells[0][0], f"cannot tell what {texts[0]!r:.40} means; give {fix}")
    numbers = [_number(*cell, mark) for cell in cells]
    if mark == "." and not unit and not proven_decimal_mark(texts) and numbers != sorted(numbers):
        with suppress(BadLine):  # as in 1, "1,500", 2
            if (decimals := [_number(*cell, ",") for cell in cells]) == sorted(decimals):
                return decimals
    return numbers


def _number(number: int, cell: str, mark: str) -> float:
    with suppress(ValueError):
        if _NUMBER.fullmatch(cell) and math.isfinite(value := number_of(cell, mark)):
            return value
    raise BadLine(number, f"the time is {cell!r:.40}; it must be a number, written as in the other rows")


def _two_part_seconds(cells: Sequence[Line], unit: TimeUnit | None) -> list[float]:
    """A spreadsheet saves a date with a fraction of a second as `15:46.7`, and drops its day and hour."""
    values, has_fraction = [], False
    for number, cell in cells:
        if not (clock := _CLOCK.fullmatch(cell)) or clock[3]:
            raise BadLine(number, f"the time is {cell!r:.40}; write it as in the first row")
        values.append(60 * int(clock[1]) + float(f"{clock[2]}.{clock[4] or 0}"))
        has_fraction = has_fraction or bool(clock[4])
    if (unit := unit or (TimeUnit.MINUTES if has_fraction else None)) not in (TimeUnit.MINUTES, TimeUnit.HOURS):
        fix = "--time-unit min for minutes and seconds, or --time-unit h for hours and minutes"
        raise BadLine(cells[0][0], f"cannot tell what {cells[0][1]!r} means; give {fix}")
    if unit is TimeUnit.HOURS:
        return _around_the_clock(cells, [60 * value for value in values], _DAY_S)
    return _around_the_clock(cells, values, 3600)


def _around_the_clock(cells: Sequence[Line], seconds: list[float], turn_s: int) -> list[float]:
    """Only the order of the rows shows where such a clock began again."""
    steps = np.diff(seconds)
    if max(seconds) >= turn_s or np.ptp(seconds) < turn_s / 2 or 0 <= steps.min() <= steps.max() < 0.75 * turn_s:
        return seconds
    unwound = np.unwrap(seconds, period=turn_s)
    if (leaps := abs(np.diff(unwound)) > turn_s / 4).any() or steps.min() >= 0:
        number, cell = cells[1 + int(leaps.argmax() if leaps.any() else steps.argmax())]
        whole = "day" if turn_s == _DAY_S else "hour"
        raise BadLine(
            number, f"cannot tell to which {whole} {cell!r:.40} belongs; write times like 2024-12-31 23:59:59"
        )
    return list(map(float, unwound))


def _day_comes_first(cells: Sequence[Line]) -> bool:
    dates = {date.groups(): (number, date[0]) for number, cell in cells if (date := _YEAR_LAST.match(cell))}
    day_first = any(int(first) > 12 or mark == "." for first, mark, _, _ in dates)
    month_first = any(int(second) > 12 for _, _, second, _ in dates)
    # Only the times between rows matter, so within one day either reading will do.
    if day_first == month_first and len(dates) > 1:
        number, doubtful = list(dates.values())[1]
        raise BadLine(
            number, f"cannot tell whether {doubtful} has the day or the month first; write dates as 2024-12-31"
        )
    return day_first


def _zone_name(cell: str) -> re.Match[str] | None:
    """Where `date` or a spreadsheet writes it: at the end, or before the year."""
    if cell[-1:].isdigit() and cell[-5:-4] != " ":
        return None
    name = _ZONE_NAME.search(cell, 0, _MAX_DATE)
    return name if name and _CALENDAR.month(name[1]) is None else None


def _zones_of(cells: Sequence[Line]) -> dict[str, tzinfo]:
    """By name. Only the times between rows matter, so a name that all rows have need not be known."""
    names = {(name[1].upper() if (name := _zone_name(cell)) else ""): number for number, cell in reversed(cells)}
    hours = dict.fromkeys(names, 0) | _ZONES if len(names) == 1 else dict(_ZONES)
    for pair in _PAIRED_ZONES:
        hours |= pair if pair.keys() <= names.keys() else {}
    if unknown := [name for name in names if name and name not in hours]:
        fix = "write each time with its offset, like 2024-12-31 23:59:59-08:00"
        raise BadLine(names[unknown[0]], f"cannot tell which time zone {unknown[0]} is; {fix}")
    if "" in names and any(hours.get(name) for name in names):
        raise BadLine(names[""], "this time names no time zone, and others do; give every row one, or none")
    return {name: timezone(timedelta(hours=offset)) for name, offset in hours.items()}


def _date_seconds(number: int, cell: str, zones: Mapping[str, tzinfo], *, day_first: bool) -> float:
    if (clock := _CLOCK.fullmatch(cell)) and clock[3]:  # it may be a stopwatch's, past 24 hours
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(f"{clock[3]}.{clock[4] or 0}")
    moment, name = None, _zone_name(cell)
    if len(cell) <= _MAX_DATE and _TIME_OF_DAY.search(cell):
        # dateutil would take a name for this machine's zone or for none, and GMT+2 for two hours behind.
        plain = (cell[: name.start()] + cell[name.end() :]).strip() if name else _OFFSET_AFTER_NAME.sub("", cell)
        with suppress(ValueError):
            moment = datetime.fromisoformat(plain)  # a hundred times quicker than what follows
        with suppress(ValueError, OverflowError):
            is_day_first = day_first and bool(_YEAR_LAST.match(cell))
            moment = moment or parser.parse(plain, default=_NO_DAY, dayfirst=is_day_first, tzinfos=_stated_offset)
    if not moment:
        raise BadLine(number, f"the time is {cell!r:.40}; write it like 2024-12-31 23:59:59.5, or in seconds")
    try:
        return (moment if moment.tzinfo else moment.replace(tzinfo=zones[name[1].upper()] if name else UTC)).timestamp()
    except ValueError:
        raise BadLine(number, f"the time is {cell!r:.40}; no place has that offset from UTC") from None


def _stated_offset(name: str | None, offset_s: int | None) -> int | None:
    if name and offset_s is None:
        raise ValueError("a time zone's name stands in an unusual place")
    return offset_s
