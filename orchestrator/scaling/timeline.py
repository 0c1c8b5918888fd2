"""The record of what was decided: each change of size, each alert once, ready workers and forecasts."""

from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from orchestrator.pools import MOVABLE, PoolKey, WorkerCounts, move_towards
from orchestrator.scaling.decision import Decision, Forecast, Reason

_ALERT_REPEAT_S = 300
_ENTRIES_KEPT = 100_000
_FORECASTS_SHOWN = 600


@dataclass(frozen=True)
class Change:
    time_s: float
    desired: Mapping[PoolKey, int]
    reason: str


@dataclass(frozen=True)
class History:
    changes: deque[Change] = field(default_factory=lambda: deque(maxlen=_ENTRIES_KEPT))
    alerts: deque[tuple[float, str]] = field(default_factory=lambda: deque(maxlen=_ENTRIES_KEPT))
    ready: deque[tuple[float, Mapping[PoolKey, int]]] = field(default_factory=lambda: deque(maxlen=_ENTRIES_KEPT))
    forecasts: deque[tuple[float, PoolKey, Forecast]] = field(default_factory=lambda: deque(maxlen=_ENTRIES_KEPT))

    def forecast_for(self, key: PoolKey, time_s: float) -> float | None:
        """The load that was expected for that time, one start-up before."""
        made = (
            told for then_s, pool, told in reversed(self.forecasts) if pool == key and then_s + told.ahead_s <= time_s
        )
        return next((told.expected for told in made), None)

    def thinned_forecasts(self) -> list[tuple[float, PoolKey, Forecast]]:
        times_s = sorted({time_s for time_s, _, _ in self.forecasts})
        shown_s = set(times_s[:: len(times_s) // _FORECASTS_SHOWN + 1])
        return [entry for entry in self.forecasts if entry[0] in shown_s]

    def counted_from(self, start_s: float) -> "History":
        return History(
            deque(replace(change, time_s=max(0, change.time_s - start_s)) for change in self.changes),
            deque((max(0, time_s - start_s), alert) for time_s, alert in self.alerts),
            deque((max(0, time_s - start_s), sizes) for time_s, sizes in self.ready),
            deque((time_s - start_s, key, told) for time_s, key, told in self.forecasts if time_s >= start_s),
        )


class EventRecorder:
    """Picks out of each decision what is news."""

    def __init__(self, desired: Mapping[PoolKey, int]) -> None:
        self.history = History()
        self._desired, self._is_first = dict(desired), True
        self._alerted_s: dict[tuple[PoolKey, Reason], float] = {}
        self._forecasts: dict[PoolKey, Forecast] = {}

    def begin(self, time_s: float) -> None:
        self.history.changes.append(Change(time_s, dict(self._desired), "initial sizes"))
        self.counted(time_s, dict(self._desired))

    def found(self, desired: Mapping[PoolKey, int]) -> None:
        self._desired = dict(desired)

    def counted(self, time_s: float, ready: Mapping[PoolKey, int]) -> None:
        if not self.history.ready or self.history.ready[-1][1] != ready:
            self.history.ready.append((time_s, ready))

    def decided(
        self, time_s: float, decision: Decision, changing_roles: Collection[str] = ()
    ) -> tuple[list[str], list[str]]:
        """The changes of size, and the alerts. `changing_roles` are the models with `roleChange`."""
        changes, alerts, moves = [], [], [*filter(None, (self._move(model, decision) for model in changing_roles))]
        is_first, self._is_first = self._is_first, False
        for key, pool in decision.items():
            if pool.forecast and pool.forecast != self._forecasts.get(key):
                self._forecasts[key] = pool.forecast
                self.history.forecasts.append((time_s, key, pool.forecast))
            if pool.desired != self._desired.setdefault(key, pool.desired):
                changes.append(f"{self._name(key)} {self._desired[key]} → {pool.desired} ({pool})")
                self._desired[key] = pool.desired
            elif is_first and pool.reason is Reason.NO_METRICS:  # rates come from the difference between two scrapes
                continue
            elif pool.reason.is_alert and self._is_due(time_s, key, pool.reason):
                alerts.append(f"{self._name(key)} is held at {pool.desired} ({pool})")
        changes += moves
        self.history.alerts.extend((time_s, alert) for alert in alerts)
        if changes:
            self.history.changes.append(Change(time_s, dict(self._desired), "; ".join(changes)))
        return changes, alerts

    def _move(self, model: str, decision: Decision) -> str | None:
        keys = {role: PoolKey(model, role) for role in MOVABLE}
        ready = self.history.ready[-1][1] if self.history.ready else {}
        if not all(key in self._desired and key in decision for key in keys.values()):
            return None
        before = {}
        for role, key in keys.items():
            serving = min(ready.get(key, self._desired[key]), self._desired[key])
            before[role] = WorkerCounts(serving, self._desired[key] - serving)
        move = move_towards({role: decision[key].desired for role, key in keys.items()}, before)
        if not (move and move.ready):  # one that is still starting has served no role yet
            return None
        workers = "1 worker changes" if move.ready == 1 else f"{move.ready} workers change"
        return f"{workers} from {self._name(keys[move.source])} to {move.target}"

    def _is_due(self, time_s: float, key: PoolKey, reason: Reason) -> bool:
        last_s = self._alerted_s.get((key, reason))
        if due := last_s is None or time_s - last_s >= _ALERT_REPEAT_S:
            self._alerted_s[key, reason] = time_s
        return due

    def _name(self, key: PoolKey) -> str:
        return key.role if all(other.model == key.model for other in self._desired) else str(key)
