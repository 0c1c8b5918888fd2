"""Token budgets, as leaky buckets. A request is charged when it ends, and what is overspent is waited off."""

from collections.abc import Callable

from orchestrator.usage.totals import Debts


class Budgets:
    def __init__(self, budget_of: Callable[[str], int | None], debts: Debts | None = None) -> None:
        """`budget_of` gives a client's tokens a minute."""
        self._budget_of, self._debts = budget_of, dict(debts or {})

    def charge(self, client: str, tokens: float, now_s: float) -> None:
        """A negative charge is a refund."""
        if tokens and self._budget_of(client):
            self._debts[client] = max(self.debt(client, now_s) + tokens, 0), now_s

    def take_over(self, debts: Debts, now_s: float) -> None:
        """Adds those of an earlier controller."""
        earlier = Budgets(self._budget_of, debts)
        for client in debts:
            self.charge(client, earlier.debt(client, now_s), now_s)

    def debt(self, client: str, now_s: float) -> float:
        tokens, then_s = self._debts.get(client, (0, now_s))
        budget = self._budget_of(client)
        return max(tokens - budget * max(now_s - then_s, 0) / 60, 0) if budget else 0

    def debts(self, now_s: float) -> Debts:
        self._debts = {client: debt for client, debt in self._debts.items() if self.debt(client, now_s)}
        return dict(self._debts)
