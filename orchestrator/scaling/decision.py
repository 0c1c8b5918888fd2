"""What the policy wants, and why."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from orchestrator.pools import PoolKey


class Reason(StrEnum):
    STEADY = "steady"
    LOAD = "load"
    MISSED_TARGET = "missed target"
    SPARE = "spare capacity"
    NO_METRICS = "no metrics"
    AT_MAX = "at max"
    BUDGET = "GPU budget"
    BOUNDS = "bounds"
    PINNED = "pinned"
    RATIO = "pinned ratio"
    PAUSED = "paused"
    ADVISORY = "advisory"
    NO_ROOM = "no room"
    OUT_OF_REACH = "target out of reach"

    @property
    def is_alert(self) -> bool:
        """Users hear of these even when no pool changes."""
        return self not in (Reason.STEADY, Reason.LOAD, Reason.MISSED_TARGET, Reason.SPARE, Reason.PINNED, Reason.RATIO)


@dataclass(frozen=True)
class PoolDecision:
    desired: int
    reason: Reason
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


Decision = Mapping[PoolKey, PoolDecision]
