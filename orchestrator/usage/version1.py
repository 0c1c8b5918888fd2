"""Imports usage of version 1, which was one JSON document in a file or a ConfigMap. The document is only read."""

from itertools import pairwise
from typing import Literal

import msgspec
from msgspec import Struct

from orchestrator.usage.gpu_time import IDLE, Held
from orchestrator.usage.schema import HOUR_S
from orchestrator.usage.totals import Account, Debts, Totals
from orchestrator.usage.writes import Transaction

NAME = "usage"  # under which backends kept the document
_Rows = dict[str, Totals]  # by client and model, with a tab between them


class _Period(Struct, array_like=True):
    """It lasts until the next one starts."""

    start_s: int
    rows: _Rows = {}


class _Side(Struct):
    held: Held
    tokens: dict[str, int] = {}  # by client and model


class _Unshared(Struct):
    """The last period's GPU time, by variant."""

    reading: dict[str, _Side] = {}
    writing: dict[str, _Side] = {}


class _Periods(Struct):
    periods: list[_Period]
    unshared: _Unshared


class _Budgets(Struct):
    spent: Debts


class Document(Struct):
    ledger: _Periods
    budgets: _Budgets
    salt: bytes
    format: Literal[1]


read_document = msgspec.json.Decoder(Document).decode


def import_document(transaction: Transaction, document: Document) -> None:
    """Version 1 did not tell variants apart, so its usage has none."""
    if transaction.state.has_imported:
        return
    transaction.state.has_imported = True
    periods, unshared = document.ledger.periods, document.ledger.unshared
    for period in periods:
        for key, totals in period.rows.items():
            transaction.add_usage(period.start_s, _account_of(key), totals)
    for variant, side in (*unshared.reading.items(), *unshared.writing.items()) if periods else ():
        weights = side.tokens or {f"{IDLE}\t{variant}": 1}
        whole = sum(weights.values())
        for key, weight in weights.items():
            transaction.add_usage(periods[-1].start_s, _account_of(key), side.held.share(weight / whole))
    # Old periods were merged into days or more. All of such a period's usage stands in its first hour.
    merged = [later for one, later in pairwise(periods) if one.rows and later.start_s - one.start_s > HOUR_S]
    transaction.state.coarse_until_s = merged[-1].start_s if merged else None
    transaction.state.debts = document.budgets.spent | transaction.state.debts
    if (
        not transaction.state.record_bytes
    ):  # so that prompts have the same hashes as in traces that were recorded before
        transaction.state.salt = document.salt


def _account_of(key: str) -> Account:
    client, _, model = key.partition("\t")
    return Account(client, model, "")
