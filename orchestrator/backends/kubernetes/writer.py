"""Writes to the API server only what differs from the mirrors."""

import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime

from orchestrator.backends.kubernetes import names
from orchestrator.backends.kubernetes.api import Api, ApiError
from orchestrator.backends.kubernetes.mirror import Mirror
from orchestrator.backends.kubernetes.parts import bare_object
from orchestrator.spec.kubernetes import Native

_APPLIED = "trimtab.dev/applied"
_LONGEST_EVENT = 1000


class Writer:
    def __init__(self, api: Api, mirrors: Mapping[str, Mirror], release: names.Release, spec_uid: str) -> None:
        self._api, self._mirrors, self._release = api, mirrors, release
        # Everything belongs to the chart's ConfigMap, so that `helm uninstall` takes it along.
        self._owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": release.own("spec"), "uid": spec_uid}

    def owned(self, body: Native) -> Native:
        return body | {"metadata": body["metadata"] | {"ownerReferences": [self._owner]}}

    def ensure(self, body: Native, replicas: int | None = None, annotations: Mapping[str, str] | None = None) -> None:
        kind, name = body["kind"], body["metadata"]["name"]
        if replicas is not None:
            body = body | {"spec": body["spec"] | {"replicas": 0}}
        stamp = names.digest(body, 16)
        seen = self._mirrors[kind].snapshot().get(name)
        if seen and (seen["annotations"] or {}).get(_APPLIED) == stamp:
            self.adjust(kind, seen, replicas, annotations or {})
            return
        body = self.owned(body)
        body["metadata"]["annotations"] = {
            **body["metadata"].get("annotations", {}),
            _APPLIED: stamp,
            **(annotations or {}),
        }
        if replicas is not None:
            body["spec"]["replicas"] = replicas
        self._mirrors[kind].remember(self._api.apply(body))

    def adjust(self, kind: str, seen: Native, replicas: int | None, annotations: Mapping[str, str]) -> None:
        changes: Native = {}
        if not annotations.items() <= (seen["annotations"] or {}).items():
            changes["metadata"] = {"annotations": annotations}
        if replicas not in (None, seen["replicas"]):
            changes["spec"] = {"replicas": replicas}
        if changes:
            self.patch(kind, seen["name"], changes)

    def patch(self, kind: str, name: str, changes: Native) -> None:
        self._mirrors[kind].remember(self._api.patch(kind, name, changes))

    def prune(self, kind: str, wanted: Collection[str]) -> None:
        for name, seen in self._mirrors[kind].snapshot().items():
            if name not in wanted and seen["labels"].get(names.MANAGED_BY) == "trimtab":
                self._api.delete(kind, name)

    def event(self, reason: str, message: str, *, is_warning: bool) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        event = bare_object(
            self._release, "v1", "Event", self._release.own(f"{time.time_ns():x}"), self._release.labels()
        )
        event |= {
            "involvedObject": self._owner | {"namespace": self._release.namespace},
            "type": "Warning" if is_warning else "Normal",
            "reason": reason,
            "message": message[:_LONGEST_EVENT],
            "source": {"component": "trimtab"},
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        with suppress(ApiError):  # the log has it too
            self._api.create(event)
