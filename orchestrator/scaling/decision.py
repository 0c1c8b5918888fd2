"""What the policy wants, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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
    STARTING = "workers starting"
    RECURRING = "recurring load"
    SCHEDULE = "schedule"
    IDLE = "idle"
    WAKE = "woken"
    ROLE_CHANGE = "role change"

    @property
    def is_alert(self) -> bool:
        """Users hear of these even when no pool changes."""
        return self in _ALERTS


_ALERTS = {Reason.NO_METRICS, Reason.AT_MAX, Reason.BUDGET, Reason.BOUNDS, Reason.NO_ROOM, Reason.OUT_OF_REACH}
_ALERTS |= {Reason.PAUSED, Reason.ADVISORY}


@dataclass(frozen=True)
class Forecast:
    """In workers."""

    time_s: float  # when it was made
    load: float  # that had come by then
    ahead_s: float
    expected: float  # `ahead_s` later
    recurring: float = 0.0  # the highest load that the period foretells by then
    period_s: float | None = None


@dataclass(frozen=True)
class PoolDecision:
    desired: int
    reason: Reason
    detail: str = ""
    forecast: Forecast | None = field(default=None, compare=False)
    needed: int = field(default=0, compare=False)  # for its load; a pool is larger while it is slow to shrink

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


Decision = Mapping[PoolKey, PoolDecision]
