"""Brings a request's two reports together. They come over separate connections, in either order."""

from collections import OrderedDict
from collections.abc import Iterator

from orchestrator.accounting.reports import FrontendReport, GatewayReport
from orchestrator.worker.abandoned import KEY_LENGTH

Pair = tuple[GatewayReport, FrontendReport | None]
_GATEWAYS_WAIT_S = 3  # for a report that a frontend may never make
_FRONTENDS_WAIT_S = 60  # a slow reader keeps its request open at the gateway


class Pairing:
    def __init__(self) -> None:
        self._outer = OrderedDict[str, tuple[float, GatewayReport]]()
        self._inner = OrderedDict[str, tuple[float, FrontendReport]]()

    def of_gateway(self, outer: GatewayReport, now_s: float) -> Pair | None:
        if found := self._inner.pop(outer.key or "", None):
            return outer, found[1]
        if not outer.key or outer.status >= 400:
            return outer, None
        self._outer[outer.key] = now_s + _GATEWAYS_WAIT_S, outer
        return None

    def of_frontend(self, inner: FrontendReport, now_s: float) -> Pair | None:
        key = inner.request_id[:KEY_LENGTH]
        if found := self._outer.pop(key, None):
            return found[1], inner
        self._inner.setdefault(key, (now_s + _FRONTENDS_WAIT_S, inner))
        return None

    def overdue(self, now_s: float) -> Iterator[Pair]:
        """A frontend's report alone is of a request that did not pass the gateway, such as those of `verify`."""
        while self._inner and next(iter(self._inner.values()))[0] <= now_s:
            self._inner.popitem(last=False)
        while self._outer and next(iter(self._outer.values()))[0] <= now_s:
            yield self._outer.popitem(last=False)[1][1], None
