"""A moment as people type it after `--since` or `--until`, and the calendar's periods between two of them."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from enum import StrEnum

from dateutil import parser, tz
from dateutil.relativedelta import relativedelta

_EXAMPLES = "write it like 24h, 11:05, 2027-03-01 or '2027-03-01 11:05'"
_MAX_CHARACTERS = 60
_YEAR_LAST = re.compile(r"(\d\d?)([./-])(\d\d?)\2\d{2,4}\b")
_OFFSET_AFTER_NAME = re.compile(r"(?:GMT|UTC) ?(?=[+-]\d)")  # which dateutil would take the wrong way round
_TIME_OF_DAY = re.compile(r"\d\d?(:\d\d[\d:.]*| ?[AP]M)( ?[AP]M)? ?(Z|UTC|GMT)? ?([+-][\d:]+)?")
_DAYS_BACK = {"TODAY": 0, "YESTERDAY": 1}


class Period(StrEnum):
    HOUR = "hour"
    DAY = "day"
    MONTH = "month"


def parse_moment(text: str, now_s: float, after_s: float | None = None) -> float:
    """In this machine's time zone, unless it names another. A date alone is the start of that day.

    A time without a date, or a date without a year, is the first one after `after_s`, or else the last before now.
    """
    words, today = text.strip().upper(), _start_of(datetime.fromtimestamp(now_s), Period.DAY)
    if words == "NOW":
        return now_s
    for name, days in _DAYS_BACK.items():
        words = words.replace(name, f"{today - timedelta(days=days):%Y-%m-%d}")
    if len(words) > _MAX_CHARACTERS or re.fullmatch(r"[\d.,]{0,6}|\d{9,}|[+-].*", words):
        raise ValueError(f"{text!r:.60} is not a time; {_EXAMPLES}")
    is_day_first = False
    if date := _YEAR_LAST.match(words):
        first, second, is_day_first = int(date[1]), int(date[3]), date[2] == "."
        if not is_day_first and first != second and max(first, second) <= 12:
            raise ValueError(f"cannot tell whether {date[0]} has the day or the month first; write it like 2027-03-01")
    try:
        # What the text leaves out shows by taking it from two different defaults.
        moment, other = (
            parser.parse(_OFFSET_AFTER_NAME.sub("", words), default=default, dayfirst=is_day_first, tzinfos=_zone_of)
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 1))
        )
        if moment.year == other.year:
            return moment.timestamp()
        near = datetime.fromtimestamp(now_s if after_s is None else after_s, moment.tzinfo)
        if moment.month == other.month:
            moment, step = moment.replace(year=near.year), relativedelta(years=1)
        else:
            moment, step = datetime.combine(near.date(), moment.timetz()), relativedelta(days=1)
            if not _TIME_OF_DAY.fullmatch(words):
                raise ValueError("it is neither a date nor a time of day")
        if after_s is None:
            return (moment if moment <= near else moment - step).timestamp()
        return (moment if moment > near else moment + step).timestamp()
    except (ValueError, OverflowError) as error:
        cause = f" ({error})" if "zone" in str(error) else ""
        raise ValueError(f"{text!r:.60} is not a time{cause}; {_EXAMPLES}") from None


def period_starts(start_s: float, end_s: float, period: Period) -> Iterator[float]:
    """Of this machine's calendar, from the one that holds `start_s`."""
    moment = _start_of(datetime.fromtimestamp(start_s), period)
    time_s = moment.timestamp()
    while time_s < end_s:
        yield time_s
        moment += relativedelta(months=1) if period is Period.MONTH else relativedelta(days=1)
        # Where clocks go back, an hour comes twice.
        time_s = time_s + 3600 if period is Period.HOUR else moment.timestamp()


def _start_of(moment: datetime, period: Period) -> datetime:
    hour = moment.hour if period is Period.HOUR else 0
    return moment.replace(day=1 if period is Period.MONTH else moment.day, hour=hour, minute=0, second=0, microsecond=0)


def _zone_of(name: str | None, offset_s: int | None) -> tz.tzoffset | None:
    if offset_s is None and name:
        raise ValueError(f"give the time zone {name} as an offset, like +01:00")
    return None if offset_s is None else tz.tzoffset(name, offset_s)
