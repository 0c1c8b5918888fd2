"""Leader election on a Lease. Expiry is judged on our own clock, since the nodes' clocks may differ.

The client's own election hides a 403, cannot hand the Lease back, and takes one without `acquireTime` from its holder.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from orchestrator.backends.kubernetes.api import Api, ApiError
from orchestrator.spec.kubernetes import Native

RENEW_S = 2
_DURATION_S = 15
_TRUSTED_S = 10  # a leader that cannot renew stops acting well before another may begin
_DENIED = (400, 401, 403, 422)  # any other error passes: another was quicker, or the server is away


class Lease:
    def __init__(
        self, api: Api, blank: Callable[[], Native], identity: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.problem: str | None = None
        self._api, self._blank, self._identity, self._clock = api, blank, identity, clock
        self._renewed_s = -math.inf
        self._version, self._changed_s = "", 0.0

    @property
    def is_held(self) -> bool:
        return self._clock() - self._renewed_s < _TRUSTED_S

    def contend(self) -> None:
        try:
            self._take_or_renew(self._blank())
            self.problem = None
        except ApiError as error:
            self.problem = f"No controller can lead, so nothing scales: {error}" if error.status in _DENIED else None

    def release(self) -> None:
        if self.is_held:
            self._renewed_s = -math.inf
            with suppress(ApiError):
                self._write(self._blank(), {"holderIdentity": None})

    def _take_or_renew(self, blank: Native) -> None:
        began_s = self._clock()
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        ours = {"holderIdentity": self._identity, "leaseDurationSeconds": _DURATION_S, "renewTime": now}
        if not (lease := self._api.get("Lease", blank["metadata"]["name"])):
            written = self._api.create(blank | {"spec": ours})
        else:
            if (version := lease["metadata"]["resourceVersion"]) != self._version:
                self._version, self._changed_s = version, self._clock()
            is_free = lease["spec"].get("holderIdentity") in (None, "", self._identity)
            if not is_free and self._clock() - self._changed_s < _DURATION_S:
                self._renewed_s = -math.inf
                return
            written = self._write(blank, ours)
        self._version, self._renewed_s = written["metadata"]["resourceVersion"], began_s

    def _write(self, blank: Native, spec: Native) -> Native:
        metadata = blank["metadata"] | {"resourceVersion": self._version}
        return self._api.patch("Lease", metadata["name"], {"metadata": metadata, "spec": spec})
