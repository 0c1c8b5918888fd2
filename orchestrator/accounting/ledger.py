"""Usage over time, in bounded room: by the minute at first, then by the hour, then by the day."""

from collections import Counter
from itertools import groupby

from msgspec import Struct, field

from orchestrator.accounting.gpu_time import GpuTime
from orchestrator.accounting.record import Record
from orchestrator.accounting.totals import Rows, Totals, add_rows, client_and_model, row_key
from orchestrator.spec.model import Spec

_MINUTE_S, _HOUR_S, _DAY_S = 60, 3600, 86_400
_MINUTES_FOR_S, _HOURS_FOR_S, _DAYS_FOR_S = 2 * _HOUR_S, 8 * _DAY_S, 400 * _DAY_S
MAX_ROWS = 25_000  # what a ConfigMap holds


class _Period(Struct, array_like=True):
    """It lasts until the next one starts."""

    start_s: int
    rows: Rows = {}


class Ledger(Struct):
    periods: list[_Period] = []
    unshared: GpuTime = field(default_factory=GpuTime)  # of the last period

    def advance(self, now_s: float, spec: Spec) -> list[tuple[str, Totals]]:
        """Returns the shares of GPU time, if a minute has ended."""
        start_s = int(now_s // _MINUTE_S * _MINUTE_S)
        if self.periods and start_s <= self.periods[-1].start_s:
            return []
        shares, self.unshared = list(self.unshared.shares(spec)), GpuTime()
        if self.periods:
            add_rows(self.periods[-1].rows, shares)
        self._coarsen(now_s)
        self.periods.append(_Period(start_s))
        return shares

    def add(self, record: Record) -> None:
        add_rows(self.periods[-1].rows, [(row_key(record.client, record.model), Totals.of(record))])
        self.unshared.use(record)

    def since(self, time_s: float, spec: Spec) -> tuple[float, Rows]:
        """From the start of the period that holds that time, which it returns too."""
        first = max((index for index, period in enumerate(self.periods) if period.start_s <= time_s), default=0)
        rows = add_rows({}, (row for period in self.periods[first:] for row in period.rows.items()))
        return self.periods[first].start_s, add_rows(rows, self.unshared.shares(spec))

    def recent_tokens(self) -> Counter[str]:
        """By client, in this minute and the last."""
        tokens = Counter[str]()
        for key, totals in (row for period in self.periods[-2:] for row in period.rows.items()):
            tokens[client_and_model(key)[0]] += totals.tokens
        return +tokens

    def _coarsen(self, now_s: float) -> None:
        def start_of(period: _Period) -> int:
            day_s, hour_s = (period.start_s // unit_s * unit_s for unit_s in (_DAY_S, _HOUR_S))
            if now_s - day_s > _HOURS_FOR_S + _DAY_S:
                return day_s
            return hour_s if now_s - hour_s > _MINUTES_FOR_S + _HOUR_S else period.start_s

        kept = (period for period in self.periods if now_s - period.start_s < _DAYS_FOR_S)
        periods = self.periods = [_merged(*group) for _, group in groupby(kept, start_of)]
        while len(periods) > 1 and sum(len(period.rows) for period in periods) > MAX_ROWS:
            # The two that are shortest for their age.
            ends_s = [*(period.start_s for period in periods[2:]), now_s]
            _, at = min(
                ((end_s - one.start_s) / (now_s - one.start_s), at)
                for at, (one, end_s) in enumerate(zip(periods, ends_s, strict=False))
            )
            periods[at : at + 2] = [_merged(*periods[at : at + 2])]


def _merged(first: _Period, *later: _Period) -> _Period:
    add_rows(first.rows, (row for period in later for row in period.rows.items()))
    return first
