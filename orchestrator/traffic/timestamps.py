"""A column of times, in seconds or as dates in any usual spelling."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from dateutil import parser

from orchestrator.traffic.text_lines import BadLine, Line

_SECONDS = re.compile(r"[+-]?\d{1,13}(\.\d*)?(e[+-]?\d{1,2})?", re.IGNORECASE)
_YEAR_LAST = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4}|\d\d)\b")
_TIME_OF_DAY = re.compile(r"\d:\d\d|\dT\d{4}")
_MAX_DATE = 60
_SOME_DAY = datetime(2000, 1, 1)


def column_seconds(cells: Sequence[Line], *, decimal_comma: bool) -> list[float]:
    def as_number(cell: str) -> str:
        return cell.replace(",", ".") if decimal_comma else cell.replace(",", "")

    if cells and _SECONDS.fullmatch(as_number(cells[0][1])):
        for number, cell in cells:
            if not _SECONDS.fullmatch(as_number(cell)):
                raise BadLine(number, f"the time is {cell!r:.40}; it must be in seconds, as in the first row")
        return [float(as_number(cell)) for _, cell in cells]
    day_first = _day_comes_first(cells)
    return [_date_seconds(number, cell, day_first=day_first) for number, cell in cells]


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


def _date_seconds(number: int, cell: str, *, day_first: bool) -> float:
    moment = None
    if len(cell) <= _MAX_DATE and _TIME_OF_DAY.search(cell):
        with suppress(ValueError):
            moment = datetime.fromisoformat(cell)  # a hundred times quicker than what follows
        with suppress(ValueError, OverflowError):
            moment = moment or parser.parse(
                cell, default=_SOME_DAY, dayfirst=day_first and bool(_YEAR_LAST.match(cell))
            )
    if not moment:
        raise BadLine(number, f"the time is {cell!r:.40}; write it like 2024-12-31 23:59:59.5, or in seconds")
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
