"""Collects usage while this controller leads: takes reports, and stores them with the pools' GPU time and events.

Neither the control loop nor the limits wait for the database. While it is down, reports stay with their senders, which
send them once for the budgets and again when it is back.
"""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn, TypeVar

import msgspec

from orchestrator.backends.base import ObservedState, StateStore
from orchestrator.errors import TrimtabError
from orchestrator.gateway.limits import Load
from orchestrator.gateway.tenants import Tenants
from orchestrator.pools import PoolKey, Role
from orchestrator.shared.outbox import GATEWAY, Batch, Receipt
from orchestrator.spec.model import Spec
from orchestrator.usage import version1
from orchestrator.usage.gpu_time import Holding
from orchestrator.usage.queries import Queries
from orchestrator.usage.record import Record, record_of
from orchestrator.usage.reports import FrontendReport, frontend_report, gateway_report
from orchestrator.usage.store import UsageStore, UsageStoreError
from orchestrator.usage.totals import Counters
from orchestrator.usage.writes import Event, Transaction

NOT_LEADING = "It is still starting, or another controller leads"
_FLUSH_EVERY_S, _RETRY_S = 5, 1
_PATIENCE_S = 2  # for the database, before a sender is answered without it
_HANGING_S = 20
_MAX_UNSEEN_S = 600  # for which the GPUs are taken to have been as they are, after a time with no controller
_ON_THEIR_WAY_S = 10  # within which a request that has ended is reported, when all is well
_SIZES_EVERY_S = 3600
_MAX_UNSTORED = 100_000
Result = TypeVar("Result")


@dataclass
class _Sender:
    stored: int = 0
    seen: int = 0
    written_s: float = -math.inf  # when the last attempt began
    writing: asyncio.Task[None] | None = None
    problem: str | None = None  # of that attempt


class UsageCollector:
    def __init__(
        self, documents: StateStore, store: UsageStore, clock: Callable[[], float], running_since_s: float = 0
    ) -> None:
        """No GPU time is counted before `running_since_s`."""
        self._documents, self._store, self._clock, self._running_since_s = documents, store, clock, running_since_s
        self._flushing = asyncio.Lock()
        self._begin_anew()

    def _begin_anew(self) -> None:
        self.tenants, self.counters = Tenants(), Counters()
        self._senders: dict[str, _Sender] = {}
        self._holdings, self._events = deque[Holding](maxlen=_MAX_UNSTORED), deque[Event](maxlen=_MAX_UNSTORED)
        self._sizes = Event(-math.inf)
        self._has_tried, self._is_restored, self._has_looked_for_version_1 = asyncio.Event(), False, False
        self._store_problem: str | None = None
        self._import_problem: str | None = None
        self._flushed_s = self._steady_since_s = self._clock()  # since when no report has had to wait

    @property
    def problems(self) -> dict[str, str | None]:
        cause = self._store_problem or next(filter(None, (one.problem for one in self._senders.values())), None)
        if not cause and self.tenants.spec and self._flushing.locked() and self._clock() - self._flushed_s > _HANGING_S:
            cause = f"{self._store.name}: it does not answer"
        return {"usage": cause and f"Usage cannot be stored in {cause}", "earlier usage": self._import_problem}

    def tick(self, observed: ObservedState) -> None:
        if not observed.is_leader:
            if self.tenants.spec:
                self._begin_anew()
            return
        now_s, spec, last = self._clock(), observed.spec, self._holdings[-1] if self._holdings else None
        if not last or now_s - last.end_s > _ON_THEIR_WAY_S:  # we are new, or were frozen
            self._steady_since_s = self._flushed_s = now_s
        self.tenants.spec = spec
        gpus = {key: observed.fleet[key.model].pools[key.role].running * pool.gpus for key, pool in spec.pools()}
        start_s = max(last.end_s if last else self._running_since_s, now_s - _MAX_UNSEEN_S)
        if last and (last.end_s, last.gpus) == (start_s, gpus) and last.spec is spec:
            self._holdings[-1] = last._replace(end_s=now_s)
        else:
            self._holdings.append(Holding(start_s, now_s, gpus, spec, start_s if last else now_s))

    def note_pools(
        self, desired: Mapping[PoolKey, int], ready: Mapping[PoolKey, int], changes: list[str], alerts: list[str]
    ) -> None:
        now_s, last = self._clock(), self._sizes
        sizes = Event(now_s, "; ".join(changes), False, _by_model(desired), _by_model(ready))
        if (sizes.desired, sizes.ready) != (last.desired, last.ready) or now_s - last.time_s > _SIZES_EVERY_S:
            self._events.append(sizes)
            self._sizes = sizes
        self._events.extend(Event(now_s, text, is_alert=True) for text in alerts)

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(0.1)
            is_well = self._is_restored and not self._store_problem
            if not self._has_tried.is_set() or self._clock() - self._flushed_s >= (
                _FLUSH_EVERY_S if is_well else _RETRY_S
            ):
                await self.flush()

    async def flush(self) -> None:
        async with self._flushing:
            if not (spec := self.tenants.spec):
                return
            has_tried = self._has_tried
            try:
                await self._restore()
                await self._import_version_1()
                await self._store_the_pools(spec)
                self._store_problem = None
            except UsageStoreError as error:
                self._store_problem, self._steady_since_s = str(error), self._clock()
            self._flushed_s = self._clock()
            has_tried.set()

    async def take(self, batch: Batch) -> Receipt:
        if self.tenants.spec and not self._has_tried.is_set():  # it would be a pity to forget debts that are stored
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_tried.wait(), _PATIENCE_S)
        if not (spec := self.tenants.spec):
            raise TrimtabError(NOT_LEADING)
        now_s, sender = self._clock(), self._senders.setdefault(batch.sender, _Sender())
        reports = self._read(batch, sender, spec)
        is_next = batch.first <= max(sender.stored, batch.oldest)
        has_news = batch.reports or batch.is_last or now_s - sender.written_s >= _FLUSH_EVERY_S
        if batch.has_more:
            self._steady_since_s = now_s
        if is_next and has_news and self._may_write(sender):
            sender.written_s, sender.writing = (
                now_s,
                asyncio.create_task(self._store_batch(batch, reports, sender, spec)),
            )
            await asyncio.wait([sender.writing], timeout=_PATIENCE_S)
        resume_at = sender.stored if self._may_write(sender) else sender.seen
        receipt = Receipt(sender.stored, sender.seen, resume_at, self.problems["usage"])
        if batch.kind == GATEWAY:
            receipt.limits = self.tenants.limits_for(
                batch.sender, msgspec.convert(batch.load or {}, Load), self._clock()
            )
        return receipt

    async def read(self, query: Callable[[Queries], Result]) -> Result:
        if not self.tenants.spec:
            raise TrimtabError(NOT_LEADING)
        try:
            return await self._store.read(query, self._clock())
        except UsageStoreError as error:
            raise TrimtabError(f"Usage cannot be read from {error}") from None

    def _may_write(self, sender: _Sender) -> bool:
        is_resting = sender.problem and self._clock() - sender.written_s < _RETRY_S
        return self._is_restored and not (sender.writing or is_resting or self._store_problem)

    def _read(self, batch: Batch, sender: _Sender, spec: Spec) -> list[Record | FrontendReport | None]:
        """Each gateway's report that is new to this controller also counts towards the budgets."""
        now_s, found = self._clock(), list[Record | FrontendReport | None]()
        for number, text in enumerate(batch.reports, batch.first):
            try:
                if batch.kind == GATEWAY:
                    record = record_of(report := gateway_report(text), spec)
                    found.append(record)
                    if number >= sender.seen:
                        self.tenants.note(report, record, now_s)
                else:
                    found.append(frontend_report(text))
            except msgspec.MsgspecError:
                found.append(None)
        sender.seen = max(sender.seen, batch.first + len(batch.reports))
        return found

    async def _store_batch(
        self, batch: Batch, reports: list[Record | FrontendReport | None], sender: _Sender, spec: Spec
    ) -> None:
        def change(transaction: Transaction) -> tuple[int, Counter[str], list[Record]]:
            return transaction.add_batch(batch, reports, spec), transaction.corrections, transaction.newly_timed

        try:
            sender.stored, corrections, newly_timed = await self._write(change)
            sender.seen, sender.problem = max(sender.seen, sender.stored), None
            for client, tokens in corrections.items():
                self.tenants.charge(client, tokens, self._clock())
            for record in newly_timed:
                self.tenants.judge(record, self._clock())
        except UsageStoreError as error:
            sender.problem, self._steady_since_s = str(error), self._clock()
        finally:
            sender.writing = None

    async def _write(self, change: Callable[[Transaction], Result]) -> Result:
        """The debts go with every transaction, so that a crash forgives none."""
        debts = self.tenants.budgets.debts(self._clock())

        def with_debts(transaction: Transaction) -> tuple[Result, Counters]:
            transaction.state.debts = debts
            return change(transaction), transaction.state.counters

        result, self.counters = await self._store.write(with_debts, self._clock())
        return result

    async def _restore(self) -> None:
        if self._is_restored:
            return
        debts, stored = await self._store.read(
            lambda found: (found.state.debts, found.stored_by_sender()), self._clock()
        )
        self.tenants.budgets.take_over(debts, self._clock())
        for name, number in stored.items():
            sender = self._senders.setdefault(name, _Sender())
            sender.stored, sender.seen = number, max(sender.seen, number)
        self._is_restored = True

    async def _import_version_1(self) -> None:
        """A document that cannot be read is left as it is, and is tried again until it is fixed or removed."""
        if self._has_looked_for_version_1:
            return
        document, place = None, self._documents.locate(version1.NAME)
        if not await self._store.read(lambda found: found.state.has_imported, self._clock()):
            try:
                text = await self._documents.read(version1.NAME)
                document = None if text is None else version1.read_document(text)
            except (TrimtabError, msgspec.DecodeError, RecursionError) as error:
                self._import_problem = (
                    f"The usage that an earlier release stored in {place} cannot be read ({error}), "
                    "so it is in no total. It is left as it is; put a copy in its place, or remove it"
                )
                return
        if document:
            await self._write(lambda transaction: version1.import_document(transaction, document))
            self.tenants.budgets.take_over(document.budgets.spent, self._clock())
        self._has_looked_for_version_1, self._import_problem = True, None

    async def _store_the_pools(self, spec: Spec) -> None:
        now_s, steady_since_s = self._clock(), self._steady_since_s
        holdings, events, tokens = list(self._holdings), list(self._events), self.tenants.recent_tokens(now_s)

        def change(transaction: Transaction) -> None:
            transaction.add_holdings(holdings)
            transaction.add_events(events)
            transaction.state.counters.name_heaviest(tokens, now_s)
            if now_s - steady_since_s > _ON_THEIR_WAY_S:
                transaction.settle(now_s - _ON_THEIR_WAY_S)
            transaction.miss_silent_gateways(steady_since_s)
            transaction.expire(spec.records.retention, spec.records.max_size)

        await self._write(change)
        for _ in range(min(len(holdings), len(self._holdings)) - 1):  # the last may have grown since
            self._holdings.popleft()
        for _ in range(min(len(events), len(self._events))):
            self._events.popleft()
        for name, sender in list(self._senders.items()):
            if sender.problem and now_s - sender.written_s > _HANGING_S and not sender.writing:  # it has gone
                del self._senders[name]


def _by_model(sizes: Mapping[PoolKey, int]) -> dict[str, dict[Role, int]]:
    models: dict[str, dict[Role, int]] = {}
    for key, size in sizes.items():
        models.setdefault(key.model, {})[key.role] = size
    return models
