"""All that is written to the database. Each change is one transaction, and is made whole or not at all."""

import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa
from msgspec import Struct, field
from msgspec.structs import asdict
from sqlalchemy.dialects import postgresql, sqlite

from orchestrator.pools import Role
from orchestrator.shared.outbox import GATEWAY, Batch
from orchestrator.spec.model import Spec
from orchestrator.usage import schema
from orchestrator.usage.gpu_time import GpuTime, Holding, add_time, shares
from orchestrator.usage.record import Record, joined
from orchestrator.usage.reports import FrontendReport
from orchestrator.usage.schema import DAY_S, HOUR_S, KEPT_S, MINUTE_S
from orchestrator.usage.totals import Account, Counters, Debts, Totals

RECORD_COLUMNS = [schema.requests.c[name] for name in Record.__struct_fields__]
_ROW_BYTES = 500  # what a record takes with its indexes, besides its hashes
_EXPIRED_AT_ONCE = 20_000
_SILENT_S = 30  # after which a gateway that has not taken its leave is taken to be lost
_Item = TypeVar("_Item")


class State(Struct):
    """What a deployment keeps besides its rows."""

    salt: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    debts: Debts = {}
    counters: Counters = field(default_factory=Counters)
    unshared: GpuTime = {}  # of the minutes whose requests may not all have been reported yet
    counted_s: float | None = None  # until when GPU time has been counted
    record_bytes: int = 0
    expired_until_s: float | None = None  # the arrival of the newest record that has been deleted
    has_imported: bool = False  # the usage that an earlier release stored
    coarse_until_s: float | None = None  # before this, imported usage has periods longer than an hour


class Event(Struct):
    time_s: float
    text: str = ""
    is_alert: bool = False
    desired: dict[str, dict[Role, int]] = {}  # by model; empty for an alert
    ready: dict[str, dict[Role, int]] = {}


def find_deployment(connection: sa.Connection, name: str) -> int:
    """Its number. It is added if it is new."""
    table = schema.deployments
    query = sa.select(table.c.number).where(table.c.name == name)
    if not connection.execute(query).first():
        connection.execute(table.insert().values(name=name, state=msgspec.json.encode(State())))
    return int(connection.execute(query).scalar_one())


@contextmanager
def open_transaction(engine: sa.Engine, deployment: int, now_s: float) -> Iterator["Transaction"]:
    """The deployment's row is locked meanwhile, so two controllers that both think that they lead take turns."""
    table = schema.deployments
    is_ours = table.c.number == deployment
    with engine.begin() as connection:
        stored = connection.execute(sa.select(table.c.state).where(is_ours).with_for_update()).scalar_one()
        transaction = Transaction(connection, deployment, msgspec.json.decode(stored, type=State), now_s)
        yield transaction
        transaction.write_usage()
        connection.execute(table.update().where(is_ours).values(state=msgspec.json.encode(transaction.state)))


def usage_in_minute(connection: sa.Connection, deployment: int, minute_s: int) -> dict[Account, Totals]:
    usage = schema.usage.c
    columns = [usage[name] for name in (*Account._fields, *Totals.__struct_fields__)]
    chosen = usage.deployment == deployment, usage.period_s == MINUTE_S, usage.start_s == minute_s
    return {Account(*row[:3]): Totals(*row[3:]) for row in connection.execute(sa.select(*columns).where(*chosen))}


class Transaction:
    def __init__(self, connection: sa.Connection, deployment: int, state: State, now_s: float) -> None:
        self.state, self.now_s = state, now_s
        self.corrections = Counter[str]()  # by client, the tokens that frontends' reports have added or taken away
        self.newly_timed: list[Record] = []  # answered requests of which only a frontend's report has the timings
        self._connection, self._deployment = connection, deployment
        self._usage = defaultdict[tuple[int, Account], Totals](Totals)  # yet to be added, by minute

    def add_batch(self, batch: Batch, reports: Sequence[Record | FrontendReport | None], spec: Spec) -> int:
        """Returns the number of the sender's next report. `reports` are the batch's; None is unreadable."""
        senders = schema.senders
        is_the_sender = senders.c.deployment == self._deployment, senders.c.name == batch.sender
        known = self._connection.execute(sa.select(senders.c.stored, senders.c.heard_s).where(*is_the_sender)).first()
        stored, heard_s = known or (0, self.now_s)
        if batch.first > max(stored, batch.oldest):  # the sender must go back, or reports would be skipped
            return int(stored)
        fresh, is_gateway = reports[max(stored - batch.first, 0) :], batch.kind == GATEWAY
        if is_gateway and batch.first > stored and batch.dropped_s[1]:
            self._add_gap(*batch.dropped_s, batch.first - stored)
        if is_gateway and (unreadable := sum(report is None for report in fresh)):
            self._add_gap(heard_s, self.now_s, unreadable)
        self._add_records([report for report in fresh if isinstance(report, Record)], spec)
        self._join([report for report in fresh if isinstance(report, FrontendReport)], spec)
        stored = max(stored, batch.first + len(reports))
        values = {"stored": stored, "heard_s": heard_s if batch.has_more else self.now_s, "missed_s": None}
        values["owes_reports"] = is_gateway and not batch.is_last
        if known:
            self._connection.execute(senders.update().where(*is_the_sender).values(values))
        else:
            self._insert(senders, [values | {"name": batch.sender}])
        return int(stored)

    def add_usage(self, time_s: float, account: Account, totals: Totals, sign: int = 1) -> None:
        self._usage[int(time_s // MINUTE_S) * MINUTE_S, account].add(totals, sign)

    def write_usage(self) -> None:
        rows = defaultdict[tuple[int, int, Account], Totals](Totals)
        for (minute_s, account), totals in self._usage.items():
            for period_s, kept_s in KEPT_S.items():
                if self.now_s - minute_s < kept_s or minute_s in self.state.unshared:
                    rows[period_s, minute_s // period_s * period_s, account].add(totals)
        self.state.counters.add(((account, totals) for (_, account), totals in self._usage.items()), self.now_s)
        self._usage.clear()
        if not rows:
            return
        usage, is_sqlite = schema.usage, self._connection.dialect.name == "sqlite"
        insert = sqlite.insert(usage) if is_sqlite else postgresql.insert(usage)
        sums = {name: usage.c[name] + insert.excluded[name] for name in Totals.__struct_fields__}
        values = [
            {"deployment": self._deployment, "period_s": period_s, "start_s": start_s}
            | {"client": client, "model": model, "variant": variant, **asdict(totals)}
            for (period_s, start_s, (client, model, variant)), totals in rows.items()
        ]
        self._execute_for_each(insert.on_conflict_do_update(index_elements=usage.primary_key, set_=sums), values)

    def add_holdings(self, holdings: Iterable[Holding]) -> None:
        """Time that has been counted before, by this controller or another, is left out."""
        for holding in holdings:
            # A deployment that is new has held no GPU before its first controller saw it.
            start_s = max(holding.start_s, self.state.counted_s or holding.seen_s)
            if start_s < holding.end_s:
                add_time(self.state.unshared, holding._replace(start_s=start_s))
                self.state.counted_s = holding.end_s

    def add_events(self, events: Iterable[Event]) -> None:
        self._insert(schema.events, [{"time_s": one.time_s, "event": msgspec.json.encode(one)} for one in events])

    def settle(self, reported_until_s: float) -> None:
        """Shares out the GPU time of the minutes whose requests have all been reported."""
        for minute_s in [start_s for start_s in self.state.unshared if start_s + MINUTE_S <= reported_until_s]:
            used = usage_in_minute(self._connection, self._deployment, minute_s)
            for account, totals in shares(self.state.unshared.pop(minute_s), used):
                self.add_usage(minute_s, account, totals)

    def miss_silent_gateways(self, listening_since_s: float) -> None:
        senders, long_ago_s = schema.senders.c, self.now_s - _SILENT_S
        if listening_since_s < long_ago_s:
            are_silent = senders.owes_reports, senders.heard_s < long_ago_s, senders.missed_s.is_(None)
            update = schema.senders.update().where(senders.deployment == self._deployment, *are_silent)
            self._connection.execute(update.values(missed_s=self.now_s))

    def expire(self, retention_s: float, max_bytes: int) -> None:
        """Deletes a bounded number of records, so that new reports never wait long behind it."""
        self._expire_records(self.now_s - retention_s, max_bytes)
        first_unshared_s = min(self.state.unshared, default=self.now_s)
        for period_s, kept_s in KEPT_S.items():
            before_s = int(min(self.now_s - kept_s - period_s, first_unshared_s))
            self._delete(schema.usage, schema.usage.c.period_s == period_s, schema.usage.c.start_s < before_s)
        self._delete(schema.early_reports, schema.early_reports.c.stored_s < self.now_s - DAY_S)
        self._delete(schema.events, schema.events.c.time_s < self.now_s - retention_s - DAY_S)
        self._delete(schema.senders, schema.senders.c.heard_s < self.now_s - KEPT_S[HOUR_S])
        self._delete(schema.gaps, schema.gaps.c.end_s < self.now_s - KEPT_S[HOUR_S])

    def _expire_records(self, before_s: float, max_bytes: int) -> None:
        requests, excess_bytes = schema.requests.c, self.state.record_bytes - max_bytes
        oldest = (
            sa.select(requests.number, requests.time_s, sa.func.length(requests.prefix_hashes))
            .where(
                requests.deployment == self._deployment, sa.true() if excess_bytes > 0 else requests.time_s < before_s
            )
            .order_by(requests.time_s)
            .limit(_EXPIRED_AT_ONCE)
        )
        numbers = []
        for number, time_s, hash_bytes in self._connection.execute(oldest).all():
            if time_s >= before_s and self.state.record_bytes <= max_bytes:
                break
            numbers.append(number)
            self.state.record_bytes -= _ROW_BYTES + hash_bytes
            self.state.expired_until_s = max(self.state.expired_until_s or 0, time_s)
        for some in _in_parts(numbers):
            self._connection.execute(schema.requests.delete().where(requests.number.in_(some)))

    def _add_records(self, records: Sequence[Record], spec: Spec) -> None:
        early = self._take_early_reports([record.key for record in records if record.key])
        rows = []
        for record in records:
            whole = record
            for report in early.get(record.key, ()):
                whole = joined(whole, report, spec, self.state.salt)
            self._note_news(record, whole)
            self.add_usage(whole.end_s, Account.of(whole), Totals.of(whole))
            self.state.record_bytes += _ROW_BYTES + len(whole.prefix_hashes)
            rows.append(asdict(whole) | {"stored_s": self.now_s})
        self._insert(schema.requests, rows)

    def _take_early_reports(self, keys: Sequence[str]) -> Mapping[str, list[FrontendReport]]:
        early, found = schema.early_reports, defaultdict(list)
        for some in _in_parts(keys):
            for key, report in self._connection.execute(
                early.delete().where(early.c.key.in_(some)).returning(early.c.key, early.c.report)
            ):
                found[key].append(msgspec.msgpack.decode(report, type=FrontendReport))
        return found

    def _join(self, reports: Sequence[FrontendReport], spec: Spec) -> None:
        requests, numbers, before = schema.requests, {}, {}
        for some in _in_parts({report.key for report in reports}):
            for number, *values in self._connection.execute(
                sa.select(requests.c.number, *RECORD_COLUMNS).where(requests.c.key.in_(some))
            ):
                record = record_from(values)
                numbers[record.key], before[record.key] = number, record
        after, early = dict(before), []
        for report in reports:
            if report.key in after:
                after[report.key] = joined(after[report.key], report, spec, self.state.salt)
            else:
                early.append({"key": report.key, "stored_s": self.now_s, "report": msgspec.msgpack.encode(report)})
        self._insert(schema.early_reports, early)
        for key, record in after.items():
            self._replace_usage(before[key], record)
        if after:
            rows = [{name: getattr(it, name) for name in _JOINED} | {"row": numbers[key]} for key, it in after.items()]
            self._execute_for_each(requests.update().where(requests.c.number == sa.bindparam("row")), rows)

    def _replace_usage(self, old: Record, new: Record) -> None:
        self._note_news(old, new)
        self.state.record_bytes += len(new.prefix_hashes) - len(old.prefix_hashes)
        if (earlier := Totals.of(old)) != (later := Totals.of(new)):
            later.add(earlier, -1)
            self.add_usage(new.end_s, Account.of(new), later)

    def _note_news(self, old: Record, new: Record) -> None:
        self.corrections[new.client] += new.tokens - old.tokens
        if old.attains is None and new.attains is not None and not new.is_batch:
            self.newly_timed.append(new)

    def _add_gap(self, start_s: float, end_s: float, requests: int) -> None:
        self._insert(schema.gaps, [{"start_s": start_s, "end_s": end_s, "requests": requests}])

    def _insert(self, table: sa.Table, rows: Sequence[dict[str, Any]]) -> None:
        if rows:
            self._execute_for_each(table.insert().inline(), [row | {"deployment": self._deployment} for row in rows])

    def _execute_for_each(self, statement: sa.Insert | sa.Update, rows: list[dict[str, Any]]) -> None:
        """The rows go to the driver as they are. Having SQLAlchemy prepare each took a fifth of all the time."""
        compiled = statement.compile(self._connection, column_keys=list(rows[0]))
        self._connection.exec_driver_sql(str(compiled), rows)

    def _delete(self, table: sa.Table, *conditions: sa.ColumnElement[bool]) -> None:
        self._connection.execute(table.delete().where(table.c.deployment == self._deployment, *conditions))


# The fields that a frontend's report can change. Leaving the others out spares the indexes.
_JOINED = (
    *("prompt_tokens", "cached_tokens", "output_tokens", "counted_by", "queue_s", "ttft_s", "itl_s", "attains"),
    *("is_joined", "prefill_worker", "decode_worker", "block_tokens", "prefix_hashes"),
)


def record_from(values: Sequence[Any]) -> Record:
    """From the values of `RECORD_COLUMNS`."""
    return Record(**dict(zip(Record.__struct_fields__, values, strict=True)))


def _in_parts(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    """A statement takes only so many parameters."""
    remaining = iter(items)
    while part := list(islice(remaining, 5000)):
        yield part
