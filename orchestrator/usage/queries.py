"""All that is read from the database: the usage of a span, its gaps, its records, and what the pools did in it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from orchestrator.errors import InputError
from orchestrator.usage import schema
from orchestrator.usage.gpu_time import shares
from orchestrator.usage.record import Record
from orchestrator.usage.schema import DAY_S, HOUR_S, KEPT_S, MINUTE_S
from orchestrator.usage.totals import Account, Totals
from orchestrator.usage.writes import RECORD_COLUMNS, Event, State, record_from, usage_in_minute

_JOINING_S = 3  # for which a new record is not shown, unless a frontend's report has already been added to it
_MOMENT_S = 2  # a span that ended so recently was meant to end now
_LAST_CHARACTER = chr(0x10FFFF)
_requests = schema.requests.c


class Span(NamedTuple):
    start_s: float = 0
    end_s: float = math.inf


class Gap(NamedTuple):
    start_s: float
    end_s: float
    requests: int | None  # None if a gateway was lost, and nobody knows how many it had


class Page(NamedTuple):
    records: list[Record]
    cursor: str
    has_more: bool


class Queries:
    def __init__(self, connection: sa.Connection, deployment: int, now_s: float) -> None:
        self._connection, self._deployment, self._now_s = connection, deployment, now_s
        query = sa.select(schema.deployments.c.state).where(schema.deployments.c.number == deployment)
        self.state = msgspec.json.decode(connection.execute(query).scalar_one(), type=State)

    def exact(self, span: Span) -> Span:
        """The span that can be answered. Both ends move back alike, so adjoining spans count no request twice."""
        end_s = math.inf if span.end_s >= self._now_s - _MOMENT_S else self._edge(span.end_s)
        return Span(self._edge(max(span.start_s, 0)), end_s)

    def usage(self, span: Span, client: str = "", model: str = "") -> dict[Account, Totals]:
        """`span` comes from `exact`. `model` may name a variant."""
        usage, found = schema.usage.c, defaultdict[Account, Totals](Totals)
        accounts = [usage[name] for name in Account._fields]
        sums = [sa.cast(sa.func.sum(usage[name]), sa.BigInteger) for name in Totals.__struct_fields__]
        query = sa.select(*accounts, *sums).where(usage.deployment == self._deployment).group_by(*accounts)
        query = query.where(*_of(schema.usage, client, model))
        # An open span ends well ahead, in case a gateway's clock does.
        end_s = min(span.end_s, (self._now_s // DAY_S + 2) * DAY_S)
        for period_s, first_s, last_s in _periods(int(span.start_s), int(end_s)):
            within = usage.period_s == period_s, usage.start_s >= first_s, usage.start_s < last_s
            for row in self._connection.execute(query.where(*within)):
                found[Account(*row[:3])].add(Totals(*row[3:]))
        for minute_s, variants in self.state.unshared.items():
            if span.start_s <= minute_s < span.end_s:
                for account, totals in shares(variants, usage_in_minute(self._connection, self._deployment, minute_s)):
                    if client in ("", account.client) and model in ("", account.model, account.variant):
                        found[account].add(totals)
        return found

    def gpu_ms(self, span: Span, variant: str) -> float:
        """Of any span. Within the minute or the hour at each of its ends, GPU time is taken to be even."""

        def within(part: Span) -> int:
            found = self.usage(part, model=variant)
            return sum(totals.gpu_ms for account, totals in found.items() if account.variant == variant)

        def since_the_last_edge(time_s: float) -> float:
            edge_s, period_s = self._edge(time_s), self._period_at(time_s)
            elapsed_s = min(period_s, self._now_s - edge_s)
            return (
                within(Span(edge_s, edge_s + period_s)) * (time_s - edge_s) / elapsed_s
                if edge_s < time_s < self._now_s
                else 0
            )

        whole = self.exact(span)
        after = since_the_last_edge(span.end_s) if whole.end_s < math.inf else 0
        return within(whole) - since_the_last_edge(span.start_s) + after

    def stored_by_sender(self) -> dict[str, int]:
        senders = schema.senders.c
        are_recent = senders.deployment == self._deployment, senders.heard_s > self._now_s - 7 * DAY_S
        return dict(self._connection.execute(sa.select(senders.name, senders.stored).where(*are_recent)).all())

    def first_usage_s(self) -> float | None:
        usage = schema.usage.c
        ours = usage.deployment == self._deployment, usage.period_s == HOUR_S
        first_s = self._connection.scalar(sa.select(sa.func.min(usage.start_s)).where(*ours))
        return min(self.state.unshared, default=None) if first_s is None else first_s

    def gaps(self, span: Span) -> list[Gap]:
        gaps, senders = schema.gaps.c, schema.senders.c
        counted = sa.select(gaps.start_s, gaps.end_s, gaps.requests).where(gaps.deployment == self._deployment)
        lost = sa.select(senders.heard_s, senders.missed_s, sa.null()).where(senders.deployment == self._deployment)
        queries = (counted, lost.where(senders.missed_s.is_not(None)))
        found = [Gap(*row) for query in queries for row in self._connection.execute(query)]
        return sorted((gap for gap in found if gap.start_s < span.end_s and gap.end_s >= span.start_s), key=_start_of)

    def with_id(self, beginning: str, limit: int) -> list[Record]:
        """Those with exactly this id if there are any, as when a client tried again, or else all that begin so."""
        is_longer = sa.and_(_requests.id > beginning, _requests.id < beginning + _LAST_CHARACTER)
        for matches in (_requests.id == beginning, is_longer):
            # Adding 0 keeps SQLite from walking through all of the deployment's records by another index.
            query = sa.select(*RECORD_COLUMNS).where(_requests.deployment + 0 == self._deployment, matches)
            if found := self._records(query.where(self._is_settled()).order_by(_requests.time_s.desc()).limit(limit)):
                return found[::-1]
        return []

    def slowest(self, span: Span, limit: int, client: str, model: str) -> list[Record]:
        """Of those that were open during the span, by the wait for the first token, or else for the end."""
        has_ended_since = _requests.time_s + _requests.total_s >= span.start_s
        arrived = self._arrived_in(Span(span.start_s - DAY_S, span.end_s))
        query = sa.select(*RECORD_COLUMNS).where(*arrived, has_ended_since, self._is_settled())
        wait_s = sa.func.coalesce(_requests.ttft_s, _requests.total_s)
        return self._records(query.where(*_of(schema.requests, client, model)).order_by(wait_s.desc()).limit(limit))

    def oldest_record_s(self) -> float | None:
        oldest_s: float | None = self._connection.scalar(
            sa.select(sa.func.min(_requests.time_s)).where(*self._arrived_in(Span()))
        )
        return oldest_s

    def count(self, span: Span, variants: Collection[str]) -> int:
        query = sa.select(sa.func.count()).where(*self._arrived_in(span), _requests.variant.in_(variants))
        return self._connection.execute(query).scalar_one()

    def in_order_of_arrival(self, span: Span, variants: Collection[str], cursor: str, limit: int) -> Page:
        time_s, number = _numbers_of(cursor) if cursor else (span.start_s, -1)
        is_later = sa.or_(_requests.time_s > time_s, _requests.number > int(number))
        arrived = self._arrived_in(Span(max(time_s, span.start_s), span.end_s))
        query = sa.select(_requests.number, *RECORD_COLUMNS).where(*arrived, is_later, _requests.variant.in_(variants))
        rows = self._connection.execute(query.order_by(_requests.time_s, _requests.number).limit(limit)).all()
        cursor = f"{rows[-1].time_s!r}:{rows[-1].number}" if rows else cursor
        return Page([record_from(row[1:]) for row in rows], cursor, len(rows) == limit)

    def in_order_of_storing(self, cursor: str, limit: int) -> tuple[Page, bool]:
        """An empty cursor stands at the end. Also says whether records since the cursor may have expired."""
        if not cursor:
            last = self._connection.scalar(sa.select(sa.func.max(_requests.number))) or 0
            return Page([], f"{self._now_s!r}:{last}", False), False
        read_s, last = _numbers_of(cursor)
        query = sa.select(_requests.number, self._is_settled(), *RECORD_COLUMNS)
        query = query.where(_requests.deployment + 0 == self._deployment, _requests.number > int(last))
        records = []
        for number, is_settled, *values in self._connection.execute(
            query.order_by(_requests.number).limit(limit)
        ).all():
            if not is_settled:
                break
            last = number
            records.append(record_from(values))
        has_gap, has_more = (self.state.expired_until_s or 0) > read_s, len(records) == limit
        return Page(records, f"{records[-1].end_s if has_more else self._now_s!r}:{int(last)}", has_more), has_gap

    def events(self, span: Span) -> list[Event]:
        """From a little before the span, since the sizes at its start are those of an earlier event."""
        events = schema.events.c
        within = events.time_s >= span.start_s - 2 * HOUR_S, events.time_s < span.end_s
        query = sa.select(events.event).where(events.deployment == self._deployment, *within)
        texts = self._connection.scalars(query.order_by(events.time_s, events.number))
        return [msgspec.json.decode(text, type=Event) for text in texts]

    def _period_at(self, time_s: float) -> int:
        return MINUTE_S if self._now_s - time_s < KEPT_S[MINUTE_S] - HOUR_S else HOUR_S

    def _edge(self, time_s: float) -> float:
        return time_s // self._period_at(time_s) * self._period_at(time_s)

    def _arrived_in(self, span: Span) -> tuple[sa.ColumnElement[bool], ...]:
        return _requests.deployment == self._deployment, _requests.time_s >= span.start_s, _requests.time_s < span.end_s

    def _is_settled(self) -> sa.ColumnElement[bool]:
        return sa.or_(_requests.is_joined, _requests.key == "", _requests.stored_s <= self._now_s - _JOINING_S)

    def _records(self, query: sa.Executable) -> list[Record]:
        return [record_from(row) for row in self._connection.execute(query)]


def _periods(
    start_s: int, end_s: int, lengths_s: tuple[int, ...] = (DAY_S, HOUR_S, MINUTE_S)
) -> Iterator[tuple[int, int, int]]:
    """Covers a span with the fewest rows: whole days, then hours at their edges, then minutes at those."""
    if not lengths_s or start_s >= end_s:
        return
    period_s, shorter = lengths_s[0], lengths_s[1:]
    first_s, last_s = math.ceil(start_s / period_s) * period_s, end_s // period_s * period_s
    if first_s >= last_s:
        yield from _periods(start_s, end_s, shorter)
        return
    yield period_s, first_s, last_s
    yield from _periods(start_s, first_s, shorter)
    yield from _periods(last_s, end_s, shorter)


def _of(table: sa.Table, client: str, model: str) -> Iterator[sa.ColumnElement[bool]]:
    if client:
        yield table.c.client == client
    if model:
        yield sa.or_(table.c.model == model, table.c.variant == model)


def _start_of(gap: Gap) -> float:
    return gap.start_s


def _numbers_of(cursor: str) -> tuple[float, float]:
    try:
        time_s, number = map(float, cursor.split(":"))
        if not (math.isfinite(time_s) and abs(number) < 2**53):
            raise ValueError(cursor)
    except ValueError:
        raise InputError("That cursor is not one that this controller's answers gave") from None
    return time_s, number
