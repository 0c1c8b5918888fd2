"""The kinds of object that a release is made of."""

from collections.abc import Mapping

from orchestrator.backends.kubernetes import names
from orchestrator.backends.kubernetes.names import Release
from orchestrator.spec.kubernetes import Native


def deployment(release: Release, name: str, labels: dict[str, str], template: Native, replicas: int) -> Native:
    spec = {
        "replicas": replicas,
        "revisionHistoryLimit": 1,
        "selector": {"matchLabels": labels},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1}},
        "template": with_metadata(template, labels=template["metadata"].get("labels", {}) | labels),
    }
    return bare_object(release, "apps/v1", "Deployment", name, labels) | {"spec": spec}


def service(release: Release, name: str, labels: dict[str, str], port_name: str, port: int) -> Native:
    spec = {"selector": labels, "ports": [{"name": port_name, "port": port, "targetPort": port}]}
    return bare_object(release, "v1", "Service", name, labels) | {"spec": spec}


def disruption_budget(release: Release, name: str, labels: dict[str, str]) -> Native:
    spec = {"selector": {"matchLabels": labels}, "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    return bare_object(release, "policy/v1", "PodDisruptionBudget", name, labels) | {"spec": spec}


def labelled(body: Native, common: Mapping[str, str]) -> Native:
    return with_metadata(body, labels={**common, **body["metadata"]["labels"]})


def with_metadata(body: Native, **metadata: object) -> Native:
    return body | {"metadata": body["metadata"] | metadata}


def bare_object(release: Release, api_version: str, kind: str, name: str, labels: dict[str, str]) -> Native:
    metadata = {"name": name, "namespace": release.namespace, "labels": labels | {names.MANAGED_BY: "trimtab"}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}
