"""Leader election on a Lease. Expiry is judged on our own clock, since the nodes' clocks may differ."""

import math
import time
from contextlib import suppress
from datetime import UTC, datetime

from orchestrator.backends.kubernetes.api import Api, ApiError
from orchestrator.spec.kubernetes import Native

RENEW_S = 2
_DURATION_S = 15
_TRUSTED_S = 10  # a leader that cannot renew stops acting well before another may begin


class Lease:
    def __init__(self, api: Api, blank: Native, identity: str) -> None:
        self._api, self._blank, self._identity = api, blank, identity
        self._name = blank["metadata"]["name"]
        self._renewed_s = -math.inf
        self._version, self._changed_s = "", 0.0

    @property
    def is_held(self) -> bool:
        return time.monotonic() - self._renewed_s < _TRUSTED_S

    def contend(self) -> None:
        began_s = time.monotonic()
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        ours = {"holderIdentity": self._identity, "leaseDurationSeconds": _DURATION_S, "renewTime": now}
        with suppress(ApiError):  # another was quicker, or the server is away
            if not (lease := self._api.get("Lease", self._name)):
                written = self._api.create(self._blank | {"spec": ours})
            else:
                if (version := lease["metadata"]["resourceVersion"]) != self._version:
                    self._version, self._changed_s = version, time.monotonic()
                is_free = lease["spec"].get("holderIdentity") in (None, self._identity)
                if not is_free and time.monotonic() - self._changed_s < _DURATION_S:
                    self._renewed_s = -math.inf
                    return
                written = self._write(ours)
            self._version, self._renewed_s = written["metadata"]["resourceVersion"], began_s

    def release(self) -> None:
        if self.is_held:
            self._renewed_s = -math.inf
            with suppress(ApiError):
                self._write({"holderIdentity": None})

    def _write(self, spec: Native) -> Native:
        return self._api.patch("Lease", self._name, {"metadata": {"resourceVersion": self._version}, "spec": spec})
