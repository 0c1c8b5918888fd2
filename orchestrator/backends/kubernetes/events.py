"""Kubernetes Events, all about the spec's ConfigMap, so that one `kubectl events` shows them."""

import time
from contextlib import suppress
from datetime import UTC, datetime

from orchestrator.backends.kubernetes.api import Api, ApiError
from orchestrator.backends.kubernetes.cache import Cache
from orchestrator.backends.kubernetes.names import Release
from orchestrator.backends.kubernetes.parts import bare_object

_MAX_CHARACTERS = 1000


class Events:
    def __init__(self, api: Api, cache: Cache, release: Release) -> None:
        self._api, self._cache, self._release = api, cache, release

    def record(self, reason: str, message: str, *, is_warning: bool) -> None:
        release, now = self._release, datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        about = {"apiVersion": "v1", "kind": "ConfigMap", "name": release.own("spec"), "namespace": release.namespace}
        with suppress(ApiError):  # the log has it too
            event = {
                "involvedObject": about | {"uid": self._cache.spec.snapshot().get(about["name"], {}).get("uid")},
                "type": "Warning" if is_warning else "Normal",
                "reason": reason,
                "message": message[:_MAX_CHARACTERS],
                "source": {"component": "trimtab"},
                "firstTimestamp": now,
                "lastTimestamp": now,
            }
            name = release.own(f"{time.time_ns():x}")
            self._api.create(bare_object(release, "v1", "Event", name, release.labels()) | event)
