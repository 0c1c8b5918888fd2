"""The informers of one release, and what they keep of each object."""

import math
from datetime import datetime

from orchestrator.backends.kubernetes import names
from orchestrator.backends.kubernetes.api import Api, Informer
from orchestrator.backends.kubernetes.revisions import pod_failure, what_it_waits_for
from orchestrator.spec.kubernetes import Native

RECONCILED = ("Service", "PodDisruptionBudget", "Deployment")


class Cache:
    """Only pods and their ReplicaSets are found by label. Argo CD rewrites the chart's, and anyone can take a name."""

    def __init__(self, api: Api, release: names.Release) -> None:
        self._release = release
        self.pods = Informer(api, "Pod", {"labelSelector": release.selector}, _pod)
        self.replica_sets = Informer(api, "ReplicaSet", {"labelSelector": release.selector}, _replica_set)
        self.spec, self.state = (
            Informer(api, "ConfigMap", {"fieldSelector": f"metadata.name={release.own(suffix)}"}, self._config_map)
            for suffix in ("spec", "state")
        )
        self.reconciled = {kind: Informer(api, kind, {}, self._reconciled) for kind in RECONCILED}
        self._all = [self.pods, self.replica_sets, self.spec, self.state, *self.reconciled.values()]

    def close(self) -> None:
        for informer in self._all:
            informer.close()

    @property
    def problem(self) -> str | None:
        return next((informer.problem for informer in self._all if informer.problem), None)

    def owners(self) -> list[Native]:
        """Two of the chart's objects: `helm uninstall` takes everything along, and replacing one takes nothing."""
        found = []
        for informer, version, kind, suffix in (
            (self.spec, "v1", "ConfigMap", "spec"),
            (self.reconciled["Deployment"], "apps/v1", "Deployment", "controller"),
        ):
            if (seen := informer.snapshot().get(self._release.own(suffix))) and seen["deadline_s"] == math.inf:
                found.append({"apiVersion": version, "kind": kind, "name": seen["name"], "uid": seen["uid"]})
        return found

    def _config_map(self, full: Native) -> Native:
        return self._ownable(full) | {"data": full.get("data") or {}}

    def _reconciled(self, full: Native) -> Native:
        if not (seen := self._ownable(full))["is_ours"]:
            return seen
        return seen | {"spec": full["spec"], "annotations": full["metadata"].get("annotations") or {}}

    def _ownable(self, full: Native) -> Native:
        metadata = full["metadata"]
        return _common(full) | {"is_ours": self._release.has_made(metadata), "owners": metadata.get("ownerReferences")}


def _pod(full: Native) -> Native:
    status = full.get("status", {})
    return _common(full) | {
        "annotations": full["metadata"].get("annotations") or {},
        "ip": status.get("podIP"),
        "node": full["spec"].get("nodeName"),
        "created_s": datetime.fromisoformat(full["metadata"]["creationTimestamp"]).timestamp(),
        "waits_for": what_it_waits_for(status),
        "finished": status.get("phase") in ("Succeeded", "Failed"),  # an evicted pod stays listed
        "failure": pod_failure(status),
        "is_starting": any(  # it runs, and has yet to pass its startup probe
            "running" in one.get("state", {}) and not one.get("started") for one in status.get("containerStatuses", ())
        ),
    }


def _replica_set(full: Native) -> Native:
    metadata = full["metadata"]
    return _common(full) | {
        "owner": next((owner["name"] for owner in metadata.get("ownerReferences") or ()), None),
        "number": int((metadata.get("annotations") or {}).get("deployment.kubernetes.io/revision", 0)),
        "pod_annotations": full["spec"]["template"]["metadata"].get("annotations") or {},
    }


def _common(full: Native) -> Native:
    metadata, conditions = full["metadata"], full.get("status", {}).get("conditions") or ()
    deadline = metadata.get("deletionTimestamp")  # the end of its grace period
    return {
        "name": metadata["name"],
        "uid": metadata["uid"],
        "version": int(metadata["resourceVersion"]),
        "labels": metadata.get("labels") or {},
        "deadline_s": datetime.fromisoformat(deadline).timestamp() if deadline else math.inf,
        "conditions": {found["type"]: (found["status"] == "True", found.get("message")) for found in conditions},
    }
