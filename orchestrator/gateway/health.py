"""Judges whether clients are served, from what is seen of the gateways and from how their requests end. No I/O."""

import itertools
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.gateway.xds import Link
from orchestrator.usage.record import status_seen
from orchestrator.usage.reports import GatewayReport

# Long enough for a gateway to find a new leader, or to be started again.
_PATIENCE_S = 30
_NONE_READY = "No gateway is ready, so no request is answered"
_KEPT, _KEPT_S = 20, 60
_FEWEST_FAILURES = 3


class Seen(NamedTuple):
    answers: bool
    link: Link | None  # None if it is not connected to this controller


class GatewayHealth:
    def __init__(self) -> None:
        self._since_s: dict[tuple[str, object], float] = {}

    def problems(self, gateways: Mapping[str, Seen], now_s: float) -> list[str]:
        # One that is behind, but has taken something since the last look, begins anew.
        faults: list[tuple[str, object]] = [
            (f"The gateway {name} {fault}", seen.link if seen.answers else None)
            for name, seen in gateways.items()
            if (fault := fault_of(seen))
        ]
        faults += [] if gateways else [(_NONE_READY, None)]
        self._since_s = {fault: self._since_s.get(fault, now_s) for fault in faults}
        return [text for (text, _), since_s in self._since_s.items() if now_s - since_s >= _PATIENCE_S]


def fault_of(seen: Seen) -> str | None:
    if not seen.answers:
        return "does not answer"
    if not seen.link:
        return "is cut off from the controller, and hears of no new key or frontend; its own log says why"
    return None if seen.link.is_current else "is behind: it does not take its newest configuration"


class RecentFailures:
    def __init__(self) -> None:
        self._latest: dict[str, deque[tuple[float, bool]]] = {}

    def add(self, variant: str, report: GatewayReport, now_s: float) -> None:
        """A client's own mistake says nothing of health, and nor does overload, which is the autoscaler's to report."""
        status = status_seen(report)
        if 400 <= status < 500 or report.meter.is_overloaded:
            return
        self._latest.setdefault(variant, deque(maxlen=_KEPT)).append((now_s, status >= 500))

    def failing(self, now_s: float) -> set[str]:
        """The variants for which half of the latest requests have failed, unless that has plainly ended."""
        found = set()
        for variant, latest in self._latest.items():
            recent = [has_failed for ended_s, has_failed in latest if now_s - ended_s < _KEPT_S]
            runs = [has_failed for has_failed, _ in itertools.groupby(recent)]
            has_ended = runs.count(True) == 1 and not runs[-1]
            if sum(recent) >= max(_FEWEST_FAILURES, len(recent) / 2) and not has_ended:
                found.add(variant)
        return found
