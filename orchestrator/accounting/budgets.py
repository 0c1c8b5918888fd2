"""Token budgets, as leaky buckets. A request is charged when it ends, and what is overspent is waited off."""

import math

from msgspec import Struct

from orchestrator.accounting.record import Record
from orchestrator.spec.gateway import Gateway


class Budgets(Struct):
    spent: dict[str, tuple[float, float]] = {}  # by client: tokens that have not leaked away, and when

    def charge(self, record: Record, gateway: Gateway, now_s: float) -> None:
        if (budget := gateway.token_budget(record.client)) and (tokens := record.prompt_tokens + record.output_tokens):
            self.spent[record.client] = self._level(record.client, budget, now_s) + tokens, now_s

    def blocked_until_s(self, gateway: Gateway, now_s: float) -> dict[str, float]:
        budgets = {client: budget for client in self.spent if (budget := gateway.token_budget(client))}
        self.spent = {c: self.spent[c] for c, budget in budgets.items() if self._level(c, budget, now_s)}
        ends_s = {c: then_s + 60 * (tokens / budgets[c] - 1) for c, (tokens, then_s) in self.spent.items()}
        return {client: math.ceil(end_s) for client, end_s in ends_s.items() if end_s > now_s}

    def _level(self, client: str, budget: int, now_s: float) -> float:
        tokens, then_s = self.spent.get(client, (0, now_s))
        return max(tokens - budget * max(now_s - then_s, 0) / 60, 0)
