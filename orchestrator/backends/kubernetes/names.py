"""What a release's objects are called and labelled, and the bare form of each kind of object."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from orchestrator.backends.kubernetes import names
from orchestrator.launch.identity import digest_of
from orchestrator.spec.kubernetes import Native

INSTANCE = "app.kubernetes.io/instance"
NAME = "app.kubernetes.io/name"
COMPONENT = "app.kubernetes.io/component"
MANAGED_BY = "app.kubernetes.io/managed-by"
MODEL, REVISION, LEADER = "trimtab.dev/model", "trimtab.dev/revision", "trimtab.dev/leader"
FRONTEND, BATCH, CERTIFICATES, DATABASE = "frontend", "batch", "certificates", "trimtab-db"
SHARED_CACHE, SHARD = "shared-cache", "trimtab.dev/shard"
MOVABLE_WORKER, GROUP = "trimtab.dev/role-change", "trimtab.dev/group"
SELECTORS = (NAME, INSTANCE, COMPONENT, MANAGED_BY, MODEL, REVISION, LEADER, SHARD, MOVABLE_WORKER, GROUP)
# Annotations of a Deployment: the size that the policy wants, its replicas that succeed pods on leaving nodes, and
# each pool's share of it if it runs two.
WANTED, SURGE, SIZES = "trimtab.dev/wanted", "trimtab.dev/surge", "trimtab.dev/sizes"
_MAX_BASE = 44  # leaves room for a component and a revision
_MAX_PREFIX = 52  # and this for `-controller`
_CHART_OBJECTS = ("controller", "gateway", "discovery", DATABASE)


def digest(value: Any, length: int = 6) -> str:
    return digest_of(value, length)


@dataclass(frozen=True)
class Release:
    name: str
    namespace: str

    def own(self, suffix: str) -> str:
        """As the chart's `trimtab.prefix` has it. Helm allows release names that no Service may begin with."""
        prefix = self.name
        if not re.fullmatch(r"[a-z][a-z0-9-]*", prefix) or len(prefix) > _MAX_PREFIX:
            prefix = f"r{prefix.replace('.', '-')[:32]}-{hashlib.sha256(prefix.encode()).hexdigest()[:6]}"
        return f"{prefix}-{suffix}"

    def base(self, model: str) -> str:
        """The name of a model's Service, and the start of its other objects' names."""
        name = f"{self.name}-{model}"
        if re.fullmatch(r"[a-z][a-z0-9-]*[a-z0-9]", name) and len(name) <= _MAX_BASE and model not in _CHART_OBJECTS:
            return name
        plain = re.sub(r"[^a-z0-9]+", "-", name.lower()).lstrip("0123456789-")[: _MAX_BASE - 7].strip("-")
        return f"{plain or 'model'}-{digest([self.name, model])}"

    def inner_service(self, model: str, suffix: str, models: Iterable[str]) -> str:
        """A model may itself be called `NAME-SUFFIX`, and then keeps the Service that its clients know."""
        name, taken = f"{self.base(model)}-{suffix}", set(map(self.base, models))
        while name in taken:
            name += "-x"
        return name

    def labels(self, base: str | None = None, component: str | None = None) -> dict[str, str]:
        labels = {NAME: "trimtab", INSTANCE: self.name, MODEL: base, COMPONENT: component}
        return {label: value for label, value in labels.items() if value}

    def has_made(self, metadata: Native) -> bool:
        """Either mark is enough, so that an edit of the other is undone."""
        owners = {(owner["kind"], owner["name"]) for owner in metadata.get("ownerReferences") or ()}
        is_labelled = (self.labels() | {MANAGED_BY: "trimtab"}).items() <= (metadata.get("labels") or {}).items()
        return is_labelled or ("ConfigMap", self.own("spec")) in owners

    @property
    def selector(self) -> str:
        return ",".join(f"{label}={value}" for label, value in self.labels().items())


ANY_RELEASE = Release("trimtab", "default")  # for what is worked out without a cluster


def dynamo_namespace(base: str, revision: str) -> str:
    return f"{base}-{revision}"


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
