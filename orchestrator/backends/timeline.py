"""The record of what was decided: each change of size, and each alert once."""

from collections.abc import Mapping
from dataclasses import dataclass

from orchestrator.pools import PoolKey
from orchestrator.scaling.decision import Decision, Reason

_ALERT_REPEAT_S = 300


@dataclass(frozen=True)
class Change:
    time_s: float
    desired: Mapping[PoolKey, int]
    reason: str


class Narrator:
    """Picks out of each decision what is news."""

    def __init__(self, desired: Mapping[PoolKey, int]) -> None:
        self._desired = dict(desired)
        self._alerted_s: dict[tuple[PoolKey, Reason], float] = {}
        self._one_model = len({key.model for key in desired}) == 1

    def change(self, time_s: float, decision: Decision) -> Change | None:
        reasons = [
            f"{self._name(key)} {self._desired[key]} → {pool.desired} ({pool})"
            for key, pool in decision.items()
            if pool.desired != self._desired[key]
        ]
        self._desired |= {key: pool.desired for key, pool in decision.items()}
        return Change(time_s, dict(self._desired), "; ".join(reasons)) if reasons else None

    def alerts(self, time_s: float, decision: Decision) -> list[str]:
        news = []
        for key, pool in decision.items():
            last_s = self._alerted_s.get((key, pool.reason))
            if pool.reason.is_alert and (last_s is None or time_s - last_s >= _ALERT_REPEAT_S):
                self._alerted_s[key, pool.reason] = time_s
                news.append(f"{self._name(key)} is held at {pool.desired} ({pool})")
        return news

    def _name(self, key: PoolKey) -> str:
        return key.role if self._one_model else str(key)
