"""A local copy of a release's objects, kept current by a watch, so that looking costs the API server nothing."""

import math
import threading
import time

from orchestrator.backends.kubernetes.api import Api, ApiError
from orchestrator.spec.kubernetes import Native

_RETRY_S = 1
_KEPT_METADATA = ("name", "uid", "resourceVersion", "labels", "annotations", "deletionTimestamp")


def _slim(full: Native) -> Native:
    spec, status = full.get("spec", {}), full.get("status", {})
    failures = (c.get("state", {}).get("waiting", {}) for c in status.get("containerStatuses", ()))
    return {
        **{key: full["metadata"].get(key) for key in _KEPT_METADATA},
        "data": full.get("data"),
        "replicas": spec.get("replicas"),
        "ip": status.get("podIP"),
        "finished": status.get("phase") in ("Succeeded", "Failed"),  # an evicted pod stays listed
        "conditions": {c["type"]: (c["status"] == "True", c.get("message")) for c in status.get("conditions") or ()},
        "failure": next((waiting.get("reason") for waiting in failures if waiting.get("message")), None),
    }


class Mirror:
    def __init__(self, api: Api, kind: str, selector: str) -> None:
        self.problem: str | None = f"{kind} objects are not listed yet"
        self.failed_s = -math.inf
        self._api, self._kind, self._selector = api, kind, selector
        self._objects: dict[str, Native] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._follow, daemon=True).start()

    def snapshot(self) -> dict[str, Native]:
        if self.problem:
            raise ApiError(self.problem)
        with self._lock:
            return dict(self._objects)

    def remember(self, full: Native) -> None:
        """Take our own write in at once, or the next look could undo it."""
        seen = _slim(full)
        with self._lock:
            known = self._objects.get(seen["name"])
            if not known or int(known["resourceVersion"]) < int(seen["resourceVersion"]):
                self._objects[seen["name"]] = seen

    def _follow(self) -> None:
        while True:
            try:
                version = self._list()
                while version:
                    version = self._watch(version)
            except ApiError as error:
                self.problem, self.failed_s = str(error), time.monotonic()
                time.sleep(_RETRY_S)

    def _list(self) -> str:
        objects: dict[str, Native] = {}
        version = ""
        for page in self._api.pages(self._kind, self._selector):
            objects |= {item["metadata"]["name"]: _slim(item) for item in page["items"]}
            version = page["metadata"]["resourceVersion"]
        with self._lock:
            self._objects, self.problem = objects, None
        return version

    def _watch(self, version: str) -> str:
        """The version to go on from. Empty if the server has forgotten ours."""
        for event in self._api.watch(self._kind, self._selector, version):
            if event["type"] == "ERROR":
                return ""
            version = event["object"]["metadata"]["resourceVersion"]
            if event["type"] == "DELETED":
                with self._lock:
                    self._objects.pop(event["object"]["metadata"]["name"], None)
            elif event["type"] != "BOOKMARK":
                self.remember(event["object"])
        return version
