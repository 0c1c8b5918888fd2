"""All that a controller knows of requests, and the part of it that is stored for the next."""

import secrets
from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct, field

from orchestrator.accounting.budgets import Budgets
from orchestrator.accounting.counters import Counters
from orchestrator.accounting.lanes import Lanes
from orchestrator.accounting.ledger import Ledger
from orchestrator.accounting.outcomes import Outcomes
from orchestrator.accounting.pairing import Pair, Pairing
from orchestrator.accounting.record import record_of
from orchestrator.accounting.reports import frontend_report, gateway_report
from orchestrator.accounting.totals import Totals, row_key
from orchestrator.accounting.trail import Trail
from orchestrator.pools import PoolKey
from orchestrator.spec.model import Spec
from router.telemetry import GATEWAY_TAG

_MAX_UNSEEN_S = 600  # for which the GPUs are taken to have been as they are, after a time with no controller


class Books(Struct):
    ledger: Ledger = field(default_factory=Ledger)
    budgets: Budgets = field(default_factory=Budgets)
    counters: Counters = field(default_factory=Counters)
    salt: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    counted_s: float | None = None  # until when GPU time is in them
    format: Literal[1] = 1


class Accounts:
    def __init__(self) -> None:
        self.books, self.trail, self.lanes, self.outcomes = Books(), Trail(), Lanes(), Outcomes()
        self.recent_tokens = Counter[str]()
        self.has_news = False  # since the books were last stored
        self.spec: Spec | None = None  # None while this controller does not keep the books
        self.abandoned: dict[str, list[str]] = {}  # by variant, the keys of requests that were left before any token
        self._pairing = Pairing()

    def tick(self, spec: Spec, gpus: Mapping[PoolKey, int], now_s: float) -> None:
        books, self.spec = self.books, spec
        books.ledger.unshared.hold(gpus, min(max(now_s - (books.counted_s or now_s), 0), _MAX_UNSEEN_S), spec)
        books.counted_s = now_s
        books.counters.add(books.ledger.advance(now_s, spec), now_s)
        self.close_overdue(now_s, now_s)
        self.recent_tokens = books.ledger.recent_tokens()
        books.counters.name_heaviest(self.recent_tokens, now_s)

    def take(self, tag: str, entry: dict[str, Any], now_s: float) -> None:
        assert self.spec
        if tag == GATEWAY_TAG:
            outer = gateway_report(entry)
            outer.usage()  # so that one which cannot be read is refused now, and not in a later tick
            if outer.key and outer.client_left and not (outer.meter and outer.meter.first_ms):
                self.abandoned.setdefault(outer.variant, []).append(outer.key)
            if (variant := outer.variant or outer.header_model or str(outer.body_model)) in self.spec.models:
                self.outcomes.add(variant, outer, now_s)
            pair = self._pairing.of_gateway(outer, now_s)
        else:
            pair = self._pairing.of_frontend(frontend_report(entry), now_s)
        if pair:
            self._enter(pair, now_s)

    def close_overdue(self, due_s: float, now_s: float) -> None:
        for pair in self._pairing.overdue(due_s):
            self._enter(pair, now_s)

    def _enter(self, pair: Pair, now_s: float) -> None:
        assert self.spec
        record, self.has_news = record_of(*pair, self.spec, self.books.salt), True
        self.trail.add(record)
        self.books.ledger.add(record)
        self.books.counters.add([(row_key(record.client, record.model), Totals.of(record))], now_s)
        self.books.budgets.charge(record, self.spec.gateway, now_s)
