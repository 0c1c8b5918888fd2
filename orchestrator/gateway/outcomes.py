"""How each model's latest requests ended, as their clients saw it. A frontend knows only those that it got."""

import itertools
from collections import Counter, deque

from orchestrator.usage.record import status_seen
from orchestrator.usage.reports import GatewayReport

_KEPT, _KEPT_S = 20, 60
_FEWEST_FAILURES = 3


class Outcomes:
    def __init__(self) -> None:
        self.unreached = Counter[str]()  # failures that no frontend has counted, until their reader takes them
        self._latest: dict[str, deque[tuple[float, bool]]] = {}

    def add(self, variant: str, report: GatewayReport, now_s: float) -> None:
        """A client's own mistake says nothing of health, and nor does overload, which is the autoscaler's to report."""
        status = status_seen(report)
        if 400 <= status < 500 or report.meter.is_overloaded:
            return
        self._latest.setdefault(variant, deque(maxlen=_KEPT)).append((now_s, status >= 500))
        self.unreached[variant] += status >= 500 and not report.meter.has_reached_a_model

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
