"""Judges the gateways from what is seen of them. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.gateway.xds import Link

# Long enough for a gateway to find a new leader, or to be started again.
_PATIENCE_S = 30
_NONE_READY = "No gateway is ready, so no request is answered"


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
