"""Totals that only grow, for Prometheus. Few clients have series of their own, however many keys there are."""

from collections.abc import Iterable, Mapping
from heapq import nlargest

from msgspec import Struct

from orchestrator.accounting.totals import Rows, Totals, add_rows, client_and_model, row_key

OTHERS = "(others)"
MAX_NAMED, _HEAVIEST = 100, 10


class Counters(Struct):
    rows: Rows = {}
    named: dict[str, float] = {}  # when each last had a request

    def add(self, rows: Iterable[tuple[str, Totals]], now_s: float) -> None:
        for key, totals in rows:
            client, model = client_and_model(key)
            if client in self.named or len(self.named) < MAX_NAMED:
                self.named[client] = now_s
            add_rows(self.rows, [(key if client in self.named else row_key(OTHERS, model), totals)])

    def name_heaviest(self, tokens: Mapping[str, int], now_s: float) -> None:
        """Each takes the place of the lightest, whose totals go to the others' so that the sum never falls."""
        for client in nlargest(_HEAVIEST, tokens, key=tokens.__getitem__):
            if client not in self.named and len(self.named) >= MAX_NAMED:
                lightest = min(self.named, key=lambda name: (tokens.get(name, 0), self.named[name]))
                del self.named[lightest]
                self.named[client] = now_s
                keys = [key for key in self.rows if client_and_model(key)[0] == lightest]
                add_rows(self.rows, [(row_key(OTHERS, client_and_model(key)[1]), self.rows.pop(key)) for key in keys])
